"""A real `WorkerRuntime` on `InMemoryBroker` and a virtual clock. It replaces only Kafka, time and Faust's agents."""

import asyncio
import shutil
import tempfile
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from topology.agents.stages import define_stages
from topology.config.app_config import Config
from topology.formats.codec import Codec
from topology.handlers.binding import create_binding
from topology.handlers.results import BatchResult
from topology.kafka.admin import PartitionId
from topology.kafka.clients import now_ms
from topology.processing.stream_task import StreamTask
from topology.record import Record
from topology.runtime.worker_runtime import Environment, RestartRequiredError, WorkerRuntime
from topology.state.state_directory import StateDirectory
from topology.tasks.events import Event
from topology.testing.in_memory_broker import InMemoryBroker
from topology.testing.virtual_time import VirtualClock, VirtualTimeScheduler

_POLL_SECONDS = 0.0002  # while a handler or a backoff waits on real time
_IDLE_ITERATIONS = 3  # of the event loop, in which a coroutine that was just resumed reaches its next request


@dataclass(frozen=True)
class Call:
    """One record's part in one call of the handler."""

    id: str
    key: bytes | None
    value: bytes | None
    attempt: int
    redrives: int
    at: int  # on the harness's clock, in milliseconds
    error: BaseException | None


class InMemoryRuntime:
    """Events, timers and fetches advance only in `run_until_idle`."""

    def __init__(self, config: Config, partition_count: int = 1) -> None:
        """Raises UserError."""
        self.config, self.clock, self.codec = config, VirtualClock(now_ms()), Codec(config.keyring)
        self.broker = InMemoryBroker(config, self.clock, partition_count)
        self.calls: list[Call] = []
        self.source_partitions = [(source, number) for source in config.topics for number in range(partition_count)]
        self.broker.group_offsets[config.group_id] = dict.fromkeys(
            self.source_partitions, 0
        )  # so `start` does not apply
        self._stages = {stage.name: stage for stage in define_stages(config)}
        self._events: deque[tuple[str, Event]] = deque()
        self._fatal_error: BaseException | None = None
        bindings = [create_binding(config, source) for source in config.topics]
        self._directory = Path(tempfile.mkdtemp(prefix="dlq-harness-"))
        self.state_directory = StateDirectory(self._directory)
        self.scheduler = VirtualTimeScheduler(self.clock, self._post_event, self._handle_error)
        environment = Environment(
            worker_id="harness",
            broker=self.broker,
            codec=self.codec,
            state_directory=self.state_directory,
            clock=self.clock,
            scheduler=self.scheduler,
            commit_interval_seconds=0,
            restart_delay_seconds=0,
            on_result=self._record_calls,
        )
        self.worker = WorkerRuntime(config, bindings, environment, self._record_fatal_error)

    async def start(self) -> None:
        self.worker.start()
        await self.broker.listeners[self.config.control_group_id].on_partitions_assigned(
            [(self.config.control_topic_name, 0)]
        )
        await self.assign_partitions(self.source_partitions)

    def stop(self) -> None:
        """Commits nothing. Call `delete_state` afterwards."""
        self.worker.cancel_work()

    def delete_state(self) -> None:
        self.state_directory.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def get_task(self, partition_id: PartitionId) -> StreamTask:
        return self.worker.stream_tasks.get_open_tasks()[partition_id]

    async def assign_partitions(self, partition_ids: list[PartitionId]) -> None:
        await self.broker.listeners[self.config.group_id].on_partitions_assigned(partition_ids)
        await self.run_until_idle()

    async def revoke_partitions(self, partition_ids: list[PartitionId]) -> None:
        revocation = self.scheduler.spawn(
            self.broker.listeners[self.config.group_id].on_partitions_revoked(partition_ids)
        )
        while not revocation.done():
            await self.run_until_idle()

    async def restart_task(self, partition_id: PartitionId) -> None:
        """Closes the task without a commit. Its successor starts from what was committed."""
        self.get_task(partition_id).close_dirty()
        await self.run_until_idle()

    async def run_until_idle(self) -> None:
        """Returns when nothing more can happen until the clock moves. Raises an error that would stop a worker."""
        idle_count = 0
        while idle_count < _IDLE_ITERATIONS:
            await asyncio.sleep(0)
            if self._fatal_error:
                raise self._fatal_error
            idle_count = 0 if await self._run_next_step() else idle_count + 1

    async def _run_next_step(self) -> bool:
        """Returns false if there is nothing to do or to wait for."""
        worker = self.worker
        if self._events:
            stage, event = self._events.popleft()
            try:
                await self._stages[stage].handle_event(event)
            except Exception as error:
                worker.handle_error(error)
        elif worker.commit_manager.is_idle and not (self.scheduler.run_due_timer() or self.broker.deliver_messages()):
            is_ready = worker.stream_tasks.is_ready and worker.coordinator_tasks.is_ready
            if is_ready and not any(resources.executor.is_busy for resources in worker.topic_resources.values()):
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def advance_clock(self, duration_ms: int) -> None:
        """Stops at each timer on the way, and ticks the tasks there."""
        end_ms = self.clock.time_ms + duration_ms
        while self.clock.time_ms < end_ms:
            self.clock.time_ms = min(end_ms, self.scheduler.next_due_at_ms or end_ms)
            await self.run_until_idle()
            self.scheduler.run_callback(self.worker.tick_tasks)
            await self.run_until_idle()

    def _post_event(self, stage: str, event: Event) -> None:
        self._events.append((stage, event))

    def _handle_error(self, error: BaseException) -> None:
        self.worker.handle_error(error)

    def _record_fatal_error(self, error: BaseException) -> None:
        if not isinstance(error, RestartRequiredError):  # a stuck thread does not harm a test
            self._fatal_error = self._fatal_error or error

    def _record_calls(self, records: list[Record], result: BatchResult) -> None:
        errors, at_ms = {failure.record: failure.error for failure in result.failures}, self.clock.time_ms
        for record in records:
            error = errors.get(record, result.batch_error)
            self.calls.append(Call(record.id, record.key, record.value, record.attempt, record.redrives, at_ms, error))
