"""A worker's peak memory as it comes to hold 100,000 and then 1,000,000 records, waiting or dead."""

from benchmarks.context import BenchmarkContext
from benchmarks.scenarios import backlog


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    metrics = {}
    for state in ("waiting", "dead"):
        peak_mb_by_count = backlog.build_backlog(context, state).peak_mb
        metrics |= {f"{record_count}_{state}_peak_mb": peak for record_count, peak in peak_mb_by_count.items()}
        metrics[f"{state}_growth"] = peak_mb_by_count[max(peak_mb_by_count)] / peak_mb_by_count[min(peak_mb_by_count)]
    return metrics
