"""Restores a task's state from its changelog topic."""

import asyncio

from topology.kafka.admin import TopicInfo
from topology.kafka.fetcher import FetchedBatch
from topology.state.rocksdb import RocksDBStore
from topology.state.state_manager import OffsetCheckpoint
from topology.utils.injection import reach_injection_point


def load_or_reset_checkpoint(
    store: RocksDBStore, prefix: bytes, topic: TopicInfo, end_offset: int, now_ms: int
) -> OffsetCheckpoint:
    """Return the checkpoint from which to read `topic`. If none is valid, delete the rows and start at offset 0."""
    checkpoint = OffsetCheckpoint.load(store, prefix)
    if (
        checkpoint
        and checkpoint.topic_id_hash == topic.topic_id_hash
        and checkpoint.next_offset <= end_offset
        and not topic.may_have_removed_tombstones(now_ms - checkpoint.updated_at_ms)
    ):
        return checkpoint
    store.delete_prefix(prefix)
    return OffsetCheckpoint(topic.topic_id_hash, 0, now_ms)


class ChangelogReader:
    def __init__(self, store: RocksDBStore, prefix: bytes, topic: TopicInfo, end_offset: int, now_ms: int) -> None:
        """`end_offset` must include open transactions, since they may still commit."""
        self._store, self._prefix, self._end_offset = store, prefix, end_offset
        self.checkpoint = load_or_reset_checkpoint(store, prefix, topic, end_offset, now_ms)
        self._has_advanced = asyncio.Event()

    @property
    def is_complete(self) -> bool:
        return self.checkpoint.next_offset >= self._end_offset

    def apply_batch(self, batch: FetchedBatch) -> None:
        self.checkpoint.next_offset = batch.next_offset
        rows = {message.key() or b"": message.value() for message in batch.messages}
        self._store.write(self._prefix, [*rows.items(), self.checkpoint.to_row()])
        batch.release()
        reach_injection_point("changelog_batch_applied")
        self._has_advanced.set()

    async def wait_until_complete(self) -> None:
        while not self.is_complete:
            self._has_advanced.clear()
            await self._has_advanced.wait()
