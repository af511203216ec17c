"""The base of `StreamTask` and `CoordinatorTask`: life cycle, subscriptions, timers and the commit protocol."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from topology.formats.status import Document
from topology.kafka.fetcher import FetchedBatch, Subscription
from topology.kafka.record_collector import CommitBatch, RecordCollector
from topology.tasks.context import Timer, WorkerServices
from topology.tasks.events import RecordBatch
from topology.tasks.lifecycle import TaskLifecycle, TaskState


class AbstractTask(ABC):
    """Owns one input partition. Its writes and its input offset are committed in the same transaction."""

    def __init__(
        self, services: WorkerServices, lifecycle: TaskLifecycle, group: str, partition: int, collector: RecordCollector
    ) -> None:
        self.lifecycle, self.group, self.partition = lifecycle, group, partition
        self.task_id = lifecycle.task_id
        self.prepared_commit_count = self.completed_commit_count = 0
        self._services, self._clock, self._collector = services, services.clock, collector
        self._subscriptions: list[Subscription] = []
        self._timers: dict[Callable[[], None], tuple[int, Timer]] = {}
        self._commit_waiters: list[tuple[int, asyncio.Future[None]]] = []  # with the commit count that each waits for

    # Life cycle

    @abstractmethod
    def start(self) -> None:
        """Subscribes to the task's input. The constructor has no such side effects."""

    @abstractmethod
    def on_tick(self) -> None:
        """Called about once a second."""

    @abstractmethod
    def on_status_update(self, documents: Sequence[Document]) -> None:
        """Called after the status view has applied `documents`."""

    @abstractmethod
    def wake(self) -> None:
        """Called when something that the task waits for may have happened."""

    @abstractmethod
    async def wait_for_handlers(self) -> None:
        """Returns when no handler call of this task is in progress."""

    @abstractmethod
    async def _finish_work(self) -> None:
        """Completes the work in progress of a task that is CLOSING."""

    async def close_clean(self) -> None:
        """Finishes the work in progress, commits it, and closes. After an error it closes without a commit."""
        if not self.lifecycle.accepts_work:
            await self.lifecycle.wait_until_closed()
            return
        self.lifecycle.transition_to(TaskState.CLOSING)
        try:
            await self._finish_work()
            await self.commit_now()
        finally:
            self.close_dirty()

    def close_dirty(self) -> None:
        """Closes at once, and discards all that is not committed."""
        if self.lifecycle.is_closed:
            return
        self.lifecycle.transition_to(TaskState.CLOSED)
        for subscription in self._subscriptions:
            subscription.close()
        for _, timer in self._timers.values():
            timer.cancel()
        self._timers.clear()
        self._release_commit_waiters()

    # Input and timers

    def subscribe(self, stage: str, topic: str, offset: int, *, is_scan: bool = False) -> Subscription:
        """Posts the task's partition of `topic` to `stage`, until the subscription or the task is closed."""

        def post_batch(batch: FetchedBatch) -> None:
            self._services.scheduler.post_event(stage, RecordBatch(self, batch))

        reader = self._services.partition_reader
        subscription = reader.subscribe(topic, self.partition, offset, post_batch, is_scan=is_scan)
        self._subscriptions = [*(other for other in self._subscriptions if not other.is_closed), subscription]
        return subscription

    def schedule_timer(self, at_ms: int, callback: Callable[[], None]) -> None:
        """Runs `callback` no later than `at_ms`. Each callback has one timer, so an earlier one replaces this one."""
        if scheduled := self._timers.get(callback):
            if scheduled[0] <= at_ms:
                return
            scheduled[1].cancel()

        def run_callback() -> None:
            if self._timers.pop(callback, None):
                callback()

        if not self.lifecycle.is_closed:
            delay_ms = max(0, at_ms - self._clock.now_ms())
            self._timers[callback] = at_ms, self._services.scheduler.call_later(delay_ms, run_callback)

    # Commit protocol. CommitManager calls `prepare_commit`, runs the transaction, and then calls `post_commit`.

    def request_commit(self, *, urgent: bool = False) -> None:
        self._services.commit_requester.request_commit(self, self._collector.size_bytes, urgent=urgent)

    def is_overloaded(self) -> bool:
        return self._services.commit_requester.is_overloaded(self)

    async def commit_now(self) -> None:
        """Returns when all that was written so far is committed, or when the task is closed."""
        if not self.lifecycle.is_closed:
            committed = asyncio.get_running_loop().create_future()
            self._commit_waiters.append((self.prepared_commit_count + 1, committed))
            self.request_commit(urgent=True)
            await committed

    @abstractmethod
    def _flush_state(self) -> tuple[str, int]:
        """Writes the task's cached state to its collector, and returns its input topic and the offset to commit."""

    def prepare_commit(self) -> CommitBatch:
        input_topic, input_offset = self._flush_state()
        self.prepared_commit_count += 1
        return self._collector.prepare_commit(input_topic, input_offset)

    def post_commit(self) -> None:
        self._collector.post_commit()
        self.completed_commit_count = self.prepared_commit_count
        self._release_commit_waiters()

    def _release_commit_waiters(self) -> None:
        waiters, self._commit_waiters = self._commit_waiters, []
        for commit_count, committed in waiters:
            if commit_count > self.completed_commit_count and not self.lifecycle.is_closed:
                self._commit_waiters.append((commit_count, committed))
            elif not committed.done():
                committed.set_result(None)
