import pytest

from tests.support.task_components import create_envelope, get_record_id
from topology.stores.blocked_key_store import hash_key

RECORD_ID, DIGEST = get_record_id(7), hash_key(b"key")


@pytest.fixture
def task(create_task):
    return create_task(detect_outdated=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (False, False)),
        ({"detect_outdated": True}, (True, True)),
        ({"order": "key"}, (True, False)),
        ({"order": "key", "detect_outdated": False}, (False, False)),
    ],
)
def test_tracking_follows_the_settings(create_task, settings, expected):
    tracker = create_task(**settings).stores.tracked_keys
    assert (tracker.is_enabled, tracker.tracks_waiting) == expected


@pytest.mark.parametrize(
    ("key", "offset", "expected"), [(b"key", 8, True), (b"key", 7, False), (b"key", 6, False), (b"other", 8, False)]
)
def test_only_a_later_pass_of_its_key_makes_a_dead_letter_outdated(task, key, offset, expected):
    task.stores.tracked_keys.track_dead(create_envelope(7), is_backdated=False)
    task.stores.tracked_keys.record_pass(key, offset)
    task.commit_and_reopen()

    assert task.stores.tracked_keys.is_outdated(b"key", RECORD_ID) is expected
    assert list(task.stores.tracked_keys.scan_dead(DIGEST, "")) == [(RECORD_ID, expected)]


def test_pass_while_a_record_waits_makes_its_dead_letter_outdated(task):
    task.stores.tracked_keys.track_waiting(create_envelope(7))
    task.stores.tracked_keys.record_pass(b"key", 8)
    task.commit_and_reopen()
    tracker = task.stores.tracked_keys
    assert tracker.digests_to_mark == set()

    tracker.track_dead(create_envelope(7), is_backdated=False)

    assert tracker.is_outdated(b"key", RECORD_ID)
    assert (tracker.digests_to_mark, tracker.state.record_count) == ({DIGEST}, 1)


def test_marking_request_is_stored_until_marking_has_finished(task):
    task.stores.tracked_keys.track_dead(create_envelope(7), is_backdated=False)
    task.stores.tracked_keys.record_pass(b"key", 8)
    task.commit_and_reopen()

    task.stores.tracked_keys.digests_to_mark.remove(DIGEST)
    task.stores.tracked_keys.finish_marking(DIGEST)
    task.commit_and_reopen()

    assert task.stores.tracked_keys.digests_to_mark == set()


def test_key_is_tracked_until_its_last_record_is_untracked(task):
    for offset, key in ((7, b"key"), (7, b"key"), (8, b"key"), (9, None)):
        task.stores.tracked_keys.track_dead(create_envelope(offset, key), is_backdated=False)

    for offset, expected_count in ((7, 1), (8, 0)):
        assert task.stores.tracked_keys.has_dead_letters(b"key")
        task.stores.tracked_keys.untrack(get_record_id(offset), b"key")
        task.commit_and_reopen()
        assert task.metadata.key_tracking.record_count == expected_count
    assert not task.stores.tracked_keys.has_dead_letters(b"key")


def test_backdated_dead_letters_request_a_source_scan_from_the_earliest(task):
    for offset, is_backdated in ((3, False), (7, True), (9, True)):
        task.stores.tracked_keys.track_dead(create_envelope(offset), is_backdated=is_backdated)
    task.commit_and_reopen()
    assert task.metadata.key_tracking.history_offset == 8


def test_second_death_of_a_record_removes_its_waiting_row(task):
    tracker = task.stores.tracked_keys
    tracker.track_dead(create_envelope(7), is_backdated=False)
    tracker.track_waiting(create_envelope(7))
    tracker.track_dead(create_envelope(7), is_backdated=False)
    assert tracker.state.record_count == 1
