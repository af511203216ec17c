"""Which entries the selectors of a command match."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from topology.formats.commands import Command, Repair
from topology.formats.index import Index, compute_key_hint
from topology.policy.selection import Selection

RECORD_ID = "orders:2:7:9f86d081"
INDEX = Index("abc123", "shop.errors.PriceError", "exhausted", "v1", 5000, 6000, 0, compute_key_hint(b"customer"))


def to_datetime(timestamp_ms):
    return datetime.fromtimestamp(timestamp_ms / 1000, UTC)


def create_selection(sent_at=None, dead_before=None, **selectors) -> Selection:
    return Selection.from_command(Command(command="redrive", **selectors), sent_at, dead_before)


@pytest.mark.parametrize(
    ("name", "matching_value", "other_value"),
    [
        ("ids", [RECORD_ID], ["orders:2:8:9f86d081"]),
        ("fingerprint", "abc123", "abc"),
        ("error_type", "shop.errors.PriceError", "shop.errors"),
        ("error_type", "PriceError", "Error"),
        ("reason", "exhausted", "fatal"),
        ("release", "v1", "v2"),
        ("key", "customer", ""),
        ("key_base64", b"customer", b"supplier"),
        ("partitions", [1, 2], [0, 1]),
        ("after", to_datetime(5000), to_datetime(5001)),
        ("before", to_datetime(5001), to_datetime(5000)),
        ("sent_at", 5000, 4999),
        ("dead_before", 6001, 6000),
    ],
)
def test_selector_matches_only_entries_with_its_value(name, matching_value, other_value):
    assert create_selection(**{name: matching_value}).matches(RECORD_ID, 2, INDEX)
    assert not create_selection(**{name: other_value}).matches(RECORD_ID, 2, INDEX)


def test_entry_must_match_every_selector():
    assert create_selection(all=True).matches(RECORD_ID, 2, INDEX)
    assert not create_selection(fingerprint="abc123", release="v2").matches(RECORD_ID, 2, INDEX)


def test_outdated_selector_matches_only_outdated_entries():
    selection = create_selection(outdated=True)
    assert not selection.matches(RECORD_ID, 2, INDEX)
    assert selection.matches(RECORD_ID, 2, replace(INDEX, outdated_sequence=1))


@pytest.mark.parametrize(("before_ms", "sent_at"), [(5000, 9000), (9000, 4999)])
def test_earlier_of_before_and_sent_at_is_the_upper_bound(before_ms, sent_at):
    assert create_selection(sent_at, before=to_datetime(before_ms)).before == 5000


def test_repairs_select_their_ids():
    assert Selection.from_command(Command(command="repair", repairs=[Repair(RECORD_ID)])).ids == {RECORD_ID}


@pytest.mark.parametrize(
    ("selectors", "expected_ids"),
    [
        ({"all": True}, None),
        ({"partitions": [2]}, None),
        ({"partitions": [0]}, []),
        ({"ids": [RECORD_ID, "orders:0:7:9f86d081"]}, [RECORD_ID]),
        ({"ids": [RECORD_ID], "partitions": [0]}, []),
    ],
)
def test_partition_is_scanned_only_if_selected_without_ids(selectors, expected_ids):
    assert create_selection(**selectors).get_partition_ids(2) == expected_ids
