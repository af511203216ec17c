"""The handler `timeout`: cancellation, retries, and which time counts towards it."""

import asyncio
import contextlib
import threading
import time

import pytest
from prometheus_client import Summary

from tests.component.harness_helpers import run_backlog
from tests.component.wrappers import wrap_async, wrap_future, wrap_plain, wrap_task, wrap_to_thread
from topology import errors
from topology.testing import Harness


@pytest.mark.parametrize(
    "decorate", [Summary("charge_seconds", "", registry=None).time(), wrap_plain, wrap_task, wrap_to_thread]
)
def test_wrapped_async_handler_is_cancelled_on_timeout_and_retried(decorate):
    cancelled_attempts = []

    async def charge(record):
        try:
            await asyncio.sleep(20 if record.attempt == 1 else 0)
        except asyncio.CancelledError:
            cancelled_attempts.append(record.attempt)
            raise

    with Harness(decorate(charge), timeout="300ms") as harness:
        harness.send("order")
        harness.advance("1h")
        assert cancelled_attempts == [1]
        assert [type(call.error) for call in harness.attempts] == [errors.HandlerTimeout, type(None)]


def test_retry_does_not_overlap_a_timed_out_future_that_is_still_running():
    release_event, started_attempts = threading.Event(), []

    def charge(record):
        started_attempts.append(record.attempt)
        release_event.wait(30)

    with Harness(wrap_async(wrap_future(charge)), timeout="200ms", retry=["1s"]) as harness:
        harness.send("order")
        harness.advance("1s")
        assert started_attempts == [1]
        assert harness.dead_letters[0].error.type == "topology.HandlerTimeout"
        release_event.set()


def test_timeout_excludes_time_that_other_calls_block_the_event_loop():
    async def handle(record):
        if record.value == b"block":
            await asyncio.sleep(0)
            time.sleep(0.3)
        else:
            for _ in range(5):
                await asyncio.sleep(0.001)

    with Harness(handle, concurrency=16, timeout="1s", retry=[]) as harness:
        run_backlog(harness, ["wait"] + ["block"] * 6)
        assert (harness.ledger.passed, harness.dead_letters) == (7, [])


def test_timeout_includes_time_that_the_call_blocks_the_event_loop():
    async def handle(record):
        for _ in range(30):
            time.sleep(0.1)
            await asyncio.sleep(0)

    with Harness(handle, timeout="500ms", retry=[]) as harness:
        harness.send("order")
        assert harness.dead_letters[0].error.type == "topology.HandlerTimeout"


@pytest.mark.parametrize("batch", [None, 2])
def test_handler_that_catches_its_timeout_fails_and_sends_nothing(batch):
    async def handle(argument):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        (argument[0] if batch else argument).send("out", "interrupted")

    with Harness(handle, timeout="50ms", retry=[], batch=batch) as harness:
        harness.send("order")
        assert [envelope.error.type for envelope in harness.dead_letters] == ["topology.HandlerTimeout"]
        assert harness.outputs == []
