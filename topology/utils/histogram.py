"""A histogram that records `count` equal observations in one call, because handlers are timed per batch."""

from bisect import bisect_left

BUCKET_BOUNDS_SECONDS = (
    0.0001,
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    300.0,
)


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_BOUNDS_SECONDS) + 1)  # per bucket, then overflow; not cumulative
        self.sum = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect_left(BUCKET_BOUNDS_SECONDS, seconds)] += count
        self.sum += seconds * count
