"""What a task knows about its partition, and the interfaces through which it uses its worker."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Protocol

from topology.config.app_config import Config
from topology.config.topic_names import TopicNames
from topology.config.topic_settings import TopicSettings
from topology.formats.codec import Codec
from topology.formats.status_view import StatusView
from topology.kafka.admin import TopicInfo
from topology.kafka.fetcher import FetchedBatch, Subscription
from topology.kafka.record_collector import CommitBatch
from topology.record import Send, SourcePartition
from topology.tasks.events import Event
from topology.tasks.lifecycle import TaskLifecycle


@dataclass(frozen=True)
class TaskContext:
    """Facts that do not change during the life of a stream task."""

    app: str
    settings: TopicSettings
    topic_names: TopicNames
    partition: int
    topics: dict[str, TopicInfo]  # the source and its internal topics, by name

    @property
    def task_id(self) -> str:
        return f"{self.topic_names.source}[{self.partition}]"

    @property
    def source(self) -> TopicInfo:
        return self.topics[self.topic_names.source]

    @property
    def source_partition(self) -> SourcePartition:
        return SourcePartition(self.topic_names.source, self.partition, self.source.topic_id_hash)

    @property
    def is_managed(self) -> bool:
        """Whether the topic has no handler, so that only its dead letters are managed."""
        return self.settings.handler is None


class Clock(Protocol):
    def now_ms(self) -> int: ...

    def now_ms_rounded_up(self) -> int:
        """For the time of a failure, so that a delay counted from it is not short by a fraction of a millisecond."""


class Timer(Protocol):
    def cancel(self) -> None: ...


class Scheduler(Protocol):
    """An exception from anything that it runs is an error of the worker, which closes every task without a commit."""

    def call_later(self, delay_ms: int, callback: Callable[[], None]) -> Timer: ...

    def spawn(self, coroutine: Awaitable[None]) -> asyncio.Task[None]: ...

    def post_event(self, stage: str, event: Event) -> None:
        """Queues `event` for the agent of `stage`."""


class PartitionReader(Protocol):
    def subscribe(
        self,
        topic: str,
        partition: int,
        offset: int,
        on_batch: Callable[[FetchedBatch], None],
        *,
        is_scan: bool = False,
    ) -> Subscription:
        """With `is_scan`, the partition is read independently of the subscription that consumes it."""


class Committable(Protocol):
    """A task, as `CommitManager` sees it."""

    lifecycle: TaskLifecycle
    group: str  # the consumer group of its input offset

    def prepare_commit(self) -> CommitBatch: ...

    def post_commit(self) -> None: ...

    def close_dirty(self) -> None: ...

    def wake(self) -> None: ...


class CommitRequester(Protocol):
    def request_commit(self, task: Committable, size_bytes: int, *, urgent: bool) -> None:
        """`size_bytes` is all that the task has buffered. An `urgent` commit does not wait for the commit interval."""

    def is_overloaded(self, task: Committable) -> bool:
        """Whether the tasks have buffered more bytes than one commit takes. If so, `task` is woken at the next."""


class SendValidator(Protocol):
    rejections: MutableMapping[str, str]  # by record id: why Kafka refused its output or its replay in a transaction

    async def load_topic_metadata(self, topics: set[str]) -> None: ...

    def get_rejection_reason(self, send: Send) -> str | None:
        """Why Kafka would refuse `send`. The metadata of its topic must have been loaded."""


class TaskControl(Protocol):
    """What a task offers to its own components."""

    lifecycle: TaskLifecycle
    prepared_commit_count: int
    completed_commit_count: int

    def request_commit(self, *, urgent: bool = False) -> None: ...

    async def commit_now(self) -> None: ...

    def is_overloaded(self) -> bool: ...

    def close_dirty(self) -> None: ...

    def wake(self) -> None: ...

    def schedule_timer(self, at_ms: int, callback: Callable[[], None]) -> None: ...

    def subscribe(self, stage: str, topic: str, offset: int, *, is_scan: bool = False) -> Subscription: ...


@dataclass(frozen=True)
class WorkerServices:
    """The dependencies that all tasks of a worker share."""

    config: Config
    worker_id: str
    codec: Codec
    status_view: StatusView  # as far as this worker has read the status topic
    clock: Clock
    scheduler: Scheduler
    partition_reader: PartitionReader
    commit_requester: CommitRequester
    send_validator: SendValidator
    job_errors: dict[tuple[str, int], str] = field(default_factory=dict)  # by job id and partition; outlives a task
