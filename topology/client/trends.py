"""A topic's counts and rates over time, from the history that the coordinator stores."""

from dataclasses import dataclass

from msgspec.structs import replace

from topology.client.session import Session
from topology.client.status import TopicStatus
from topology.formats.history import STEP_MS, build_sample, find_sample_index
from topology.formats.status import History, Sample
from topology.formats.status_view import CauseSummary
from topology.utils.durations import HOUR_MS, MINUTE_MS, SECOND_MS

_MAX_POINTS = 120


@dataclass(frozen=True)
class TrendPoint:
    at: int
    dead_count: int
    oldest_age_ms: int
    dead_letters_per_minute: float  # rates average the last minute, or the gap since the previous point if longer
    records_per_second: float


def get_trend_points(
    session: Session, topic: str, current_status: TopicStatus, now_ms: int, span_ms: int
) -> list[TrendPoint]:
    """Return points for the `span_ms` before `now_ms`, as far as history exists. The last is `current_status`."""
    with session.lock_status_view() as status_view:
        history = status_view.get(History, topic)
    if not (samples := history.samples if history else []):
        return []
    start_ms = max(now_ms - span_ms, samples[0].at)
    latest = build_sample(current_status, current_status.oldest_at, now_ms)
    selected_samples = _downsample(
        samples, latest, start_ms - MINUTE_MS, max(STEP_MS // 2, (now_ms - start_ms) // _MAX_POINTS)
    )
    first_index = find_sample_index(selected_samples, start_ms)
    points = [
        _build_point(selected_samples, sample)
        for sample in [replace(selected_samples[first_index], at=start_ms), *selected_samples[first_index + 1 :]]
    ]
    return points if len(points) > 1 else []


def _downsample(samples: list[Sample], latest: Sample, start_ms: int, step_ms: int) -> list[Sample]:
    """Return samples about `step_ms` apart, from the one in effect at `start_ms` up to and including `latest`."""
    selected_samples = [latest]
    for sample in reversed(samples):
        if (next_sample_ms := selected_samples[-1].at) <= start_ms:
            break
        # Only changes are sampled, and older ones at lower resolution. A longer gap means that nothing changed, so
        # repeat the sample to draw a flat line instead of a slope.
        resolution_ms = max(STEP_MS, step_ms, (latest.at - next_sample_ms) // 8)
        if next_sample_ms - sample.at > 3 * resolution_ms + MINUTE_MS:
            selected_samples += [
                replace(sample, at=timestamp_ms)
                for timestamp_ms in (next_sample_ms - resolution_ms, sample.at + MINUTE_MS)
            ]
        if selected_samples[-1].at - sample.at >= (1 if sample is samples[0] else step_ms):
            selected_samples.append(sample)
    return selected_samples[::-1]


def _build_point(selected_samples: list[Sample], sample: Sample) -> TrendPoint:
    previous = selected_samples[find_sample_index(selected_samples, sample.at - MINUTE_MS)]
    oldest_age_ms, elapsed_ms = (
        max(0, sample.at - sample.oldest_at) if sample.oldest_at else 0,
        max(MINUTE_MS, sample.at - previous.at),
    )
    dead_letter_count, record_count = max(0, sample.died - previous.died), max(0, sample.seen - previous.seen)
    return TrendPoint(
        sample.at,
        sample.dead,
        oldest_age_ms,
        dead_letter_count * MINUTE_MS / elapsed_ms,
        record_count * SECOND_MS / elapsed_ms,
    )


def count_dead_letters_by_hour(cause: CauseSummary, now_ms: int, hour_count: int = 24) -> list[tuple[int, int]]:
    """Return (hour start in ms, new dead letter count) for each of the last `hour_count` hours, oldest first."""
    return [
        (hour * HOUR_MS, cause.hours.get(hour, 0))
        for hour in range(now_ms // HOUR_MS - hour_count + 1, now_ms // HOUR_MS + 1)
    ]
