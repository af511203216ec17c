"""Downsampling of a topic's history."""

from topology.formats import history
from topology.formats.status import History, Sample
from topology.formats.status_view import encode_document
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

START_MS = 1_800_000_000_000


def test_history_size_is_bounded_and_recent_samples_keep_a_higher_resolution():
    samples, now_ms = history.create_history(START_MS), START_MS
    for step_ms in [10 * MINUTE_MS] * (12 * 144) + [history.STEP_MS] * 720:
        now_ms += step_ms
        samples = history.append_sample(samples, Sample(now_ms, 0, 0, (now_ms - START_MS) // SECOND_MS, 0, None))
    assert len(encode_document(History("orders", samples))) < 15_000
    assert [sample.at for sample in samples] == sorted({sample.at for sample in samples})
    for duration_ms, tolerance_seconds in (
        (5 * MINUTE_MS, 10),
        (50 * MINUTE_MS, 60),
        (20 * HOUR_MS, 1800),
        (7 * DAY_MS, 7800),
    ):
        assert (
            0
            <= history.count_records_between(samples, now_ms - duration_ms, now_ms)[0] - duration_ms // SECOND_MS
            <= tolerance_seconds
        )
