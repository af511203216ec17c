"""A `Clock` that moves only when it is set, and a `Scheduler` whose timers follow it."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from topology.runtime.scheduler import EventLoopScheduler
from topology.tasks.events import Event


@dataclass
class VirtualClock:
    time_ms: int

    def now_ms(self) -> int:
        return self.time_ms

    def now_ms_rounded_up(self) -> int:
        return self.time_ms


@dataclass(order=True)
class _VirtualTimer:
    due_at_ms: int
    sequence_number: int
    callback: Callable[[], None] | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None


class VirtualTimeScheduler(EventLoopScheduler):
    def __init__(
        self, clock: VirtualClock, post_event: Callable[[str, Event], None], on_error: Callable[[BaseException], None]
    ) -> None:
        super().__init__(post_event, on_error)
        self._clock = clock
        self._timers: list[_VirtualTimer] = []  # a heap
        self._sequence = count()

    @property
    def next_due_at_ms(self) -> int | None:
        return self._timers[0].due_at_ms if self._timers else None

    def call_later(self, delay_ms: int, callback: Callable[[], None]) -> _VirtualTimer:
        timer = _VirtualTimer(self._clock.time_ms + delay_ms, next(self._sequence), callback)
        heapq.heappush(self._timers, timer)
        return timer

    def run_due_timer(self) -> bool:
        """Returns false if no timer is due."""
        if not self._timers or self._timers[0].due_at_ms > self._clock.time_ms:
            return False
        if callback := heapq.heappop(self._timers).callback:
            self.run_callback(callback)
        return True
