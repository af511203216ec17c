"""The log of handler calls: one memory-mapped file per process, unaffected by SIGKILL and RLIMIT_FSIZE."""

import itertools
import mmap
import os
import struct
import time
from typing import NamedTuple

ENTRY_STRUCT = struct.Struct("dIHH")
MAX_ENTRY_COUNT = 1 << 24  # the file is sparse, so unused entries take no disk space


class Call(NamedTuple):
    timestamp_ms: float  # Unix time
    number: int
    redrives: int
    attempt: int
    pid: int


class CallLog:
    def __init__(self, directory):
        self._indexes = itertools.count()
        with (directory / f"calls-{os.getpid()}-{time.time_ns()}.bin").open("w+b") as file:
            file.truncate(MAX_ENTRY_COUNT * ENTRY_STRUCT.size)
            self._map = mmap.mmap(file.fileno(), 0)
        self._map.madvise(mmap.MADV_RANDOM)  # reading ahead would fill the page cache with zeros

    def add(self, number, redrives, attempt):
        ENTRY_STRUCT.pack_into(
            self._map, next(self._indexes) * ENTRY_STRUCT.size, time.time() * 1000, number, redrives, attempt
        )


def _read_entries(path, chunk_bytes=1 << 16):
    with path.open("rb") as file:
        while (data := file.read(chunk_bytes)).strip(b"\0"):
            yield from (entry for entry in ENTRY_STRUCT.iter_unpack(data) if entry[-1])


def has_called(directory, pid):
    return any(next(_read_entries(path, ENTRY_STRUCT.size), None) for path in directory.glob(f"calls-{pid}-*.bin"))


def read_calls(directory):
    """Returns the calls of all workers, sorted by timestamp."""
    logs = {path: int(path.name.split("-")[1]) for path in directory.glob("calls-*.bin")}
    return sorted(Call(*entry, pid) for path, pid in logs.items() for entry in _read_entries(path))
