"""A bounded time series of a topic's totals, downsampled with age."""

from bisect import bisect_right
from operator import attrgetter

from msgspec.structs import replace

from topology.formats.status import Ledger, Sample
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

RETENTION_MS = 8 * DAY_MS
STEP_MS = 10 * SECOND_MS
# (age_ms, step_ms): of the samples older than age_ms, one is kept per step_ms.
_STEP_MS_BY_AGE = (
    (DAY_MS, 2 * HOUR_MS),
    (HOUR_MS, 15 * MINUTE_MS),
    (10 * MINUTE_MS, MINUTE_MS),
    (MINUTE_MS, STEP_MS),
    (0, SECOND_MS),
)


def build_sample(total: Ledger, oldest_at: int | None, now_ms: int) -> Sample:
    return Sample(now_ms, total.dead, total.waiting, total.passed + total.failed, total.died, oldest_at)


def create_history(now_ms: int) -> list[Sample]:
    """Return a zero sample just before `now_ms`, so that the first real sample counts as a recent increase."""
    return [Sample(now_ms - SECOND_MS, 0, 0, 0, 0, None)]


def should_append_sample(samples: list[Sample], sample: Sample, step_ms: int) -> bool:
    """Whether `sample` differs from the last one and is `step_ms` later. An idle app writes nothing."""
    last = samples[-1]
    return (len(samples) == 1 or sample.at - last.at >= step_ms) and replace(last, at=sample.at) != sample


def append_sample(samples: list[Sample], sample: Sample) -> list[Sample]:
    """Append `sample` and downsample: keep the last sample of each step, and the one in effect at retention start."""
    first_index = find_sample_index(samples, sample.at - RETENTION_MS)
    sample_by_step = {}
    for previous in samples[first_index + 1 :]:
        step_ms = next((step_ms for age_ms, step_ms in _STEP_MS_BY_AGE if sample.at - previous.at > age_ms), SECOND_MS)
        sample_by_step[step_ms, previous.at // step_ms] = previous
    return [samples[first_index], *sample_by_step.values(), sample]


def find_sample_index(samples: list[Sample], timestamp_ms: int) -> int:
    """Return the index of the sample in effect at `timestamp_ms`, or 0 if all samples are later."""
    return max(0, bisect_right(samples, timestamp_ms, key=attrgetter("at")) - 1)


def count_records_between(samples: list[Sample], start_ms: int, end_ms: int) -> tuple[int, int]:
    """Return how many records were processed, and how many were dead-lettered, from `start_ms` to `end_ms`."""
    first, last = samples[find_sample_index(samples, start_ms)], samples[find_sample_index(samples, end_ms)]
    return max(0, last.seen - first.seen), max(0, last.died - first.died)
