"""The base classes of the queues from which a task takes records for its handler."""

from abc import ABC, abstractmethod
from collections import deque

from confluent_kafka import Message
from msgspec import Struct

from topology.formats.envelope import Envelope
from topology.formats.offsets import OffsetProgress
from topology.kafka.fetcher import FetchedBatch, Subscription
from topology.record import Record

MIN_BATCH_SIZE, MAX_BATCH_SIZE = 64, 4096


class Delivery(Struct, gc=False):
    """What the task knows about a record in progress. A source record has one only after a failure, or as a replay."""

    offset: int  # in the topic of its queue
    envelope: Envelope | None = None
    has_retry_row: bool = False
    was_held: bool = False
    is_admitted: bool = False  # until then, an erase can still withdraw a replay
    is_partial_envelope: bool = False  # the envelope of a replay has only its identity, until an attempt fails
    error: BaseException | None = None  # the record must fail with this, without a call of the handler


class RecordQueue(ABC):
    """A record is queued, then in progress from `pull` on, and finished once its outcome is in the stores."""

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.subscription: Subscription | None = None  # only a PartitionQueue has one
        self.in_progress: set[Record] = set()
        self.deliveries: dict[Record, Delivery] = {}  # for some of the records in progress
        self.ready: deque[Record] = deque()  # in progress, and to run before any other is pulled
        self.bisected_batches: deque[list[Record]] = deque()  # in progress: the halves of a batch that raised
        self.batch_size = MIN_BATCH_SIZE  # the number of records that fill one time slice
        self.suspect_count = 0  # the number of next records that may include one that crashed the process
        self.needs_admission = True  # false if the last `pull` gave only ordinary source records

    @abstractmethod
    def pull(self, limit: int, now_ms: int) -> list[Record]:
        """Takes up to `limit` records that may run now. It may give fewer, or none, though more are queued."""

    @abstractmethod
    def has_queued(self, now_ms: int) -> bool:
        """Whether `pull` has anything to take."""

    def is_drained(self, now_ms: int) -> bool:
        return not self.in_progress and not self.has_queued(now_ms)

    def get_running_ids(self) -> set[str]:
        """The ids of the records in progress, except for the replays that have yet to pass `Admission`."""
        return {
            record.id
            for record in self.in_progress
            if not (delivery := self.deliveries.get(record))
            or delivery.is_admitted
            or not (delivery.envelope and delivery.envelope.job)
        }

    def finish(self, records: list[Record]) -> None:
        self.in_progress.difference_update(records)
        if deliveries := self.deliveries:
            for record in filter(deliveries.__contains__, records):
                del deliveries[record]
        self._release_messages(len(records))

    @abstractmethod
    def _release_messages(self, message_count: int) -> None:
        """Lets the fetcher deliver more, in proportion to the messages that are finished."""


class PartitionQueue(RecordQueue):
    """A queue that is filled from a Kafka partition. It limits the fetcher to what it has not finished."""

    def __init__(self, topic: str, restored_progress: OffsetProgress) -> None:
        super().__init__(topic)
        self._restored_progress = restored_progress
        self.fetch_offset = restored_progress.position
        self._has_reached_end = False
        self._unfinished_count = self._unfinished_bytes = 0

    @abstractmethod
    def get_first_queued_offset(self) -> int | None: ...

    def get_progress(self) -> OffsetProgress:
        first_offset, deliveries = self.get_first_queued_offset(), self.deliveries
        offsets = (deliveries[record].offset if record in deliveries else record.offset for record in self.in_progress)
        return self._restored_progress.advance(self.fetch_offset if first_offset is None else first_offset, offsets)

    def is_drained(self, now_ms: int) -> bool:
        return (self._has_reached_end or self._unfinished_count > 0) and super().is_drained(now_ms)

    def set_stalled(self, is_stalled: bool) -> None:
        """The fetcher does not wait for a stalled queue to drain, but pauses its partition at once."""
        if self.subscription:
            self.subscription.is_stalled = is_stalled

    def _accept_batch(self, batch: FetchedBatch) -> list[Message]:
        """Returns the messages of `batch` that no earlier instance of the task has finished."""
        messages, restored = batch.messages, self._restored_progress
        if self.fetch_offset < restored.end_offset:
            messages = [message for message in messages if not restored.is_finished(message.offset() or 0)]
        self.fetch_offset = batch.next_offset
        self._has_reached_end |= batch.is_at_end
        self._unfinished_count += len(messages)
        self._unfinished_bytes += batch.size_bytes
        self._release_messages(0)
        return messages

    def _add_memory_usage(self, size_bytes: int) -> None:
        """Counts memory that the fetcher could not measure."""
        self._unfinished_bytes += size_bytes
        if self.subscription:
            self.subscription.release(-size_bytes)

    def _release_messages(self, message_count: int) -> None:
        size_bytes = self._unfinished_bytes
        if message_count < self._unfinished_count:
            size_bytes = size_bytes * message_count // self._unfinished_count
        self._unfinished_count -= message_count
        self._unfinished_bytes -= size_bytes
        if self.subscription and size_bytes:
            self.subscription.release(size_bytes)
