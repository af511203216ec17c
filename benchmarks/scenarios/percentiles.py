"""Summarises durations."""

import statistics


def summarize_durations(durations_seconds: list[float], prefix: str = "") -> dict[str, float]:
    percentiles = statistics.quantiles(durations_seconds, n=100, method="inclusive")
    metrics = {
        "min": min(durations_seconds),
        "p50": percentiles[49],
        "p99": percentiles[98],
        "max": max(durations_seconds),
    }
    return {f"{prefix}{name}_ms": value * 1000 for name, value in metrics.items()}
