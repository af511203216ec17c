"""Measurements of faust-dlq beyond throughput. Each module has `run_scenario(context)`, which returns metrics."""

from collections.abc import Callable

from benchmarks.context import BenchmarkContext
from benchmarks.scenarios import (
    commands,
    concurrency,
    console,
    idle,
    latency,
    lateness,
    memory,
    redrive,
    restore,
    shapes,
)

SCENARIOS: dict[str, Callable[[BenchmarkContext], dict[str, float]]] = {
    "lateness": lateness.run_scenario,
    "redrive": redrive.run_scenario,
    "memory": memory.run_scenario,
    "restore": restore.run_scenario,
    "idle": idle.run_scenario,
    "latency": latency.run_scenario,
    "concurrency": concurrency.run_scenario,
    "console": console.run_scenario,
    "shapes": shapes.run_scenario,
    "commands": commands.run_scenario,
}
