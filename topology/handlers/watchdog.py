"""Ends handler calls that outlast their timeout, whether they wait, spin or block."""

import asyncio
import logging
import signal
import sys
import threading
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Any, Self

from topology.handlers.executor import HandlerExecutor
from topology.handlers.invocation import HandlerInvocation
from topology.handlers.signals import HAS_POSIX_TIMERS, ExitTimer, SignalTimer, find_free_signal
from topology.record import CURRENT_INVOCATION

log = logging.getLogger("topology.task")

MAX_STUCK_CALLS = 16
_FORCED_EXIT_MARGIN_SECONDS = 30.0  # beyond the longest timeout
_STALL_SECONDS = 0.02  # a tick this late means that the event loop is blocked
_SAMPLE_SECONDS = 0.01  # between ticks and between samples, while the event loop is being blocked
_WARNING_SECONDS = 0.25  # for which one call may block the event loop without a warning


async def run_watchdog(executors: list[HandlerExecutor], on_stuck: Callable[[], None]) -> None:
    """Three guards, each for the cases that the previous one cannot stop.

    1. This loop cancels async code, and abandons a thread.
    2. LoopMonitor raises HandlerTimeout in async code that blocks the event loop.
    3. Where that has no effect, the process exits, and its next owner finds the record as after any crash.
    """
    with LoopMonitor([executor.binding.settings.timeout for executor in executors]) as monitor:
        while True:
            stalled_seconds = await monitor.wait_for_tick()
            now = monotonic()
            for executor in executors:
                executor.enforce_timeouts(now, stalled_seconds)
            if sum(executor.stuck_call_count for executor in executors) >= MAX_STUCK_CALLS:
                on_stuck()


class LoopMonitor:
    """A thread that charges the time for which the event loop is blocked to the handler call that blocks it.

    Python delivers signals only to the main thread. On another, an overdue call is failed but not interrupted.
    """

    def __init__(self, timeouts_ms: list[int]) -> None:
        self._interval_seconds = max(0.02, min(0.5, min(timeouts_ms) / 4000))
        self._shortest_timeout_seconds = min(timeouts_ms) / 1000
        self._exit_delay_seconds = max(timeouts_ms) / 1000 + _FORCED_EXIT_MARGIN_SECONDS
        self._loop, self._loop_thread_id = asyncio.get_running_loop(), threading.get_ident()
        self._tick_due_at = self._sampled_at = monotonic()
        self._stalled_at = self._signalled_at = 0.0
        self._blocking_item: Any = None  # the argument of the call that blocked the loop at the previous sample
        self._blocking_seconds = 0.0
        self._warned_topics: set[str] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, name="dlq-watchdog", daemon=True)
        self._signal: int | None = None
        self._gil_timer: SignalTimer | None = None  # fires when the thread cannot get the GIL, as under a regex
        self._exit_timer: ExitTimer | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._exit_timer = ExitTimer()
            if number := find_free_signal():
                self._signal = number
                signal.signal(number, self._interrupt)
                self._gil_timer = SignalTimer(number) if HAS_POSIX_TIMERS else None
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        if self._exit_timer:
            self._thread.join()
            self._exit_timer.arm(0)
        if self._gil_timer:
            self._gil_timer.close()
        if self._signal and signal.getsignal(self._signal) == self._interrupt:
            signal.signal(self._signal, signal.SIG_IGN)  # one may be pending, and its default action is to terminate

    async def wait_for_tick(self, *tasks: asyncio.Task[Any]) -> float:
        """Waits until timeouts are next to be checked, or `tasks` are done. Returns the seconds of stall meanwhile."""
        end, stalled_seconds = monotonic() + self._interval_seconds, 0.0
        while (now := monotonic()) < end and not (tasks and all(task.done() for task in tasks)):
            # A stall is measured from when a tick was due, so ticks are frequent once there has been one.
            delay = _SAMPLE_SECONDS if now - self._stalled_at < 1 else self._interval_seconds
            self._tick_due_at = now + delay
            await (asyncio.wait(tasks, timeout=delay) if tasks else asyncio.sleep(delay))
            if (late_seconds := monotonic() - self._tick_due_at) > _STALL_SECONDS:
                stalled_seconds, self._stalled_at = stalled_seconds + late_seconds, monotonic()
            elif delay == self._interval_seconds:
                break
        return stalled_seconds

    def _sample_until_stopped(self) -> None:
        progress: object = None
        while True:
            now = monotonic()
            elapsed_seconds, self._sampled_at = now - self._sampled_at, now
            until_stall_seconds = self._tick_due_at + _STALL_SECONDS - now
            invocation = self._find_running_invocation() if until_stall_seconds <= 0 else None
            if invocation:
                # A longer gap is a suspension of the process, or is charged by `_interrupt`.
                self._charge_blocking_call(invocation, min(elapsed_seconds, 10 * _SAMPLE_SECONDS))
            previous_progress, progress = (
                progress,
                (self._tick_due_at, invocation, invocation and invocation.current_item),
            )
            if self._exit_timer and progress != previous_progress:
                self._exit_timer.arm(self._exit_delay_seconds)
            delay = max(until_stall_seconds, _SAMPLE_SECONDS)
            if self._gil_timer:
                self._gil_timer.arm(delay + self._shortest_timeout_seconds + 0.5, self._interval_seconds)
            if self._stopped.wait(delay):
                return

    def _find_running_invocation(self) -> HandlerInvocation | None:
        """The invocation that has the event loop now, in the slot's task or in one that its handler created."""
        task = asyncio.current_task(self._loop)
        invocation = task.get_context().get(CURRENT_INVOCATION) if task else None
        return invocation if isinstance(invocation, HandlerInvocation) and not invocation.is_ended else None

    def _charge_blocking_call(self, invocation: HandlerInvocation, seconds: float) -> None:
        invocation.charge_time(seconds)
        item = invocation.current_item
        self._blocking_seconds = self._blocking_seconds + seconds if item is self._blocking_item else 0.0
        self._blocking_item = item
        if self._blocking_seconds > _WARNING_SECONDS:
            self._warn_once(invocation.records[0].topic)
        if invocation.is_overdue:
            invocation.stop()
            if not self._signal:
                invocation.record_failure(item, invocation.create_timeout_error())
            elif self._sampled_at - self._signalled_at > self._interval_seconds:  # time for its `finally` blocks
                self._signalled_at = self._sampled_at
                signal.pthread_kill(self._loop_thread_id, self._signal)

    def _warn_once(self, topic: str) -> None:
        if topic in self._warned_topics:
            return
        if frames := self._list_handler_frames(sys._current_frames().get(self._loop_thread_id)):
            self._warned_topics.add(topic)
            frame = next((frame for frame in frames if not _is_library_frame(frame)), frames[-1])
            log.warning(
                "The async handler of %s blocks the event loop at %s:%d, in %s, which delays every topic. "
                "Await that call, or make the handler a plain `def`, which runs on a thread.",
                *(topic, frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname),
            )

    def _interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        """The signal handler, which runs on the event loop's thread, on top of `frame`."""
        if (invocation := self._find_running_invocation()) and self._list_handler_frames(frame):
            now = monotonic()
            unsampled_seconds, self._sampled_at = now - self._sampled_at, now
            invocation.charge_time(0)
            invocation.charge_time(unsampled_seconds)
            if invocation.is_overdue:
                invocation.stop()
                invocation.interrupted_item = invocation.current_item
                raise invocation.create_timeout_error()

    def _list_handler_frames(self, frame: FrameType | None) -> list[FrameType]:
        """The frames of the running task that are not this package's, innermost first."""
        task = asyncio.current_task(self._loop)
        root_frame = getattr(task and task.get_coro(), "cr_frame", None)
        frames = []
        while frame:
            if not str(frame.f_globals.get("__name__")).startswith("topology."):
                frames.append(frame)
            if frame is root_frame:
                return frames
            frame = frame.f_back
        return []


def _is_library_frame(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or "site-packages" in frame.f_code.co_filename
