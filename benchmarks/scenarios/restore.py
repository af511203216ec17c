"""Restoring 1,000,000 attempt rows on an empty disk, against a bare read of the changelog."""

import shutil
import time

from benchmarks.context import BenchmarkContext
from benchmarks.reader import TopicReader
from benchmarks.scenarios import backlog


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    fixture = backlog.build_backlog(context, "waiting")
    row_count = max(fixture.peak_mb)
    warm_start_seconds = _time_startup(fixture, row_count)
    shutil.rmtree(fixture.service.datadir)
    cold_start_seconds = _time_startup(fixture, row_count)
    restore_seconds = cold_start_seconds - warm_start_seconds  # starting Python and joining the group are in both
    if restore_seconds <= 0:
        raise RuntimeError("The restore was too short to distinguish from a normal start. Increase --scale.")

    with TopicReader(context, fixture.service.get_internal_topic("state")) as reader:
        start_time = time.monotonic()
        changelog_record_count = sum(1 for _ in reader.read_to_end())
        bare_seconds = time.monotonic() - start_time
    return {
        "rows": row_count,
        "changelog_records": changelog_record_count,
        "start_with_disk_seconds": warm_start_seconds,
        "start_on_empty_disk_seconds": cold_start_seconds,
        "rows_per_second": row_count / restore_seconds,
        "bare_read_seconds": bare_seconds,
        "share_of_bare": bare_seconds / restore_seconds,
    }


def _time_startup(fixture: backlog.Backlog, row_count: int) -> float:
    start_time = time.monotonic()
    with fixture.service.start() as worker:
        worker.wait_until_ready(fixture.load_producer)
        startup_seconds = time.monotonic() - start_time
        fixture.service.wait_for_status(worker, waiting=row_count)
        worker.child.stop()
    return startup_seconds
