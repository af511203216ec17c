"""Decides whether a failed record is retried or becomes a dead letter."""

from dataclasses import dataclass

from msgspec import Struct

from topology.errors import Crashed, Fatal, RetryAfter, Stale, Undecodable
from topology.formats.error_info import list_error_chain

type ExceptionTypes = tuple[type[BaseException], ...]

_FRAMEWORK_ERRORS = Undecodable, Stale, Crashed, RetryAfter  # the `fatal` setting does not apply to these


class RetryDecision(Struct, frozen=True, gc=False):
    due_at_ms: int
    is_quick: bool = False  # a quick retry, which waits in memory


class DeadLetterDecision(Struct, frozen=True, gc=False):
    reason: str


@dataclass(frozen=True)
class RetryPolicy:
    retry_delays_ms: tuple[int, ...]
    quick_delays_ms: tuple[int, ...] = ()
    rules: tuple[tuple[type[BaseException], tuple[int, ...]], ...] = ()
    fatal_types: ExceptionTypes = ()
    max_age_ms: int | None = None

    def get_non_retryable_reason(self, error: BaseException) -> str | None:
        """Return the dead-letter reason if `error` must not be retried, else None.

        An error is fatal if it, an error that it was raised `from`, or any member of its exception group is.
        The cause of a RetryAfter is ignored, because the handler has chosen to retry it.
        """
        if isinstance(error, _FRAMEWORK_ERRORS):
            return "undecodable" if isinstance(error, Undecodable) else "stale" if isinstance(error, Stale) else None
        if isinstance(error, fatal_types := (Fatal, self.fatal_types)):
            return "fatal"
        errors = list_error_chain(error, include_context=False)
        for wrapped_error in errors[1:]:
            if isinstance(wrapped_error, fatal_types) and not _is_wrapped_by_retry_after(wrapped_error, errors):
                return "fatal"
        return None

    def decide_outcome(self, attempt: int, error: BaseException, now_ms: int) -> RetryDecision | DeadLetterDecision:
        """Return the decision for a record whose attempt number `attempt`, counted from 1, failed at `now_ms`."""
        if reason := self.get_non_retryable_reason(error):
            return DeadLetterDecision(reason)
        schedule_ms = self._get_delays_ms(error)
        is_crash = isinstance(error, Crashed)
        if attempt > len(schedule_ms):
            return DeadLetterDecision("crashed" if is_crash else "exhausted")
        if delays_ms := [
            related_error.delay_ms
            for related_error in list_error_chain(error, include_context=False)
            if isinstance(related_error, RetryAfter)
        ]:
            return RetryDecision(now_ms + max(delays_ms))
        # The attempt count must survive the next crash, so a retry after a crash never waits in memory.
        return RetryDecision(now_ms + schedule_ms[attempt - 1], attempt <= len(self.quick_delays_ms) and not is_crash)

    def _get_delays_ms(self, error: BaseException) -> tuple[int, ...]:
        for related_error in list_error_chain(error, include_context=False) if self.rules else ():
            for exception_type, delays_ms in self.rules:
                if isinstance(related_error, exception_type):
                    return self.quick_delays_ms + delays_ms if delays_ms else ()
        return self.quick_delays_ms + self.retry_delays_ms

    def is_stale(self, timestamp: int, redrive_count: int, now_ms: int) -> bool:
        """Return true if `timestamp` exceeds the maximum age. A replay or a record without one is never stale."""
        return self.max_age_ms is not None and not redrive_count and 0 < timestamp < now_ms - self.max_age_ms


def _is_wrapped_by_retry_after(error: BaseException, errors: list[BaseException]) -> bool:
    retry_afters = (related_error for related_error in errors if isinstance(related_error, RetryAfter))
    return any(
        error is wrapped
        for retry_after in retry_afters
        for wrapped in list_error_chain(retry_after, include_context=False)
    )
