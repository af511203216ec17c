"""A short fault run, and tests that the checks detect violations."""

from dataclasses import replace
from itertools import repeat

import pytest

from tests.chaos.checks import find_violations
from tests.chaos.faults import Kill, Restart, Suspend
from tests.chaos.run import FaultRun
from tests.support.service import Service


def get_failed_checks(results):
    return {name: lines[:3] for name, lines in find_violations(results).items() if lines}


@pytest.fixture(scope="module")
def results(bootstrap, tmp_path_factory):
    """Six faults. The kill in an open transaction keeps its disk, which avoids the 10 s transaction timeout."""
    faults = [Kill("store", "deleted"), Suspend("produce"), Kill("offsets", "kept")]
    faults += [Restart(), Kill("handler", "corrupted"), Kill("redrive", "kept")]
    with Service({"bootstrap.servers": bootstrap}, tmp_path_factory.mktemp("chaos")) as service:
        return FaultRun(service, seed=1, mode="key").execute(
            iter(faults * 9), len(faults), record_count=10_000, rate=500
        )


def test_all_checks_pass_in_key_order_after_six_faults(results):
    assert get_failed_checks(results) == {}
    assert all([results.replays, results.waiting, results.dead, results.closed])


@pytest.mark.parametrize(
    ("check", "alter_results"),
    [
        ("nothing_lost", lambda run: {"outputs": run.outputs[1:]}),
        ("exactly_once", lambda run: {"outputs": run.outputs + run.outputs[:1]}),
        ("exactly_once", lambda run: {"retries": run.retries + run.retries[:1]}),
        ("attempts_add_up", lambda run: {"retries": [retry for retry in run.retries if retry.attempts != 1]}),
        ("nothing_blocks", lambda run: {"outputs": [], "waiting": run.retries}),
        (
            "never_early",
            lambda run: {
                "calls": [call._replace(timestamp_ms=call.timestamp_ms - 999 * call.attempt) for call in run.calls]
            },
        ),
        ("disk_is_a_cache", lambda run: {"restored_dead_letter_count": run.restored_dead_letter_count - 1}),
        ("replays_in_order", lambda run: {"replays": run.replays[::-1]}),
        ("keys_in_order", lambda run: {"outputs": run.outputs[::-1]}),
        ("outdated_are_marked", lambda run: {"outdated_ids": run.outdated_ids ^ {run.dead[0].id}}),
        ("ledger_matches", lambda run: {"dead": run.dead[1:]}),
    ],
)
def test_each_check_detects_altered_results(results, check, alter_results):
    assert check in get_failed_checks(replace(results, **alter_results(results)))


def test_nothing_lost_fails_when_offsets_are_committed_before_records(service):
    run = FaultRun(service, seed=1, worker_count=1, env={"CHAOS_BREAK": "1"})
    results = run.execute(repeat(Kill("between", "kept")), 1, record_count=1000, rate=500, progress_timeout_seconds=10)
    assert len(run.injected_faults) == 1
    assert get_failed_checks(results)["nothing_lost"][0].endswith("is lost")
