"""When a local checkpoint of a compacted topic is still valid."""

from contextlib import closing

import pytest

from topology.kafka.admin import TopicInfo
from topology.state.changelog_reader import load_or_reset_checkpoint
from topology.state.rocksdb import RocksDBStore
from topology.state.state_manager import OffsetCheckpoint


@pytest.mark.parametrize(
    ("topic_id_hash", "end_offset", "now_ms", "is_valid"),
    [("old", 5, 899, True), ("old", 5, 900, False), ("new", 5, 0, False), ("old", 4, 0, False)],
    ids=["valid", "tombstones may be removed", "topic re-created", "topic truncated"],
)
def test_rows_are_kept_only_with_a_valid_checkpoint(tmp_path, topic_id_hash, end_offset, now_ms, is_valid):
    topic = TopicInfo("state", topic_id_hash, 1, 1, {"delete.retention.ms": "1000"})
    with closing(RocksDBStore(tmp_path)) as store:
        store.write(b"task/", [(b"key", b"value"), OffsetCheckpoint("old", 5, 0).to_row()])
        checkpoint = load_or_reset_checkpoint(store, b"task/", topic, end_offset, now_ms)
        assert checkpoint == (OffsetCheckpoint("old", 5, 0) if is_valid else OffsetCheckpoint(topic_id_hash, 0, now_ms))
        assert store.get(b"task/key") == (b"value" if is_valid else None)
