"""Timers that work while native code holds the GIL, and that use no signal or timer of the app's."""

import ctypes
import faulthandler
import signal
import sys
import time
from functools import cache

HAS_POSIX_TIMERS = sys.platform == "linux"


def find_free_signal() -> int | None:
    """A signal without a handler. Real-time signals are taken from the top, since apps count from SIGRTMIN."""
    candidates = range(signal.SIGRTMAX - 2, signal.SIGRTMIN, -1) if HAS_POSIX_TIMERS else [signal.SIGURG]
    return next((number for number in candidates if signal.getsignal(number) is signal.SIG_DFL), None)


@cache
def _load_librt() -> ctypes.CDLL:
    return ctypes.CDLL("librt.so.1", use_errno=True)


class _SignalEvent(ctypes.Structure):
    """struct sigevent. A `notify` of 0 is SIGEV_SIGNAL."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal_number", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("padding", ctypes.c_char * 64),
    )


class SignalTimer:
    """A POSIX timer, of which a process may have many, unlike that of `signal.setitimer`. Linux only."""

    def __init__(self, signal_number: int) -> None:
        self._id, event = ctypes.c_void_p(), _SignalEvent(signal_number=signal_number)
        if _load_librt().timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), f"timer_create failed for signal {signal_number}")

    def arm(self, delay_seconds: float, interval_seconds: float = 0.0) -> None:
        """Replaces the previous schedule. A delay of 0 disarms the timer."""
        parts = [part for seconds in (interval_seconds, delay_seconds) for part in divmod(int(seconds * 1e9), 10**9)]
        _load_librt().timer_settime(self._id, 0, (ctypes.c_long * 4)(*parts), None)  # struct itimerspec

    def close(self) -> None:
        _load_librt().timer_delete(self._id)


class ExitTimer:
    """Prints the stack of every thread and ends the process, with no need for the GIL. Create it on the main thread."""

    def __init__(self) -> None:
        self._timer = None
        if HAS_POSIX_TIMERS and (number := find_free_signal()):
            signal.signal(number, signal.SIG_IGN)  # so that find_free_signal passes over it
            # The handler is libc's _exit, since process 1 of a container ignores a signal's default action.
            libc = ctypes.CDLL(None)
            libc.signal(number, libc._exit)
            faulthandler.register(number, file=2, chain=True)
            self._timer = SignalTimer(number)

    def arm(self, delay_seconds: float) -> None:
        """Replaces the previous delay. A delay of 0 disarms the timer."""
        if self._timer:
            self._timer.arm(delay_seconds)
        elif delay_seconds:
            faulthandler.dump_traceback_later(delay_seconds, exit=True, file=2)
        else:
            faulthandler.cancel_dump_traceback_later()
