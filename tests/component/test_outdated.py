"""`detect_outdated`: a re-drive does not apply an old record after a later record of its key."""

import random

import pytest

from tests.component.harness_helpers import get_output_values
from topology import Fatal
from topology.testing import Harness

REASON_OUTDATED = "outdated by a later record of their key (use include_outdated)"


async def apply_update(record):
    if record.value.startswith(b"bad") and not record.redrives:
        raise Fatal("invalid")
    if record.value.startswith(b"flaky") and not record.redrives:
        raise ConnectionError
    if record.value == b"bad, then flaky" and record.attempt == 1:
        raise ConnectionError
    record.send("applied", record.value, key=record.key)


def count_outdated(harness):
    return harness.command("skip", outdated=True, why="count", dry_run=True).total


@pytest.fixture
def harness():
    with Harness(apply_update, order="key", retry=["1s"]) as harness:
        yield harness


def test_redrive_leaves_out_a_dead_letter_after_a_later_record_of_its_key_passed(harness):
    harness.send("bad iban=OLD", key="a")
    harness.send("iban=NEW", key="a")
    harness.send("bad other", key="b")
    job = harness.redrive()
    assert get_output_values(harness) == ["iban=NEW", "bad other"]
    assert (job.succeeded, job.left_out, harness.ledger.dead) == (1, {REASON_OUTDATED: 1}, 1)
    assert harness.redrive(force=True).sent == 0
    assert harness.redrive(include_outdated=True).succeeded == 1


def test_outdated_selector_skips_only_outdated_dead_letters(harness):
    outdated_id = harness.send("bad", key="a")
    harness.send("new", key="a")
    harness.send("bad", key="a")
    harness.send("bad", key=None)
    harness.send("new", key=None)
    assert harness.command("skip", outdated=True, why="superseded").sent == 1
    assert [envelope.id for envelope in harness.archive] == [outdated_id]


def test_dead_letters_of_one_key_are_redriven_in_order(harness):
    for index in range(3):
        harness.send(f"bad {index}", key="a")
    assert harness.redrive().succeeded == 3
    assert get_output_values(harness) == ["bad 0", "bad 1", "bad 2"]


def test_successful_replay_of_a_later_record_outdates_an_earlier_one(harness):
    harness.send("bad 0", key="a")
    harness.redrive(ids=[harness.send("bad 1", key="a")])
    assert harness.redrive().left_out == {REASON_OUTDATED: 1}


@pytest.mark.parametrize(
    "settings", [{"order": "key"}, {"detect_outdated": True}, {"detect_outdated": True, "concurrency": 4}]
)
def test_replay_behind_a_later_record_in_the_source_is_withdrawn(settings):
    with Harness(apply_update, **settings) as harness:
        harness.send("bad OLD", key="a")
        harness.command("pause")
        harness.send("NEW", key="a")
        job = harness.redrive()
        assert harness.ledger.replaying == 1
        harness.command("resume")
        job = harness.job(job.id)
        assert get_output_values(harness) == ["NEW"]
        assert (job.state, job.sent, job.failed, job.left_out) == ("done", 0, 0, {REASON_OUTDATED: 1})
        assert (harness.ledger.dead, harness.ledger.replaying, count_outdated(harness)) == (1, 0, 1)


def test_replay_waiting_in_a_tier_is_withdrawn_when_a_later_record_passes():
    with Harness(apply_update, detect_outdated=True, retry=["1m"]) as harness:
        harness.send("bad, then flaky", key="a")
        job = harness.redrive()
        harness.send("NEW", key="a")
        harness.advance("1m")
        assert (get_output_values(harness), harness.job(job.id).left_out) == (["NEW"], {REASON_OUTDATED: 1})
        assert harness.ledger.balanced


@pytest.mark.parametrize("is_same_batch", [False, True])
def test_retried_record_is_an_outdated_dead_letter_if_a_later_record_passed(is_same_batch):
    with Harness(apply_update, detect_outdated=True, retry=["1m"]) as harness:
        harness.send("flaky OLD", key="a", run=not is_same_batch)
        harness.send("NEW", key="a")
        harness.advance("1m")
        assert harness.redrive().left_out == {REASON_OUTDATED: 1}


@pytest.mark.parametrize("settings", [{}, {"order": "key", "detect_outdated": False}])
def test_nothing_is_outdated_without_detection(settings):
    with Harness(apply_update, **settings) as harness:
        harness.send("bad OLD", key="a")
        harness.send("NEW", key="a")
        assert (count_outdated(harness), harness.redrive().succeeded) == (0, 1)


def test_outdated_flag_survives_repair_archive_and_a_failed_replay():
    async def fail_first_offset(record):
        if record.offset == 0:
            raise Fatal

    with Harness(fail_first_offset, order="key") as harness:
        record_id = harness.send("OLD", key="a")
        harness.send("NEW", key="a")
        harness.command("repair", repairs=[{"id": record_id, "value": "repaired"}])
        harness.command("archive", all=True, why="test")
        harness.command("restore", all=True)
        assert harness.redrive(include_outdated=True).failed == 1
        assert count_outdated(harness) == 1


def test_restored_dead_letter_is_outdated_by_a_record_that_passed_while_it_was_archived(harness):
    for key in "abc":
        harness.send(f"bad {key}", key=key)
    still_archived_id = harness.send("bad c again", key="c")
    harness.command("archive", all=True, why="test")
    harness.send("NEW", key="a")
    harness.command("restore", ids=[envelope.id for envelope in harness.archive if envelope.id != still_archived_id])
    assert harness.redrive().left_out == {REASON_OUTDATED: 1}
    assert get_output_values(harness) == ["NEW", "bad b", "bad c"]


def test_repair_of_the_key_compares_with_the_records_of_the_new_key(harness):
    first_id, second_id = harness.send("bad 1", key="a"), harness.send("bad 2", key="b")
    harness.send("NEW", key="a")
    harness.command("repair", repairs=[{"id": first_id, "key": "c"}, {"id": second_id, "key": "a"}])
    assert harness.redrive().left_out == {REASON_OUTDATED: 1}
    assert get_output_values(harness) == ["NEW", "bad 1"]


def test_outdated_plan_ignores_a_dead_letter_that_became_outdated_after_the_dry_run(harness):
    first_id, _ = harness.send("bad", key="a"), harness.send("bad", key="b")
    harness.send("NEW", key="a")
    plan = harness.command("skip", outdated=True, why="test", dry_run=True)
    harness.send("NEW", key="b")
    harness.command("skip", outdated=True, why="test", plan=plan.id)
    assert [envelope.id for envelope in harness.archive] == [first_id]


def test_no_key_is_looked_up_while_no_dead_letter_is_open(harness, monkeypatch):
    harness.send("bad", key="a")
    harness.redrive()
    harness.send("flaky", key="b")
    monkeypatch.setattr("topology.stores.key_tracker.hash_key", lambda key: pytest.fail(f"{key} was looked up"))
    harness.send("good", key="a")
    assert get_output_values(harness) == ["bad", "good"]


@pytest.mark.parametrize("seed", range(20))
def test_replay_is_never_applied_after_a_later_record_for_any_combination_of_settings(seed):
    generator = random.Random(seed)
    settings = {
        "detect_outdated": True,
        "order": generator.choice(["key", "none"]),
        "retry": ["1s"],
        "concurrency": generator.choice([1, 3]),
        "batch": generator.choice([None, 5]),
        "breaker": generator.choice([False, False, True]),
    }
    successful_calls = []

    async def handle(argument):
        for record in argument if settings["batch"] else [argument]:
            if record.redrives < int(record.value[:1]):
                record.fail(Fatal() if record.value.endswith(b"fatal") else ConnectionError())
            else:
                successful_calls.append((record.key, record.offset, record.redrives))

    with Harness(handle, **settings) as harness:
        for _ in range(120):
            value = generator.choice(["0", "0", "1 fatal", "1 flaky", "2 flaky"])
            harness.send(value, key=str(generator.randrange(25)), run=generator.random() < 0.2)
            match generator.randrange(25):
                case 0:
                    harness.redrive(abort_above=1, target=generator.choice(["source", "private"]))
                case 1:
                    harness.advance("1s")
                case 2:
                    harness.command(generator.choice(["archive", "restore"]), limit=3, why="test")
                case 3:
                    harness.command(generator.choice(["pause", "resume", "resume"]))
        harness.command("resume")
        harness.advance("4h")
        harness.command("restore", all=True)
        latest_offset_by_key = {}
        for key, offset, redrive_count in successful_calls:
            assert not redrive_count or offset > latest_offset_by_key.get(key, -1)
            latest_offset_by_key[key] = max(offset, latest_offset_by_key.get(key, -1))
        expected_ids = [
            envelope.id
            for envelope in harness.dead_letters
            if envelope.source.offset < latest_offset_by_key.get(envelope.key, -1)
        ]
        harness.command("skip", outdated=True, why="test")
        assert [envelope.id for envelope in harness.archive] == expected_ids != []
        assert harness.ledger.balanced and harness.ledger.replaying == 0
