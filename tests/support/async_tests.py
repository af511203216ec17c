"""Runs coroutine functions as tests."""

import asyncio
from functools import wraps

_TIMEOUT_SECONDS = 30
_ITERATION_COUNT = 20  # more than the longest chain of callbacks that one call under test causes


def run_in_event_loop(test):
    @wraps(test)
    def run_test(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), _TIMEOUT_SECONDS))

    return run_test


async def run_ready_callbacks():
    """Lets every coroutine run until it waits for an event or for real time."""
    for _ in range(_ITERATION_COUNT):
        await asyncio.sleep(0)
