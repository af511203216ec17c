"""The task of one source partition. It also owns the same partition of each internal topic of that source."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from topology.formats.status import Document, Pause
from topology.jobs.job_executor import JobExecutor
from topology.jobs.outdated_marker import OutdatedMarker
from topology.jobs.partition_job import JobDependencies
from topology.jobs.pending_records import PendingRecords
from topology.kafka.fetcher import FetchedBatch
from topology.kafka.record_collector import RecordCollector
from topology.processing.record_pipeline import RecordPipeline, TopicResources
from topology.processing.status_publisher import StatusPublisher
from topology.state.envelope_store import EnvelopeStore
from topology.state.rocksdb import RocksDBStore
from topology.state.state_manager import StateManager
from topology.stores.task_stores import TaskStores
from topology.tasks.abstract_task import AbstractTask
from topology.tasks.context import TaskContext, WorkerServices
from topology.tasks.events import JobStep, get_redrive_stage, get_retry_stage, get_source_stage
from topology.tasks.lifecycle import TaskLifecycle, TaskState
from topology.tasks.steps import PartitionScanner

log = logging.getLogger("topology.task")


@dataclass(frozen=True)
class RestoredTaskState:
    database: RocksDBStore
    state: StateManager  # its metadata has been reconciled with the topics
    dead_letter_copy: EnvelopeStore  # possibly behind its topic
    end_offsets: dict[str, int]  # by topic
    data_loss_warnings: list[str] = field(default_factory=list)


class StreamTask(AbstractTask):
    def __init__(
        self,
        services: WorkerServices,
        lifecycle: TaskLifecycle,
        context: TaskContext,
        resources: TopicResources,
        restored: RestoredTaskState,
    ) -> None:
        collector = RecordCollector(context.partition, services.config.status_topic_name, restored.end_offsets)
        super().__init__(services, lifecycle, services.config.group_id, context.partition, collector)
        self.context, self._topic_names = context, context.topic_names
        self._state, self._data_loss_warnings = restored.state, restored.data_loss_warnings
        self.metadata = metadata = restored.state.metadata
        database, codec = restored.database, services.codec
        self.stores = stores = TaskStores(
            context, services, self, database, self._state, restored.dead_letter_copy, collector
        )
        self.pipeline = pipeline = self._state.register(
            RecordPipeline(context, services, self, resources, self._state, stores, collector)
        )
        self._status = StatusPublisher(context, services, self, metadata, stores, pipeline.pause_state, collector)
        self._scanner = scanner = PartitionScanner(self)
        self._marker = OutdatedMarker(context, services, self, stores, pipeline.source.get_progress, scanner)
        self._pending_records = PendingRecords(context, self, database, metadata, stores, collector, codec, scanner)
        job_dependencies = JobDependencies(
            task=self,
            metadata=metadata,
            stores=stores,
            collector=collector,
            pending_records=self._pending_records,
            outdated_marker=self._marker,
            get_source_progress=pipeline.source.get_progress,
            get_running_ids=pipeline.get_running_ids,
        )
        self._jobs = JobExecutor(context, services, job_dependencies)
        self._is_job_step_posted = False
        self.purgeable_offsets: dict[str, int] = {}  # by tier topic: every record before it is finished and committed
        self._committing_offsets: dict[str, int] = {}

    # Life cycle

    def start(self) -> None:
        metadata, stores, pipeline = self.metadata, self.stores, self.pipeline
        for message in self._data_loss_warnings:
            stores.warnings.report("lost_range", message)
        # From the clock, so that it also rises after the changelog was lost.
        metadata.sequence = max(metadata.sequence + 1, self._clock.now_ms())
        if self._is_dead_letter_topic_new():
            metadata.ingested_offset = 0
        stores.tracked_keys.start(metadata.source_progress.end_offset)
        stores.causes.delete_expired_causes()
        pipeline.crash_isolation.start()
        self._pending_records.delete_leftover_copies()
        stores.dead_letter_reader.resume_fetching()
        if not self.context.is_managed:
            self._subscribe_queues()
        # Replays and second runs look up their dead letters. Only then must the source wait for the local copy.
        if not (self._is_dead_letter_topic_new() or metadata.ledger.replaying or metadata.rewound_below_offset):
            self.lifecycle.transition_to(TaskState.RUNNING)
        self._finish_restore_if_complete()
        self.on_tick()
        self.request_commit(urgent=True)
        log.info("%s runs from offset %d.", self.task_id, pipeline.source.fetch_offset)

    def _subscribe_queues(self) -> None:
        topic, source = self._topic_names.source, self.pipeline.source
        source.subscription = self.subscribe(get_source_stage(topic), topic, source.fetch_offset)
        for tier in self.pipeline.tiers:
            # A tier that is no longer configured has no agent of its own.
            stage = get_retry_stage(topic, tier.delay_ms if tier.delay_ms in self.context.settings.tiers else 0)
            tier.subscription = self.subscribe(stage, tier.topic, tier.fetch_offset)

    def _is_dead_letter_topic_new(self) -> bool:
        """Whether the stored counts are of another dead-letter topic, or there are none."""
        return self.metadata.dlq_id_hash != self.context.topics[self._topic_names.dlq].topic_id_hash

    def _finish_restore_if_complete(self) -> None:
        if self.lifecycle.state is TaskState.RESTORING and self.stores.dead_letters.is_restored:
            if self._is_dead_letter_topic_new():
                self.stores.counts.correct_dead_count(self.stores.dead_letters.rebuild_causes())
                self.metadata.dlq_id_hash = self.context.topics[self._topic_names.dlq].topic_id_hash
                self.request_commit()
            self.lifecycle.transition_to(TaskState.RUNNING)
            self.wake()

    def wake(self) -> None:
        self.pipeline.wake()
        self._post_job_step()

    def on_tick(self) -> None:
        if self.pipeline.pause_state.reload_dead_counts():
            self.request_commit()
            self.wake()
        if self.metadata.unconsumed_replay_count:
            for record_id in self.stores.replays.fail_lost_replays(self.pipeline.source.get_progress().position):
                self.stores.dead_letters.renew_sequence(record_id)
                self.request_commit()
        self.stores.erasure_cleanup.run_due_cleanup()
        self._post_job_step()

    def on_status_update(self, documents: Sequence[Document]) -> None:
        if any(isinstance(document, Pause) and document.topic == self._topic_names.source for document in documents):
            self.pipeline.pause_state.reload_operator_pause()
            self.request_commit(urgent=True)
            self.pipeline.wake()
        self._post_job_step()

    async def wait_for_handlers(self) -> None:
        await self.pipeline.wait_for_handlers()

    async def _finish_work(self) -> None:
        await self.pipeline.drain()
        self._status.is_final = True

    # Events. The agents in `agents/stages.py` call these.

    def on_source_batch(self, batch: FetchedBatch) -> None:
        source = self.pipeline.source
        if batch.is_out_of_range or (batch.messages and (batch.messages[0].offset() or 0) < source.fetch_offset):
            log.warning("Restarting task %s: offset %d is no longer in its topic.", self.task_id, source.fetch_offset)
            self._services.scheduler.spawn(self.close_clean())
            batch.subscription.close()
            return
        has_advanced = batch.next_offset != source.fetch_offset
        source.receive(batch)
        if has_advanced and not source.has_queued(0):  # only transaction markers, gaps or finished records
            self.request_commit()
        self.wake()

    def on_retry_batch(self, batch: FetchedBatch) -> None:
        tier = next(tier for tier in self.pipeline.tiers if tier.subscription is batch.subscription)
        tier.receive(batch, now_ms := self._clock.now_ms())
        if (wake_at_ms := tier.wake_at_ms) is not None and wake_at_ms > now_ms:
            tier.set_stalled(True)
            self.schedule_timer(wake_at_ms, self.wake)
        else:
            self.wake()

    def on_dead_letter_batch(self, batch: FetchedBatch) -> None:
        if batch.subscription.topic == self._topic_names.archive:
            self.stores.archive.receive(batch)
        else:
            self.stores.ingestor.receive(batch)
            self._finish_restore_if_complete()
        self._post_job_step()

    def on_scan_batch(self, batch: FetchedBatch) -> None:
        self._scanner.receive(batch)

    def on_job_step(self) -> None:
        self._is_job_step_posted = False
        if self.lifecycle.state is TaskState.RUNNING and self.stores.dead_letters.is_restored:
            has_more = self._jobs.run_step()
            if self.lifecycle.accepts_work and (self._marker.run_step() or has_more):
                self._post_job_step()

    def _post_job_step(self) -> None:
        if not self._is_job_step_posted and (self._jobs.has_work() or self._marker.has_work()):
            self._is_job_step_posted = True
            self._services.scheduler.post_event(get_redrive_stage(self._topic_names.source), JobStep(self))

    # Commit protocol

    def _flush_state(self) -> tuple[str, int]:
        metadata = self.metadata
        self._collector.write_changelog(self._topic_names.state, self._state.prepare_commit())
        self._status.publish_if_due()
        tiers = self.pipeline.tiers
        self._committing_offsets = {tier.topic: metadata.tiers[tier.delay_ms].progress.position for tier in tiers}
        return self._topic_names.source, metadata.source_progress.position

    def post_commit(self) -> None:
        super().post_commit()
        self._state.post_commit(self._collector.end_offsets[self._topic_names.state], self._clock.now_ms())
        self.purgeable_offsets = self._committing_offsets
        self.wake()
