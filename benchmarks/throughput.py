"""Times contenders on one workload."""

import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks import usage
from benchmarks.contenders import Contender, get_recovered_topic
from benchmarks.context import PARTITION_COUNT, BenchmarkContext
from benchmarks.load_producer import LoadProducer
from benchmarks.orders import Workload
from benchmarks.outputs import OutputVerifier
from benchmarks.process import ContenderProcess

MIN_RECORD_COUNT = 1000
MAX_RECORD_COUNT = 2_000_000
_RESUME_SECONDS = 0.5  # lets the timers that expired during SIGSTOP run


@dataclass(frozen=True)
class RunResult:
    records: int
    seconds: float
    cpu_seconds: float


@dataclass(frozen=True)
class Throughput:
    records_per_second: float
    cpu_us_per_record: float
    peak_mb: float
    runs: list[RunResult]


def measure_throughput(
    context: BenchmarkContext, contender: Contender, workload: Workload, partition_count: int = PARTITION_COUNT
) -> Throughput:
    return compare_throughput(context, [contender], workload, partition_count)[0]


def compare_throughput(
    context: BenchmarkContext, contenders: list[Contender], workload: Workload, partition_count: int = PARTITION_COUNT
) -> list[Throughput]:
    """Runs the contenders round-robin, so that drift in the machine's speed affects them equally.

    Idle contenders are suspended with SIGSTOP, since their polling would use much of a small machine's CPU.
    """
    with ExitStack() as stack:
        warmed_up = [
            stack.enter_context(_start_and_warm_up(context, contender, workload, partition_count))
            for contender in contenders
        ]
        rounds = [[time_run() for time_run, _ in warmed_up] for _ in range(context.repeats)]
        return [
            Throughput(
                statistics.median(run.records / run.seconds for run in runs),
                statistics.median(run.cpu_seconds / run.records for run in runs) * 1e6,
                usage.read_peak_mb(pid),
                list(runs),
            )
            for (_, pid), runs in zip(warmed_up, zip(*rounds, strict=True), strict=True)
        ]


@contextmanager
def _start_and_warm_up(
    context: BenchmarkContext, contender: Contender, workload: Workload, partition_count: int
) -> Iterator[tuple[Callable[[], RunResult], int]]:
    """Warms up one process with growing loads. Yields a function that times one run, and the process id."""
    with context.temporary_topic(partition_count) as topic:
        context.create_topic(get_recovered_topic(topic))
        load_producer = LoadProducer(context, topic)
        with contender.start(context, topic) as process:
            process.wait_until_ready(load_producer)
            with OutputVerifier(context, process.dead_letter_topic, get_recovered_topic(topic)) as verifier:

                def run_orders(record_count: int) -> RunResult:
                    return _time_run(process, load_producer, contender, workload, record_count, verifier)

                # The JIT compiler takes longer to optimize the failure path.
                min_warm_up_seconds = contender.warm_up_seconds * (3 if workload.failure_interval else 1)
                warm_up_seconds, last_run = 0.0, run_orders(MIN_RECORD_COUNT)
                while warm_up_seconds < min_warm_up_seconds or not _is_long_enough(last_run, context.run_seconds):
                    warm_up_seconds += last_run.seconds
                    last_run = run_orders(_get_next_record_count(last_run, context.run_seconds))

                def resume_and_run() -> RunResult:
                    os.kill(process.child.pid, signal.SIGCONT)
                    time.sleep(_RESUME_SECONDS)
                    result = run_orders(_get_next_record_count(last_run, context.run_seconds))
                    os.kill(process.child.pid, signal.SIGSTOP)
                    return result

                os.kill(process.child.pid, signal.SIGSTOP)
                yield resume_and_run, process.child.pid


def _is_long_enough(run: RunResult, seconds: float) -> bool:
    return run.seconds >= 0.75 * seconds or run.records == MAX_RECORD_COUNT


def _get_next_record_count(last_run: RunResult, seconds: float) -> int:
    return max(MIN_RECORD_COUNT, min(round(last_run.records * seconds / last_run.seconds), MAX_RECORD_COUNT))


def _time_run(
    process: ContenderProcess,
    load_producer: LoadProducer,
    contender: Contender,
    workload: Workload,
    record_count: int,
    verifier: OutputVerifier,
) -> RunResult:
    """The clock stops when the source offsets are committed and every retried record is in the output topic."""
    # A contender that reads open transactions starts on the first record, so its clock does too.
    start_clocks = _read_clocks(process)
    produced_orders = load_producer.stage_orders(workload, record_count)
    verifier.expect_orders(produced_orders)
    if contender.reads_committed:
        start_clocks = _read_clocks(process)
    load_producer.commit()
    process.wait_until(
        lambda: verifier.is_recovery_complete() and process.has_committed(produced_orders),
        f"the outcome of {record_count:,} records",
    )
    end_clocks = _read_clocks(process)
    verifier.verify_outputs()
    return RunResult(record_count, end_clocks[0] - start_clocks[0], end_clocks[1] - start_clocks[1])


def _read_clocks(process: ContenderProcess) -> tuple[float, float]:
    return time.monotonic(), usage.read_cpu_seconds(process.child.pid)
