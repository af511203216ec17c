import random

import pytest

from tests.support.task_components import create_envelope, get_record_id

BLOCKING_ID = get_record_id(0)


@pytest.fixture
def task(create_task):
    """Reopened, with the record at offset 0 blocking its key, and those at 1 and 2 held."""
    task = create_task(order="key")
    task.stores.blocked_keys.record_outcome(BLOCKING_ID, b"key", was_held=False, blocks_key=True)
    for offset in (1, 2):
        assert task.stores.blocked_keys.hold(create_envelope(offset))
    task.commit_and_reopen()
    return task


def run_held_record(store, *, blocks_key=False):
    envelope = store.take_runnable()
    store.record_outcome(envelope.id, envelope.key, was_held=True, blocks_key=blocks_key)
    return envelope.source.offset


def test_key_is_blocked_for_every_record_but_the_blocking_one(task):
    store = task.stores.blocked_keys
    assert store.is_blocked(b"key", get_record_id(3))
    assert not store.is_blocked(b"key", BLOCKING_ID)
    assert not store.is_blocked(b"other", get_record_id(3))
    assert not store.is_blocked(None, get_record_id(3))
    assert (task.ledger.held, list(store.runnable_digests)) == (2, [])


def test_held_records_of_an_unblocked_key_run_in_order_across_reopens(task):
    task.stores.blocked_keys.unblock(BLOCKING_ID, b"key")
    assert task.control.wake_count == 1

    for expected_offset in (1, 2):
        task.commit_and_reopen()
        assert run_held_record(task.stores.blocked_keys) == expected_offset

    task.commit_and_reopen()
    assert task.stores.blocked_keys.is_empty
    assert (task.ledger.held, list(task.stores.blocked_keys.scan_held(None, b""))) == (0, [])


def test_outcome_of_another_record_does_not_unblock_the_key(task):
    task.stores.blocked_keys.unblock(get_record_id(9), b"key")
    assert not task.stores.blocked_keys.runnable_digests


def test_held_record_that_fails_blocks_the_records_after_it(task):
    store = task.stores.blocked_keys
    store.unblock_unknown_key(BLOCKING_ID)

    assert run_held_record(store, blocks_key=True) == 1

    assert not store.runnable_digests
    store.unblock(get_record_id(1), b"key")
    assert run_held_record(store) == 2


def test_erased_held_record_is_skipped_and_counted_as_closed(task):
    store = task.stores.blocked_keys
    store.erase_held(next(store.scan_held(b"key", b""))[0])
    store.unblock(BLOCKING_ID, b"key")

    assert run_held_record(store) == 2
    assert (task.ledger.held, task.ledger.failed, task.ledger.closed) == (0, 1, 1)


def test_runnable_key_whose_records_were_all_erased_is_deleted(task):
    store = task.stores.blocked_keys
    store.unblock(BLOCKING_ID, b"key")
    for row_key, _ in store.scan_held(None, b""):
        store.erase_held(row_key)

    assert store.take_runnable() is None
    assert store.is_empty
    assert task.control.commit_requests == [False]


def test_oversize_record_is_not_held(task):
    assert not task.stores.blocked_keys.hold(create_envelope(3, value=random.Random(0).randbytes(3 << 20)))
    assert task.ledger.held == 2
