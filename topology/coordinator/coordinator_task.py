"""The task of the control topic. One worker of an app runs it, so each command is answered once."""

import logging
from collections.abc import Sequence

from topology.alerts.alert_manager import AlertManager
from topology.coordinator.command_processor import CommandProcessor, SourceInspector
from topology.coordinator.job_manager import JobManager
from topology.formats.status import Document, Job, JobPartitionProgress
from topology.kafka.fetcher import FetchedBatch
from topology.kafka.record_collector import RecordCollector
from topology.stores.coordinator_store import CoordinatorStore
from topology.tasks.abstract_task import AbstractTask
from topology.tasks.context import WorkerServices
from topology.tasks.events import CONTROL_STAGE
from topology.tasks.lifecycle import TaskLifecycle, TaskState

log = logging.getLogger("topology.control")


class CoordinatorTask(AbstractTask):
    def __init__(
        self, services: WorkerServices, lifecycle: TaskLifecycle, inspector: SourceInspector, control_offset: int
    ) -> None:
        """Its state is in the status topic, which `services.status_view` must have read to its end."""
        config = services.config
        collector = RecordCollector(0, config.status_topic_name, {})
        super().__init__(services, lifecycle, config.control_group_id, 0, collector)
        self._control_topic, self._control_offset = config.control_topic_name, control_offset
        self._store = CoordinatorStore(self, services.status_view, collector)
        self._jobs = JobManager(services, self._store)
        self._commands = CommandProcessor(services, self._store, self._jobs, inspector)
        self._alerts = AlertManager(services, self, self._store)

    def start(self) -> None:
        self.lifecycle.transition_to(TaskState.RUNNING)
        self.subscribe(CONTROL_STAGE, self._control_topic, self._control_offset)
        self._jobs.advance_jobs()
        self._alerts.start()

    async def on_command_batch(self, batch: FetchedBatch) -> None:
        for message in batch.messages:
            reply = await self._commands.process_message(message)
            if self.lifecycle.is_closed:
                return
            self._control_offset = (message.offset() or 0) + 1
            self._store.put(reply)
            log.info("Command %s (%s) is %s. %s", reply.id, reply.command, reply.state, reply.message)
        batch.release()

    def on_status_update(self, documents: Sequence[Document]) -> None:
        if any(isinstance(document, JobPartitionProgress | Job) for document in documents):
            self._jobs.advance_jobs()

    def on_tick(self) -> None:
        now_ms = self._clock.now_ms()
        self._alerts.on_tick(now_ms)
        self._jobs.on_tick(now_ms)

    def wake(self) -> None:
        """The coordinator does not wait for a commit before it continues."""

    async def wait_for_handlers(self) -> None:
        """The coordinator calls no handler."""

    async def _finish_work(self) -> None:
        await self._alerts.finish_deliveries()

    def close_dirty(self) -> None:
        self._alerts.stop()
        super().close_dirty()

    def _flush_state(self) -> tuple[str, int]:
        self._store.prepare_commit()
        return self._control_topic, self._control_offset
