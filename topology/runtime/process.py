"""The worker's process: it tunes the garbage collector, and exits or restarts without skipping `atexit`."""

import atexit
import gc
import io
import logging
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from topology.handlers.signals import ExitTimer

log = logging.getLogger("topology.worker")

_THREAD_TIMEOUT_SECONDS = 10.0  # for the event loop to stop and for non-daemon threads to end
_EXIT_TIMEOUT_SECONDS = 20.0  # for all of the exit, `atexit` callbacks and destructors included

_deadline_started = threading.Lock()
_callbacks_started = threading.Event()


def tune_garbage_collector() -> None:
    """A batch is thousands of short-lived objects, which by default cause several collections, some of them full."""
    gc.freeze()
    gc.set_threshold(max(gc.get_threshold()[0], 50_000))


def start_exit_deadline(exit_code: int) -> None:
    """Bounds the normal interpreter exit that is to follow. Only the first call has an effect."""
    if not _deadline_started.acquire(blocking=False):
        return
    atexit.register(_callbacks_started.set)  # the last one registered runs first
    if threading.current_thread() is threading.main_thread():
        ExitTimer().arm(_EXIT_TIMEOUT_SECONDS)
    threading.Thread(target=_force_exit, args=(exit_code,), name="dlq-exit", daemon=True).start()


def restart_process() -> NoReturn:
    """Replaces the process with a new one of the same command, which ends its stuck threads."""
    atexit._run_exitfuncs()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _force_exit(exit_code: int) -> None:
    if not _callbacks_started.wait(_THREAD_TIMEOUT_SECONDS):
        names = ", ".join(thread.name for thread in threading.enumerate() if not thread.daemon)
        log.warning("Forcing the exit after %.0f s. These threads have not ended: %s.", _THREAD_TIMEOUT_SECONDS, names)
        atexit._run_exitfuncs()
        os._exit(exit_code)


def flush_open_files() -> None:
    """For `atexit`. The interpreter closes no file that a daemon thread refers to, such as a handler's."""
    gc.unfreeze()  # frozen objects are neither listed nor finalized
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):  # it is closed, or its reader is gone
                if candidate.writable():
                    candidate.flush()
