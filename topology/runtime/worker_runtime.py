"""Builds, starts and stops the components of one worker, and decides what follows an error in any of them."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from topology.config.app_config import Config
from topology.errors import UserError
from topology.formats.codec import Codec
from topology.formats.status import Document
from topology.formats.status_view import StatusView
from topology.handlers.binding import Binding
from topology.handlers.executor import HandlerExecutor, ResultObserver
from topology.handlers.isolation_lock import IsolationLock
from topology.handlers.watchdog import run_watchdog
from topology.kafka.registry import create_envelope_codec
from topology.processing.failure_log import FailureLog
from topology.processing.record_pipeline import TopicResources
from topology.runtime.broker import Broker
from topology.runtime.cleanup import StorageCleaner
from topology.runtime.commit_manager import COMMIT_INTERVAL_SECONDS, CommitManager
from topology.runtime.kafka_broker import KafkaBroker
from topology.runtime.scheduler import EventLoopScheduler, SystemClock
from topology.runtime.status_reader import StatusReader
from topology.runtime.task_creator import TaskCreator
from topology.runtime.task_manager import RESTART_DELAY_SECONDS, TaskManager
from topology.runtime.topic_monitor import TopicMonitor
from topology.state.rocksdb import StoreError
from topology.state.state_directory import StateDirectory
from topology.tasks.abstract_task import AbstractTask
from topology.tasks.context import Clock, WorkerServices
from topology.tasks.events import Event
from topology.utils.histogram import Histogram

_TICK_INTERVAL_SECONDS = 1.0


class RestartRequiredError(Exception):
    """The worker can continue only in a new process."""


@dataclass(frozen=True)
class Environment:
    """All that differs between a worker on Kafka and the in-memory runtime."""

    worker_id: str
    broker: Broker
    codec: Codec
    state_directory: StateDirectory
    clock: Clock
    scheduler: EventLoopScheduler
    commit_interval_seconds: float = COMMIT_INTERVAL_SECONDS
    restart_delay_seconds: float = RESTART_DELAY_SECONDS
    on_result: ResultObserver | None = None


class WorkerRuntime:
    def __init__(
        self,
        config: Config,
        bindings: list[Binding],
        environment: Environment,
        on_fatal_error: Callable[[BaseException], None],
    ) -> None:
        """`on_fatal_error` is called with the reason why the worker cannot continue. It must call `stop`."""
        self.config, self._on_fatal_error = config, on_fatal_error
        self.broker, self.clock = broker, clock = environment.broker, environment.clock
        self._scheduler, self._state_directory = environment.scheduler, environment.state_directory
        self.status_view = StatusView()
        self.commit_manager = CommitManager(broker, environment.commit_interval_seconds)
        services = WorkerServices(
            config=config,
            worker_id=environment.worker_id,
            codec=environment.codec,
            status_view=self.status_view,
            clock=clock,
            scheduler=self._scheduler,
            partition_reader=broker,
            commit_requester=self.commit_manager,
            send_validator=broker,
        )
        isolation_lock = IsolationLock()
        self.topic_resources = {
            binding.topic: self._create_topic_resources(binding, isolation_lock, environment) for binding in bindings
        }
        self._status_reader = StatusReader(services, self._notify_tasks)
        creator = TaskCreator(services, broker, self._state_directory, self._status_reader, self.topic_resources)
        supervision = self.commit_manager.wait_for_transaction, self._scheduler, environment.restart_delay_seconds
        self.stream_tasks = TaskManager(creator.create_stream_task, *supervision)
        self.coordinator_tasks = TaskManager(creator.create_coordinator, *supervision)
        self.topic_monitor = TopicMonitor(broker, self.stream_tasks, self._scheduler)
        self.storage_cleaner = StorageCleaner(broker, self.stream_tasks, self._state_directory)

    def _create_topic_resources(
        self, binding: Binding, lock: IsolationLock, environment: Environment
    ) -> TopicResources:
        get_time_ms, load_topic_metadata = self.clock.now_ms_rounded_up, self.broker.load_topic_metadata
        executor = HandlerExecutor(
            binding, lock, get_time_ms, load_topic_metadata, self.handle_error, environment.on_result
        )
        return TopicResources(executor, FailureLog(hides_messages=bool(self.config.keyring.active_key_id)), Histogram())

    def start(self) -> None:
        config, executors = self.config, [resources.executor for resources in self.topic_resources.values()]

        def request_restart() -> None:
            self._on_fatal_error(RestartRequiredError("too many handler calls are stuck"))

        self._status_reader.start()
        self._start_supervised(self.commit_manager.run_commit_loop)
        self._start_supervised(lambda: run_watchdog(executors, request_restart))
        self.broker.join_group(config.group_id, list(config.topics), self.stream_tasks)
        self.broker.join_group(config.control_group_id, [config.control_topic_name], self.coordinator_tasks)

    def start_periodic_work(self) -> None:
        """Apart from `start`, since the in-memory runtime triggers this work from its own clock."""
        self._start_supervised(self._run_tick_loop)
        self._start_supervised(self.topic_monitor.run_check_loop)
        self._start_supervised(self.storage_cleaner.run_cleanup_loop)

    async def stop(self) -> None:
        """Lets the running handlers return, commits, and leaves the groups."""
        await asyncio.gather(self.stream_tasks.close(), self.coordinator_tasks.close())
        await self.broker.close()
        self.cancel_work()

    def cancel_work(self) -> None:
        """Closes every task without a commit, and stops the handlers and the background loops."""
        for task in self._get_open_tasks():
            task.close_dirty()
        for resources in self.topic_resources.values():
            resources.executor.stop()
        self._scheduler.cancel_background_tasks()

    def handle_error(self, error: BaseException) -> None:
        """The error may have left any task half updated, so none commits. Only a StoreError is recovered from."""
        self.stream_tasks.restart_all()
        self.coordinator_tasks.restart_all()
        if not isinstance(error, StoreError):
            self._on_fatal_error(error)
            return
        try:
            self._state_directory.rebuild_database(error)
        except UserError as rebuild_error:
            self._on_fatal_error(rebuild_error)

    def tick_tasks(self) -> None:
        for task in self._get_open_tasks():
            if not task.lifecycle.is_closed:
                task.on_tick()

    async def _run_tick_loop(self) -> None:
        while True:
            await asyncio.sleep(_TICK_INTERVAL_SECONDS)
            self.tick_tasks()

    def _start_supervised(self, run_loop: Callable[[], Awaitable[None]]) -> None:
        """A loop that raises is started again, unless `handle_error` stops the worker."""

        async def supervise() -> None:
            while True:
                try:
                    await run_loop()
                except Exception as error:
                    self.handle_error(error)
                await asyncio.sleep(0)

        self._scheduler.spawn(supervise())

    def _notify_tasks(self, documents: Sequence[Document]) -> None:
        for task in self._get_open_tasks():
            task.on_status_update(documents)

    def _get_open_tasks(self) -> list[AbstractTask]:
        return [*self.stream_tasks.get_open_tasks().values(), *self.coordinator_tasks.get_open_tasks().values()]


async def create_kafka_runtime(
    config: Config,
    bindings: list[Binding],
    state_directory: StateDirectory,
    post_event: Callable[[str, Event], None],
    on_fatal_error: Callable[[BaseException], None],
) -> WorkerRuntime:
    """Connects to Kafka and to the schema registry. Raises UserError."""

    def handle_error(error: BaseException) -> None:
        runtime.handle_error(error)  # nothing that calls this runs before `WorkerRuntime.start`

    environment = Environment(
        worker_id=f"{socket.gethostname()}:{os.getpid()}",
        codec=await asyncio.to_thread(create_envelope_codec, config, config.topics),
        broker=await KafkaBroker.open(config, state_directory.directory_id, handle_error),
        state_directory=state_directory,
        clock=SystemClock(),
        scheduler=EventLoopScheduler(post_event, handle_error),
    )
    runtime = WorkerRuntime(config, bindings, environment, on_fatal_error)
    return runtime
