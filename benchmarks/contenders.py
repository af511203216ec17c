"""The benchmarked libraries (contenders), and how to start each on a topic."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from benchmarks import samples, spring, virtualenvs
from benchmarks.context import PARTITION_COUNT, ROOT, BenchmarkContext
from benchmarks.process import ContenderProcess
from benchmarks.product import Service
from devtools.processes import ChildProcess
from devtools.source_tree import extract_commit

PRODUCT_NAME = "faust-dlq"
FIRST_RETRY_DELAY_MS = 50  # doubled for the second retry; short, so that a run measures processing and not delays


@dataclass(frozen=True)
class Contender:
    title: str
    start: Callable[[BenchmarkContext, str], ContenderProcess]
    get_versions: Callable[[], list[str]]
    dead_letter_contents: str = "the record"
    has_tiers: bool = False
    reads_committed: bool = True
    warm_up_seconds: float = 0


def get_recovered_topic(topic: str) -> str:
    """Where a contender with tiers copies each record that passed on a retry."""
    return f"{topic}.recovered"


def get_peer_samples_path(context: BenchmarkContext, topic: str) -> Path:
    return context.directory / f"{topic}.jsonl"


def start_peer(context: BenchmarkContext, topic: str, name: str, *arguments: str) -> ContenderProcess:
    group_id, dead_letter_topic = f"{topic}-{name}", context.create_topic(f"{topic}.dead")
    environment = {
        "PYTHONPATH": str(ROOT),
        "BENCHMARK_BOOTSTRAP": context.bootstrap,
        "BENCHMARK_TOPIC": topic,
        "BENCHMARK_DEAD": dead_letter_topic,
        "BENCHMARK_GROUP": group_id,
        samples.PATH_VARIABLE: str(get_peer_samples_path(context, topic)),
    }
    command = [virtualenvs.prepare_interpreter(name), "-m", f"benchmarks.peers.{name}", *arguments]
    return ContenderProcess(
        context,
        ChildProcess(command, context.directory / f"{group_id}.log", cwd=context.directory, env=environment),
        group_id,
        dead_letter_topic,
    )


def create_python_peer(title: str, name: str, *arguments: str, reads_committed: bool = True) -> Contender:
    return Contender(
        title,
        lambda context, topic: start_peer(context, topic, name, *arguments),
        lambda: virtualenvs.REQUIREMENTS[name],
        reads_committed=reads_committed,
    )


def _start_spring(context: BenchmarkContext, topic: str) -> ContenderProcess:
    group_id = f"{topic}-spring"
    child = spring.start(
        context.bootstrap,
        topic,
        context.directory / f"{group_id}.log",
        group=group_id,
        partitions=PARTITION_COUNT,
        concurrency=PARTITION_COUNT,
        delay_ms=FIRST_RETRY_DELAY_MS,
        recovered_topic=get_recovered_topic(topic),
    )
    return ContenderProcess(context, child, group_id, spring.get_dead_letter_topic(topic))


def _start_product(context: BenchmarkContext, topic: str, source_directory: Path = ROOT) -> ContenderProcess:
    delays = [f"{FIRST_RETRY_DELAY_MS}ms", f"{2 * FIRST_RETRY_DELAY_MS}ms"]
    return Service(context, [topic], source_directory=source_directory, retry=delays).start()


def create_baseline(commit: str) -> Contender:
    """This product as it was at `commit`, with the current handlers and installed libraries."""

    def start(context: BenchmarkContext, topic: str) -> ContenderProcess:
        source_directory = extract_commit(commit, context.directory / f"{topic}-source")
        shutil.copytree(ROOT / "benchmarks", source_directory / "benchmarks", dirs_exist_ok=True)
        return _start_product(context, topic, source_directory)

    return replace(CONTENDERS[PRODUCT_NAME], title=f"{PRODUCT_NAME} at {commit}", start=start)


def get_product_versions() -> list[str]:
    return [f"{name}=={version(name)}" for name in ("faust-streaming", "confluent-kafka", "rocksdict", "fastavro")]


CONTENDERS = {
    "bare": create_python_peer("bare confluent-kafka loop", "bare", "handle"),
    "faust": create_python_peer("stock Faust agent", "faust", "--loop=uvloop", "worker", reads_committed=False),
    "quix": create_python_peer("Quix Streams", "quix"),
    "faststream": create_python_peer("FastStream, batch mode", "faststream"),
    "arroyo": create_python_peer("Arroyo", "arroyo"),
    "spring": Contender(
        "Spring Kafka",
        _start_spring,
        spring.get_versions,
        "the record, error and trace",
        has_tiers=True,
        warm_up_seconds=15,
    ),
    PRODUCT_NAME: Contender(
        PRODUCT_NAME, _start_product, get_product_versions, "the record, error, trace and history", has_tiers=True
    ),
}
