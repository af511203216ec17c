"""Merging the `Cause` documents of several partitions."""

import pytest

from topology.formats.cause_groups import merge_causes
from topology.formats.status import Cause


def test_causes_are_grouped_by_fingerprint_with_the_earliest_first_seen():
    causes = [
        Cause("orders", 0, "a", "KeyError", first_seen=20),
        Cause("orders", 0, "b", "OSError", first_seen=5),
        Cause("orders", 1, "a", "KeyError", first_seen=10),
        Cause("orders", 2, "a", "KeyError", first_seen=30),
    ]
    merged = merge_causes(causes)
    assert (merged["a"].causes, merged["a"].first_seen) == ([causes[0], *causes[2:]], 10)
    assert (merged["b"].causes, merged["b"].first_seen) == ([causes[1]], 5)


@pytest.mark.parametrize(("replay_success_at", "has_returned"), [(0, False), (99, True), (100, False)])
def test_cause_has_returned_if_any_partition_fails_after_the_last_successful_replay(replay_success_at, has_returned):
    causes = [
        Cause("orders", 0, "a", "KeyError", last_new_dead_letter_at=100),
        Cause("orders", 1, "a", "KeyError", last_replay_success_at=replay_success_at, last_new_dead_letter_at=50),
    ]
    assert merge_causes(causes)["a"].has_returned == has_returned
    assert merge_causes(reversed(causes))["a"].has_returned == has_returned
