"""A record passes only if its handler ran to completion: awaitables are awaited and generators are rejected."""

import asyncio
import functools
import threading

import pytest
import tenacity
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace

from tests.component.harness_helpers import raise_fatal, run_backlog
from tests.component.wrappers import (
    wrap_async,
    wrap_async_generator,
    wrap_closure,
    wrap_context_manager,
    wrap_future,
    wrap_generator,
    wrap_object,
    wrap_plain,
    wrap_task,
    wrap_thread,
    wrap_to_thread,
)
from tests.support.strategies import seeded
from topology.errors import UserError
from topology.testing import Harness

ignore_never_awaited_warning = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
AWAITED_WRAPPERS = [wrap_plain, wrap_async, functools.partial, wrap_object, wrap_future, wrap_to_thread, wrap_task]
REJECTED_WRAPPERS = [wrap_thread, wrap_generator, wrap_async_generator, wrap_context_manager, wrap_closure]


@ignore_never_awaited_warning
@seeded
@given(
    layers=st.lists(st.tuples(st.sampled_from(AWAITED_WRAPPERS * 3 + REJECTED_WRAPPERS), st.booleans()), max_size=5),
    is_async=st.booleans(),
    batch=st.sampled_from([None, 2]),
    decode=st.sampled_from([None, "raw"]),
)
def test_record_passes_only_if_the_innermost_function_finished(layers, is_async, batch, decode):
    finished_offsets = set()

    def handle_sync(argument):
        records = argument if batch else [argument]
        if any(record.value == b"bad" for record in records):
            raise ValueError("bad record")
        finished_offsets.update(record.offset for record in records)

    async def handle_async(argument):
        await asyncio.sleep(0)
        handle_sync(argument)

    handler = handle_async if is_async else handle_sync
    for wrap, uses_wraps in layers:
        handler = functools.wraps(handler)(wrap(handler)) if uses_wraps else wrap(handler)
    is_awaitable = all(wrap in AWAITED_WRAPPERS for wrap, _ in layers)
    try:
        harness = Harness(handler, batch=batch, decode=decode, retry=[])
    except UserError as error:
        assert not is_awaitable and "yield" in str(error)
        return
    with harness:
        run_backlog(harness, ["good", "bad", "good"])
        passed_offsets = {0, 1, 2} - {dead_letter.source.offset for dead_letter in harness.dead_letters}
        assert harness.ledger.passed == len(passed_offsets)
        assert passed_offsets <= finished_offsets
        assert passed_offsets == ({0, 2} if is_awaitable else set())


def yield_record(record):
    yield record


async def yield_record_async(record):
    yield record


@pytest.mark.parametrize("function", [yield_record, yield_record_async])
@pytest.mark.parametrize(
    "decorate",
    [
        lambda function: functools.wraps(function)(wrap_plain(function)),
        tenacity.retry(stop=tenacity.stop_after_attempt(2)),
        trace.get_tracer("shop").start_as_current_span("charge"),
    ],
    ids=["wraps", "tenacity", "opentelemetry"],
)
def test_decorated_generator_is_rejected_at_startup(decorate, function):
    with pytest.raises(UserError, match="handler has a `yield`"):
        Harness(decorate(function))
    with pytest.raises(UserError, match="decode has a `yield`"):
        Harness(len, decode=decorate(function))


@pytest.mark.parametrize("wrap", [wrap_plain, wrap_async])
def test_generator_returned_by_a_wrapper_fails_the_attempt(wrap):
    with Harness(wrap(yield_record), retry=[]) as harness:
        harness.send("order")
        assert "returned a generator object, whose code has not run" in harness.dead_letters[0].error.message


@ignore_never_awaited_warning
@pytest.mark.parametrize("wrap", [wrap_plain, wrap_async])
@pytest.mark.parametrize("batch", [None, 10])
def test_discarded_coroutine_fails_only_its_record(wrap, batch):
    async def charge(record): ...

    def discard_coroutines(argument):
        return [charge(record) for record in (argument if batch else [argument]) if record.value == b"dropped"]

    with Harness(wrap(discard_coroutines), batch=batch, retry=[]) as harness:
        run_backlog(harness, ["fine", "dropped", "fine"])
        (dead_letter,) = harness.dead_letters
        assert dead_letter.value == b"dropped"
        assert "charge was called but never awaited" in dead_letter.error.message


@ignore_never_awaited_warning
@pytest.mark.parametrize("attribute", ["value", "data"])
def test_discarded_coroutine_of_the_value_or_data_fails_the_attempt(attribute):
    async def save(order): ...

    async def handle(record):
        save(getattr(record, attribute))

    with Harness(handle, decode="json", retry=[]) as harness:
        harness.send('{"cents": 5}')
        assert "never awaited" in harness.dead_letters[0].error.message


def test_awaitable_that_returns_itself_is_awaited_once():
    class SelfReturningAwaitable:
        def __await__(self):
            yield
            return self

    with Harness(wrap_async(lambda record: SelfReturningAwaitable())) as harness:
        harness.send("order")
        assert harness.ledger.passed == 1


def test_sync_handler_runs_in_a_thread_and_its_returned_coroutine_is_awaited():
    thread_names = []

    def wrapper(record):
        thread_names.append(threading.current_thread().name)
        return raise_fatal(record)

    with Harness(wrapper) as harness:
        harness.send("x")
        assert thread_names == ["dlq-handler"] and len(harness.dead_letters) == 1
