"""The commands that act on dead letters: repair, skip, restore, erase and redrive."""

import pytest

from tests.component.harness_helpers import get_values, raise_fatal
from topology import Fatal
from topology.errors import UserError
from topology.testing import Harness


def test_dead_letters_are_repaired_skipped_restored_redriven_and_erased():
    async def handle(record):
        if not record.repaired:
            raise Fatal(f"bad {record.value}")
        record.send("out", record.value)

    with Harness(handle) as harness:
        first_id, second_id = harness.send("secret 1"), harness.send("secret 2")
        harness.command("repair", repairs=[{"id": first_id, "value": "repaired"}])
        harness.command("skip", ids=[second_id], why="test data")
        assert get_values(harness.archive) == [b"secret 1", b"secret 2"]
        assert harness.command("restore", all=True).succeeded == 1
        assert get_values(harness.dead_letters) == [b"repaired", b"secret 2"]
        assert harness.redrive(ids=[first_id]).state == "done" and get_values(harness.outputs) == [b"repaired"]
        assert harness.command("erase", all=True, why="request").succeeded == 2
        assert harness.dead_letters == [] and "secret" not in repr(harness.archive)
        assert [envelope.closed.action for envelope in harness.archive] == ["erase", "erase"]
        assert harness.ledger.balanced


def test_dead_letter_is_redriven_at_most_three_times_unless_forced():
    with Harness(raise_fatal) as harness:
        harness.send("x")
        assert [harness.redrive().failed for _ in range(4)] == [1, 1, 1, 0]
        assert "re-driven 3 times" in harness.redrive().message
        assert harness.redrive(force=True).failed == 1
        assert harness.dead_letters[0].redrives == 4 and len(harness.dead_letters[0].history) == 5


def test_command_id_is_idempotent_and_cannot_be_reused_for_another_command():
    with Harness(raise_fatal) as harness:
        harness.send("x")
        assert harness.redrive(id="fix").sent == harness.redrive(id="fix").sent == 1
        assert len(harness.attempts) == 2
        with pytest.raises(UserError, match="used for another command"):
            harness.redrive(id="fix", limit=1)
