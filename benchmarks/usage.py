"""The CPU time and memory of a process and all its threads, from Linux's /proc."""

import os
from pathlib import Path


def read_cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = fields[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def read_peak_mb(pid: int) -> float:
    """The peak resident memory since the process started."""
    return read_proc_field(Path(f"/proc/{pid}/status"), "VmHWM") * 1024 / 1e6


def read_proc_field(path: Path, name: str) -> int:
    """The number on the line `name: 123 kB`."""
    return int(path.read_text().partition(f"{name}:")[2].split()[0])
