"""Restores a task's state from Kafka, finds the offset at which it continues, and constructs it."""

import asyncio
import logging

from topology.coordinator.coordinator_task import CoordinatorTask
from topology.errors import UserError
from topology.formats.offsets import OffsetProgress
from topology.kafka.admin import PartitionId, TopicInfo
from topology.kafka.fetcher import FetchedBatch
from topology.kafka.topics import format_missing_offsets
from topology.processing.record_pipeline import TopicResources
from topology.processing.stream_task import RestoredTaskState, StreamTask
from topology.runtime.broker import Broker
from topology.runtime.reconciliation import reconcile_source_progress, reconcile_tiers
from topology.runtime.status_reader import StatusReader
from topology.state.changelog_reader import ChangelogReader, load_or_reset_checkpoint
from topology.state.envelope_store import EnvelopeStore
from topology.state.rows import TaskMetadata
from topology.state.state_directory import StateDirectory
from topology.state.state_manager import StateManager, get_task_prefix
from topology.tasks.context import TaskContext, WorkerServices
from topology.tasks.events import CHANGELOG_STAGE, RecordBatch
from topology.tasks.lifecycle import TaskLifecycle

log = logging.getLogger("topology.task")

_PREVIOUS_GROUP_POLL_SECONDS = 0.5


class TaskCreator:
    def __init__(
        self,
        services: WorkerServices,
        broker: Broker,
        state_directory: StateDirectory,
        status_reader: StatusReader,
        resources: dict[str, TopicResources],
    ) -> None:
        self._services, self._config, self._broker = services, services.config, broker
        self._state_directory, self._status_reader, self._resources = state_directory, status_reader, resources

    async def create_coordinator(self, partition_id: PartitionId, lifecycle: TaskLifecycle) -> CoordinatorTask | None:
        if partition_id[1] != 0:
            return None
        offsets = await self._broker.get_committed_offsets(self._config.control_group_id, [partition_id])
        await self._read_status_topic(stable=False)
        return CoordinatorTask(self._services, lifecycle, self._broker, offsets.get(partition_id, 0))

    async def create_stream_task(self, partition_id: PartitionId, lifecycle: TaskLifecycle) -> StreamTask:
        (source, partition), config, broker = partition_id, self._config, self._broker
        names, prefix = config.get_topic_names(source), get_task_prefix(source, partition)
        # Described just now, since the records of a re-created topic must not get the ids of the old one.
        topics = await broker.ensure_task_topics(source, partition)

        # 1. The group's offset is returned only when no open transaction can change it. So the end offsets, which
        #    are read after it, cover every write of the previous owner that can still commit.
        group_offset = (await broker.get_committed_offsets(config.group_id, [partition_id])).get(partition_id)
        written_partitions = [(name, partition) for name in (source, names.state, names.dlq, names.archive)]
        end_offsets = {name: offset for (name, _), offset in (await broker.get_end_offsets(written_partitions)).items()}

        # 2. The state stores, and any retired tier that they name.
        changelog, changelog_end = topics[names.state], end_offsets[names.state]
        state = await self._restore_state(lifecycle, prefix + b"state/", changelog, partition, changelog_end)
        metadata = state.metadata
        if retired_tiers := [
            name for delay_ms in metadata.tiers if (name := names.get_tier_topic(delay_ms)) not in topics
        ]:
            topics = topics | await broker.describe_topics(retired_tiers)
        context = TaskContext(config.app, config.get_topic_settings(source), names, partition, topics)

        # 3. Pauses and jobs, at least as far as the previous owner can have read them.
        await self._read_status_topic(stable=True)

        # 4. The source offset.
        start_offset = (await broker.get_start_offsets([partition_id]))[partition_id]
        if not metadata.is_start_applied and not context.is_managed:
            if group_offset is None or not state.is_new:  # the offset of a managed task shows no progress
                group_offset = await self._apply_start_setting(context, start_offset)
            metadata.is_start_applied, metadata.source_progress = True, OffsetProgress(group_offset)
            end_offsets[source] = (await broker.get_end_offsets([partition_id]))[partition_id]
        if state.is_new and end_offsets[names.dlq]:  # the changelog was lost, so any record may have run before
            metadata.rewound_below_offset = end_offsets[source]
        metadata.initial_partition_count = metadata.initial_partition_count or context.source.partition_count
        warnings = reconcile_source_progress(metadata, context, group_offset, start_offset, end_offsets[source])
        warnings += reconcile_tiers(metadata, context, config.group_id)

        # 5. The local copy of the dead-letter topic, which the task itself brings up to date.
        database, now_ms = self._state_directory.database, self._services.clock.now_ms()
        checkpoint = load_or_reset_checkpoint(
            database, prefix + b"dead/", topics[names.dlq], end_offsets[names.dlq], now_ms
        )
        end_offsets |= {names.get_tier_topic(delay_ms): 0 for delay_ms in metadata.tiers}
        restored = RestoredTaskState(
            database, state, EnvelopeStore(database, prefix + b"dead/", checkpoint), end_offsets, warnings
        )
        return StreamTask(self._services, lifecycle, context, self._resources[source], restored)

    async def _restore_state(
        self, lifecycle: TaskLifecycle, prefix: bytes, changelog: TopicInfo, partition: int, end_offset: int
    ) -> StateManager:
        database = self._state_directory.database
        reader = ChangelogReader(database, prefix, changelog, end_offset, self._services.clock.now_ms())

        def post_batch(batch: FetchedBatch) -> None:
            self._services.scheduler.post_event(CHANGELOG_STAGE, RecordBatch(reader, batch))

        if not reader.is_complete:
            subscription = self._broker.subscribe(changelog.name, partition, reader.checkpoint.next_offset, post_batch)
            lifecycle.call_on_close(subscription.close)  # so that no queued batch reaches a replaced database
            await reader.wait_until_complete()
            subscription.close()
        state = StateManager(database, prefix, reader.checkpoint)
        if state.metadata.format > TaskMetadata().format:
            raise UserError(f"{changelog.name} was written by a later release of faust-dlq. Upgrade this worker.")
        return state

    async def _read_status_topic(self, *, stable: bool) -> None:
        partition_id = self._config.status_topic_name, 0
        end_offsets = await self._broker.get_end_offsets([partition_id], stable=stable)
        await self._status_reader.wait_for_offset(end_offsets[partition_id])

    async def _apply_start_setting(self, context: TaskContext, start_offset: int) -> int:
        """Returns the offset at which a partition without progress starts."""
        source, partition = partition_id = context.topic_names.source, context.partition
        if group := self._config.get_previous_group(source):
            await self._wait_until_group_has_left(group, context)
            all_partitions = [(source, number) for number in range(context.source.partition_count)]
            offsets = await self._broker.get_committed_offsets(group, all_partitions)
            if not offsets and context.settings.start and not self._is_added_partition(source, partition):
                raise UserError(format_missing_offsets(source, group))
            return offsets.get(partition_id, start_offset)
        if context.settings.start == "latest" and not self._is_added_partition(source, partition):
            return (await self._broker.get_end_offsets([partition_id], stable=True))[partition_id]
        return start_offset

    async def _wait_until_group_has_left(self, group: str, context: TaskContext) -> None:
        is_logged = False
        while True:
            group_info = await self._broker.describe_group(group)
            if group_info.is_stable:
                if all(topic != context.topic_names.source for topic, _ in group_info.assigned_partitions):
                    return
                if not is_logged:
                    log.warning("%s waits until the group %s has stopped reading it.", context.task_id, group)
                is_logged = True
            await asyncio.sleep(_PREVIOUS_GROUP_POLL_SECONDS)

    def _is_added_partition(self, source: str, partition: int) -> bool:
        """Whether the partition was added after the app first read the topic. All of its records are then new."""
        return any(0 < task.first_partitions <= partition for task in self._services.status_view.get_tasks(source))
