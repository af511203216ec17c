"""The circuit breaker: probes, `breaker_max_pause`, and which errors open it."""

from tests.component.harness_helpers import raise_fatal, run_backlog
from topology.testing import Harness


def test_probes_reach_valid_records_after_consecutive_failing_records():
    async def handle(record):
        if record.value == b"bad":
            raise ValueError

    with Harness(handle, breaker=True, retry=["1s"]) as harness:
        for value in ["bad"] * 200 + ["good"] * 50:
            harness.send(value, run=False)
        harness.advance("10m")
        assert harness.ledger.passed == 50
        harness.advance("4h")
        assert (harness.ledger.dead, harness.paused) == (200, None)


def test_breaker_pause_ends_after_breaker_max_pause():
    async def handle(record):
        raise ValueError

    with Harness(handle, breaker=True, breaker_max_pause="10m", retry=["1s"]) as harness:
        for _ in range(100):
            harness.send("bad", run=False)
        harness.advance("9m")
        assert (harness.paused, harness.ledger.dead) == ("breaker", 0)
        harness.advance("2m")
        assert (harness.paused, harness.ledger.dead) == (None, 100)
        assert {dead_letter.attempts for dead_letter in harness.dead_letters} == {2}


def test_fatal_errors_do_not_open_the_breaker():
    with Harness(raise_fatal, breaker=True) as harness:
        run_backlog(harness, ["bad"] * 100)
        assert (harness.paused, harness.ledger.dead) == (None, 100)
