import pytest

from topology.config.app_config import parse_config
from topology.formats.offsets import OffsetProgress
from topology.formats.status import Ledger
from topology.kafka.admin import TopicInfo
from topology.runtime.reconciliation import reconcile_source_progress, reconcile_tiers
from topology.state.rows import TaskMetadata, TierState
from topology.tasks.context import TaskContext

CONFIG = parse_config({"app": "billing"}, {"orders": {"retry": ["1s"]}})
NAMES = CONFIG.get_topic_names("orders")
STORED_PROGRESS = OffsetProgress(50, frozenset({40}))


def create_context(tier_delays_ms=(0, 1000)):
    topic_names = ["orders", *map(NAMES.get_tier_topic, tier_delays_ms)]
    topics = {name: TopicInfo(name, "current", 1, 1, {}) for name in topic_names}
    return TaskContext("billing", CONFIG.get_topic_settings("orders"), NAMES, 0, topics)


def reconcile_source(group_offset=40, start_offset=0, end_offset=100, **fields):
    defaults = {"source_id_hash": "current", "source_progress": STORED_PROGRESS, "is_start_applied": True}
    metadata = TaskMetadata(**defaults | fields)
    warnings = reconcile_source_progress(metadata, create_context(), group_offset, start_offset, end_offset)
    assert metadata.source_id_hash == "current"
    return metadata.source_progress, metadata.rewound_below_offset, warnings


@pytest.mark.parametrize("group_offset", [40, None])
def test_stored_progress_is_kept_if_group_offset_matches_or_expired(group_offset):
    assert reconcile_source(group_offset) == (STORED_PROGRESS, 0, [])


@pytest.mark.parametrize(("group_offset", "rewound_below_offset"), [(10, 50), (45, 50), (50, 0), (70, 0)])
def test_moved_group_offset_replaces_progress_and_marks_processed_range(group_offset, rewound_below_offset):
    assert reconcile_source(group_offset) == (OffsetProgress(group_offset), rewound_below_offset, [])


def test_second_rewind_keeps_higher_mark():
    assert reconcile_source(10, rewound_below_offset=90) == (OffsetProgress(10), 90, [])


@pytest.mark.parametrize(("ledger", "expected_offset"), [(Ledger(), 0), (Ledger(waiting=1), 30), (Ledger(held=1), 30)])
def test_passed_rewind_mark_is_cleared_unless_records_are_pending(ledger, expected_offset):
    assert reconcile_source(rewound_below_offset=30, ledger=ledger) == (STORED_PROGRESS, expected_offset, [])


def test_recreated_source_is_read_from_start():
    result = reconcile_source(start_offset=5, source_id_hash="previous", rewound_below_offset=90)
    assert result == (OffsetProgress(5), 0, [])


def test_source_that_ends_before_progress_is_read_from_start_as_rewound():
    assert reconcile_source(start_offset=5, end_offset=20) == (OffsetProgress(5), 40, [])


def test_records_deleted_before_read_are_reported():
    warning = "Offsets 40 to 59 of orders[0] were deleted before they were read."
    assert reconcile_source(start_offset=60) == (OffsetProgress(60), 0, [warning])


def test_deleted_records_are_not_reported_before_start_is_applied():
    assert reconcile_source(start_offset=60, is_start_applied=False) == (OffsetProgress(60), 0, [])


def test_configured_tiers_are_added_and_existing_retired_tier_is_kept():
    retired_tier = TierState("current", OffsetProgress(7), 2)
    metadata = TaskMetadata(tiers={5000: retired_tier})
    assert reconcile_tiers(metadata, create_context((0, 1000, 5000)), "group") == []
    assert metadata.tiers == {0: TierState("current"), 1000: TierState("current"), 5000: retired_tier}


@pytest.mark.parametrize("waiting_count", [0, 3])
@pytest.mark.parametrize("delay_ms", [1000, 5000], ids=["re-created", "deleted"])
def test_state_of_lost_tier_is_discarded_and_waiting_records_are_reported(delay_ms, waiting_count):
    metadata = TaskMetadata(tiers={delay_ms: TierState("previous", OffsetProgress(7), waiting_count)})
    warnings = reconcile_tiers(metadata, create_context(), "billing-group")
    assert metadata.tiers == {0: TierState("current"), 1000: TierState("current")}
    expected_warning = (
        f"{NAMES.get_tier_topic(delay_ms)} was deleted with 3 records of orders[0] waiting in it. "
        "Rewind the group billing-group to run them again."
    )
    assert warnings == ([expected_warning] if waiting_count else [])
