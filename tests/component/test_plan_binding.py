"""A confirmed plan acts on no entry that its dry run did not count."""

import random

import pytest

from tests.component.harness_helpers import get_output_values
from topology import Fatal
from topology.errors import UserError
from topology.policy.job_progress import REASON_BEYOND_LIMIT, REASON_CHANGED
from topology.testing import Harness


async def fail_until_redriven(record):
    if not record.redrives or record.value == b"always":
        raise Fatal("invalid")
    if record.value == b"slow" and record.attempt == 1:
        raise ConnectionError
    record.send("out", record.id)


@pytest.fixture
def harness():
    with Harness(fail_until_redriven, retry=["1m"]) as harness:
        yield harness


def send_records(harness, record_count, value="order"):
    ids = [harness.send(value, run=False) for _ in range(record_count)]
    harness.advance("1ms")
    return ids


def get_ids(envelopes):
    return [envelope.id for envelope in envelopes]


def test_restore_plan_ignores_entries_archived_after_it(harness):
    earlier_ids, later_ids = send_records(harness, 200), send_records(harness, 10)
    harness.command("archive", ids=later_ids, why="first")
    plan = harness.command("restore", all=True, dry_run=True)
    harness.command("archive", ids=earlier_ids, why="another operator")
    job = harness.command("restore", all=True, plan=plan.id)
    assert (plan.total, job.sent, job.left_out) == (10, 10, {})
    assert get_ids(harness.dead_letters) == later_ids


def test_redrive_plan_ignores_entries_restored_after_it(harness):
    archived_ids, planned_ids = send_records(harness, 210), send_records(harness, 122)
    harness.command("archive", ids=archived_ids, why="old")
    plan = harness.redrive(dry_run=True)
    harness.command("restore", all=True)
    assert harness.redrive(plan=plan.id).succeeded == plan.total == 122
    assert get_output_values(harness) == planned_ids


def test_running_job_ignores_entries_restored_while_it_runs(harness):
    ids = send_records(harness, 40)
    harness.command("archive", ids=ids[10:30], why="old")
    job = harness.redrive(rate=1)
    harness.advance("3s")
    harness.command("restore", all=True)
    harness.advance("1m")
    assert harness.job(job.id).state == "done"
    assert get_output_values(harness) == ids[:10] + ids[30:]


def test_limited_plan_does_not_replace_entries_closed_after_it(harness):
    ids = send_records(harness, 20)
    plan = harness.command("skip", limit=5, why="test", dry_run=True)
    assert (plan.total, sum(plan.plan.causes.values()), plan.left_out) == (5, 5, {REASON_BEYOND_LIMIT: 15})
    harness.redrive(ids=ids[:2])
    job = harness.command("skip", limit=5, why="test", plan=plan.id)
    assert get_ids(harness.archive) == ids[2:5]
    assert job.left_out == {REASON_BEYOND_LIMIT: 15, REASON_CHANGED: 2}


def test_plan_leaves_out_an_entry_repaired_after_it(harness):
    first_id, second_id = send_records(harness, 2)
    plan = harness.command("erase", all=True, why="test", dry_run=True)
    harness.command("repair", repairs=[{"id": first_id, "value": "repaired"}])
    assert harness.command("erase", all=True, why="test", plan=plan.id).left_out == {REASON_CHANGED: 1}
    assert get_ids(harness.dead_letters) == [first_id]
    assert [envelope.id for envelope in harness.archive if envelope.closed.action == "erase"] == [second_id]


def test_plan_leaves_out_an_entry_that_was_in_flight_during_the_dry_run():
    async def fail_always(record):
        raise ConnectionError if record.redrives else Fatal

    with Harness(fail_always, retry=["1m"]) as harness:
        in_flight_id, counted_id = send_records(harness, 2)
        harness.redrive(ids=[in_flight_id])
        plan = harness.command("skip", all=True, why="test", dry_run=True)
        harness.advance("1m")
        assert harness.ledger.replaying == 0
        harness.command("skip", all=True, why="test", plan=plan.id)
        assert get_ids(harness.archive) == [counted_id]


def test_empty_plan_ignores_later_dead_letters(harness):
    plan = harness.redrive(dry_run=True)
    send_records(harness, 3)
    assert harness.redrive(plan=plan.id).total == 0


@pytest.mark.parametrize("fields", [{"limit": 1}, {"force": True}, {"include_outdated": True}, {"key": "k"}])
def test_plan_of_another_selection_is_rejected(harness, fields):
    send_records(harness, 2)
    plan = harness.redrive(dry_run=True)
    with pytest.raises(UserError, match="another command or selection"):
        harness.redrive(plan=plan.id, **fields)
    with pytest.raises(UserError, match="another command or selection"):
        harness.command("skip", all=True, why="test", plan=plan.id)
    assert harness.ledger.dead == 2


def test_unknown_plan_is_rejected(harness):
    executed_job = harness.redrive()
    for plan_id in ("missing", executed_job.id):
        with pytest.raises(UserError, match="not a finished dry run"):
            harness.redrive(plan=plan_id)


def test_command_id_is_idempotent_with_a_different_plan(harness):
    send_records(harness, 2, "always")
    for _ in range(2):
        assert harness.redrive(id="fix", plan=harness.redrive(dry_run=True).id).sent == 2
    assert [envelope.redrives for envelope in harness.dead_letters] == [1, 1]


@pytest.mark.parametrize("seed", range(20))
def test_confirmed_plan_acts_on_a_subset_of_what_it_counted_after_random_commands(harness, seed):
    generator = random.Random(seed)

    def run_random_commands():
        for _ in range(6):
            ids.extend(send_records(harness, generator.randrange(1, 4), generator.choice(["order", "always"])))
            command = generator.choice(["archive", "restore", "redrive"])
            harness.command(command, ids=generator.sample(ids, len(ids) // 2 + 1), why="another operator")
            harness.advance("1s")

    ids = []
    run_random_commands()
    command, limit_field = generator.choice(["skip", "restore"]), generator.choice([{}, {"limit": 3}])
    counted_ids = get_ids(harness.archive if command == "restore" else harness.dead_letters)[: limit_field.get("limit")]
    plan = harness.command(command, all=True, why="test", dry_run=True, **limit_field)
    assert plan.total == len(counted_ids)
    run_random_commands()
    previously_archived_ids = set(get_ids(harness.archive))
    job = harness.command(command, all=True, why="test", plan=plan.id, **limit_field)
    affected_ids = previously_archived_ids ^ set(get_ids(harness.archive))
    assert affected_ids <= set(counted_ids)
    assert len(affected_ids) == job.sent == plan.total - job.left_out.get(REASON_CHANGED, 0)
