"""A local SQLite copy of the dead-letter topic and archive of one source topic, readable only by the user.

Rows are built from the index headers without decoding envelopes. Envelopes are stored as Kafka has them, so encrypted
ones stay encrypted. Any number of threads and processes can share the file, and deleting it loses no data.
"""

import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from hashlib import blake2b
from pathlib import Path

from confluent_kafka import Message

from topology.config.topic_names import TopicNames
from topology.errors import UserError
from topology.formats.envelope import parse_id
from topology.formats.index import ERASED_HEADER, Index, read_index
from topology.kafka.admin import REQUEST_TIMEOUT_SECONDS, ClusterAdmin, PartitionId, TopicInfo
from topology.kafka.clients import now_ms, read_headers_or_none
from topology.kafka.range_reader import RangeReader

type ProgressCallback = Callable[[int, int], None]  # (done_count, total_count)

_SCHEMA_VERSION = 2  # the file's user_version
_COMMIT_INTERVAL_BYTES = 16 << 20

# Both indexes cover every filter column, so a filtered page reads only the envelopes that it returns.
_ENTRY_TABLE_SCHEMA = """
CREATE TABLE {0} (name TEXT PRIMARY KEY, part INT, source_offset INT, kind INT, failed_at INT, key_hint INT,
                  outdated INT, log_offset INT, envelope BLOB);
CREATE INDEX {0}_by_source ON {0} (part, source_offset, name, kind, failed_at, key_hint, outdated);
CREATE INDEX {0}_by_time ON {0} (failed_at, part, source_offset, name, kind, key_hint, outdated);
"""
_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (tags TEXT, synced_at INT, erased INT);
CREATE TABLE positions (topic TEXT, part INT, start INT, position INT, PRIMARY KEY (topic, part));
CREATE TABLE kinds (id INTEGER PRIMARY KEY, fingerprint TEXT, error_type TEXT, reason TEXT, release TEXT,
                    UNIQUE (fingerprint, error_type, reason, release));
{_ENTRY_TABLE_SCHEMA.format("dead")}{_ENTRY_TABLE_SCHEMA.format("archive")}
INSERT INTO meta VALUES ('', 0, 0);
PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""


def has_current_schema(db: sqlite3.Connection) -> bool:
    return bool(db.execute("PRAGMA user_version").fetchone()[0] == _SCHEMA_VERSION)


def _recreate_schema(db: sqlite3.Connection) -> None:
    """Drops the tables of any other schema version. VACUUM removes their payloads from the file's free pages."""
    tables = db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
    drops = "".join(f'DROP TABLE "{name}";' for (name,) in tables)
    db.executescript(f"PRAGMA page_size = 16384; BEGIN; {drops} COMMIT; VACUUM; {_SCHEMA}")


class DeadLetterCache:
    def __init__(self, cluster: ClusterAdmin, topic_names: TopicNames) -> None:
        self.is_loaded = False  # whether this session has completed a sync
        self.progress: tuple[int, int] | None = None  # (done_count, total_count) in offsets, during a sync
        self._cluster = cluster
        self._table_by_topic = {topic_names.dlq: "dead", topic_names.archive: "archive"}
        self._topic_names = topic_names
        self._reader = RangeReader(cluster.clients)

    @cached_property
    def path(self) -> Path:
        cluster_id = self._cluster.admin.list_topics(self._topic_names.dlq, timeout=REQUEST_TIMEOUT_SECONDS).cluster_id
        # The digest is the same for every schema version, so an upgrade leaves no old file with erased payloads.
        digest = blake2b(f"1 {cluster_id} {self._topic_names.dlq}".encode(), digest_size=8).hexdigest()
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cache_directory / "faust-dlq" / f"{self._topic_names.source[:100]}-{digest}.sqlite"

    def close(self) -> None:
        self._reader.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            raise UserError(
                f"The cache {self.path} cannot be used: {getattr(error, 'strerror', error)}. "
                "It is only a copy: delete it, "
                "or set XDG_CACHE_HOME to a directory that you own and that has free space."
            ) from None

    @contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        """Open a connection for one thread. Close it promptly: an unfinished query blocks every writer."""
        with self._translate_errors():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.parent.chmod(0o700)
            if not self.path.exists():
                self.path.touch(0o600)
            # The default rollback journal is deleted at each commit, whereas a WAL would retain erased pages.
            with closing(sqlite3.connect(self.path, timeout=120)) as db:
                yield db

    def sync(self, on_progress: ProgressCallback | None = None) -> None:
        """Load new records. One thread or process loads at a time, and an interrupted load resumes where it stopped."""
        with self.connect() as db, open(os.open(self.path.with_suffix(".lock"), os.O_CREAT, 0o600)) as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            db.execute("PRAGMA synchronous = NORMAL")
            if not has_current_schema(db):
                _recreate_schema(db)
            started_at_ms, topic_infos = now_ms(), self._cluster.describe_topics(self._table_by_topic)
            partition_ids = [
                (name, partition) for name, info in topic_infos.items() for partition in range(info.partition_count)
            ]
            end_offsets = self._cluster.get_end_offsets(partition_ids, stable=True)
            self._clear_if_stale(db, topic_infos, started_at_ms)
            positions = self._delete_expired_rows(db, self._cluster.get_start_offsets(partition_ids))
            try:
                self._load_messages(db, positions, end_offsets, on_progress)
            finally:
                self.progress = None
            with db:  # update at most once a second, so that a sync with no new records rarely writes
                db.execute("UPDATE meta SET synced_at = ?1 WHERE synced_at < ?1 - 1000", [started_at_ms])
            if db.execute("SELECT erased FROM meta").fetchone()[0]:
                db.execute("VACUUM")  # deleted rows remain in free pages until the file is rewritten
                with db:
                    db.execute("UPDATE meta SET erased = 0")
        self.is_loaded = True

    def _clear_if_stale(self, db: sqlite3.Connection, topic_infos: dict[str, TopicInfo], started_at_ms: int) -> None:
        """Clear the cache if a topic was re-created, or if compaction may have removed unread tombstones."""
        topic_id_hashes = " ".join(topic_infos[name].topic_id_hash for name in sorted(topic_infos))
        old_topic_id_hashes, last_synced_at_ms = db.execute("SELECT tags, synced_at FROM meta").fetchone()
        if topic_id_hashes != old_topic_id_hashes or any(
            info.may_have_removed_tombstones(started_at_ms - last_synced_at_ms) for info in topic_infos.values()
        ):
            with db:
                for table in ("dead", "archive", "kinds", "positions"):
                    db.execute(f"DELETE FROM {table}")
                db.execute(
                    "UPDATE meta SET tags = ?, synced_at = ?, erased = ?",
                    [topic_id_hashes, started_at_ms, bool(old_topic_id_hashes)],
                )

    def _delete_expired_rows(
        self, db: sqlite3.Connection, start_offsets: dict[PartitionId, int]
    ) -> dict[PartitionId, int]:
        """Delete rows below `start_offsets`, since retention writes no tombstones. Return the next offsets to read."""
        stored_offsets = {
            (topic, partition): offsets for topic, partition, *offsets in db.execute("SELECT * FROM positions")
        }
        positions = {}
        with db:
            for partition_id, start_offset in start_offsets.items():
                old_start_offset, position = stored_offsets.get(partition_id, (None, 0))
                positions[partition_id] = max(position, start_offset)
                if start_offset != old_start_offset:
                    db.execute(
                        "REPLACE INTO positions VALUES (?, ?, ?, ?)",
                        [*partition_id, start_offset, positions[partition_id]],
                    )
                if start_offset != old_start_offset and position:
                    table = self._table_by_topic[partition_id[0]]
                    db.execute(
                        f"DELETE FROM {table} WHERE part = ? AND log_offset < ?", [partition_id[1], start_offset]
                    )
        return positions

    def _load_messages(
        self,
        db: sqlite3.Connection,
        positions: dict[PartitionId, int],
        end_offsets: dict[PartitionId, int],
        on_progress: ProgressCallback | None,
    ) -> None:
        def count_remaining() -> int:
            return sum(max(0, end_offset - positions[partition_id]) for partition_id, end_offset in end_offsets.items())

        total_count, pending_bytes, kinds = count_remaining(), 0, _KindTable(db)
        pending_messages: list[Message] = []
        with closing(self._reader.read_batches(positions, end_offsets)) as batches:
            for batch in batches:
                pending_messages += batch
                pending_bytes += sum(map(len, batch)) + 200 * len(batch)
                if pending_bytes > _COMMIT_INTERVAL_BYTES or not count_remaining():
                    with db:
                        self._apply_messages(db, kinds, pending_messages)
                        position_rows = [(position, *partition_id) for partition_id, position in positions.items()]
                        db.executemany("UPDATE positions SET position = ? WHERE topic = ? AND part = ?", position_rows)
                    pending_messages, pending_bytes = [], 0
                self.progress = (total_count - count_remaining(), total_count)
                if on_progress:
                    on_progress(*self.progress)

    def _apply_messages(self, db: sqlite3.Connection, kinds: _KindTable, messages: list[Message]) -> None:
        rows_by_topic: dict[str, dict[tuple[str, int | None], tuple[object, ...] | None]] = {
            topic: {} for topic in self._table_by_topic
        }
        has_erasure = False
        for message in messages:
            record_id, partition = (message.key() or b"").decode(errors="replace"), message.partition()
            value, headers, changes = (
                message.value(),
                read_headers_or_none(message),
                rows_by_topic[message.topic() or ""],
            )
            try:
                source_offset = parse_id(record_id)[2]
            except (
                ValueError
            ):  # not a record id, such as the key of the tombstone that a worker writes to roll a segment
                continue
            if value is None:
                changes[record_id, partition] = None
                has_erasure = has_erasure or any(header == ERASED_HEADER for header, _ in headers or ())
            elif index := read_index(
                headers, value
            ):  # a record without a valid index has yet to be ingested by its task
                filters = (kinds.get_id(index), index.last_failed_at, index.key_hint, index.is_outdated)
                changes[record_id, partition] = (record_id, partition, source_offset, *filters, message.offset(), value)
                has_erasure = has_erasure or index.closed == "erase"
        for topic, table in self._table_by_topic.items():
            deleted_keys = [key for key, row in rows_by_topic[topic].items() if row is None]
            db.executemany(f"DELETE FROM {table} WHERE name = ? AND part = ?", deleted_keys)
            written_rows = filter(None, rows_by_topic[topic].values())
            db.executemany(f"REPLACE INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", written_rows)
        if has_erasure:
            db.execute("UPDATE meta SET erased = 1")


class _KindTable:
    """Assigns an integer id to each (fingerprint, error_type, reason, release), which keeps the indexes small."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._ids: dict[tuple[str, ...], int] = {}

    def get_id(self, index: Index) -> int:
        kind = (index.fingerprint, index.error_type, index.reason, index.release)
        if kind not in self._ids:
            upsert_sql = "INSERT INTO kinds VALUES (NULL, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET id = id RETURNING id"
            self._ids[kind] = self._db.execute(upsert_sql, kind).fetchall()[0][0]
        return self._ids[kind]
