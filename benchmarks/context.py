"""What every benchmark needs: a broker, a temporary directory and the options."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from confluent_kafka import ConsumerGroupTopicPartitions, IsolationLevel, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from devtools.processes import wait_for

ROOT = Path(__file__).resolve().parent.parent
PARTITION_COUNT = 6

type Offsets = dict[int, int]


class BenchmarkContext:
    def __init__(self, bootstrap: str, directory: Path, *, repeats: int, seconds: float, scale: float) -> None:
        self.bootstrap = bootstrap
        self.directory = directory
        self.repeats = repeats
        self.run_seconds = seconds
        self.client_config = {"bootstrap.servers": bootstrap, "log_level": 2}
        self._scale = scale
        self._admin = AdminClient(self.client_config)
        self._topic_numbers = itertools.count(1)

    def scale_count(self, record_count: int) -> int:
        return max(round(record_count * self._scale), 100)

    def create_topic(self, topic: str, partition_count: int = PARTITION_COUNT) -> str:
        self._admin.create_topics([NewTopic(topic, partition_count)])[topic].result()
        # The controller responds before the broker has the topic's metadata, so wait for its offsets.
        self.get_end_offsets(topic)
        return topic

    def create_unique_topic(self, partition_count: int = PARTITION_COUNT) -> str:
        return self.create_topic(f"orders{next(self._topic_numbers):03}", partition_count)

    @contextlib.contextmanager
    def temporary_topic(self, partition_count: int = PARTITION_COUNT) -> Iterator[str]:
        """Yields a new topic, then deletes every topic with that prefix, since a run can write a gigabyte."""
        topic = self.create_unique_topic(partition_count)
        try:
            yield topic
        finally:
            related = [name for name in self._admin.list_topics(timeout=30).topics if name.startswith(topic)]
            for deletion in self._admin.delete_topics(related).values():
                deletion.result()

    def get_partitions(self, topic: str) -> list[int]:
        return sorted(self._admin.list_topics(topic, timeout=30).topics[topic].partitions)

    def get_end_offsets(self, topic: str) -> Offsets:
        """Each partition's next offset, open transactions included."""

        def fetch_offsets() -> Offsets | None:
            latest = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in self.get_partitions(topic)}
            if not latest:
                return None
            futures = self._admin.list_offsets(latest, isolation_level=IsolationLevel.READ_UNCOMMITTED)
            if any(future.exception() for future in futures.values()):  # a new partition has no leader yet
                return None
            return {topic_partition.partition: future.result().offset for topic_partition, future in futures.items()}

        return wait_for(fetch_offsets, f"the end offsets of {topic}", timeout=30)

    def has_committed(self, group_id: str, topic: str, end_offsets: Offsets) -> bool:
        request = ConsumerGroupTopicPartitions(
            group_id, [TopicPartition(topic, partition) for partition in end_offsets]
        )
        committed = self._admin.list_consumer_group_offsets([request])[group_id].result().topic_partitions
        return all(position.offset >= end_offsets[position.partition] for position in committed)
