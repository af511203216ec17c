"""The `breaker` setting: while the breaker is open, records that fail are parked, and use up no attempt."""

import logging
from collections import deque
from collections.abc import Callable, Sequence

from topology.handlers.results import Failure
from topology.policy.breaker import BreakerStateMachine
from topology.policy.retry_policy import RetryPolicy
from topology.processing.record_queues import RecordQueue
from topology.record import Record
from topology.tasks.context import TaskContext, TaskControl

log = logging.getLogger("topology.task")


class CircuitBreaker:
    """`policy/breaker.py` decides when to open, probe and close. This class applies that to a task's records."""

    def __init__(self, context: TaskContext, task: TaskControl, policy: RetryPolicy) -> None:
        settings = context.settings
        self._task_id, self._task, self._policy = context.task_id, task, policy
        self._state = BreakerStateMachine(settings.breaker_records, settings.breaker_probe, settings.breaker_max_pause)
        self.parked: deque[tuple[RecordQueue, Record]] = deque()
        self.remaining_probe_count = 0

    @property
    def is_open(self) -> bool:
        return self._state.is_open

    @property
    def wake_at_ms(self) -> int | None:
        return self._state.next_wakeup_at_ms if self._state.is_open else None

    def start_due_probe(self, now_ms: int, has_other_records: Callable[[], bool]) -> None:
        """Called while the breaker is open. A probe prefers new records, since the parked ones may all be bad."""
        if probe_size := self._state.start_probe(now_ms):
            self.remaining_probe_count = probe_size
            if not has_other_records():
                self._requeue_parked(probe_size)
        if not self._state.is_open:
            self._report_change("was open for breaker_max_pause, so records use up attempts again")
            self._requeue_parked(len(self.parked))

    def record_outcomes(
        self, queue: RecordQueue, records: list[Record], failures: Sequence[Failure], now_ms: int
    ) -> set[Record]:
        """Returns those of `records` that it has parked. They have no outcome."""
        state, parked = self._state, set()
        errors = {failure.record: failure.error for failure in failures}
        for record in records:
            if (error := errors.get(record)) is None:
                was_open = state.is_open
                state.record_successes(1, len(self.parked))
                if was_open:
                    self._report_change("is closed: a probe passed")
                    self._requeue_parked(len(self.parked))
            elif self._policy.get_non_retryable_reason(error):
                continue
            elif state.is_open:
                self.parked.append((queue, record))
                parked.add(record)
            else:
                state.record_failure(record.id, now_ms)
                if state.is_open:
                    self.remaining_probe_count = 0
                    self._report_change("is open: nearly all recent attempts fail")
        return parked

    def _requeue_parked(self, limit: int) -> None:
        for queue, record in reversed([self.parked.popleft() for _ in range(min(limit, len(self.parked)))]):
            queue.ready.appendleft(record)

    def _report_change(self, change: str) -> None:
        log.warning("The breaker of %s %s.", self._task_id, change)
        self._task.request_commit()
