"""The trend points that the console's charts draw."""

from contextlib import nullcontext
from types import SimpleNamespace

from topology.client.trends import get_trend_points
from topology.formats.status import History, Ledger, Sample
from topology.formats.status_view import StatusView
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

NOW_MS = 100 * DAY_MS


def get_points(samples, span_ms):
    status_view, last_sample = StatusView(), samples[-1]
    status_view.put(History("orders", samples))
    record_counts = Ledger(
        passed=last_sample.seen - last_sample.died,
        failed=last_sample.died,
        dead=last_sample.dead,
        died=last_sample.died,
    )
    topic_status = SimpleNamespace(
        **{name: getattr(record_counts, name) for name in record_counts.__struct_fields__},
        oldest_at=last_sample.oldest_at,
    )
    return get_trend_points(
        SimpleNamespace(lock_status_view=lambda: nullcontext(status_view)), "orders", topic_status, NOW_MS, span_ms
    )


def test_burst_between_idle_periods_keeps_its_timestamp():
    burst_at_ms = NOW_MS - 20 * MINUTE_MS
    points = get_points(
        [Sample(NOW_MS - DAY_MS, 0, 0, 0, 0, None), Sample(burst_at_ms, 500, 0, 500, 500, burst_at_ms)], HOUR_MS
    )
    assert (points[0].at, points[-1].at) == (NOW_MS - HOUR_MS, NOW_MS)
    assert [point.at for point in points] == sorted({point.at for point in points})
    assert max(point.at for point in points if not point.dead_count) > burst_at_ms - 5 * MINUTE_MS
    assert [point.at for point in points if point.dead_letters_per_minute] == [burst_at_ms]
    assert (points[-1].dead_count, points[-1].oldest_age_ms) == (500, 20 * MINUTE_MS)


def test_constant_throughput_gives_constant_rates_and_bounded_point_count():
    samples = [
        Sample(NOW_MS - 10 * SECOND_MS * (720 - index), index, 0, 50 * index, index, None) for index in range(721)
    ]
    points = get_points(samples, HOUR_MS)
    assert len(points) <= 122
    assert {(round(point.dead_letters_per_minute), round(point.records_per_second)) for point in points} == {(6, 5)}
