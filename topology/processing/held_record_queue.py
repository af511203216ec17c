"""The queue of the held records whose key is no longer blocked."""

from topology.formats.encryption import MissingKeyError
from topology.processing.record_queues import Delivery, RecordQueue
from topology.processing.retry_queue import MISSING_KEY_BACKOFF_MS
from topology.record import Record, create_record
from topology.stores.blocked_key_store import BlockedKeyStore
from topology.tasks.context import TaskContext
from topology.tasks.task_warnings import TaskWarnings


class HeldRecordQueue(RecordQueue):
    def __init__(self, context: TaskContext, blocked_keys: BlockedKeyStore, warnings: TaskWarnings) -> None:
        super().__init__(context.topic_names.source)
        self._task_id, self._source = context.task_id, context.source_partition
        self._blocked_keys, self._warnings = blocked_keys, warnings
        self.wake_at_ms = 0

    def has_queued(self, now_ms: int) -> bool:
        return bool(self._blocked_keys.runnable_digests) and now_ms >= self.wake_at_ms

    def _release_messages(self, message_count: int) -> None:
        """Held records are read from RocksDB, not fetched."""

    def pull(self, limit: int, now_ms: int) -> list[Record]:
        records: list[Record] = []
        while len(records) < limit and self.has_queued(now_ms):
            try:
                envelope = self._blocked_keys.take_runnable()
            except MissingKeyError as error:
                self._warnings.report("missing_key", f"Held records of {self._task_id} cannot run: {error}")
                self.wake_at_ms = now_ms + MISSING_KEY_BACKOFF_MS
                break
            if envelope is not None:
                records.append(record := create_record(envelope, self._source))
                self.deliveries[record] = Delivery(envelope.source.offset, envelope, was_held=True)
        self.in_progress.update(records)
        return records
