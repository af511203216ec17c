"""`make chaos`: runs over both group protocols, one and three brokers and every mode, then the hand-over times."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from math import ceil
from pathlib import Path

from devtools import broker
from tests.chaos import faults, handover
from tests.chaos.checks import CRASHED_ERROR_TYPE, find_violations
from tests.chaos.run import FaultRun
from tests.chaos.workload import MODES
from tests.support.service import Service

CONFIGURATIONS = [("classic", 1, "default"), ("consumer", 3, "key"), ("consumer", 1, "batch"), ("classic", 3, "plain")]
SECONDS_PER_FAULT = 2.5  # an estimate, from which the record rate is derived
START_TIME = time.monotonic()


def log_progress(message):
    print(f"{time.monotonic() - START_TIME:6.1f} {message}", flush=True)


@contextmanager
def start_environment(directory, broker_count, session_timeout_seconds):
    directory.mkdir()
    with (
        broker.Cluster(
            broker_count, settings={"group.consumer.session.timeout.ms": session_timeout_seconds * 1000}
        ) as cluster,
        Service({"bootstrap.servers": cluster.bootstrap}, directory) as service,
    ):
        yield cluster, service


def run_configuration(directory, seed, fault_count, record_count, protocol, broker_count, mode):
    """Runs one configuration. Returns its totals and the count of each fault type."""
    log_progress(f"== {protocol} protocol, {broker_count} broker(s), {mode} mode, seed {seed}")
    with start_environment(
        directory / f"{protocol}-{broker_count}-{mode}", broker_count, faults.SESSION_TIMEOUT_SECONDS
    ) as (cluster, service):
        run = FaultRun(service, seed, protocol=protocol, mode=mode, worker_count=4, log_progress=log_progress)
        results = run.execute(
            faults.generate_faults(seed, cluster),
            fault_count,
            record_count,
            record_count / fault_count / SECONDS_PER_FAULT,
        )
    violations = find_violations(results)
    for name, lines in violations.items():
        log_progress(f"{name}: {f'FAILED, {len(lines):,} times' if lines else 'ok'}")
        print(*(f"         {line}\n" for line in lines[:5]), sep="", end="")
    attempts = {call[1:4] for call in results.calls}
    counts = Counter(f"  {fault}" for fault in run.injected_faults)
    counts.update(
        f"  of the kills, disk {fault.disk_fault}" for fault in run.injected_faults if isinstance(fault, faults.Kill)
    )
    totals = {
        "faults": len(run.injected_faults),
        "records": len(results.scripts),
        "retries": len(results.retries),
        "dead-letter writes": len(results.dead_letter_writes),
        "replays": len(results.replays),
        "handler calls": len(results.calls),
        "handler calls repeated": len(results.calls) - len(attempts),
        "attempts spent by a crash": sum(
            envelope.error.type == CRASHED_ERROR_TYPE for envelope in results.retries + results.dead_letter_writes
        ),
        "violations": sum(map(len, violations.values())),
    }
    return totals, counts


def check_handover_times(directory, protocol):
    """Returns the number of handover times that exceed their limit."""
    log_progress(f"== hand-over times, {protocol} protocol, session timeout {handover.SESSION_TIMEOUT_SECONDS} s")
    with start_environment(directory / f"{protocol}-handover", 1, handover.SESSION_TIMEOUT_SECONDS) as (_, service):
        durations = handover.measure_handover_times(service, protocol)
    for name, (seconds, limit) in durations.items():
        log_progress(f"{name}: {seconds:.1f} s, limit {limit} s{'' if seconds <= limit else ': FAILED'}")
    return sum(seconds > limit for seconds, limit in durations.values())


def parse_non_negative_integer(text):
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a non-negative integer")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="seed of the records and the faults (default 1)")
    parser.add_argument(
        "--faults", type=parse_non_negative_integer, default=200, help="total (default 200); 0 only measures handovers"
    )
    parser.add_argument(
        "--records", type=parse_non_negative_integer, default=1_000_000, help="minimum total (default 1000000)"
    )
    parser.add_argument("--protocol", choices=["classic", "consumer"], help="default: both")
    parser.add_argument("--brokers", type=int, choices=[1, 3], help="default: both")
    parser.add_argument("--mode", choices=MODES, help="one mode, and no hand-over times (default: every mode)")
    options = parser.parse_args()
    if not broker.is_available():
        sys.exit("The harness starts its own Kafka, which needs `java` and `mvn` on PATH.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    selected = [
        (protocol, broker_count, mode)
        for protocol, broker_count, mode in CONFIGURATIONS
        if options.mode in (None, mode)
    ]
    configurations = [
        (options.protocol or protocol, options.brokers or broker_count, mode)
        for protocol, broker_count, mode in selected
    ]
    counts_per_run = ceil(options.faults / len(configurations)), max(ceil(options.records / len(configurations)), 1000)
    directory, totals, fault_counts = Path(tempfile.mkdtemp(prefix="chaos-")), Counter(), Counter()
    log_progress(f"The workers' logs are in {directory}, and stay there if a check fails.")
    for index, configuration in enumerate(configurations if options.faults else ()):
        counts, run_fault_counts = run_configuration(directory, options.seed + index, *counts_per_run, *configuration)
        totals.update(counts)
        fault_counts.update(run_fault_counts)
    for protocol in () if options.mode else dict.fromkeys(protocol for protocol, _, _ in configurations):
        totals["violations"] += check_handover_times(directory, protocol)
    log_progress("== totals")
    for name, count in [*sorted(fault_counts.items()), *totals.items()]:
        print(f"{count:>12,} {name}")
    if totals["violations"]:
        sys.exit(1)
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
