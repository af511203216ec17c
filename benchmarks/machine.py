"""The hardware and software versions of a benchmark run."""

import datetime
import os
import platform
import subprocess
from pathlib import Path

from benchmarks import usage
from benchmarks.context import ROOT
from devtools import broker, maven


def describe_machine() -> dict[str, object]:
    jars = (Path(jar).stem for jar in maven.resolve_classpath(broker.POM_PATH).split(os.pathsep))
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": _read_first_output_line("git", "describe", "--always", "--dirty"),
        "processor": _read_processor_name(),
        "cores": os.process_cpu_count(),
        "memory_gib": round(usage.read_proc_field(Path("/proc/meminfo"), "MemTotal") / 2**20),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "java": _read_first_output_line("java", "--version"),
        "broker": next(jar for jar in jars if jar.startswith("kafka_")),
    }


def _read_processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def _read_first_output_line(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.partition("\n")[0] or "unknown"
