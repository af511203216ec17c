"""`Broker` with lists for partitions. A test can make its transactions fail."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, MutableMapping
from typing import Any, Literal

from confluent_kafka import TIMESTAMP_CREATE_TIME, Message

from topology.config.app_config import Config
from topology.coordinator.redrive_target import SourceInfo
from topology.formats.envelope import Headers
from topology.kafka.admin import DEFAULT_MAX_MESSAGE_BYTES, GroupInfo, PartitionId, TopicInfo
from topology.kafka.fetcher import FetchedBatch, Subscription
from topology.kafka.membership import RebalanceListener
from topology.kafka.producer import CommitOutcomeUnknownError, GroupCommit, TransactionAbortedError
from topology.kafka.record_collector import CommitBatch
from topology.record import Send
from topology.tasks.context import Clock

TOPIC_ID_HASH = "00000000"

# The last two raise CommitOutcomeUnknownError, after and without a commit.
type CommitFailure = Literal["aborted", "unknown_committed", "unknown_aborted"]


class InMemoryBroker:
    def __init__(self, config: Config, clock: Clock, partition_count: int) -> None:
        self._clock = clock
        self.topics: dict[str, TopicInfo] = {}
        internal_settings = {"max.message.bytes": str(2 * DEFAULT_MAX_MESSAGE_BYTES)}
        self._task_topics = {
            source: [source, *config.get_topic_names(source).get_internal_topics(settings.tiers)]
            for source, settings in config.topics.items()
        }
        for source, names in self._task_topics.items():
            for name in names:
                settings = {} if name == source else internal_settings
                self.topics[name] = TopicInfo(name, TOPIC_ID_HASH, partition_count, 1, settings)
        for name in (config.control_topic_name, config.status_topic_name):
            self.topics[name] = TopicInfo(name, TOPIC_ID_HASH, 1, 1, {})
        self.partitions: dict[PartitionId, list[Message]] = defaultdict(list)
        self.group_offsets: dict[str, dict[PartitionId, int]] = defaultdict(dict)
        self.deleted_offsets: dict[PartitionId, int] = {}  # as requested; the messages stay readable
        self.outputs: list[Send] = []  # the committed sends of handlers
        self.commit_failures: deque[CommitFailure] = deque()  # one for each of the next transactions
        self.rejections: MutableMapping[str, str] = {}
        self.listeners: dict[str, RebalanceListener] = {}  # by group
        self._subscriptions: list[Subscription] = []

    def append(
        self,
        partition_id: PartitionId,
        value: bytes | None,
        key: bytes | None = None,
        headers: Headers | None = None,
        timestamp: int | None = None,
    ) -> int:
        """Returns the offset."""
        messages = self.partitions[partition_id]
        get_header_pairs: Any = headers or None
        create_time = TIMESTAMP_CREATE_TIME, self._clock.now_ms() if timestamp is None else timestamp
        messages.append(Message(*partition_id, len(messages), key, value, get_header_pairs, timestamp=create_time))
        return len(messages) - 1

    def deliver_messages(self) -> bool:
        """Gives each subscription the messages that it has not had. Returns whether there were any."""
        self._subscriptions = [subscription for subscription in self._subscriptions if not subscription.is_closed]
        has_delivered = False
        for subscription in self._subscriptions:
            if messages := self.partitions[subscription.partition_id][subscription.next_offset :]:
                subscription.next_offset += len(messages)
                subscription.on_batch(FetchedBatch(subscription, messages, subscription.next_offset, is_at_end=True))
                has_delivered = True
        return has_delivered

    def subscribe(
        self,
        topic: str,
        partition: int,
        offset: int,
        on_batch: Callable[[FetchedBatch], None],
        *,
        is_scan: bool = False,
    ) -> Subscription:
        self._subscriptions.append(subscription := Subscription(topic, partition, offset, on_batch))
        return subscription

    def join_group(self, group: str, topics: list[str], listener: RebalanceListener) -> None:
        """The caller assigns partitions itself, through `listeners`."""
        self.listeners[group] = listener

    async def close(self) -> None:
        self.listeners.clear()
        self._subscriptions.clear()

    async def get_group_metadata(self, group: str) -> Any:
        return group

    async def run_transaction(self, group_commits: list[GroupCommit]) -> None:
        failure = self.commit_failures.popleft() if self.commit_failures else None
        if failure == "aborted":
            raise TransactionAbortedError("an injected failure", [], False)
        for group, batches in () if failure == "unknown_aborted" else group_commits:
            for batch in batches:
                self._commit_batch(group, batch)
        if failure:
            raise CommitOutcomeUnknownError("an injected failure")

    def _commit_batch(self, group: str, batch: CommitBatch) -> None:
        for writes in batch.internal_writes.values():
            for topic, value, key, partition, headers, _ in writes:
                offset = self.append((topic, partition), value, key, headers)
                if topic in batch.tracked_topics:
                    batch.end_offsets[topic] = offset + 1
        self.outputs += [
            Send(topic, value, key, headers or []) for topic, value, key, _, headers, _ in batch.output_writes
        ]
        topic, partition, offset = batch.group_offset
        self.group_offsets[group][topic, partition] = offset

    async def load_topic_metadata(self, topics: set[str]) -> None:
        """Every output topic exists here, and accepts any record."""

    def get_rejection_reason(self, send: Send) -> str | None:
        return None

    async def ensure_task_topics(self, source: str, partition: int) -> dict[str, TopicInfo]:
        return await self.describe_topics(self._task_topics[source])

    async def describe_topics(self, names: Collection[str], *, include_settings: bool = True) -> dict[str, TopicInfo]:
        return {name: self.topics[name] for name in names if name in self.topics}

    async def describe_group(self, group: str) -> GroupInfo:
        return GroupInfo(0, True, frozenset())

    async def inspect_source(self, topic: str, *, includes_groups: bool) -> SourceInfo:
        return SourceInfo(self.topics[topic].partition_count)

    async def get_committed_offsets(self, group: str, partition_ids: list[PartitionId]) -> dict[PartitionId, int]:
        offsets = self.group_offsets[group]
        return {partition_id: offsets[partition_id] for partition_id in partition_ids if partition_id in offsets}

    async def get_start_offsets(self, partition_ids: list[PartitionId]) -> dict[PartitionId, int]:
        return dict.fromkeys(partition_ids, 0)

    async def get_end_offsets(
        self, partition_ids: list[PartitionId], *, stable: bool = False
    ) -> dict[PartitionId, int]:
        return {partition_id: len(self.partitions[partition_id]) for partition_id in partition_ids}

    async def try_get_end_offsets(self, partition_ids: list[PartitionId]) -> dict[PartitionId, int] | None:
        return await self.get_end_offsets(partition_ids)

    async def try_delete_records(self, offsets: dict[PartitionId, int]) -> bool:
        self.deleted_offsets |= offsets
        return True

    def log_throttled_warning(self, message: str) -> None:
        raise AssertionError(f"The in-memory broker has no transient errors, but got: {message}")
