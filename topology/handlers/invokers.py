"""Calls a handler for each item of an invocation: an async one on the event loop, and a plain one on a thread."""

import asyncio
import concurrent.futures
import queue
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache
from sys import getrefcount
from types import CoroutineType
from typing import Any

from topology.handlers.deferred_results import is_deferred, resolve_result
from topology.handlers.invocation import HandlerInvocation, get_current_invocation
from topology.record import CURRENT_INVOCATION, Record

type Handler = Callable[[Any], Any]  # takes a record, or a list of them


async def invoke_async(handler: Handler, invocation: HandlerInvocation, task: asyncio.Task[None]) -> bool:
    """Calls `handler` in `task`, the current one. Returns false as soon as a call has made the task unsafe to reuse.

    That is so if the call changed a context variable, or kept a reference with which it could cancel the task later.
    The caller may then continue `invocation` in a new task.
    """
    CURRENT_INVOCATION.set(invocation)
    invocation.task = task
    context = task.get_context()
    # Counted through the attribute, since loading a local variable may or may not add a reference.
    clean_context, reference_count = context.copy(), getrefcount(invocation.task)
    for item in invocation.pending_items:
        invocation.current_item = item
        try:
            if (result := await handler(item)) is not None:
                if is_deferred(result.__class__):
                    await resolve_result(result)
                result = None  # an unawaited coroutine in it is reported while its record is current
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too: only this record has failed
            invocation.record_failure(item, error)
        if item is invocation.checkpoint_item:
            invocation.check_deadline()
        if context != clean_context or getrefcount(invocation.task) != reference_count:
            return False
    return True


def resolve_from_thread(result: Any) -> Any:
    """`resolve_result` for a plain handler's thread. It runs in a task that the timeout can cancel."""
    invocation, context = get_current_invocation(), copy_context()
    outcome = concurrent.futures.Future[tuple[Any, BaseException | None]]()

    async def resolve() -> None:
        invocation.task = task = asyncio.current_task()
        if task and (invocation.is_ended or invocation.is_overdue):  # the timeout came before there was a task
            task.cancel()
        try:
            outcome.set_result((await resolve_result(result), None))
        except BaseException as error:  # SystemExit would otherwise stop the event loop
            outcome.set_result((None, error))

    invocation.uses_loop, loop = True, invocation.loop
    loop.call_soon_threadsafe(lambda: loop.create_task(resolve(), context=context))
    value, error = outcome.result()
    if error is not None:
        raise error
    return value


class ThreadInvoker:
    """Its thread is a daemon, so that a handler that never returns cannot keep the process alive."""

    def __init__(self, handler: Handler, clean_context: Context) -> None:
        self._handler, self._clean_context = handler, clean_context
        self._loop = asyncio.get_running_loop()
        self._requests: queue.SimpleQueue[tuple[HandlerInvocation, asyncio.Future[None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve_requests, name="dlq-handler", daemon=True).start()

    def invoke(self, invocation: HandlerInvocation) -> asyncio.Future[None]:
        invocation.loop, invocation.uses_loop = self._loop, False
        self._requests.put((invocation, done := self._loop.create_future()))
        return done

    def stop(self) -> None:
        self._requests.put(None)

    def _serve_requests(self) -> None:
        while request := self._requests.get():
            invocation, done = request
            while True:
                context = self._clean_context.copy()
                if context.run(self._call_handler, invocation, context):
                    break
            invocation.has_returned = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_set_done, done)

    def _call_handler(self, invocation: HandlerInvocation, context: Context) -> bool:
        """Returns false if a call has changed `context`, the current one, so that the rest needs a new one."""
        CURRENT_INVOCATION.set(invocation)
        handler, clean_context = self._handler, context.copy()
        for item in invocation.pending_items:
            invocation.current_item = item
            try:
                if (result := handler(item)) is not None:
                    if is_deferred(result.__class__):
                        resolve_from_thread(result)
                    result = None  # as in invoke_async
            except BaseException as error:
                invocation.record_failure(item, error)
            if item is invocation.checkpoint_item:
                invocation.check_deadline()
            if context != clean_context:
                return False
        return True


def _set_done(done: asyncio.Future[None]) -> None:
    if not done.done():
        done.set_result(None)


@cache
def detect_unawaited_coroutines() -> None:
    """Fails an attempt that passes its record, value or data to an async function and discards the coroutine.

    A decorator without `return` or `await` does that. The interpreter reports it only through this hook, which
    issues the "never awaited" warning and, unlike the warning, does not depend on the app's filters.
    """
    issue_warning = warnings._warn_unawaited_coroutine  # type: ignore[attr-defined]

    def fail_attempt(coroutine: CoroutineType[Any, Any, Any]) -> None:
        if isinstance(invocation := CURRENT_INVOCATION.get(), HandlerInvocation) and coroutine.cr_frame:
            values = list(coroutine.cr_frame.f_locals.values())
            values += [argument for value in values if type(value) is tuple for argument in value]  # *args
            value_ids = {id(value) for value in values if value is not None}
            for item in [invocation.current_item, *(invocation.records if invocation.settings.batch else ())]:
                parts = (item, item.value, item._data) if isinstance(item, Record) else (item,)
                if not value_ids.isdisjoint(map(id, parts)):
                    message = f"{coroutine.__qualname__} was called but never awaited, so its code has not run."
                    invocation.record_failure(item, TypeError(message))
        issue_warning(coroutine)

    warnings._warn_unawaited_coroutine = fail_attempt  # type: ignore[attr-defined]
