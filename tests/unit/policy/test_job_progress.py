"""The quotas, rates, in-flight limits and phase transitions of a job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.strategies import seeded
from topology.formats.commands import Command
from topology.formats.status import Job, JobPartitionProgress, Plan
from topology.policy.job_progress import (
    REASON_BEYOND_LIMIT,
    REASON_CHANGED,
    REASON_ERASED,
    REASON_OUTDATED,
    advance_job,
    get_partition_rate,
    get_replay_capacity,
    needs_recount,
    split_proportionally,
)

REDRIVE = Command(command="redrive", all=True)
PLANNING = Job("job", "running", 0, 0, 0, "redrive", "orders", phase="plan", rate=100.0)
PROBING = replace(PLANNING, phase="probe", plan=Plan(400), partitions={0: 300, 1: 100}, total=400)
ACTING = replace(PROBING, phase="act")


def create_progress(partition, matched_count=0, **fields) -> JobPartitionProgress:
    return JobPartitionProgress("job", partition, Plan(matched_count), **fields)


def advance_with_progress(job, **fields) -> Job:
    """Advance `job` with `fields` as the progress of partition 0. Partition 1 has sent nothing."""
    return advance_job(job, REDRIVE, [create_progress(0, **fields), create_progress(1)], 2)


@seeded
@given(st.integers(0, 5000), st.dictionaries(st.integers(0, 50), st.integers(1, 1000), min_size=1))
def test_quotas_sum_to_the_total_and_are_proportional_within_one(total, sizes):
    quotas, total_size = split_proportionally(total, sizes), sum(sizes.values())
    expected_total = min(total, total_size)
    assert sum(quotas.values()) == expected_total
    assert all(abs(quotas[key] * total_size - size * expected_total) < total_size for key, size in sizes.items())


def test_rate_is_split_by_quota():
    assert [get_partition_rate(ACTING, partition) for partition in (0, 1)] == [75, 25]
    assert get_partition_rate(replace(ACTING, rate=None), 0) == 0


@pytest.mark.parametrize(
    ("job", "counts", "expected_capacity"),
    [
        (PROBING, {}, 18),
        (PROBING, {"sent": 18, "failed": 18}, 0),
        (PROBING, {"sent": 18, "succeeded": 2}, 8),
        (ACTING, {"sent": 18, "failed": 18}, 18),
        (ACTING, {"sent": 250, "succeeded": 200}, 700),
    ],
    ids=["initial probes", "failed probes", "slow start", "failures free capacity", "10 seconds at the rate"],
)
def test_replay_capacity_grows_with_successes(job, counts, expected_capacity):
    assert get_replay_capacity(job, REDRIVE, create_progress(0, **counts), 18) == expected_capacity


@pytest.mark.parametrize(("max_in_flight", "expected_capacity"), [(8, 2), (1, 1)])
def test_max_in_flight_is_split_by_quota_with_a_minimum_of_one(max_in_flight, expected_capacity):
    assert (
        get_replay_capacity(ACTING, replace(REDRIVE, max_in_flight=max_in_flight), create_progress(1), 6)
        == expected_capacity
    )


def test_plan_waits_for_every_partition():
    assert advance_job(PLANNING, REDRIVE, [create_progress(0, 300)], 2) == PLANNING


@pytest.mark.parametrize(("command", "expected_phase"), [("redrive", "probe"), ("skip", "act")])
def test_plan_splits_the_limit_and_starts_the_next_phase(command, expected_phase):
    progresses = [create_progress(0, 300), create_progress(1, 100), create_progress(2)]
    job = advance_job(replace(PLANNING, command=command), Command(command=command, limit=40), progresses, 3)
    assert (job.phase, job.partitions, job.total, job.seconds) == (expected_phase, {0: 30, 1: 10}, 40, 0.4)
    assert job.left_out == {REASON_BEYOND_LIMIT: 360}


@pytest.mark.parametrize(
    ("left_out", "expected_message"),
    [({}, "Nothing matches."), ({REASON_OUTDATED: 2}, f"Nothing to do. Left out: 2 {REASON_OUTDATED}.")],
)
def test_empty_plan_ends_the_job_with_the_reason(left_out, expected_message):
    job = advance_job(PLANNING, REDRIVE, [JobPartitionProgress("job", 0, Plan(left_out=left_out))], 1)
    assert (job.state, job.phase, job.message) == ("done", "over", expected_message)


def test_dry_run_with_a_limit_waits_for_the_recount():
    request, progress = replace(REDRIVE, dry_run=True, limit=10), create_progress(0, 300)
    job = advance_job(PLANNING, request, [progress], 1)
    assert job.phase == "plan" and needs_recount(job, progress)
    job = advance_job(job, request, [create_progress(0, 10, is_recounted=True)], 1)
    assert (job.state, job.phase, job.total) == ("done", "over", 10)


def test_confirmed_plan_caps_each_quota_and_reports_changed_entries():
    job = advance_job(PLANNING, REDRIVE, [create_progress(0, 290), create_progress(1, 150)], 2, PROBING)
    assert (job.partitions, job.left_out) == ({0: 290, 1: 100}, {REASON_CHANGED: 10})


@pytest.mark.parametrize(("success_count", "expected_phase"), [(19, "probe"), (20, "act")])
def test_probe_phase_ends_when_80_percent_of_the_probes_succeed(success_count, expected_phase):
    assert advance_with_progress(PROBING, sent=30, succeeded=success_count).phase == expected_phase


def test_probe_phase_ends_when_no_partition_can_send_more():
    progresses = [create_progress(0, sent=18, succeeded=15, failed=3), create_progress(1, finished=True)]
    assert advance_job(PROBING, REDRIVE, progresses, 2).phase == "act"


@pytest.mark.parametrize(
    ("sent_count", "failure_count", "expected_state"),
    [(2, 2, "running"), (3, 3, "aborted"), (100, 20, "running"), (100, 21, "aborted")],
)
def test_redrive_aborts_above_the_failure_threshold(sent_count, failure_count, expected_state):
    assert advance_with_progress(ACTING, sent=sent_count, failed=failure_count).state == expected_state


def test_partition_over_its_failure_limit_aborts_the_redrive():
    progresses = [create_progress(0, sent=300), JobPartitionProgress("job", 1, Plan(), is_over_failure_limit=True)]
    assert advance_job(ACTING, REDRIVE, progresses, 2).state == "aborted"


@pytest.mark.parametrize(("job", "expected_phase"), [(PLANNING, "over"), (ACTING, "act")])
def test_task_error_aborts_the_job(job, expected_phase):
    job = advance_with_progress(job, error="KeyError")
    assert (job.state, job.phase) == ("aborted", expected_phase)
    assert "KeyError" in job.message


@pytest.mark.parametrize(("state", "expected_state"), [("running", "done"), ("cancelled", "cancelled")])
def test_job_is_over_only_when_no_replay_is_in_flight(state, expected_state):
    progresses = [create_progress(partition, sent=5, succeeded=4, finished=True) for partition in (0, 1)]
    job = advance_job(replace(ACTING, state=state), REDRIVE, progresses, 2)
    assert (job.state, job.phase) == (state, "act")
    job = advance_job(job, REDRIVE, [replace(progress, withdrawn={REASON_ERASED: 1}) for progress in progresses], 2)
    assert (job.state, job.phase, job.sent, job.left_out) == (expected_state, "over", 8, {REASON_ERASED: 2})
