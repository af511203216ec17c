"""All that a worker asks of Kafka. `KafkaBroker` implements it, and so does `InMemoryBroker` of the test kit."""

from collections.abc import Collection
from typing import Any, Protocol

from topology.coordinator.command_processor import SourceInspector
from topology.kafka.admin import GroupInfo, PartitionId, TopicInfo
from topology.kafka.membership import RebalanceListener
from topology.kafka.producer import GroupCommit
from topology.tasks.context import PartitionReader, SendValidator


class TransactionRunner(Protocol):
    async def get_group_metadata(self, group: str) -> Any:
        """What fences a transaction's offsets, or None while this worker is not a member of `group`."""

    async def run_transaction(self, group_commits: list[GroupCommit]) -> None:
        """Raises TransactionAbortedError or CommitOutcomeUnknownError."""


class Broker(PartitionReader, SendValidator, SourceInspector, TransactionRunner, Protocol):
    """Unless its docstring says otherwise, a query waits for as long as Kafka is unreachable."""

    def join_group(self, group: str, topics: list[str], listener: RebalanceListener) -> None: ...

    async def close(self) -> None:
        """Leaves the groups, and stops fetching."""

    async def ensure_task_topics(self, source: str, partition: int) -> dict[str, TopicInfo]:
        """Waits until `source` and its internal topics have `partition`, and describes them as they are then."""

    async def describe_topics(self, names: Collection[str], *, include_settings: bool = True) -> dict[str, TopicInfo]:
        """Omits the topics that do not exist."""

    async def describe_group(self, group: str) -> GroupInfo: ...

    async def get_committed_offsets(self, group: str, partition_ids: list[PartitionId]) -> dict[PartitionId, int]:
        """Waits until no open transaction can change them. Omits the partitions that have none."""

    async def get_start_offsets(self, partition_ids: list[PartitionId]) -> dict[PartitionId, int]: ...

    async def get_end_offsets(
        self, partition_ids: list[PartitionId], *, stable: bool = False
    ) -> dict[PartitionId, int]:
        """With `stable`, each offset is that of the earliest open transaction, if there is one."""

    async def try_get_end_offsets(self, partition_ids: list[PartitionId]) -> dict[PartitionId, int] | None:
        """The stable end offsets, or None if one request for them fails."""

    async def try_delete_records(self, offsets: dict[PartitionId, int]) -> bool:
        """Deletes the records before `offsets`. Returns false, having logged why, if one request for that fails."""

    def log_throttled_warning(self, message: str) -> None: ...
