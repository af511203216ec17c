"""Conditions that a task reports to the log, to `dlq status` and to the alerts."""

import logging
from typing import Literal

from topology.formats.status import TaskWarning
from topology.tasks.context import Clock, TaskControl
from topology.utils.durations import DAY_MS, SECOND_MS

log = logging.getLogger("topology.task")

_MIN_REPEAT_INTERVAL_MS = 10 * SECOND_MS
_RETENTION_MS = 7 * DAY_MS


class TaskWarnings:
    def __init__(self, warnings: dict[str, TaskWarning], clock: Clock, task: TaskControl) -> None:
        """`warnings` is the stored map of the latest warning of each kind."""
        self._warnings, self._clock, self._task = warnings, clock, task

    def report(self, kind: Literal["lost_range", "oversize", "missing_key"], message: str) -> None:
        now_ms, previous = self._clock.now_ms(), self._warnings.get(kind)
        if previous is None or now_ms - previous.at > _MIN_REPEAT_INTERVAL_MS:
            log.error("%s", message)
            self._warnings[kind] = TaskWarning(message, now_ms)
            self._task.request_commit()

    def get_recent(self) -> dict[str, TaskWarning]:
        now_ms = self._clock.now_ms()
        return {kind: warning for kind, warning in self._warnings.items() if now_ms - warning.at < _RETENTION_MS}
