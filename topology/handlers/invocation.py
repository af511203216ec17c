"""The state of one pass of a handler over a batch of records, including its timeout."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any, cast

from topology.config.topic_settings import TopicSettings
from topology.errors import HandlerTimeout
from topology.handlers.results import BatchResult, Failure
from topology.record import CURRENT_INVOCATION, Record, ensure_attempt_state, take_attempt_states

_CLOCK_READS_PER_BATCH = 32  # a batch is long only if its handler is fast, and then the clock would dominate
_CANCEL_GRACE_SECONDS = 1.0  # for a cancelled handler to unwind


class HandlerInvocation:
    """An invoker calls the handler with each of `pending_items`, until none is left or `deadline` has passed.

    The invoker's loop does not time each call. The watchdog samples `current_item` and calls `charge_time`.
    """

    # Class-level defaults, since most invocations never set these, and with concurrency each record has its own.
    batch_error: BaseException | None = None
    has_returned = False  # no call is in progress, though `end` has not been called yet
    uses_loop = True  # false for a plain handler, until it returns something to await
    loop: asyncio.AbstractEventLoop  # set for a plain handler
    interrupted_item: Any = None  # whose call was cancelled, or had HandlerTimeout raised in it
    _charged_item: Any = None
    _charged_seconds = _first_sampled_at = 0.0
    _timed_out_item: Any = None
    _timed_out_after_seconds = 0.0

    def __init__(
        self, records: list[Record], settings: TopicSettings, deadline: float, get_time_ms: Callable[[], int]
    ) -> None:
        """`deadline` is a value of `time.monotonic`."""
        self.records, self.settings, self.deadline, self._get_time_ms = records, settings, deadline, get_time_ms
        self.is_ended = False  # its result is final, whatever the handler does from now on
        self.task: asyncio.Task[None] | None = None  # the last one that ran async code of the handler
        items: list[Any] = [*records] if settings.batch is None else [[*records]]
        self._items, self.pending_items = items, iter(items)
        self.current_item: Any = items[0]  # the handler's latest argument
        self.checkpoint_item: Any = None  # after its call, the invoker must call `check_deadline`
        if len(items) > 1:
            self._checkpoint_items = iter(items[:: len(items) // _CLOCK_READS_PER_BATCH or 1])
            self.checkpoint_item = next(self._checkpoint_items)

    def check_deadline(self) -> None:
        self.checkpoint_item = next(self._checkpoint_items, None)
        if monotonic() > self.deadline:
            self.stop()

    def is_handling(self, record: Record) -> bool:
        return not self.is_ended and (self.current_item is record or self.settings.batch is not None)

    def record_failure(self, item: Any, error: BaseException) -> None:
        if self.is_ended:
            return
        if isinstance(item, Record):
            state = ensure_attempt_state(item)
            state.error, state.failed_at_ms = self.translate_error(error), self._get_time_ms()
        else:
            self.batch_error = self.translate_error(error)

    def stop(self) -> None:
        """Makes the call in progress the last one. Any thread may call it."""
        self._items[1:] = ()  # `pending_items` ends with the list. The first stays, since `end` counts it as called

    def end(self) -> BatchResult:
        """Collects the result. It must be called exactly once."""
        if (item := self.interrupted_item) is not None:
            error = ensure_attempt_state(item).error if isinstance(item, Record) else self.batch_error
            if error is None:  # the handler caught the interruption, and returned
                self.record_failure(item, self.create_timeout_error())
        self.is_ended, self.task, records = True, None, self.records
        if self.current_item is not records[-1] and self.settings.batch is None:
            records = records[: records.index(self.current_item) + 1]
        states = take_attempt_states(records)
        if self.batch_error is not None:
            batch_error, self.batch_error = self.batch_error, None  # its traceback refers to this object
            return BatchResult(len(records), batch_error=batch_error)
        if not states:
            return BatchResult(len(records))
        failures = [
            Failure(record, state.error, state.failed_at_ms or self._get_time_ms())
            for record, state in states
            if state.error is not None
        ]
        sends = {record: state.sends for record, state in states if state.sends and state.error is None}
        return BatchResult(len(records), failures, sends)

    # Timeouts

    def charge_time(self, seconds: float) -> None:
        """Counts `seconds` against the call in progress, if it was in progress at the previous sample too."""
        if (item := self.current_item) is self._charged_item:
            self._charged_seconds = min(self._charged_seconds + seconds, monotonic() - self._first_sampled_at)
        else:
            self._charged_seconds, self._first_sampled_at, self._charged_item = 0.0, monotonic(), item
        if monotonic() > self.deadline:
            self.stop()

    @property
    def is_overdue(self) -> bool:
        is_in_progress = self.current_item is self._charged_item and not (self.has_returned or self.is_ended)
        return is_in_progress and self._charged_seconds * 1000 > self.settings.timeout

    def create_timeout_error(self) -> HandlerTimeout:
        return HandlerTimeout(self.settings.timeout)

    def translate_error(self, error: BaseException) -> BaseException:
        """Turns the cancellation at the timeout into HandlerTimeout, whose traceback shows where the handler hung."""
        if self._timed_out_item is self.current_item and isinstance(error, asyncio.CancelledError):
            return self.create_timeout_error().with_traceback(error.__traceback__)
        return error

    def enforce_timeout(self, elapsed_seconds: float, stalled_seconds: float) -> bool:
        """Cancels an overdue call. Returns true, having failed the call, if it cannot be stopped.

        The event loop was blocked for `stalled_seconds` of the `elapsed_seconds` since the previous check. That time
        counts only against a handler that does not depend on the loop.
        """
        self.charge_time(elapsed_seconds - stalled_seconds if self.uses_loop else elapsed_seconds)
        if not self.is_overdue:
            return False
        self.stop()
        if self._timed_out_item is not self.current_item:
            # A thread gets until the next check, in case the whole process was suspended.
            self._timed_out_item, self._timed_out_after_seconds = self.current_item, self._charged_seconds
            if self.task and self.task.cancel():
                self.interrupted_item = self.current_item
            return False
        if self.uses_loop and self._charged_seconds - self._timed_out_after_seconds <= _CANCEL_GRACE_SECONDS:
            return False
        self.record_failure(self.current_item, self.create_timeout_error())
        return True


def get_current_invocation() -> HandlerInvocation:
    """Only for code that runs inside a handler call."""
    return cast(HandlerInvocation, CURRENT_INVOCATION.get())
