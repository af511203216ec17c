"""Adds a task's status document, and the causes that changed, to its transactions."""

from topology.formats.status import TaskStatus
from topology.kafka.record_collector import RecordCollector
from topology.processing.pause_state import PauseState
from topology.state.rows import TaskMetadata
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext, TaskControl, WorkerServices
from topology.utils.durations import format_duration

_MIN_INTERVAL_MS = 250


class StatusPublisher:
    def __init__(
        self,
        context: TaskContext,
        services: WorkerServices,
        task: TaskControl,
        metadata: TaskMetadata,
        stores: TaskStores,
        pause_state: PauseState,
        collector: RecordCollector,
    ) -> None:
        self._context, self._task, self._metadata, self._collector = context, task, metadata, collector
        self._config, self._worker_id, self._clock = services.config, services.worker_id, services.clock
        self._causes, self._warnings, self._pause_state = stores.causes, stores.warnings, pause_state
        self._next_publish_at_ms = 0
        self.is_final = False  # the task has finished its work, and its next commit is its last

    def publish_if_due(self) -> None:
        now_ms = self._clock.now_ms()
        if now_ms < self._next_publish_at_ms and not self.is_final:
            self._task.schedule_timer(self._next_publish_at_ms, self._task.request_commit)
            return
        self._next_publish_at_ms = now_ms + _MIN_INTERVAL_MS
        self._causes.publish_changes()
        self._collector.publish_document(self._create_status(now_ms))

    def _create_status(self, now_ms: int) -> TaskStatus:
        context, metadata, pause = self._context, self._metadata, self._pause_state.operator_pause
        topic, ledger, tiers = context.topic_names.source, metadata.ledger, sorted(metadata.tiers.items())
        is_drained = not (ledger.waiting or ledger.held or ledger.replaying or metadata.source_progress.unfinished)
        return TaskStatus(
            topic=topic,
            partition=context.partition,
            at=now_ms,
            worker=self._worker_id,
            release=self._config.release,
            running=not self.is_final,
            managed=context.is_managed,
            position=metadata.source_progress.position,
            first_partitions=metadata.initial_partition_count,
            ledger=ledger,
            tiers={format_duration(delay_ms): tier.waiting_count for delay_ms, tier in tiers},
            retired=[format_duration(delay_ms) for delay_ms, _ in tiers if delay_ms not in context.settings.tiers],
            tier_positions={format_duration(delay_ms): tier.progress.position for delay_ms, tier in tiers},
            oldest_at=self._causes.get_oldest_dead_at(),
            paused=self._pause_state.get_reason(),
            drained=pause.command if pause and pause.source_only and is_drained else None,
            notices=self._warnings.get_recent(),
            previous_group=self._config.get_previous_group(topic),
        )
