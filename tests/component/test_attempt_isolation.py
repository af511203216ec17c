"""Context variables, cancellations and sends of one attempt do not affect another."""

import asyncio
import time
from contextvars import ContextVar

import pytest

from tests.component.harness_helpers import run_backlog
from tests.component.wrappers import wrap_async, wrap_plain
from topology.testing import Harness

TENANT = ContextVar("tenant", default=None)


@pytest.mark.parametrize("wrap", [wrap_plain, wrap_async, lambda function: wrap_plain(wrap_async(function))])
@pytest.mark.parametrize("settings", [{}, {"concurrency": 4}, {"batch": 1}], ids=str)
def test_each_attempt_starts_with_the_context_variables_of_startup(wrap, settings):
    observed_tenants = []

    def handle(argument):
        record = argument[0] if "batch" in settings else argument
        observed_tenants.append(TENANT.get())
        if record.value:
            TENANT.set(record.value)

    token = TENANT.set("startup")
    with Harness(wrap(handle), **settings) as harness:
        TENANT.reset(token)
        run_backlog(harness, ["a", "", "b", "c", "", ""] * 20)
        harness.send("")
        assert observed_tenants == ["startup"] * 121
        assert harness.ledger.passed == 121


@pytest.mark.parametrize(
    "schedule_cancellation",
    [
        lambda: asyncio.get_running_loop().call_later(0.02, asyncio.current_task().cancel),
        lambda: asyncio.current_task().cancel(),
    ],
    ids=["later", "now"],
)
def test_cancellation_pending_after_a_handler_returns_fails_no_other_record(schedule_cancellation):
    async def handle(record):
        if record.value == b"cancel":
            schedule_cancellation()
        else:
            await asyncio.sleep(0.05)

    with Harness(handle, retry=[]) as harness:
        run_backlog(harness, ["cancel", "wait", "wait", "cancel"])
        time.sleep(0.05)  # the second cancellation arrives while no handler is running
        harness.send("wait")
        assert (harness.ledger.passed, harness.dead_letters) == (5, [])


def test_send_on_a_record_whose_attempt_has_ended_raises():
    previous_records = []

    async def handle(record):
        if previous_records:
            previous_records[0].send("out", b"late")
        previous_records.append(record)

    with Harness(handle, retry=[]) as harness:
        harness.send("first")
        harness.send("second")
        assert "after the attempt" in harness.dead_letters[0].error.message and harness.outputs == []
