"""Selects the queue, and the records of it, that a task's handler runs next."""

from collections import deque
from dataclasses import dataclass

from topology.config.topic_settings import TopicSettings
from topology.processing.admission import Admission
from topology.processing.circuit_breaker import CircuitBreaker
from topology.processing.crash_isolation import ISOLATED_LIMIT, NORMAL_LIMIT, CrashIsolation
from topology.processing.held_record_queue import HeldRecordQueue
from topology.processing.key_locks import KeyLocks
from topology.processing.quick_retries import QuickRetries
from topology.processing.record_queues import MAX_BATCH_SIZE, MIN_BATCH_SIZE, RecordQueue
from topology.processing.retry_queue import RetryQueue
from topology.processing.source_queue import SourceQueue
from topology.record import Record
from topology.state.rows import KeyTracking

_MAX_WAITING_RECORDS = 4096  # in progress, and waiting for their key, a quick retry or a probe
_KEY_LOCK_BATCH_SIZE = 32  # records that are pulled, and their keys locked, at a time
_MAX_SCANNED_RECORDS = 256  # beyond the size of a batch, when none of them may run
_CRASHED_ERROR_TYPE = "topology.Crashed"


@dataclass(slots=True)
class WorkBatch:
    """See `Work` for the meaning of the fields."""

    queue: RecordQueue
    records: list[Record]
    is_isolated: bool = False
    has_follow_up: bool = False

    def adapt_batch_size(self, records_per_slice: int) -> None:
        queue = self.queue
        queue.batch_size = max(MIN_BATCH_SIZE, min(records_per_slice, 4 * queue.batch_size, MAX_BATCH_SIZE))


class PartitionGroup:
    def __init__(
        self,
        settings: TopicSettings,
        source: SourceQueue,
        tiers: list[RetryQueue],
        held_records: HeldRecordQueue,
        admission: Admission,
        key_locks: KeyLocks | None,
        quick_retries: QuickRetries,
        breaker: CircuitBreaker | None,
        crash_isolation: CrashIsolation,
        key_tracking: KeyTracking,
    ) -> None:
        self._source, self._tiers, self._held_records = source, tiers, held_records
        self._admission, self._key_locks, self._quick_retries = admission, key_locks, quick_retries
        self._breaker, self._crash_isolation, self._key_tracking = breaker, crash_isolation, key_tracking
        self._other_queues: deque[RecordQueue] = deque([*tiers, held_records])
        self._is_source_next = False
        self._fixed_batch_size = settings.batch or (1 if settings.concurrency > 1 else 0)

    def take_batch(self, now_ms: int, *, is_source_enabled: bool) -> WorkBatch | None:
        """Returns None if nothing can run until the task is woken, or until `get_wake_time`."""
        isolation, breaker = self._crash_isolation, self._breaker
        if self._quick_retries.heap:
            self._quick_retries.requeue_due(now_ms)
        if isolation.limit != NORMAL_LIMIT:
            isolation.reset_limit_if_past_suspects(now_ms)
        allowed_count = isolation.limit - isolation.uncommitted_count
        if breaker and breaker.is_open:
            breaker.start_due_probe(now_ms, lambda: self._select_queue(now_ms, True) is not None)
            if breaker.is_open:
                allowed_count = min(allowed_count, breaker.remaining_probe_count)
        queue = self._select_queue(now_ms, is_source_enabled) if allowed_count > 0 else None
        if queue is None:
            isolation.forget_missing_records(now_ms)
            return None
        if queue.bisected_batches:
            batch = WorkBatch(queue, queue.bisected_batches.popleft())
        else:
            may_pull = is_source_enabled or queue is not self._source or self._source.has_gaps()
            limit = min(allowed_count, self._fixed_batch_size or queue.batch_size)
            batch = self._collect_batch(queue, limit, now_ms, may_pull)
        if isolation.limit == ISOLATED_LIMIT and batch.records:
            batch.is_isolated = True
        isolation.uncommitted_count += len(batch.records)
        if breaker:
            breaker.remaining_probe_count -= len(batch.records)
        return batch

    def get_wake_time(self, now_ms: int) -> int | None:
        """The next time after `now_ms` at which a record becomes due."""
        waiters = *self._tiers, self._held_records, self._quick_retries, self._breaker
        times_ms = (waiter.wake_at_ms for waiter in waiters if waiter)
        return min((at_ms for at_ms in times_ms if at_ms is not None and at_ms > now_ms), default=None)

    def _select_queue(self, now_ms: int, is_source_enabled: bool) -> RecordQueue | None:
        """Due retries get every other batch, so they are on time under any load and cannot starve the source."""
        source, other_queues = self._source, self._other_queues
        waiting_count = len(self._quick_retries.heap)
        waiting_count += self._key_locks.waiting_count if self._key_locks else 0
        waiting_count += len(self._breaker.parked) if self._breaker else 0
        may_pull = waiting_count < _MAX_WAITING_RECORDS
        is_source_ready = bool(source.ready or source.bisected_batches) or (
            may_pull and source.has_queued(now_ms) and (is_source_enabled or source.has_gaps())
        )
        self._is_source_next = not self._is_source_next
        if not (is_source_ready and self._is_source_next):
            for queue in other_queues:
                if queue.ready or queue.bisected_batches or (may_pull and queue.has_queued(now_ms)):
                    other_queues.rotate(-1 - other_queues.index(queue))  # the next search starts after it
                    return queue
        return source if is_source_ready else None

    def _collect_batch(self, queue: RecordQueue, limit: int, now_ms: int, may_pull: bool) -> WorkBatch:
        records: list[Record] = []
        ready, deliveries, key_locks = queue.ready, queue.deliveries, self._key_locks
        # Whether a replay is outdated depends on the outcomes before it, so it shares no batch with its own key.
        batch_keys = set[bytes | None]() if not key_locks and self._key_tracking.record_count else None
        for _ in range(limit + _MAX_SCANNED_RECORDS):
            if ready:
                if batch_keys and ready[0] in deliveries and ready[0].key in batch_keys:
                    break
                if not self._admission.admit(queue, record := ready.popleft(), now_ms):
                    continue
                if batch_keys is not None and record.key is not None:
                    batch_keys.add(record.key)
                if record.attempt > 1 and _has_crashed_before(queue, record):
                    if not records:
                        return WorkBatch(queue, [record], is_isolated=True)
                    ready.appendleft(record)
                    break
                records.append(record)
                if len(records) == limit:
                    break
            elif not (may_pull and queue.has_queued(now_ms)):
                break
            elif key_locks:
                if key_locks.waiting_count >= _MAX_WAITING_RECORDS:
                    break
                key_locks.acquire(queue, queue.pull(max(limit - len(records), _KEY_LOCK_BATCH_SIZE), now_ms))
            else:
                pulled = queue.pull(limit - len(records), now_ms)
                if not (queue.needs_admission or self._admission.checks_every_record):  # the hot path
                    return WorkBatch(queue, records + pulled if records else pulled)
                ready.extend(pulled)
        return WorkBatch(queue, records)


def _has_crashed_before(queue: RecordQueue, record: Record) -> bool:
    envelope = queue.deliveries[record].envelope
    return envelope is not None and envelope.error.type == _CRASHED_ERROR_TYPE
