"""Keeps one task running for each partition that a consumer group has assigned to this worker."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from topology.kafka.admin import PartitionId
from topology.tasks.abstract_task import AbstractTask
from topology.tasks.context import Scheduler
from topology.tasks.lifecycle import TaskLifecycle, TaskState

RESTART_DELAY_SECONDS = 0.2
_FINAL_COMMIT_TIMEOUT_SECONDS = 6.0  # in a revocation, counted from when the handlers have returned

# Restores and constructs a task. It returns None for a partition that needs none.
type TaskFactory[T] = Callable[[PartitionId, TaskLifecycle], Awaitable[T | None]]


@dataclass(eq=False)
class _Registration[T: AbstractTask]:
    supervisor: asyncio.Task[None] | None = None  # None once the partition is no longer assigned
    restoring: TaskLifecycle | None = None  # of the next instance, while its state is being restored
    task: T | None = None  # the latest instance; a closed one stays until its handler calls have returned


class TaskManager[T: AbstractTask]:
    """The `RebalanceListener` of one group. A task that closes while its partition is assigned is created again."""

    def __init__(
        self,
        create_task: TaskFactory[T],
        wait_for_transaction: Callable[[], Awaitable[None]],
        scheduler: Scheduler,
        restart_delay_seconds: float = RESTART_DELAY_SECONDS,
    ) -> None:
        self._create_task, self._wait_for_transaction = create_task, wait_for_transaction
        self._scheduler, self._restart_delay_seconds = scheduler, restart_delay_seconds
        self._registry: dict[PartitionId, _Registration[T]] = {}
        self._is_closed = False
        self.has_joined = False

    def get_open_tasks(self) -> dict[PartitionId, T]:
        tasks = ((partition_id, registration.task) for partition_id, registration in self._registry.items())
        return {partition_id: task for partition_id, task in tasks if task and not task.lifecycle.is_closed}

    def get_assignment(self) -> set[PartitionId]:
        return {partition_id for partition_id, registration in self._registry.items() if registration.supervisor}

    @property
    def is_ready(self) -> bool:
        """Whether every assigned partition that needs a task has one that is RUNNING."""
        return self.has_joined and all(
            supervisor.done() or (registration.task and registration.task.lifecycle.state is TaskState.RUNNING)
            for registration in self._registry.values()
            if (supervisor := registration.supervisor)
        )

    async def on_partitions_assigned(self, partition_ids: list[PartitionId]) -> None:
        self.has_joined = True
        for partition_id in () if self._is_closed else partition_ids:
            if self._registry.setdefault(partition_id, _Registration()).supervisor is None:
                self._start_supervisor(partition_id)

    async def on_partitions_revoked(self, partition_ids: list[PartitionId]) -> None:
        tasks = self._stop_supervisors(partition_ids)
        closings = [self._scheduler.spawn(task.close_clean()) for task in tasks]
        await asyncio.sleep(0)  # lets each task become CLOSING, so that it starts no other handler call
        for task in tasks:
            await task.wait_for_handlers()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINAL_COMMIT_TIMEOUT_SECONDS):
                await asyncio.gather(*closings, return_exceptions=True)
        for task in tasks:
            task.close_dirty()
        for partition_id in partition_ids:
            self._registry.pop(partition_id, None)

    async def on_partitions_lost(self, partition_ids: list[PartitionId]) -> None:
        for task in self._stop_supervisors(partition_ids):
            task.close_dirty()

    def restart_all(self) -> None:
        """Closes every task without a commit, and abandons the restores in progress. Assigned ones start again."""
        assignment = self.get_assignment()
        for task in self._stop_supervisors(self._registry):
            task.close_dirty()
        for partition_id in assignment:
            self._start_supervisor(partition_id)

    async def close(self) -> None:
        self._is_closed = True
        await self.on_partitions_revoked(list(self._registry))

    def _start_supervisor(self, partition_id: PartitionId) -> None:
        registration = self._registry[partition_id]
        registration.supervisor = self._scheduler.spawn(self._supervise_partition(partition_id, registration))

    def _stop_supervisors(self, partition_ids: Iterable[PartitionId]) -> list[T]:
        """Returns the latest task of each partition that has one."""
        registrations = [
            self._registry[partition_id] for partition_id in partition_ids if partition_id in self._registry
        ]
        for registration in registrations:
            if registration.supervisor:
                registration.supervisor.cancel()
            if registration.restoring:
                registration.restoring.transition_to(TaskState.CLOSED)
            registration.supervisor = registration.restoring = None
        return [registration.task for registration in registrations if registration.task]

    async def _supervise_partition(self, partition_id: PartitionId, registration: _Registration[T]) -> None:
        while True:
            # The next instance must neither overlap a handler call of the last, nor miss a write of it.
            if registration.task:
                await registration.task.wait_for_handlers()
                registration.task = None
            await self._wait_for_transaction()
            lifecycle = registration.restoring = TaskLifecycle(f"{partition_id[0]}[{partition_id[1]}]")
            lifecycle.transition_to(TaskState.RESTORING)
            task = await self._create_task(partition_id, lifecycle)
            registration.task, registration.restoring = task, None
            if task is None:
                return
            try:
                task.start()
            except Exception:
                task.close_dirty()  # at once: the commit loop may run before the scheduler reports the error
                raise
            await lifecycle.wait_until_closed()
            await asyncio.sleep(self._restart_delay_seconds)
