"""The circuit breaker's state: distinguishes a downstream outage from invalid records, and schedules probes."""

from collections import deque

_OPEN_FAILURE_RATIO = 0.9
_MAX_BACKOFF_FACTOR = 32  # multiple of `probe_interval_ms`
_MAX_PROBE_RECORDS = 32


class BreakerStateMachine:
    """Opens when 90% of recent attempts fail with retryable errors, on at least `min_failed_records` records."""

    def __init__(self, min_failed_records: int, probe_interval_ms: int, max_open_ms: int) -> None:
        self._min_failed_records, self._probe_interval_ms, self._max_open_ms = (
            min_failed_records,
            probe_interval_ms,
            max_open_ms,
        )
        # The record id of each failed attempt, and None for each success.
        self._recent_attempts: deque[str | None] = deque(maxlen=3 * min_failed_records)
        self._opened_at_ms: int | None = None
        self._probe_count = 0
        self._next_probe_at = 0
        self._ignored_failure_count = 0
        self._can_open = True

    @property
    def is_open(self) -> bool:
        return self._opened_at_ms is not None

    @property
    def next_wakeup_at_ms(self) -> int:
        return min(self._next_probe_at, (self._opened_at_ms or 0) + self._max_open_ms)

    def record_successes(self, success_count: int, deferred_count: int) -> None:
        """Close an open breaker. The deferred records may all be invalid, so ignore `deferred_count` failures."""
        self._can_open = True
        if self.is_open:
            self._close(deferred_count)
        self._recent_attempts.extend([None] * min(success_count, 3 * self._min_failed_records))

    def record_failure(self, record_id: str, now_ms: int) -> None:
        if self.is_open or not self._can_open:
            return
        if self._ignored_failure_count:
            self._ignored_failure_count -= 1
            return
        self._recent_attempts.append(record_id)
        failure_count = len(self._recent_attempts) - self._recent_attempts.count(None)
        if (
            failure_count >= _OPEN_FAILURE_RATIO * len(self._recent_attempts)
            and len({*self._recent_attempts} - {None}) >= self._min_failed_records
        ):
            self._opened_at_ms, self._probe_count, self._next_probe_at = now_ms, 0, now_ms + self._probe_interval_ms

    def start_probe(self, now_ms: int) -> int:
        """Return how many records may be attempted now. The size doubles, to get past consecutive invalid records."""
        if self._opened_at_ms is not None and now_ms >= self._opened_at_ms + self._max_open_ms:
            self._close(0)
            self._can_open = False  # until a success, or consecutive invalid records would pause the partition again
        if not self.is_open or now_ms < self._next_probe_at:
            return 0
        self._probe_count = min(self._probe_count + 1, 16)
        self._next_probe_at = now_ms + self._probe_interval_ms * min(1 << self._probe_count, _MAX_BACKOFF_FACTOR)
        return min(1 << (self._probe_count - 1), _MAX_PROBE_RECORDS)

    def _close(self, ignored_failure_count: int) -> None:
        self._opened_at_ms, self._ignored_failure_count = None, ignored_failure_count
        self._recent_attempts.clear()
