"""Chart geometry, in a 100 by 100 SVG view box that the stylesheet scales."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from topology.client.timestamps import format_time, format_time_span
from topology.client.trends import TrendPoint


@dataclass(frozen=True)
class Chart:
    title: str
    severity: str
    latest: str
    peak: str
    polyline: str  # the `points` attribute
    tooltips: list[tuple[float, float, str]]  # (x, width, text) of each hover area


def _format_amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.2g}"


def _format_age(age_ms: float) -> str:
    return format_time_span(age_ms) if age_ms else "none"


def _build_chart(
    title: str, severity: str, timestamps_ms: list[int], values: list[float], format_value: Callable[[float], str]
) -> Chart:
    peak, span_ms = max(values), max(1, timestamps_ms[-1] - timestamps_ms[0])
    x_coordinates = [round(100 * (timestamp_ms - timestamps_ms[0]) / span_ms, 2) for timestamp_ms in timestamps_ms]
    polyline = " ".join(
        f"{x},{100 - 94 * value / (peak or 1):.1f}" for x, value in zip(x_coordinates, values, strict=True)
    )
    tooltips = [
        (left, round(right - left, 2), f"{format_value(value)} at {format_time(timestamp_ms)}")
        for (left, right), timestamp_ms, value in zip(
            pairwise(x_coordinates), timestamps_ms[1:], values[1:], strict=True
        )
    ]
    return Chart(title, severity, format_value(values[-1]), format_value(peak), polyline, tooltips)


def build_charts(points: list[TrendPoint]) -> list[Chart]:
    timestamps_ms = [point.at for point in points]
    return [
        _build_chart("Dead letters", "error", timestamps_ms, [point.dead_count for point in points], _format_amount),
        _build_chart(
            "Deaths a minute",
            "error",
            timestamps_ms,
            [point.dead_letters_per_minute for point in points],
            _format_amount,
        ),
        _build_chart("Oldest age", "warning", timestamps_ms, [point.oldest_age_ms for point in points], _format_age),
        _build_chart(
            "Records a second", "info", timestamps_ms, [point.records_per_second for point in points], _format_amount
        ),
    ]
