"""A re-drive job: its rate limit, the commands that control it, and its abort threshold."""

import pytest

from tests.component.harness_helpers import run_backlog
from topology import Fatal
from topology.testing import Harness


def test_job_keeps_its_rate_and_can_be_paused_throttled_and_cancelled():
    async def handle(record):
        if not record.redrives:
            raise Fatal

    with Harness(handle) as harness:
        run_backlog(harness, ["x"] * 1000)
        job_id = harness.redrive(rate=10).id
        harness.advance("10s")
        assert harness.job(job_id).sent == pytest.approx(100, abs=2)
        harness.command("pause", job=job_id)
        harness.advance("1m")
        harness.command("resume", job=job_id)
        harness.command("throttle", job=job_id, rate=50)
        harness.advance("10s")
        assert harness.job(job_id).sent == pytest.approx(600, abs=20)
        harness.command("cancel", job=job_id)
        harness.advance("1m")
        assert (harness.job(job_id).state, harness.ledger.dead) == ("cancelled", 1000 - harness.job(job_id).sent)


def test_job_is_not_aborted_by_a_few_failures_that_finish_last():
    async def handle(record):
        if not record.redrives:
            raise Fatal
        if record.offset % 20 == 0:
            raise ValueError

    with Harness(handle) as harness:
        run_backlog(harness, ["x"] * 2000)
        job_id = harness.redrive(rate=5).id
        harness.advance("1h")
        assert (harness.job(job_id).state, harness.job(job_id).failed) == ("done", 100)


def test_job_aborts_when_its_later_replays_fail():
    async def handle(record):
        if not record.redrives or record.offset >= 1500:
            raise Fatal

    with Harness(handle) as harness:
        run_backlog(harness, ["x"] * 2000)
        job_id = harness.redrive(rate=100).id
        harness.advance("1m")
        assert harness.job(job_id).state == "aborted" and harness.job(job_id).failed < 50
