"""The mock cluster inside librdkafka, which the demo runs on, and the workarounds for its limitations.

It cannot create, describe or purge topics: a producer's metadata request creates a topic with four partitions.
It retains 5 MB a partition, returns aborted records and ignores transactional offsets, so it tests no guarantee.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from confluent_kafka import Consumer, IsolationLevel, Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec

from topology.kafka.admin import REQUEST_TIMEOUT_SECONDS, ClusterAdmin, GroupInfo, PartitionId, TopicInfo


@contextmanager
def start_mock_cluster() -> Iterator[str]:
    """Run the mock cluster on loopback, in this process, and yield its bootstrap address."""
    owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = owner.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).brokers.values()
    try:
        yield f"{broker.host}:{broker.port}"
    finally:
        owner.close()


class MockClusterAdmin(ClusterAdmin):
    is_mock = True

    @staticmethod
    def is_mock_cluster_id(cluster_id: str | None) -> bool:
        return (cluster_id or "").startswith("mockCluster")

    @cached_property
    def _producer(self) -> Producer:
        return self.clients.create_producer()

    def describe_topics(self, names: Iterable[str], *, include_settings: bool = True) -> dict[str, TopicInfo]:
        metadata = {name: self._producer.list_topics(name, REQUEST_TIMEOUT_SECONDS).topics[name] for name in names}
        return {name: TopicInfo(name, "00000000", len(topic.partitions), 1, {}) for name, topic in metadata.items()}

    def wait_for_topic_change(self, future: Future[Any], action: str) -> None:
        """No topic change is ever pending, since describing a topic creates it."""

    def _list_offsets(
        self, partition_ids: Iterable[PartitionId], spec: Any, level: IsolationLevel
    ) -> dict[PartitionId, int]:
        consumer: Consumer = self.clients.create_consumer()
        try:
            watermark_index = 0 if type(spec) is type(OffsetSpec.earliest()) else 1
            return {
                partition_id: consumer.get_watermark_offsets(TopicPartition(*partition_id), REQUEST_TIMEOUT_SECONDS)[
                    watermark_index
                ]
                for partition_id in partition_ids
            }
        finally:
            consumer.close()

    def get_committed_offsets(
        self, group: str, partition_ids: Iterable[PartitionId], *, stable: bool = True
    ) -> dict[PartitionId, int]:
        """Return no offsets, so that a task resumes from the position in its own state."""
        return {}

    def describe_group(self, group: str) -> GroupInfo:
        return GroupInfo(0, True, frozenset())

    def can_check_replay_safety(self, source: TopicInfo) -> bool:
        return True

    def list_consuming_groups(self, topic: str, partition_count: int) -> list[str]:
        return []

    def delete_records_before(self, offsets: dict[PartitionId, int]) -> None:
        """The mock cluster deletes old records by size only."""
