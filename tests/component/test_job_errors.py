"""Commands that pass validation are executed, and an error in a job aborts only that job."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.command_strategies import create_command_strategy
from tests.support.strategies import seeded
from topology import Fatal
from topology.errors import UserError
from topology.testing import Harness


async def handle(record):
    if record.offset < 6 and record.offset % 2 == 0 and not record.redrives:
        raise Fatal
    if record.offset in (3, 5):
        raise ConnectionError


@settings(seeded, max_examples=120)
@given(
    st.lists(
        create_command_strategy("source", [f"source:0:{offset}:00000000" for offset in range(9)]),
        min_size=3,
        max_size=8,
    )
)
def test_accepted_commands_are_executed_without_an_internal_error(commands):
    with Harness(handle, order="key", retry=["1h"]) as harness:
        for offset in range(9):
            harness.send("value", key=str(offset % 4), run=False)
        harness.advance("1ms")
        job_ids = []
        for command in commands:
            try:
                job_ids.append(harness.command(**command).id)
            except UserError as error:
                assert "internal error" not in str(error)
            harness.advance("1s")
        harness.command("resume")
        harness.advance("3h")
        assert not [job.message for job in map(harness.job, job_ids) if "internal error" in job.message]
        harness.send("value", key="new")
        assert harness.attempts[-1].key == b"new" and harness.ledger.balanced


@pytest.mark.parametrize("command", ["redrive", "throttle"])
def test_rate_that_is_too_small_to_schedule_is_rejected(command):
    with Harness(handle) as harness:
        harness.send("value")
        fields = {"all": True} if command == "redrive" else {"job": "any"}
        with pytest.raises(UserError, match=r"rate must be at least 0\.001"):
            harness.command(command, rate=1e-320, **fields)


@pytest.mark.parametrize(
    "patch_target",
    [
        "topology.jobs.scanner.JobScanner.count_entries",
        "topology.stores.dead_letter_store.DeadLetterStore.close",
        "topology.policy.job_progress.split_proportionally",
    ],
)
def test_error_in_a_job_aborts_it_and_commits_no_partial_step(monkeypatch, patch_target):
    def raise_error(*arguments, **options):
        raise ZeroDivisionError

    with Harness(handle) as harness:
        harness.send("value")
        with monkeypatch.context() as patches:
            patches.setattr(patch_target, raise_error)
            job = harness.command("skip", all=True, why="test")
        assert (job.state, job.phase) == ("aborted", "over") and "ZeroDivisionError" in job.message
        assert (harness.archive, harness.ledger.dead) == ([], 1)
        assert harness.redrive().succeeded == 1


def test_second_repair_of_the_same_payload_is_left_out():
    with Harness(handle) as harness:
        repair = {"id": harness.send("value"), "replaces": harness.dead_letters[0].get_payload_digest()}
        assert harness.command("repair", repairs=[{**repair, "value": "first"}]).succeeded == 1
        second_job = harness.command("repair", repairs=[{**repair, "value": "second"}])
        assert (second_job.left_out, harness.dead_letters[0].value) == ({"changed by another repair": 1}, b"first")
