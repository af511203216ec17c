"""Divides a `BatchResult` into records that passed, failed or must run again, and finishes them in their queue."""

from collections.abc import Mapping, Sequence
from itertools import filterfalse

from topology.errors import SendRefused
from topology.handlers.results import BatchResult, Failure
from topology.processing.circuit_breaker import CircuitBreaker
from topology.processing.crash_isolation import NORMAL_LIMIT, CrashIsolation
from topology.processing.key_locks import KeyLocks
from topology.processing.outcome_processor import OutcomeProcessor
from topology.processing.quick_retries import QuickRetries
from topology.processing.record_queues import RecordQueue
from topology.record import Record, Send
from topology.tasks.context import Clock, SendValidator, TaskControl


class ResultProcessor:
    def __init__(
        self,
        task: TaskControl,
        outcomes: OutcomeProcessor,
        key_locks: KeyLocks | None,
        quick_retries: QuickRetries,
        breaker: CircuitBreaker | None,
        crash_isolation: CrashIsolation,
        send_validator: SendValidator,
        clock: Clock,
    ) -> None:
        self._task, self._outcomes, self._key_locks, self._quick_retries = task, outcomes, key_locks, quick_retries
        self._breaker, self._crash_isolation = breaker, crash_isolation
        self._send_validator, self._clock = send_validator, clock

    def process_result(self, queue: RecordQueue, records: list[Record], result: BatchResult) -> None:
        called_count, failures = result.called_count, result.failures
        if called_count < len(records):  # the time slice ended
            queue.ready.extendleft(reversed(records[called_count:]))
            self._crash_isolation.uncommitted_count -= len(records) - called_count
            records = records[:called_count]
        if result.batch_error is not None:
            if len(records) > 1:
                self._bisect_batch(queue, records)
                return
            failures = [Failure(records[0], result.batch_error, self._clock.now_ms_rounded_up())]
        if self._breaker and (parked := self._breaker.record_outcomes(queue, records, failures, self._clock.now_ms())):
            records = [record for record in records if record not in parked]
            failures = [failure for failure in failures if failure.record not in parked]
        if result.sends:
            failures = [*failures, *self._find_rejected_sends(result.sends)]
        passed = finished = records
        if failures:  # before the successes, which may make earlier failures of the same keys outdated
            failed = {failure.record for failure in failures}
            passed = list(filterfalse(failed.__contains__, records))
            if waiting := self._process_failures(queue, failures):
                finished = [record for record in records if record not in waiting]
        self._outcomes.process_successes(queue, passed, result.sends)
        self._finish_records(queue, finished, called_count)

    def finish_without_call(self, queue: RecordQueue, record: Record) -> None:
        self._crash_isolation.uncommitted_count += 1
        self._finish_records(queue, [record], 1)

    def fail_without_call(self, queue: RecordQueue, record: Record, error: BaseException, now_ms: int) -> None:
        is_waiting = self._process_failures(queue, [Failure(record, error, now_ms)])
        self._crash_isolation.uncommitted_count += 1
        self._finish_records(queue, [] if is_waiting else [record], 1)

    def move_quick_retries_to_tiers(self, source: RecordQueue) -> None:
        """For a task that is closing, so that the next owner does not repeat their attempts."""
        now_ms = self._clock.now_ms()
        already_due = [(now_ms, source, record) for record in source.ready if record.attempt > 1]
        for due_at_ms, queue, record in [*self._quick_retries.take_all(), *already_due]:
            self._outcomes.schedule_retry(queue, record, due_at_ms, now_ms)
            queue.finish([record])

    def _bisect_batch(self, queue: RecordQueue, records: list[Record]) -> None:
        """A batch that raised runs again in halves, so that only the records that fail alone use up an attempt."""
        middle = len(records) // 2
        queue.bisected_batches.extendleft((records[middle:], records[:middle]))
        self._crash_isolation.count_completed(len(records))
        self._task.request_commit(urgent=self._crash_isolation.limit != NORMAL_LIMIT)

    def _find_rejected_sends(self, sends: Mapping[Record, list[Send]]) -> list[Failure]:
        """A successful attempt fails if Kafka would refuse one of its sends, or did in an aborted transaction."""
        validator, has_rejections, failures = self._send_validator, bool(self._send_validator.rejections), []
        for record, record_sends in sends.items():
            reason = validator.rejections.pop(record.id, None) if has_rejections else None
            for send in record_sends:
                reason = reason or validator.get_rejection_reason(send)
            if reason:
                failures.append(Failure(record, SendRefused(reason), self._clock.now_ms_rounded_up()))
        return failures

    def _process_failures(self, queue: RecordQueue, failures: Sequence[Failure]) -> set[Record]:
        """Returns the records that stay in progress for a quick retry."""
        quick_retries = self._outcomes.process_failures(queue, failures)
        for record, due_at_ms in quick_retries.items():
            self._quick_retries.add(queue, record, due_at_ms)
        return set(quick_retries)

    def _finish_records(self, queue: RecordQueue, records: list[Record], attempt_count: int) -> None:
        queue.finish(records)
        queue.suspect_count -= len(records)
        if self._key_locks:
            self._key_locks.release(records)
        self._task.request_commit(urgent=self._crash_isolation.count_completed(attempt_count))
