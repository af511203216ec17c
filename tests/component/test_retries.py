"""`RetryAfter` overrides the retry delay, and `fatal` prevents a retry."""

import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from topology import RetryAfter
from topology.testing import Harness


async def raise_in_task_group(error):
    async def fail():
        raise error

    async with asyncio.TaskGroup() as group:
        group.create_task(fail())


async def raise_as_cause(error):
    raise RuntimeError("client retries exhausted") from error


async def raise_directly(error):
    raise error


@pytest.mark.parametrize("raise_error", [raise_directly, raise_in_task_group, raise_as_cause])
@pytest.mark.parametrize(
    ("create_delay", "min_ms", "max_ms"),
    [
        (lambda: 120, 120_000, 120_000),
        (lambda: "120.5", 120_500, 120_500),
        (lambda: format_datetime(datetime.now(UTC) + timedelta(seconds=120), usegmt=True), 110_000, 120_000),
        (lambda: "Sun Nov  6 08:49:37 1994", 0, 0),
    ],
    ids=["seconds", "decimal", "date", "past date"],
)
def test_retry_after_sets_the_delay_however_it_is_raised(raise_error, create_delay, min_ms, max_ms):
    async def handle(record):
        try:
            raise ConnectionError("HTTP 429")
        except ConnectionError as cause:
            (error := RetryAfter(create_delay())).__cause__ = cause
        await raise_error(error)

    with Harness(handle, retry=["1s"], fatal=[ConnectionError]) as harness:
        harness.send("order")
        harness.advance("1h")
        first_attempt, second_attempt = harness.attempts
        assert min_ms <= second_attempt.at - first_attempt.at <= max_ms
        assert harness.dead_letters[0].error.cause == "ConnectionError: HTTP 429"


def test_retry_after_accepts_a_header_value_in_seconds():
    async def handle(record):
        if record.attempt == 1:
            raise RetryAfter("7")

    with Harness(handle, retry=["5s", "1m"]) as harness:
        harness.send("x")
        harness.advance("1m")
        assert harness.attempts[1].at - harness.attempts[0].at == 7000


def test_timeout_listed_as_fatal_by_its_public_name_is_not_retried():
    with Harness(lambda record: asyncio.sleep(20), timeout="50ms", fatal=["topology.HandlerTimeout"]) as harness:
        harness.send("order")
        assert [(envelope.reason, envelope.attempts) for envelope in harness.dead_letters] == [("fatal", 1)]
