"""The token bucket that paces one partition's part of a re-drive."""

from math import ceil

from topology.utils.durations import SECOND_MS

_BURST_SECONDS = 0.25  # of the rate, which may be sent at once
_MIN_WAIT_MS = 20


class RateLimiter:
    def __init__(self, initial_tokens: float) -> None:
        self._tokens = initial_tokens
        self._refilled_at_ms: int | None = None

    def refill(self, records_per_second: float, now_ms: int) -> int:
        """Returns the number of records that may be sent now."""
        earned_tokens = records_per_second * (now_ms - (self._refilled_at_ms or now_ms)) / SECOND_MS
        self._tokens = min(self._tokens + earned_tokens, 1 + records_per_second * _BURST_SECONDS)
        self._refilled_at_ms = now_ms
        return int(self._tokens)

    def get_wait_ms(self, records_per_second: float) -> int:
        """The time until one more record may be sent than `refill` returned."""
        return max(_MIN_WAIT_MS, ceil((int(self._tokens) + 1 - self._tokens) / records_per_second * SECOND_MS))

    def consume(self, record_count: int) -> None:
        self._tokens -= record_count
