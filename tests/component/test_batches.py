"""Batch handlers: failures of single records, and bisection of a batch that times out."""

import asyncio

from tests.component.harness_helpers import get_values, run_backlog
from topology import Fatal
from topology.testing import Harness


def test_each_line_that_calls_fail_has_its_own_fingerprint():
    def validate(records):
        for record in records:
            if record.value == b"empty":
                record.fail(Fatal("no rows"))
            else:
                record.fail(Fatal(f"no price in {record.offset}"))

    with Harness(validate, batch=10) as harness:
        run_backlog(harness, ["empty", "unpriced", "unpriced"])
        empty_error, first_price_error, second_price_error = (dead_letter.error for dead_letter in harness.dead_letters)
        assert empty_error.fingerprint != first_price_error.fingerprint == second_price_error.fingerprint
        assert 'record.fail(Fatal("no rows"))' in empty_error.trace


def test_timed_out_batch_is_bisected_until_only_the_hanging_record_fails():
    async def handle(records):
        if b"hang" in get_values(records):
            await asyncio.Event().wait()

    with Harness(handle, batch=4, timeout="30ms", retry=[]) as harness:
        run_backlog(harness, ["a", "hang", "b", "c"])
        assert [(envelope.value, envelope.error.type) for envelope in harness.dead_letters] == [
            (b"hang", "topology.HandlerTimeout")
        ]
        assert harness.ledger.passed == 3
