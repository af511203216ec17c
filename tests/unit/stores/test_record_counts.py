import random

import pytest

from topology.formats.status import Ledger
from topology.stores.record_counts import RecordCounts


def list_transitions(generator):
    """For each method: the count that must be positive before the call, and its arguments."""
    flag = generator.random() < 0.5
    return {
        "count_passes": (None, {"record_count": generator.randrange(10)}),
        "count_first_retry": (None, {}),
        "count_retry_success": ("waiting", {}),
        "count_death": ("waiting" if flag else None, {"was_waiting": flag}),
        "count_ingested_dead_letter": (None, {}),
        "count_replay_success": ("dead", {}),
        "count_closed_dead_letter": ("dead", {"is_superseded": flag}),
        "count_closed_retry": ("waiting", {"is_superseded": flag}),
        "count_restore": ("closed", {}),
        "count_hold": (None, {}),
        "count_release": ("held", {}),
        "count_erased_held_record": ("held", {}),
        "count_replay_start": ("dead", {}),
        "count_replay_end": ("replaying", {}),
        "correct_dead_count": (None, {"dead_count": generator.randrange(10)}),
    }


def test_transitions_cover_every_method():
    methods = {name for name, member in vars(RecordCounts).items() if callable(member) and not name.startswith("_")}
    assert set(list_transitions(random.Random(0))) == methods


@pytest.mark.parametrize("seed", range(10))
def test_any_sequence_of_transitions_keeps_the_ledger_balanced(seed):
    generator, counts = random.Random(seed), RecordCounts(ledger := Ledger())
    for _ in range(500):
        method, (required_count, arguments) = generator.choice(list(list_transitions(generator).items()))
        if required_count is None or getattr(ledger, required_count):
            getattr(counts, method)(**arguments)
        assert ledger.failed == ledger.recovered + ledger.waiting + ledger.dead + ledger.closed, method
        assert min(getattr(ledger, name) for name in Ledger.__struct_fields__) >= 0, method


@pytest.mark.parametrize(
    ("dead_count", "expected"), [(5, Ledger(failed=5, dead=5)), (1, Ledger(failed=3, dead=1, closed=2))]
)
def test_corrected_dead_count_adds_failed_or_closed_records(dead_count, expected):
    RecordCounts(ledger := Ledger(failed=3, dead=3)).correct_dead_count(dead_count)
    assert ledger == expected
