"""A local copy of one partition of the dead-letter topic or the archive, in the order of source offsets."""

import secrets
from collections.abc import Iterator

from confluent_kafka import Message
from msgspec import Struct

from topology.formats.envelope import Headers
from topology.formats.index import Index, read_index
from topology.kafka.clients import read_headers_or_none
from topology.state.rocksdb import RocksDBStore
from topology.state.rows import create_row_decoder, encode_value
from topology.state.state_manager import OffsetCheckpoint

_ROW_PREFIX = b"rows/"

type Row = tuple[bytes, bytes | None]


class EnvelopeEntry(Struct, array_like=True, gc=False):
    index: Index
    envelope: bytes  # empty for a tombstone


_decode_entry = create_row_decoder(EnvelopeEntry).decode


def get_sort_key(key: bytes) -> bytes:
    """Return the source offset in 8 bytes, followed by `key`: a record id or archive key, or else ValueError."""
    try:
        return int(key.split(b":", 3)[2]).to_bytes(8) + key
    except IndexError, OverflowError:
        raise ValueError(key) from None


def encode_row(key: bytes, entry: EnvelopeEntry) -> Row:
    """Raises ValueError, like `get_sort_key`."""
    return get_sort_key(key), encode_value(entry) if entry.envelope else None


class EnvelopeStore:
    """It is filled by consuming the topic, so a large store delays only the operations that read it."""

    def __init__(self, store: RocksDBStore, prefix: bytes, checkpoint: OffsetCheckpoint) -> None:
        self._store, self._prefix, self._checkpoint = store, prefix, checkpoint
        self._row_prefix = prefix + _ROW_PREFIX
        self.position = checkpoint.next_offset
        self._pending_changes: dict[bytes, tuple[int, EnvelopeEntry | None]] = {}  # writes not yet consumed back
        self.change_number = secrets.randbits(60)  # of the latest change; it increases by one for each
        self._index_cache: dict[bytes, Index] = {}

    def record_change(self, key: bytes, entry: EnvelopeEntry | None) -> int:
        """Make a change visible to reads at once. Return its number for the index header of its message."""
        self.change_number += 1
        self._pending_changes[key] = self.change_number, entry
        self._index_cache.pop(key, None)
        return self.change_number

    def cache_index(self, key: bytes, index: Index) -> None:
        """Cache `index`, so that `get_index` needs no disk read until the entry changes."""
        self._index_cache[key] = index

    def get_index(self, key: bytes) -> Index | None:
        return self._index_cache.get(key) or (entry.index if (entry := self.get(key)) else None)

    def get(self, key: bytes) -> EnvelopeEntry | None:
        if key in self._pending_changes:
            return self._pending_changes[key][1]
        try:
            encoded = self._store.get(self._row_prefix + get_sort_key(key))
        except ValueError:
            return None
        return None if encoded is None else _decode_entry(encoded)

    def scan(self, after: bytes = b"") -> Iterator[tuple[bytes, bytes, EnvelopeEntry | None]]:
        """Yield sort key, key and entry of the stored rows. The entry is None if its deletion is pending."""
        pending_changes = self._pending_changes
        for sort_key, encoded in self._store.scan(self._row_prefix, after):
            key = sort_key[8:]
            yield sort_key, key, pending_changes[key][1] if key in pending_changes else _decode_entry(encoded)

    def scan_entries(self, after: bytes) -> Iterator[tuple[bytes, EnvelopeEntry | None]]:
        return ((sort_key, entry) for sort_key, _, entry in self.scan(after))

    def has_offset(self, offset: int) -> bool:
        """Return true if a stored entry, under any id, has the source offset `offset`."""
        return next(self._store.scan(self._row_prefix + offset.to_bytes(8)), None) is not None

    def put(self, key: bytes, entry: EnvelopeEntry) -> None:
        """Write an entry directly. Only for a store that is not backed by a topic."""
        self._store.write(self._row_prefix, [encode_row(key, entry)])

    def scan_with_pending(self) -> Iterator[tuple[bytes, EnvelopeEntry]]:
        yield from ((key, entry) for _, key, entry in self.scan() if entry and key not in self._pending_changes)
        yield from ((key, entry) for key, (_, entry) in self._pending_changes.items() if entry)

    def apply_messages(self, messages: list[Message]) -> Iterator[tuple[Message, Headers | None]]:
        """Store `messages`. Yield, in order, each that has no index header (with None) or has additional headers."""
        rows: list[Row] = []
        for message in messages:
            key, value, headers = message.key() or b"", message.value(), read_headers_or_none(message)
            try:
                if index := read_index(headers, value):
                    rows.append(encode_row(key, EnvelopeEntry(index, value or b"")))
                    if key in self._pending_changes and self._pending_changes[key][0] == index.change_number:
                        del self._pending_changes[key]
            except ValueError:
                index = None
            if index is None or (headers and len(headers) > 1):
                self._store.write(self._row_prefix, rows)
                rows = []
                yield message, None if index is None else headers
        self._store.write(self._row_prefix, rows)

    def apply_committed_rows(self, rows: list[Row], change_number: int, end_offset: int) -> None:
        """Store the committed `rows` up to `change_number`, which are all from `position` to `end_offset`."""
        self._store.write(self._row_prefix, rows)
        self._pending_changes = {
            key: change for key, change in self._pending_changes.items() if change[0] > change_number
        }
        self.position = end_offset

    def remove(self, key: bytes) -> None:
        self._index_cache.pop(key, None)
        if self.get(key):
            self._store.write(self._row_prefix, [(get_sort_key(key), None)])

    def save_checkpoint(self, now_ms: int) -> None:
        """Record that the store contains the topic up to `position`."""
        self._checkpoint.next_offset, self._checkpoint.updated_at_ms = self.position, now_ms
        self._store.write(self._prefix, [self._checkpoint.to_row()])

    def compact_files(self) -> None:
        self._store.compact_prefix(self._prefix)

    def delete_all(self) -> None:
        self._store.delete_prefix(self._prefix)
