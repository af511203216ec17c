"""The queue of one retry tier. It releases each record when that is due."""

from collections import deque

from confluent_kafka import Message

from topology.errors import Undecodable
from topology.formats.codec import Codec
from topology.formats.encryption import MissingKeyError
from topology.formats.offsets import OffsetProgress
from topology.kafka.clients import read_headers_or_none
from topology.kafka.fetcher import FetchedBatch
from topology.processing.record_queues import Delivery, PartitionQueue
from topology.record import Record, create_record
from topology.stores.envelope_encoder import check_envelope_source
from topology.stores.retry_store import WAKE_HEADER
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext, TaskControl
from topology.utils.durations import SECOND_MS
from topology.utils.histogram import Histogram

_MAX_QUICK_DELAY_MS = 60 * SECOND_MS  # a quick retry that is handed over waits in the tier of delay 0
MISSING_KEY_BACKOFF_MS = 60 * SECOND_MS


class RetryQueue(PartitionQueue):
    def __init__(
        self,
        context: TaskContext,
        task: TaskControl,
        delay_ms: int,
        progress: OffsetProgress,
        stores: TaskStores,
        codec: Codec,
        lateness_seconds: Histogram,
    ) -> None:
        super().__init__(context.topic_names.get_tier_topic(delay_ms), progress)
        self.delay_ms = delay_ms
        self._context, self._source, self._task, self._codec = context, context.source_partition, task, codec
        self._retries, self._counts, self._ingestor = stores.retries, stores.counts, stores.ingestor
        self._warnings, self._lateness_seconds = stores.warnings, lateness_seconds
        self._messages: deque[tuple[int, Message]] = deque()  # each with the time at which it leaves the tier

    def receive(self, batch: FetchedBatch, now_ms: int) -> None:
        # Another producer's header may have any time, and must not block the tier for longer than its delay.
        latest_ms = now_ms + max(self.delay_ms, _MAX_QUICK_DELAY_MS)
        for message in self._accept_batch(batch):
            header = dict(read_headers_or_none(message) or ()).get(WAKE_HEADER) or b""
            wake_at_ms = min(int(header), latest_ms) if header.isdigit() and len(header) < 19 else 0
            self._messages.append((wake_at_ms, message))

    @property
    def wake_at_ms(self) -> int | None:
        return self._messages[0][0] if self._messages else None

    def has_queued(self, now_ms: int) -> bool:
        return bool(self._messages) and self._messages[0][0] <= now_ms

    def get_first_queued_offset(self) -> int | None:
        return self._messages[0][1].offset() if self._messages else None

    def pull(self, limit: int, now_ms: int) -> list[Record]:
        records = []
        for _ in range(limit):
            if not self.has_queued(now_ms):
                break
            _, message = self._messages.popleft()
            try:
                record = self._create_record(message, now_ms)
            except MissingKeyError as error:  # the message stays queued, for a worker that has the key
                self._warnings.report("missing_key", f"{self.topic} is blocked: {error}")
                self._messages.appendleft((now_ms + MISSING_KEY_BACKOFF_MS, message))
                break
            if record is None:
                self._release_messages(1)
                self._task.request_commit()
            else:
                records.append(record)
        self.in_progress.update(records)
        return records

    def _create_record(self, message: Message, now_ms: int) -> Record | None:
        """Returns None if the message is finished without an attempt."""
        try:
            envelope = self._codec.decode(message.value())
            check_envelope_source(envelope, self._context)
        except Undecodable as error:
            self._ingestor.ingest_malformed_record(message, self.topic, error)
            return None
        row = self._retries.get_row(envelope.id)
        if row is None and self._retries.consume_erasure(envelope):
            return None
        if row is None:
            envelope.job = None  # the changelog was lost, so no job waits for this replay
        elif (row.run, row.attempts) != (envelope.run, envelope.attempts):
            return None  # superseded, and counted as such by the run that took over its row
        delivery = Delivery(message.offset() or 0, envelope, has_retry_row=row is not None)
        if envelope.due_at is None or envelope.due_at <= now_ms:
            self._lateness_seconds.observe((now_ms - (envelope.due_at or now_ms)) / SECOND_MS)
        elif self._retries.move_to_next_tier(envelope, row, envelope.due_at, now_ms):
            if row is None:
                self._counts.count_first_retry()
            return None
        else:
            delivery.error = Undecodable("the record is too large for its next tier")
        self.deliveries[record := create_record(envelope, self._source)] = delivery
        return record
