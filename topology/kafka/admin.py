"""Blocking admin operations on topics, offsets and consumer groups."""

import concurrent.futures
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any

from confluent_kafka import (
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AclOperation, AdminClient, ConfigResource, OffsetSpec, ResourceType
from confluent_kafka.cimpl import NewPartitions, NewTopic

from topology.errors import UserError
from topology.kafka.clients import ClientFactory, dispose_client
from topology.utils.durations import DAY_MS

REQUEST_TIMEOUT_SECONDS = 10.0
DEFAULT_MAX_MESSAGE_BYTES = 1_048_588  # Kafka's default max.message.bytes
_TOMBSTONE_RETENTION_FRACTION = 0.9  # of delete.retention.ms; the rest allows for clock skew and the read itself
AUTHORIZATION_ERRORS = frozenset(
    {
        KafkaError.TOPIC_AUTHORIZATION_FAILED,
        KafkaError.GROUP_AUTHORIZATION_FAILED,
        KafkaError.CLUSTER_AUTHORIZATION_FAILED,
        KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    }
)

type PartitionId = tuple[str, int]  # topic and partition


def get_error_code(error: KafkaException) -> int:
    cause = error.args[0]
    return cause.code() if isinstance(cause, KafkaError) else KafkaError.UNKNOWN


def get_max_batch_bytes(max_message_bytes: int) -> int:
    """Return the batch.size, in uncompressed bytes, that keeps a batch under `max_message_bytes` in any codec."""
    return max(1, max_message_bytes * 9 // 10 - 200)


@dataclass(frozen=True)
class TopicInfo:
    name: str
    topic_id_hash: str  # 8 hex digits, which change when the topic is re-created
    partition_count: int
    replication_factor: int
    settings: dict[str, str]  # empty without the DescribeConfigs ACL
    is_writable: bool = True
    rejected_size_bytes: int | None = None  # size of a record that the broker rejected although `settings` allow it

    @cached_property
    def max_message_bytes(self) -> int:
        limit = int(self.settings.get("max.message.bytes", DEFAULT_MAX_MESSAGE_BYTES))
        return limit if self.rejected_size_bytes is None else min(limit, self.rejected_size_bytes - 1)

    @property
    def max_batch_bytes(self) -> int:
        return get_max_batch_bytes(self.max_message_bytes)

    @property
    def codec(self) -> str:
        """The topic's compression.type. With "producer", the broker stores each batch as it was sent."""
        return self.settings.get("compression.type", "producer")

    @cached_property
    def is_compacted(self) -> bool:
        return "compact" in self.settings.get("cleanup.policy", "")

    def may_have_removed_tombstones(self, checkpoint_age_ms: int) -> bool:
        """Return true if a local copy that was current `checkpoint_age_ms` ago may have missed a deletion."""
        retention_ms = int(self.settings.get("delete.retention.ms", DAY_MS))
        return checkpoint_age_ms >= retention_ms * _TOMBSTONE_RETENTION_FRACTION


@dataclass(frozen=True)
class GroupInfo:
    member_count: int
    is_stable: bool  # false during a rebalance, when `assigned_partitions` is incomplete
    assigned_partitions: frozenset[PartitionId]


class ClusterAdmin:
    """Methods raise KafkaException for transient errors, and UserError for those that an operator must correct."""

    is_mock = False

    def __init__(self, clients: ClientFactory, admin: AdminClient) -> None:
        self.clients = clients
        self.admin = admin
        self._recreated_at = -REQUEST_TIMEOUT_SECONDS

    def wait_for_result(self, future: Future[Any]) -> Any:
        deadline = time.monotonic() + 4 * REQUEST_TIMEOUT_SECONDS
        while not concurrent.futures.wait([future], 0.2).done:
            self.admin.poll(0)  # serves the error and token callbacks
            if time.monotonic() > deadline:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        if isinstance(error := future.exception(), KafkaException) and get_error_code(error) == KafkaError._TIMED_OUT:
            self._recreate_admin_client()
        response = future.result()
        self.admin.poll(0)
        self.clients.mark_reachable()
        return response

    def _recreate_admin_client(self) -> None:
        """After a broker restart, an admin client's requests to a group coordinator can time out indefinitely."""
        if (now := time.monotonic()) - self._recreated_at > REQUEST_TIMEOUT_SECONDS:
            self._recreated_at = now
            dispose_client(self.admin)
            self.admin = self.clients.create_admin_client()

    def _get_result(self, future: Future[Any], action: str, *ignored_codes: int) -> Any:
        """Return the result of `future`, or None on one of `ignored_codes`. `action` names the request in errors."""
        try:
            return self.wait_for_result(future)
        except KafkaException as error:
            if get_error_code(error) in ignored_codes:
                return None
            if get_error_code(error) in AUTHORIZATION_ERRORS:
                raise UserError(f"Not allowed to {action}. `dlq plan` lists the ACLs that are needed.") from None
            raise

    def describe_topics(self, names: Iterable[str], *, include_settings: bool = True) -> dict[str, TopicInfo]:
        """Describe those of `names` that exist. Most of the request's cost is due to `include_settings`."""
        futures = self.admin.describe_topics(
            TopicCollection(list(set(names))),
            include_authorized_operations=True,
            request_timeout=REQUEST_TIMEOUT_SECONDS,
        )
        unknown_topic = KafkaError.UNKNOWN_TOPIC_OR_PART
        descriptions = [
            topic
            for name in futures
            if (topic := self._get_result(futures[name], f"describe topic {name}", unknown_topic))
        ]
        if not descriptions:
            return {}
        resources = [ConfigResource(ResourceType.TOPIC, topic.name) for topic in descriptions]
        configs = (
            self.admin.describe_configs(resources, request_timeout=REQUEST_TIMEOUT_SECONDS) if include_settings else {}
        )
        infos = {}
        for topic, resource in zip(descriptions, resources, strict=True):
            entries = (
                include_settings and self._get_result(configs[resource], "", unknown_topic, *AUTHORIZATION_ERRORS)
            ) or {}
            operations, rejected_sizes = topic.authorized_operations, self.clients.rejected_sizes
            if (limit := entries.get("max.message.bytes")) and int(limit.value) < rejected_sizes.get(topic.name, 0):
                rejected_sizes.pop(topic.name, None)  # the setting explains the rejection, and may be raised later
            infos[topic.name] = TopicInfo(
                topic.name,
                blake2b(str(topic.topic_id).encode(), digest_size=4).hexdigest(),
                len(topic.partitions),
                len(topic.partitions[0].replicas),
                {name: entry.value for name, entry in entries.items()},
                not operations or AclOperation.WRITE in operations,
                rejected_sizes.get(topic.name),
            )
        return infos

    def create_topic(
        self, name: str, partition_count: int, replication_factor: int, settings: dict[str, str]
    ) -> Future[Any]:
        """Does not block: pass the future to `wait_for_topic_change`."""
        topic = NewTopic(name, partition_count, replication_factor, config=settings)
        future: Future[Any] = self.admin.create_topics([topic], request_timeout=3 * REQUEST_TIMEOUT_SECONDS)[name]
        return future

    def add_partitions(self, name: str, partition_count: int) -> Future[Any]:
        """Does not block: pass the future to `wait_for_topic_change`."""
        request = NewPartitions(name, partition_count)
        future: Future[Any] = self.admin.create_partitions([request], request_timeout=REQUEST_TIMEOUT_SECONDS)[name]
        return future

    def wait_for_topic_change(self, future: Future[Any], action: str) -> None:
        """Wait for `create_topic` or `add_partitions`. It is no error if another worker made the change first."""
        self._get_result(future, action, KafkaError.TOPIC_ALREADY_EXISTS, KafkaError.INVALID_PARTITIONS)

    def get_start_offsets(self, partition_ids: Iterable[PartitionId]) -> dict[PartitionId, int]:
        return self._list_offsets(partition_ids, OffsetSpec.earliest(), IsolationLevel.READ_UNCOMMITTED)

    def get_end_offsets(self, partition_ids: Iterable[PartitionId], *, stable: bool = False) -> dict[PartitionId, int]:
        """Return each log end offset or, with `stable`, the last stable offset, before any open transaction."""
        level = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        return self._list_offsets(partition_ids, OffsetSpec.latest(), level)

    def _list_offsets(
        self, partition_ids: Iterable[PartitionId], spec: Any, level: IsolationLevel
    ) -> dict[PartitionId, int]:
        if not (request := {TopicPartition(*partition_id): spec for partition_id in partition_ids}):
            return {}
        futures = self.admin.list_offsets(request, isolation_level=level, request_timeout=REQUEST_TIMEOUT_SECONDS)
        offsets = {
            (partition.topic, partition.partition): self._get_result(future, f"describe topic {partition.topic}").offset
            for partition, future in futures.items()
        }
        if min(offsets.values()) < 0:  # librdkafka reports a request that timed out as OFFSET_INVALID, with no error
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "the broker did not return the offsets of a topic"))
        return offsets

    def get_committed_offsets(
        self, group: str, partition_ids: Iterable[PartitionId], *, stable: bool = True
    ) -> dict[PartitionId, int]:
        """Return the offsets that `group` has. With `stable`, raise while an open transaction includes one."""
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(*partition_id) for partition_id in partition_ids])
        futures = self.admin.list_consumer_group_offsets(
            [request], require_stable=stable, request_timeout=REQUEST_TIMEOUT_SECONDS
        )
        response = self._get_result(futures[group], f"describe group {group}", KafkaError.GROUP_ID_NOT_FOUND)
        offsets = {}
        for partition in response.topic_partitions if response else ():
            if partition.error:
                raise KafkaException(partition.error)
            if partition.offset >= 0:
                offsets[partition.topic, partition.partition] = partition.offset
        return offsets

    def set_group_offsets(self, group: str, offsets: dict[PartitionId, int]) -> None:
        """Kafka accepts `offsets` only while `group` has no members."""
        request = ConsumerGroupTopicPartitions(
            group, [TopicPartition(*partition_id, offset) for partition_id, offset in offsets.items()]
        )
        futures = self.admin.alter_consumer_group_offsets([request], request_timeout=REQUEST_TIMEOUT_SECONDS)
        for partition in self._get_result(futures[group], f"set the offsets of group {group}").topic_partitions:
            if partition.error:
                raise KafkaException(partition.error)

    def describe_group(self, group: str) -> GroupInfo:
        future = self.admin.describe_consumer_groups([group], request_timeout=REQUEST_TIMEOUT_SECONDS)[group]
        if not (description := self._get_result(future, f"describe group {group}", KafkaError.GROUP_ID_NOT_FOUND)):
            return GroupInfo(0, True, frozenset())
        assigned = frozenset(
            (partition.topic, partition.partition)
            for member in description.members
            for partition in member.assignment.topic_partitions
        )
        return GroupInfo(
            len(description.members),
            not description.members or description.state == ConsumerGroupState.STABLE,
            assigned,
        )

    def can_check_replay_safety(self, source: TopicInfo) -> bool:
        """Return true if the ACLs allow reading `cleanup.policy` of `source` and describing every consumer group."""
        return bool(source.settings) and self.can_describe_all_groups()

    def can_describe_all_groups(self) -> bool:
        """Describe a random group name, which only a wildcard ACL covers. Without one, group lists are partial."""
        try:
            self.describe_group(uuid.uuid4().hex)
        except UserError:
            return False
        return True

    def list_consuming_groups(self, topic: str, partition_count: int) -> list[str]:
        """Return the describable groups that are assigned `topic` or have committed offsets in it."""
        listing = self._get_result(
            self.admin.list_consumer_groups(request_timeout=REQUEST_TIMEOUT_SECONDS), "", *AUTHORIZATION_ERRORS
        )
        names = [entry.group_id for entry in listing.valid] if listing else []
        topic_partitions = [TopicPartition(topic, partition) for partition in range(partition_count)]
        offsets = {
            name: self.admin.list_consumer_group_offsets(
                [ConsumerGroupTopicPartitions(name, topic_partitions)], request_timeout=REQUEST_TIMEOUT_SECONDS
            )[name]
            for name in names
        }
        active_groups = (
            {entry.group_id for entry in listing.valid if entry.state != ConsumerGroupState.EMPTY} if names else ()
        )
        consuming_groups = []
        for name, future in offsets.items():
            if (response := self._get_result(future, "", KafkaError.GROUP_ID_NOT_FOUND, *AUTHORIZATION_ERRORS)) and (
                any(partition.offset >= 0 for partition in response.topic_partitions)
                or (
                    name in active_groups
                    and any(partition_id[0] == topic for partition_id in self.describe_group(name).assigned_partitions)
                )
            ):
                consuming_groups.append(name)
        return sorted(consuming_groups)

    def delete_records_before(self, offsets: dict[PartitionId, int]) -> None:
        request = [TopicPartition(*partition_id, offset) for partition_id, offset in offsets.items()]
        for partition, future in self.admin.delete_records(request, request_timeout=REQUEST_TIMEOUT_SECONDS).items():
            self._get_result(future, f"delete handled records from {partition.topic}")
