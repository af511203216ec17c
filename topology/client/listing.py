"""Filters, searches and paginates dead letters and archived entries in the local cache."""

import json
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property

from topology.client.cache import has_current_schema
from topology.client.search import Search
from topology.client.session import Session
from topology.config.app_config import Encryption
from topology.errors import Undecodable, UserError
from topology.formats.encryption import MissingKeyError
from topology.formats.envelope import ORIGINAL_KEY_SUFFIX, Envelope
from topology.formats.index import Index, compute_key_hint
from topology.policy.selection import Selection

_CHUNK_BYTES = 4 << 20
_CURSOR_PATTERN = re.compile(r"(-?\d{1,18}):(\d{1,18}):(\d{1,18}):(.+)", re.ASCII)

type _SortKey = tuple[int, int, int, str]  # (last_failed_at, partition, source offset, Kafka key)


@dataclass(frozen=True)
class Query:
    topic: str
    selection: Selection = field(default_factory=Selection)
    search: str = ""  # case-insensitive; matches the redacted id, key, value, headers and error text
    archived: bool = False
    newest_first: bool = False  # the default is source order


class Entry:
    """A cached envelope, decrypted and redacted lazily."""

    def __init__(self, session: Session, data: bytes, *, is_outdated: bool = False) -> None:
        self._session = session
        self.is_outdated = is_outdated  # whether a later record with the same key has succeeded
        self.stored = session.codec.decode_without_key(data)  # still encrypted, if it is encrypted in Kafka

    @cached_property
    def decrypted(self) -> Envelope:
        """The unredacted envelope, for export, repair and dry runs. Raises if its encryption key is missing."""
        return self._session.codec.decrypt_envelope(self.stored)

    @cached_property
    def redacted(self) -> Envelope:
        """The envelope for display. If its encryption key is missing, only the unencrypted fields are present."""
        try:
            return self._session.display.redact_envelope(self.decrypted)
        except MissingKeyError:
            return self.stored


@dataclass(frozen=True)
class Page:
    entries: list[Entry]
    next_cursor: str | None  # the start of the next page, or None on the last page


def get_page(
    session: Session,
    query: Query,
    page_size: int = 50,
    cursor: str | None = None,
    time_limit_seconds: float | None = None,
) -> Page:
    """Return up to `page_size` entries after `cursor`.

    A search that exceeds `time_limit_seconds` returns the entries found so far, possibly none, and a cursor to resume.
    """
    deadline = None if time_limit_seconds is None else time.monotonic() + time_limit_seconds
    page_entries: list[Entry] = []
    last_sort_key = _parse_cursor(cursor)
    for sort_key, entry in _scan_entries(session, query, last_sort_key, page_size + 1):
        if entry and len(page_entries) == page_size:
            break
        last_sort_key = sort_key
        if entry:
            page_entries.append(entry)
        elif deadline and time.monotonic() > deadline:
            break
    else:
        return Page(page_entries, None)
    return Page(page_entries, ":".join(map(str, last_sort_key or ())))


def iterate_entries(session: Session, query: Query, first_chunk_size: int = 1000) -> Iterator[Entry]:
    """Yield all matching entries in bounded memory. `first_chunk_size` is the row count of the first SQL query."""
    return (entry for _, entry in _scan_entries(session, query, None, first_chunk_size) if entry)


def _parse_cursor(cursor: str | None) -> _SortKey | None:
    if not cursor:
        return None
    if not (match := _CURSOR_PATTERN.fullmatch(cursor)):
        raise UserError(f"{cursor!r:.100} is not a page's cursor. Start again from the first page.")
    return int(match[1]), int(match[2]), int(match[3]), match[4]


def _scan_entries(
    session: Session, query: Query, after: _SortKey | None, chunk_size: int
) -> Iterator[tuple[_SortKey, Entry | None]]:
    """Yield every row that passes the SQL filters, with its entry if that also matches the key and search text."""
    cache, search = session.get_cache(query.topic), Search(query.search) if query.search else None
    # Without encryption or a value decoder, searching the raw bytes avoids decoding most envelopes. The first row
    # of each chunk is always decoded, to detect encryption that the local configuration does not declare.
    prefilter = search if session.config.encryption == Encryption() and not session.display.decoder else None
    while True:
        with cache.connect() as db:
            rows, has_more = _fetch_chunk(db, query, after, chunk_size)
        for row_index, (after, data, is_outdated) in enumerate(rows):
            if prefilter and row_index and not prefilter.may_match_bytes(data):
                yield after, None
            else:
                entry = _read_entry(session, after[3], data, is_outdated)
                yield after, entry if _matches_entry(session, entry, query.selection.key, search) else None
        if not has_more:
            return
        chunk_size = min(4 * chunk_size, 5000)


def _read_entry(session: Session, record_id: str, data: bytes, is_outdated: bool) -> Entry:
    try:
        return Entry(session, data, is_outdated=is_outdated)
    except Undecodable as error:
        raise UserError(f"{record_id} cannot be read: {error}. A later release may have written it.") from None


def _matches_entry(session: Session, entry: Entry, key: bytes | None, search: Search | None) -> bool:
    """Raises an error if matching needs a missing encryption key, since skipping the entry could hide a match."""
    if key is not None and entry.decrypted.key != key:
        return False
    return search is None or search.matches_envelope(session.display.redact_envelope(entry.decrypted))


def _fetch_chunk(
    db: sqlite3.Connection, query: Query, after: _SortKey | None, chunk_size: int
) -> tuple[list[tuple[_SortKey, bytes, bool]], bool]:
    """Return up to `chunk_size` rows as (sort key, envelope, is_outdated), and whether more may follow."""
    if not has_current_schema(db):
        return [], False
    table = "archive" if query.archived else "dead"
    columns = ["failed_at", "part", "source_offset", "name"][not query.newest_first :]
    conditions, parameters = _build_conditions(db, query.selection)
    if after:
        placeholders = ", ".join("?" * len(columns))
        conditions.append(f"({', '.join(columns)}) {'<' if query.newest_first else '>'} ({placeholders})")
        parameters += after[-len(columns) :]
    index_hint = f"INDEXED BY {table}_by_{'time' if query.newest_first else 'source'}"
    sql = f"""
        SELECT failed_at, part, source_offset, name, envelope, outdated
        FROM {table} {"" if query.selection.ids else index_hint}
        WHERE {" AND ".join(conditions) or 1}
        ORDER BY {", ".join(f"{column} DESC" if query.newest_first else column for column in columns)} LIMIT ?
    """
    rows, size_bytes = [], 0
    with closing(db.execute(sql, [*parameters, chunk_size])) as cursor:
        for row in cursor:
            rows.append((row[:4], row[4], bool(row[5])))
            if (size_bytes := size_bytes + len(row[4])) > _CHUNK_BYTES:
                return rows, True
    return rows, len(rows) == chunk_size


def _build_conditions(db: sqlite3.Connection, selection: Selection) -> tuple[list[str], list[object]]:
    """Return SQL conditions and their parameters.

    A unary + stops SQLite from using that column for an index seek, so it always seeks to the start of the page.
    """
    parameter_by_condition: dict[str, object] = {
        "name IN (SELECT value FROM json_each(?))": None
        if selection.ids is None
        else json.dumps([name for record_id in selection.ids for name in (record_id, record_id + ORIGINAL_KEY_SUFFIX)]),
        "+part IN (SELECT value FROM json_each(?))": None
        if selection.partitions is None
        else str([*selection.partitions]),
        "+failed_at >= ?": selection.after,
        "+failed_at < ?": selection.before,
        "+key_hint = ?": None if selection.key is None else compute_key_hint(selection.key),
        "+outdated = ?": selection.outdated or None,
    }
    kind_selection = Selection(None, selection.fingerprint, selection.error_type, selection.reason, selection.release)
    if kind_selection != Selection():
        kinds = db.execute("SELECT id, fingerprint, error_type, reason, release FROM kinds")
        kind_ids = [
            kind[0] for kind in kinds if kind_selection.matches("", 0, Index(kind[1], kind[2], kind[3], kind[4], 0))
        ]
        parameter_by_condition["+kind IN (SELECT value FROM json_each(?))"] = str(kind_ids)
    active_conditions = {condition: value for condition, value in parameter_by_condition.items() if value is not None}
    return list(active_conditions), list(active_conditions.values())
