"""Handlers that fail in unusual ways. `run_action` runs the entry of ACTIONS for the record's value, if any."""

import asyncio
import ctypes
import json
import os
import resource
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.support import scripted
from topology import Fatal


def log_call(record, **fields):
    scripted.log_call(record, topic=record.topic, **fields)


async def fail_until_redriven(record):
    log_call(record, seen=repr((record.key, (record.value or b"")[:20], record.value is None, record.headers)))
    if not record.redrives:
        raise ConnectionError("the gateway is down. " * 40)


async def follow_script(record):
    log_call(record)
    script = json.loads(record.value)
    await asyncio.sleep(script.get("sleep", 0))
    for topic, size_bytes, key in script.get("send", ()):
        record.send(topic, os.urandom(size_bytes) if size_bytes else record.value, key=key)
    if record.redrives < script.get("runs", 1):
        if script.get("fatal"):
            raise Fatal("invalid")
        if record.attempt <= script.get("fail", 0):
            raise ConnectionError("refused")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("__str__ failed")


def raise_error(error, cause=None):
    raise error from cause


def recurse():
    recurse()


def raise_wrapped_fatal():
    inner = OSError("inner wrapper")
    inner.__cause__ = Fatal("the root")
    raise_error(RuntimeError("outer wrapper"), inner)


def busy_loop():
    while True:
        with suppress(Exception):
            sum(range(1000))


def exhaust_memory(*, killed):
    """Allocates past an RLIMIT_AS of 200 MB above the current size. `killed` simulates the kernel's OOM killer."""
    limits, buffers = resource.getrlimit(resource.RLIMIT_AS), []
    size_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size_bytes + (200 << 20), limits[1]))
    try:
        for _ in range(4):
            buffers.append(bytearray(128 << 20))
    finally:
        if killed:
            os.kill(os.getpid(), signal.SIGKILL)
        buffers.clear()
        resource.setrlimit(resource.RLIMIT_AS, limits)


def cause_segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


ACTIONS = {
    b"no message": lambda: raise_error(ValueError()),
    b"unprintable": lambda: raise_error(Unprintable()),
    b"surrogate": lambda: raise_error(ValueError("half a pair: \ud800")),
    b"2 MB": lambda: raise_error(ValueError("é" * (1 << 20))),
    b"1,000 frames": recurse,
    b"sys.exit": lambda: raise_error(SystemExit(3)),
    b"cancelled": lambda: raise_error(asyncio.CancelledError()),
    b"interrupt": lambda: raise_error(KeyboardInterrupt()),
    b"stop iteration": lambda: raise_error(StopIteration()),
    b"wrapped": raise_wrapped_fatal,
    b"group": lambda: raise_error(ExceptionGroup("several", [OSError("first"), Fatal("the root")])),
    b"numbered": lambda: raise_error(LookupError(f"order {time.time_ns()} has no price")),
    b"block": lambda: threading.Event().wait(),
    b"spin": busy_loop,
    b"sleep 1 s": lambda: time.sleep(1),
    b"os._exit": lambda: os._exit(9),
    b"segfault": cause_segfault,
    b"memory error": lambda: exhaust_memory(killed=False),
    b"oom kill": lambda: exhaust_memory(killed=True),
}


def run_action_sync(record):
    log_call(record)
    ACTIONS.get(record.value, lambda: None)()


async def run_action(record):
    run_action_sync(record)
    if record.value == b"wait":
        await asyncio.Event().wait()
