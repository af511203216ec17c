"""Buffers what one task writes to Kafka until the next transaction."""

from dataclasses import dataclass, field

from topology.formats.envelope import Headers
from topology.formats.status import Document
from topology.formats.status_view import encode_document
from topology.record import Send

UNASSIGNED_PARTITION = -1
_EXPANSION_SHIFT = 12  # zstd makes incompressible data longer by at most its size shifted right by this
_WRITE_OVERHEAD_BYTES = 200  # memory that a write takes beyond its value

# Topic, value, key, partition, headers, and the id of the record whose attempt fails if Kafka refuses the write.
type PendingWrite = tuple[str, bytes | None, bytes | None, int, Headers | None, str | None]


@dataclass(eq=False)
class CommitBatch:
    """One task's part of one transaction."""

    internal_writes: dict[str, list[PendingWrite]]  # by topic, each to one partition
    output_writes: list[PendingWrite]  # the handler's outputs
    size_bytes: int  # an estimate of its memory, in bytes
    group_offset: tuple[str, int, int]  # the topic, partition and offset to commit for the consumer group
    tracked_topics: tuple[str, ...] = ()  # the topics whose end offsets the task needs
    end_offsets: dict[str, int] = field(default_factory=dict)  # set by the commit: the offset after the last write


class RecordCollector:
    def __init__(self, partition: int, status_topic: str, end_offsets: dict[str, int]) -> None:
        """`end_offsets` has, for each topic whose end the task needs, an offset that no committed write exceeds."""
        self._partition, self._status_topic = partition, status_topic
        self.end_offsets = end_offsets
        self.size_bytes = 0
        self._writes: dict[str, list[PendingWrite]] = {}
        self._sends: list[PendingWrite] = []
        self._committing: CommitBatch | None = None

    def write(
        self, topic: str, key: bytes | None, value: bytes | None, headers: Headers | None, record_id: str | None = None
    ) -> None:
        """Writes to the task's own partition of `topic`."""
        if (writes := self._writes.get(topic)) is None:
            writes = self._writes[topic] = []
        writes.append((topic, value, key, self._partition, headers, record_id))
        self.size_bytes += _WRITE_OVERHEAD_BYTES + len(value or b"")

    def write_changelog(self, topic: str, rows: dict[bytes, bytes | None]) -> None:
        partition = self._partition
        self._writes[topic] = [(topic, value, key, partition, None, None) for key, value in rows.items()]

    def add_sends(self, sends: list[Send], record_id: str) -> None:
        for topic, value, key, headers in sends:
            self._sends.append((topic, value, key, UNASSIGNED_PARTITION, headers, record_id))
            self.size_bytes += _WRITE_OVERHEAD_BYTES + len(value or b"")

    def publish_document(self, document: Document) -> None:
        self._write_status(document.key(), encode_document(document))

    def delete_document(self, key: str) -> None:
        self._write_status(key, None)

    def _write_status(self, key: str, value: bytes | None) -> None:
        topic = self._status_topic
        self._writes.setdefault(topic, []).append((topic, value, key.encode(), 0, None, None))
        self.size_bytes += _WRITE_OVERHEAD_BYTES + len(value or b"")

    def has_uncommitted_writes(self, topic: str) -> bool:
        return topic in self._writes or (self._committing is not None and topic in self._committing.internal_writes)

    def prepare_commit(self, input_topic: str, input_offset: int) -> CommitBatch:
        group_offset = input_topic, self._partition, input_offset
        self._committing = CommitBatch(
            self._writes, self._sends, self.size_bytes, group_offset, tuple(self.end_offsets)
        )
        self._writes, self._sends, self.size_bytes = {}, [], 0
        return self._committing

    def post_commit(self) -> None:
        if self._committing:
            self.end_offsets |= self._committing.end_offsets
        self._committing = None


def estimate_wire_bytes(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    """An upper bound, in bytes, of what Kafka counts against max.message.bytes for a batch of this one record."""
    size_bytes = len(key or b"") + len(value or b"")
    for name, header_value in headers:
        size_bytes += 10 + len(name.encode()) + len(header_value or b"")
    return size_bytes + 128 + (size_bytes >> _EXPANSION_SHIFT)  # with the batch's and the record's own fields


def get_max_value_bytes(limit_bytes: int, overhead_bytes: int) -> int:
    """The size of the longest value within `limit_bytes`, if the rest of its message takes `overhead_bytes`."""
    return limit_bytes - overhead_bytes - (limit_bytes >> _EXPANSION_SHIFT)
