"""An erase covers dead, waiting and held records, and leaves all other records in order."""

import random

import pytest

from tests.component.harness_helpers import get_output_values
from topology import Fatal
from topology.formats.index import compute_key_hint
from topology.testing import Harness


async def handle(record):
    if record.value.startswith(b"fatal"):
        raise Fatal(record.value)
    if record.value.startswith(b"flaky") and record.attempt < 3:
        raise ConnectionError(record.value)
    record.send("out", record.value)


def get_receipt_ids(harness):
    assert "secret" not in repr(harness.archive)
    return [envelope.id for envelope in harness.archive if envelope.closed.action == "erase"]


@pytest.mark.parametrize("order", ["none", "key"])
def test_erase_by_key_covers_dead_waiting_and_held_records(order):
    with Harness(handle, order=order, retry=["1m", "1h"]) as harness:
        ids = [harness.send(value, key="K") for value in ("fatal secret", "flaky secret 1")]
        harness.advance("1m")
        ids += [harness.send(f"flaky secret {index}", key="K") for index in (2, 3)]
        harness.send("flaky other", key="other")
        plan = harness.command("erase", key="K", why="request", dry_run=True)
        assert (plan.total, plan.plan.waiting, harness.archive) == (4, 0, [])
        job = harness.command("erase", key="K", why="request", plan=plan.id)
        assert (job.succeeded, job.left_out, get_receipt_ids(harness)) == (4, {}, ids)
        attempt_count = len(harness.attempts)
        harness.send("later", key="K")
        harness.advance("1d")
        assert not [call for call in harness.attempts[attempt_count:] if b"secret" in call.value]
        assert get_output_values(harness) == ["later", "flaky other"]
        ledger = harness.ledger
        assert (ledger.waiting, ledger.held, ledger.dead, ledger.closed, ledger.balanced) == (0, 0, 0, 4, True)


def test_erase_by_key_ignores_a_waiting_record_whose_key_hint_collides():
    colliding_key = next(
        key for index in range(10**7) if compute_key_hint(key := b"%d" % index) == compute_key_hint(b"K")
    )
    with Harness(handle, retry=["1m", "1m"]) as harness:
        harness.send("flaky other", key=colliding_key)
        assert harness.command("erase", key="K", why="request").total == 0
        harness.advance("1h")
        assert get_output_values(harness) == ["flaky other"]


@pytest.mark.parametrize("seed", range(8))
def test_erase_by_ids_keeps_the_other_records_of_the_key_in_order(seed):
    with Harness(handle, order="key", retry=["1m", "1m"]) as harness:
        values_by_id = {harness.send(value, key="K"): value for value in ["flaky 0", *map(str, range(1, 6))]}
        erased_ids = random.Random(seed).sample(sorted(values_by_id), seed % 6 + 1)
        job = harness.command("erase", ids=erased_ids, why="request")
        assert (job.succeeded, job.left_out) == (len(erased_ids), {})
        harness.send("last", key="K")
        harness.advance("1h")
        assert get_output_values(harness) == [
            *(value for record_id, value in values_by_id.items() if record_id not in erased_ids),
            "last",
        ]
        assert (harness.ledger.held, harness.ledger.balanced) == (0, True)


def test_erase_plan_ignores_records_held_after_the_dry_run():
    with Harness(handle, order="key", retry=["1m", "1h"]) as harness:
        planned_ids = [harness.send(value, key="K") for value in ("flaky secret", "held secret")]
        plan = harness.command("erase", key="K", why="request", dry_run=True)
        harness.send("later", key="K")
        harness.advance("1m")  # the waiting record moves to the next tier
        harness.command("erase", key="K", why="request", plan=plan.id)
        assert (get_receipt_ids(harness), get_output_values(harness)) == (planned_ids, ["later"])


def test_erase_of_all_leaves_waiting_records_and_counts_them():
    with Harness(handle, retry=["1m", "1m"]) as harness:
        harness.send("flaky", key="K")
        job = harness.command("erase", all=True, why="test")
        harness.advance("1h")
        assert (job.total, job.plan.waiting, get_output_values(harness)) == (0, 1, ["flaky"])


@pytest.mark.parametrize("target", ["source", "private"])
def test_erase_withdraws_a_replay_that_is_held_behind_an_erased_record(target):
    with Harness(handle, order="key", retry=["1m", "1m"]) as harness:
        ids = [harness.send(value, key="K") for value in ("fatal secret", "flaky secret")]
        redrive_job = harness.redrive(target=target)
        assert (harness.ledger.held, harness.ledger.replaying) == (1, 1)
        erase_job = harness.command("erase", key="K", why="request")
        harness.send("later", key="K")
        harness.advance("1h")
        assert (erase_job.succeeded, erase_job.left_out, get_receipt_ids(harness)) == (2, {}, ids)
        assert [call.value for call in harness.attempts[2:]] == [b"later"]
        assert (harness.job(redrive_job.id).state, harness.job(redrive_job.id).left_out) == (
            "done",
            {"erased while in flight": 1},
        )
        ledger = harness.ledger
        assert (ledger.held, ledger.replaying, ledger.dead, ledger.balanced) == (0, 0, 0, True)


def test_erase_withdraws_a_replay_that_waits_for_its_key_lock():
    with Harness(handle, quick=["10s", "10s"]) as harness:
        dead_id = harness.send("fatal secret", key="K")
        harness.send("flaky", key="K")  # keeps the key locked during its quick retries
        harness.redrive()
        erase_job = harness.command("erase", ids=[dead_id], why="request")
        harness.advance("1m")
        assert (erase_job.succeeded, erase_job.left_out) == (1, {})
        assert [call.value for call in harness.attempts] == [b"fatal secret", b"flaky", b"flaky", b"flaky"]
        assert (harness.ledger.replaying, harness.ledger.dead, harness.ledger.balanced) == (0, 0, True)
