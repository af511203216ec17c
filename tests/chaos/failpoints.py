"""A failpoint is a symlink to a signal number. At the injection point, the worker unlinks it and signals itself."""

import os
import time
from contextlib import suppress
from pathlib import Path

SERVICE_DIRECTORY = Path(os.environ.get("SERVICE_DIRECTORY", "."))
_PATH_PREFIX = f"{SERVICE_DIRECTORY}/failpoint-{os.environ.get('CHAOS_WORKER')}-"


def consume_signal(injection_point):
    """Removes this worker's failpoint at `injection_point` and returns its signal.

    Returns None if none is set, or if `Failpoint.remove` unlinks it first.
    """
    with suppress(FileNotFoundError):
        signal = int(os.readlink(_PATH_PREFIX + injection_point))
        os.unlink(_PATH_PREFIX + injection_point)
        return signal
    return None


def trigger_failpoint(injection_point, delay_seconds=0.0):
    """Sends the failpoint's signal, if it is set. `delay_seconds` lets queued requests reach the broker."""
    if signal := consume_signal(injection_point):
        time.sleep(delay_seconds)
        os.kill(os.getpid(), signal)


class Failpoint:
    def __init__(self, directory, worker_name, injection_point, signal):
        self._path = directory / f"failpoint-{worker_name}-{injection_point}"
        self._path.symlink_to(str(int(signal)))  # creates the path and its content atomically

    def is_triggered(self):
        return not self._path.is_symlink()

    def remove(self):
        """Returns whether the worker had already triggered the failpoint."""
        try:
            self._path.unlink()
        except FileNotFoundError:
            return True
        return False
