"""The path of a task's records from its queues, through the handler, to their outcomes."""

import asyncio
from dataclasses import dataclass

from topology.handlers.executor import HandlerExecutor
from topology.handlers.results import BatchResult
from topology.kafka.record_collector import RecordCollector
from topology.processing.admission import Admission
from topology.processing.circuit_breaker import CircuitBreaker
from topology.processing.crash_isolation import CrashIsolation
from topology.processing.failure_log import FailureLog
from topology.processing.held_record_queue import HeldRecordQueue
from topology.processing.key_locks import KeyLocks
from topology.processing.outcome_processor import OutcomeProcessor
from topology.processing.partition_group import PartitionGroup, WorkBatch
from topology.processing.pause_state import PauseState
from topology.processing.quick_retries import QuickRetries
from topology.processing.result_processor import ResultProcessor
from topology.processing.retry_queue import RetryQueue
from topology.processing.source_queue import SourceQueue
from topology.record import Record
from topology.state.state_manager import StateManager
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext, TaskControl, WorkerServices
from topology.tasks.lifecycle import TaskState
from topology.utils.histogram import Histogram


@dataclass(frozen=True)
class TopicResources:
    """What the tasks of one source topic share within a worker."""

    executor: HandlerExecutor
    failure_log: FailureLog
    lateness_seconds: Histogram


class RecordPipeline:
    """The `WorkSource` of one task."""

    def __init__(
        self,
        context: TaskContext,
        services: WorkerServices,
        task: TaskControl,
        resources: TopicResources,
        state: StateManager,
        stores: TaskStores,
        collector: RecordCollector,
    ) -> None:
        executor, settings, metadata, clock = resources.executor, context.settings, state.metadata, services.clock
        self._task, self._executor, self._metadata, self._clock = task, executor, metadata, clock
        self.source = SourceQueue(context, task, metadata.source_progress, stores.replays)
        self.tiers = [
            RetryQueue(context, task, delay_ms, tier.progress, stores, services.codec, resources.lateness_seconds)
            for delay_ms, tier in metadata.tiers.items()
        ]
        held_records = HeldRecordQueue(context, stores.blocked_keys, stores.warnings)
        self._queues = self.source, *self.tiers, held_records

        # A record that the breaker has parked is not tracked, so later records of its key must wait for it.
        needs_key_locks = (
            settings.concurrency > 1
            or settings.order == "key"
            or bool(settings.quick or metadata.blocked_key_count)
            or (settings.breaker and stores.tracked_keys.is_enabled)
        )
        key_locks, quick_retries = KeyLocks() if needs_key_locks else None, QuickRetries()
        binding = executor.binding
        breaker = CircuitBreaker(context, task, binding.policy) if settings.breaker else None
        self.pause_state = PauseState(context, services.status_view, stores.counts, breaker)
        self.crash_isolation = isolation = state.register(CrashIsolation(task, metadata, self._queues))
        outcomes = OutcomeProcessor(binding, services, stores, metadata, collector, resources.failure_log)
        self._results = results = ResultProcessor(
            task, outcomes, key_locks, quick_retries, breaker, isolation, services.send_validator, clock
        )
        admission = Admission(
            binding, outcomes, results, stores.blocked_keys, isolation.crashed_record_ids, executor.stuck_record_ids
        )
        self._partition_group = PartitionGroup(
            *(settings, self.source, self.tiers, held_records, admission),
            *(key_locks, quick_retries, breaker, isolation, metadata.key_tracking),
        )
        self._job_checkpoints = stores.job_checkpoints.checkpoints
        self._active_batch_count = 0
        self._is_drained: asyncio.Event | None = None  # while `drain` waits for the active batches

    def wake(self) -> None:
        self._executor.schedule(self)

    def get_running_ids(self) -> set[str]:
        return {record_id for queue in self._queues for record_id in queue.get_running_ids()}

    # WorkSource

    def take_batch(self) -> WorkBatch | None:
        task, source = self._task, self.source
        if task.lifecycle.state is not TaskState.RUNNING or task.is_overloaded():
            return None
        pause_reason, now_ms, batch = self.pause_state.get_reason(), self._clock.now_ms(), None
        if pause_reason is None or not self.pause_state.includes_retries:
            # Replays in the source must be read, or the pause that they would end could never end.
            is_source_enabled = pause_reason in (None, "breaker") or self._metadata.unconsumed_replay_count > 0
            batch = self._partition_group.take_batch(now_ms, is_source_enabled=is_source_enabled)
            if batch is None and (wake_at_ms := self._partition_group.get_wake_time(now_ms)):
                task.schedule_timer(wake_at_ms, task.wake)
        if batch is None:
            source.set_stalled(pause_reason is not None)
            for tier in self.tiers:
                tier.set_stalled(pause_reason is not None or not tier.has_queued(now_ms))
            return None
        # A batch of retries is followed by one from the source, so each round over the tasks serves both.
        batch.has_follow_up = batch.queue is not source and pause_reason is None and source.has_queued(now_ms)
        if batch.records:
            self._active_batch_count += 1
            if subscription := batch.queue.subscription:
                subscription.is_stalled = False
        return batch

    async def begin_isolation(self, record: Record) -> bool:
        if self._task.lifecycle.accepts_work:
            self.crash_isolation.set_isolated_record(record.id)
            await self._task.commit_now()
        return self._task.lifecycle.accepts_work

    def process_result(self, batch: WorkBatch, result: BatchResult) -> None:
        if self._task.lifecycle.state is not TaskState.CLOSED:
            self._results.process_result(batch.queue, batch.records, result)

    async def end_isolation(self) -> None:
        """Until this commit, any other crash would be attributed to the isolated record."""
        self.crash_isolation.set_isolated_record(None)
        await self._task.commit_now()

    def end_batch(self) -> None:
        self._active_batch_count -= 1
        if self._is_drained and not self._active_batch_count:
            self._is_drained.set()
        if self._job_checkpoints:  # the outcome of a replay may let its job send the next
            self._task.wake()
        else:
            self._executor.schedule(self)

    # Closing and committing

    async def wait_for_handlers(self) -> None:
        while self._executor.interrupt(self):
            await asyncio.sleep(0.005)

    async def drain(self) -> None:
        """Waits for the batches in progress of a task that is CLOSING, and stores what waits only in memory."""
        self._executor.interrupt(self)
        if self._active_batch_count:
            self._is_drained = asyncio.Event()
            await self._is_drained.wait()
        if not self._task.lifecycle.is_closed:
            self._results.move_quick_retries_to_tiers(self.source)
            self.crash_isolation.record_clean_close()

    def prepare_commit(self) -> None:
        self._metadata.source_progress = self.source.get_progress()
        for tier in self.tiers:
            self._metadata.tiers[tier.delay_ms].progress = tier.get_progress()

    def post_commit(self) -> None:
        pass
