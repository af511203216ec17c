"""The rule for what a handler or a decoder returns: deferred work is awaited, and work that cannot be is refused."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncGenerator, Awaitable, Generator
from functools import lru_cache, partial
from inspect import isawaitable
from types import FunctionType
from typing import Any

# Creating one of these runs none of its code.
_LAZY_TYPES = (
    Generator,
    AsyncGenerator,
    contextlib._GeneratorContextManager,
    contextlib._AsyncGeneratorContextManager,
    map,
    filter,
    FunctionType,
    partial,
)
_DEFERRED_TYPES = (Awaitable, concurrent.futures.Future, threading.Thread, *_LAZY_TYPES)
_JOIN_POLL_SECONDS = 0.005


@lru_cache(maxsize=256)
def is_deferred(result_type: type) -> bool:
    """Whether a result of this type must go through `resolve_result`."""
    return issubclass(result_type, _DEFERRED_TYPES)


async def resolve_result(result: Any) -> Any:
    """Awaits `result`, then what that yields, and so on. Raises TypeError for work that cannot be awaited."""
    while is_deferred(result.__class__):
        deferred = result
        if isawaitable(deferred):
            result = await deferred
        elif isinstance(deferred, concurrent.futures.Future):
            result = await _await_future(deferred)
        elif isinstance(deferred, threading.Thread):
            while deferred.is_alive():  # so that the next attempt does not overlap it
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(_JOIN_POLL_SECONDS)
            raise TypeError(
                "the call returned a Thread, which does not report whether its target succeeded. "
                "Return the Future of ThreadPoolExecutor.submit instead."
            )
        else:
            raise TypeError(
                f"the call returned a {type(deferred).__name__} object, whose code has not run. "
                "Remove the `yield` or the decorator that defers the work, and use record.send for output."
            )
        if result is deferred:  # some ORM models are awaitables that return themselves
            break
    return result


async def _await_future(future: concurrent.futures.Future[Any]) -> Any:
    """A future that is running cannot be cancelled, so the call lasts until it is done, as a plain handler's does."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def notify(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(notify)
    while not future.done():
        try:
            await done.wait()
        except asyncio.CancelledError:
            if future.cancel():
                raise
    return future.result()
