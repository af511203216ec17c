"""`Clock` and `Scheduler` on the system's time and the asyncio event loop."""

import asyncio
from collections.abc import Awaitable, Callable

from topology.kafka.clients import now_ms
from topology.tasks.context import Timer
from topology.tasks.events import Event


class SystemClock:
    now_ms = staticmethod(now_ms)

    def now_ms_rounded_up(self) -> int:
        return now_ms() + 1


class EventLoopScheduler:
    def __init__(self, post_event: Callable[[str, Event], None], on_error: Callable[[BaseException], None]) -> None:
        self._post_event, self._on_error = post_event, on_error
        self._background_tasks: set[asyncio.Task[None]] = set()

    def post_event(self, stage: str, event: Event) -> None:
        self._post_event(stage, event)

    def call_later(self, delay_ms: int, callback: Callable[[], None]) -> Timer:
        return asyncio.get_running_loop().call_later(delay_ms / 1000, self.run_callback, callback)

    def run_callback(self, callback: Callable[[], None]) -> None:
        try:
            callback()
        except Exception as error:
            self._on_error(error)

    def spawn(self, coroutine: Awaitable[None]) -> asyncio.Task[None]:
        self._background_tasks.add(task := asyncio.ensure_future(coroutine))
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._background_tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    def cancel_background_tasks(self) -> None:
        for task in self._background_tasks:
            task.cancel()
