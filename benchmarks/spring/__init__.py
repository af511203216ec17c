"""Builds and starts a Spring Kafka `@RetryableTopic` consumer of the orders in `benchmarks/orders.py`."""

import hashlib
import os
import tempfile
from pathlib import Path

from devtools import maven
from devtools.processes import ChildProcess, wait_for

_DIRECTORY = Path(__file__).parent
_POM_PATH = _DIRECTORY / "pom.xml"


def get_dead_letter_topic(topic: str) -> str:
    return f"{topic}-dlt"


def get_versions() -> list[str]:
    jars = (Path(jar).stem for jar in maven.resolve_classpath(_POM_PATH).split(os.pathsep))
    return [jar for jar in jars if jar.startswith(("spring-kafka", "kafka-clients", "jackson-databind"))]


def compile_program() -> str:
    """Compile the program unless a build of the same sources is cached, and return its class path."""
    jars = maven.resolve_classpath(_POM_PATH)
    sources = sorted(_DIRECTORY.glob("src/**/*.java"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in [_POM_PATH, *sources])).hexdigest()
    classes_directory = maven.CACHE_DIRECTORY / f"spring-{digest[:12]}"
    if not classes_directory.exists():
        with tempfile.TemporaryDirectory(dir=maven.CACHE_DIRECTORY) as directory:
            maven.run_build_command(["javac", "-parameters", "-cp", jars, "-d", Path(directory) / "classes", *sources])
            (Path(directory) / "classes").rename(classes_directory)
    return f"{classes_directory}{os.pathsep}{jars}"


def start(
    bootstrap: str,
    topic: str,
    log_path: Path,
    *,
    group: str = "spring",
    partitions: int = 1,
    concurrency: int = 1,
    attempts: int = 3,
    delay_ms: int = 100,
    multiplier: float = 2,
    fixed: bool = False,
    handled_log: Path | None = None,
    recovered_topic: str | None = None,
) -> ChildProcess:
    """Start the consumer, printing to `log_path`, and return once it has created its retry and dead-letter topics.

    Those get `partitions` partitions. The first retry waits `delay_ms`, and each later one `multiplier` times
    longer. With `fixed`, every record passes. A record that passes adds a JSON line to `handled_log` (topic,
    partition, offset, attempt, key, value, header names), and is copied to `recovered_topic` if it took a retry.
    """
    options = {
        "bootstrap": bootstrap,
        "topic": topic,
        "group": group,
        "partitions": partitions,
        "concurrency": concurrency,
        "attempts": attempts,
        "delay-ms": delay_ms,
        "multiplier": multiplier,
        "fixed": fixed,
        "handled-log": handled_log,
        "recovered-topic": recovered_topic,
    }
    java = [
        "java",
        "-Xmx1g",
        "-XX:+UseParallelGC",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-cp",
        compile_program(),
    ]
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    log_path.write_bytes(b"")
    child = ChildProcess([*java, "faustdlq.Peer", *arguments], log_path)
    try:
        wait_for(lambda: child.check_running() or b"Listening." in log_path.read_bytes(), "Spring to start")
    except BaseException:
        child.stop(kill=True)
        raise
    return child
