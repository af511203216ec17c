"""Decorators that change what a call of a handler returns: a coroutine, a future, a thread or a generator."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


def wrap_plain(function):
    return lambda record: function(record)


def wrap_async(function):
    async def wrapper(record):
        return function(record)

    return wrapper


def wrap_object(function):
    class Wrapper:
        def __call__(self, record):
            return function(record)

    return Wrapper()


def wrap_future(function):
    def wrapper(record):
        executor = ThreadPoolExecutor(1)
        try:
            return executor.submit(function, record)
        finally:
            executor.shutdown(wait=False)

    return wrapper


def wrap_to_thread(function):
    return lambda record: asyncio.to_thread(function, record)


def wrap_task(function):
    async def wrapper(record):
        return asyncio.create_task(wrap_async(function)(record))

    return wrapper


def wrap_generator(function):
    def wrapper(record):
        yield function(record)

    return wrapper


def wrap_async_generator(function):
    async def wrapper(record):
        yield function(record)

    return wrapper


def wrap_context_manager(function):
    return contextlib.contextmanager(wrap_generator(function))


def wrap_thread(function):
    def call_suppressing_error(record):
        with contextlib.suppress(ValueError):
            function(record)

    def wrapper(record):
        (thread := threading.Thread(target=call_suppressing_error, args=(record,))).start()
        return thread

    return wrapper


def wrap_closure(function):
    """Return an uncalled closure, like a decorator factory that is applied without parentheses."""
    return lambda record: lambda: function(record)
