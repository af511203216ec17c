"""A task's state stores. They share one write buffer, which reaches RocksDB only after Kafka has committed it."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from msgspec import Struct, field

from topology.state.rocksdb import RocksDBStore
from topology.state.rows import METADATA_KEY, TaskMetadata, create_row_decoder, encode_value
from topology.utils.injection import reach_injection_point

_CHECKPOINT_KEY = b"~"  # sorts after every row, and is never written to the changelog


class OffsetCheckpoint(Struct):
    """How much of a compacted topic RocksDB holds."""

    topic_id_hash: str = field(name="tag")
    next_offset: int = field(name="position", default=0)
    updated_at_ms: int = field(name="at", default=0)  # when it was last known to be up to date

    @classmethod
    def load(cls, database: RocksDBStore, prefix: bytes) -> OffsetCheckpoint | None:
        data = database.get(prefix + _CHECKPOINT_KEY)
        return None if data is None else _decode_checkpoint(data)

    def to_row(self) -> tuple[bytes, bytes]:
        return _CHECKPOINT_KEY, encode_value(self)


_decode_checkpoint = create_row_decoder(OffsetCheckpoint).decode


def get_task_prefix(topic: str, partition: int) -> bytes:
    return f"{topic}/{partition}/".encode()


class CommitParticipant(Protocol):
    """State that is cached outside the write buffer. Participants must not depend on each other's order."""

    def prepare_commit(self) -> None:
        """Writes the cached changes to a store, the task's metadata or its record collector."""

    def post_commit(self) -> None:
        """Kafka has committed all that was written up to the last `prepare_commit`."""


class StateManager:
    def __init__(self, database: RocksDBStore, prefix: bytes, checkpoint: OffsetCheckpoint) -> None:
        self._database, self._prefix, self._checkpoint = database, prefix, checkpoint
        self.write_buffer: dict[bytes, bytes | None] = {}  # None deletes a row
        self._committing: dict[bytes, bytes | None] = {}  # the buffer of the transaction in flight
        self._participants: list[CommitParticipant] = []
        stored_metadata = self.read(METADATA_KEY)
        self.is_new = stored_metadata is None
        self.metadata = create_row_decoder(TaskMetadata).decode(stored_metadata) if stored_metadata else TaskMetadata()

    def open_store[V](self, name: bytes, value_type: type[V]) -> KeyValueStore[V]:
        """`name` is the prefix of the store's keys. Values are MessagePack, except that `bytes` are stored as is."""
        if value_type is bytes:
            return KeyValueStore(self, name, bytes, bytes)
        return KeyValueStore(self, name, encode_value, create_row_decoder(value_type).decode)

    def register[P: CommitParticipant](self, participant: P) -> P:
        self._participants.append(participant)
        return participant

    def read(self, key: bytes) -> bytes | None:
        if key in self.write_buffer:
            return self.write_buffer[key]
        if key in self._committing:
            return self._committing[key]
        return self._database.get(self._prefix + key)

    def scan_committed(self, prefix: bytes, after: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self._database.scan(self._prefix + prefix, after)

    def prepare_commit(self) -> dict[bytes, bytes | None]:
        """Returns the rows for the changelog. The previous commit must have ended."""
        for participant in self._participants:
            participant.prepare_commit()
        self.write_buffer[METADATA_KEY] = encode_value(self.metadata)
        self._committing, self.write_buffer = self.write_buffer, {}
        return self._committing

    def post_commit(self, changelog_end_offset: int, now_ms: int) -> None:
        reach_injection_point("before_store_write")
        self._checkpoint.next_offset, self._checkpoint.updated_at_ms = changelog_end_offset, now_ms
        self._database.write(self._prefix, [*self._committing.items(), self._checkpoint.to_row()])
        self._committing = {}
        for participant in self._participants:
            participant.post_commit()


class KeyValueStore[V]:
    """`get` sees uncommitted writes, and `scan` does not."""

    def __init__(
        self, manager: StateManager, name: bytes, encode: Callable[[Any], bytes], decode: Callable[[bytes], Any]
    ) -> None:
        self._manager, self._name, self._encode = manager, name, encode
        self._decode: Callable[[bytes], V] = decode

    def get(self, key: bytes) -> V | None:
        data = self._manager.read(self._name + key)
        return None if data is None else self._decode(data)

    def put(self, key: bytes, value: V | None) -> None:
        """A `value` of None deletes the row."""
        self._manager.write_buffer[self._name + key] = None if value is None else self._encode(value)

    def scan(self, after: bytes = b"", *, prefix: bytes = b"") -> Iterator[tuple[bytes, V]]:
        """The rows whose keys start with `prefix`, in order. `after` and the keys that it yields omit `prefix`."""
        decode = self._decode
        return ((key, decode(data)) for key, data in self._manager.scan_committed(self._name + prefix, after))
