"""Timing samples that handlers write to a JSON Lines file. Standard library only: peers import it too."""

import functools
import json
import os
import time
from pathlib import Path
from typing import Any, TextIO

PATH_VARIABLE = "BENCHMARK_NOTES"


@functools.cache
def _open_file() -> TextIO:
    return open(os.environ[PATH_VARIABLE], "a", buffering=1)


def write_sample(sample: object) -> None:
    _open_file().write(json.dumps(sample) + "\n")


def write_latency(key: bytes) -> None:
    """`key` is the producer's `time.monotonic()`, which is one clock for every process of a machine."""
    write_sample(time.monotonic() - float(key))


def read_samples(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
