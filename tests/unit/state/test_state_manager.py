from contextlib import closing
from types import SimpleNamespace

import pytest

from topology.state.rocksdb import RocksDBStore
from topology.state.rows import METADATA_KEY, AgeBucket, encode_value
from topology.state.state_manager import OffsetCheckpoint, StateManager, get_task_prefix

PREFIX = get_task_prefix("orders", 1)


@pytest.fixture
def database(tmp_path):
    with closing(RocksDBStore(tmp_path)) as database:
        yield database


@pytest.fixture
def state(database):
    return open_state(database)


def open_state(database, prefix=PREFIX):
    return StateManager(database, prefix, OffsetCheckpoint("topic-id"))


def commit_state(state):
    state.prepare_commit()
    state.post_commit(changelog_end_offset=7, now_ms=1000)


def test_database_gets_rows_metadata_and_checkpoint_only_in_post_commit(database, state):
    state.open_store(b"ages/", AgeBucket).put(b"key", AgeBucket(2, 500))
    state.metadata.sequence = 9
    state.prepare_commit()
    assert list(database.scan(PREFIX)) == []
    assert open_state(database).is_new
    state.post_commit(changelog_end_offset=7, now_ms=1000)
    restored = open_state(database)
    assert (restored.is_new, restored.metadata.sequence) == (False, 9)
    assert restored.open_store(b"ages/", AgeBucket).get(b"key") == AgeBucket(2, 500)
    assert OffsetCheckpoint.load(database, PREFIX) == OffsetCheckpoint("topic-id", 7, 1000)


def test_changelog_rows_are_latest_writes_since_previous_commit_and_metadata(state):
    store = state.open_store(b"raw/", bytes)
    store.put(b"committed", b"1")
    commit_state(state)
    store.put(b"updated", b"1")
    store.put(b"updated", b"2")
    store.put(b"deleted", None)
    expected_rows = {b"raw/updated": b"2", b"raw/deleted": None, METADATA_KEY: encode_value(state.metadata)}
    assert state.prepare_commit() == expected_rows


@pytest.mark.parametrize(("committing_value", "buffered_value"), [(b"2", b"3"), (None, b"3"), (b"2", None)])
def test_get_prefers_write_buffer_then_commit_in_flight_then_database(state, committing_value, buffered_value):
    store = state.open_store(b"raw/", bytes)
    store.put(b"key", b"1")
    commit_state(state)
    store.put(b"key", committing_value)
    state.prepare_commit()
    assert store.get(b"key") == committing_value
    store.put(b"key", buffered_value)
    assert store.get(b"key") == buffered_value
    state.post_commit(8, 2000)
    assert store.get(b"key") == buffered_value
    assert dict(store.scan()).get(b"key") == committing_value


def test_scan_yields_committed_rows_in_key_order_within_prefix_and_after_cursor(state):
    store = state.open_store(b"counts/", int)
    for value, key in enumerate([b"b/1", b"a/2", b"a/1"]):
        store.put(key, value)
    commit_state(state)
    store.put(b"a/3", 3)
    assert list(store.scan()) == [(b"a/1", 2), (b"a/2", 1), (b"b/1", 0)]
    assert list(store.scan(b"1", prefix=b"a/")) == [(b"2", 1)]


def test_stores_and_tasks_do_not_share_keys(database, state):
    other_task = open_state(database, get_task_prefix("orders", 10))
    other_task.open_store(b"first/", bytes).put(b"key", b"other task")
    state.open_store(b"second/", bytes).put(b"key", b"other store")
    commit_state(other_task)
    commit_state(state)
    store = state.open_store(b"first/", bytes)
    assert (store.get(b"key"), list(store.scan())) == (None, [])


def test_participant_writes_join_commit_and_are_stored_before_its_post_commit(state):
    store, rows_at_post_commit = state.open_store(b"raw/", bytes), []

    def flush_cache():
        store.put(b"key", b"cached")
        state.metadata.sequence = 9

    state.register(
        SimpleNamespace(prepare_commit=flush_cache, post_commit=lambda: rows_at_post_commit.extend(store.scan()))
    )
    assert state.prepare_commit() == {b"raw/key": b"cached", METADATA_KEY: encode_value(state.metadata)}
    state.post_commit(7, 1000)
    assert rows_at_post_commit == [(b"key", b"cached")]
