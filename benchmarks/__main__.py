"""Measure faust-dlq and comparable libraries (peers) on a real Kafka broker, which this command starts.

With no selection, everything runs. --peers or --workloads alone skips the scenarios, and --scenarios alone skips
the comparison.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import machine, throughput
from benchmarks.contenders import CONTENDERS, PRODUCT_NAME, create_baseline
from benchmarks.context import ROOT, BenchmarkContext
from benchmarks.orders import SESSION_TIMEOUT_MS, WORKLOADS
from benchmarks.report import Report
from benchmarks.scenarios import SCENARIOS
from devtools import broker


def _create_positive_parser[T: (int, float)](number_type: type[T]):
    def parse_positive(text: str) -> T:
        if not 0 < (value := number_type(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be a finite number greater than 0, got {text}")
        return value

    return parse_positive


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for name, choices in {"peers": CONTENDERS, "workloads": WORKLOADS, "scenarios": SCENARIOS}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), metavar="NAME", help=", ".join(choices))
    parser.add_argument("--baseline", metavar="COMMIT", help="also measure faust-dlq as it was at this commit")
    parser.add_argument(
        "--repeats", type=_create_positive_parser(int), default=5, help="runs behind each median (%(default)s)"
    )
    parser.add_argument(
        "--seconds", type=_create_positive_parser(float), default=2, help="length of one run (%(default)s)"
    )
    parser.add_argument(
        "--scale", type=_create_positive_parser(float), default=1, help="factor on the scenarios' record counts"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "benchmarks", help="(build/benchmarks)")
    options = parser.parse_args()
    is_comparison = options.peers or options.workloads
    options.peers = options.peers or (list(CONTENDERS) if is_comparison or not options.scenarios else [])
    if options.baseline:
        CONTENDERS["baseline"] = create_baseline(options.baseline)
        options.peers.append("baseline")
    options.workloads = options.workloads or list(WORKLOADS)
    options.scenarios = options.scenarios or ([] if is_comparison else list(SCENARIOS))
    return options


@contextlib.contextmanager
def _run_step(report: Report, name: str) -> Iterator[None]:
    """A step that fails is reported, and the others still run."""
    start_time = time.monotonic()
    print(f"{name}: ", end="", file=sys.stderr, flush=True)
    try:
        yield
    except Exception as error:
        report.failures[name] = f"{type(error).__name__}: {error}"
        print(f"FAILED: {report.failures[name]} ", end="", file=sys.stderr)
    print(f"({time.monotonic() - start_time:.0f} s)", file=sys.stderr)


def _run_benchmarks(context: BenchmarkContext, report: Report, options: argparse.Namespace) -> None:
    for workload in options.workloads:
        if peers := [
            peer for peer in options.peers if CONTENDERS[peer].has_tiers or not WORKLOADS[workload].failure_count
        ]:
            with _run_step(report, workload):
                results = throughput.compare_throughput(
                    context, [CONTENDERS[peer] for peer in peers], WORKLOADS[workload]
                )
                report.throughput[workload] = dict(zip(peers, results, strict=True))
    for scenario in options.scenarios:
        with _run_step(report, scenario):
            report.scenarios[scenario] = SCENARIOS[scenario](context)
        report.write(options.output)  # an interrupted run keeps what it has


def main() -> int:
    options = _parse_options()
    if sys.platform != "linux" or not broker.is_available():
        sys.exit("The benchmarks need Linux, for /proc, and `java` and `mvn` on PATH.")
    start_time = time.monotonic()
    run_options = {name: getattr(options, name) for name in ("repeats", "seconds", "scale")}
    report = Report(
        machine.describe_machine(),
        run_options,
        {name: CONTENDERS[name].get_versions() for name in options.peers or [PRODUCT_NAME]},
    )
    session_settings = {f"group.consumer.{name}session.timeout.ms": SESSION_TIMEOUT_MS for name in ("", "max.")}
    cluster = broker.Cluster(heap="1g", settings=session_settings)
    with cluster, tempfile.TemporaryDirectory(prefix="benchmarks-") as directory:
        _run_benchmarks(BenchmarkContext(cluster.bootstrap, Path(directory), **run_options), report, options)
    report.seconds = time.monotonic() - start_time
    report.write(options.output)
    print(report.format_markdown())
    print(f"Took {report.seconds:.0f} s. JSON, Markdown and a chart are in {options.output}.", file=sys.stderr)
    return 1 if report.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
