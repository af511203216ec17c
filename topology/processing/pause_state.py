"""Whether a task is paused, and why."""

from typing import Literal

from topology.formats.status_view import StatusView
from topology.processing.circuit_breaker import CircuitBreaker
from topology.stores.record_counts import RecordCounts
from topology.tasks.context import TaskContext

type PauseReason = Literal["operator", "breaker", "max_dead"]


class PauseState:
    def __init__(
        self, context: TaskContext, status_view: StatusView, counts: RecordCounts, breaker: CircuitBreaker | None
    ) -> None:
        self._topic, self._partition = context.topic_names.source, context.partition
        self._status_view, self._counts, self._breaker = status_view, counts, breaker
        self._max_dead = context.settings.max_dead
        self._other_partitions_dead_count = 0
        self.operator_pause = status_view.get_active_pause(self._topic)

    def get_reason(self) -> PauseReason | None:
        if self.operator_pause:
            return "operator"
        if self._breaker and self._breaker.is_open:
            return "breaker"
        if self._max_dead and self._counts.dead_count + self._other_partitions_dead_count >= self._max_dead:
            return "max_dead"
        return None

    @property
    def includes_retries(self) -> bool:
        """Whether the tiers and the held records are paused as well as the source."""
        return self.operator_pause is not None and not self.operator_pause.source_only

    def reload_operator_pause(self) -> None:
        self.operator_pause = self._status_view.get_active_pause(self._topic)

    def reload_dead_counts(self) -> bool:
        """`max_dead` applies to the whole topic. Returns whether the reason has changed."""
        if not self._max_dead:
            return False
        previous_reason, tasks = self.get_reason(), self._status_view.get_tasks(self._topic)
        self._other_partitions_dead_count = sum(task.ledger.dead for task in tasks if task.partition != self._partition)
        return self.get_reason() != previous_reason
