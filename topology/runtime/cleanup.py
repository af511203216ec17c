"""Frees storage: finished records in the retry tiers, and the local state of partitions that have moved away."""

import asyncio
from time import monotonic

from topology.kafka.admin import PartitionId
from topology.processing.stream_task import StreamTask
from topology.runtime.broker import Broker
from topology.runtime.task_manager import TaskManager
from topology.state.state_directory import StateDirectory
from topology.state.state_manager import get_task_prefix

_INTERVAL_SECONDS = 30.0
_UNASSIGNED_RETENTION_SECONDS = 3600.0  # in case the partition returns, which then needs no full restore


class StorageCleaner:
    def __init__(self, broker: Broker, tasks: TaskManager[StreamTask], state_directory: StateDirectory) -> None:
        self._broker, self._tasks, self._state_directory = broker, tasks, state_directory
        self._purged_offsets: dict[PartitionId, int] = {}
        self._unassigned_since: dict[bytes, float] = {}  # by key prefix

    async def run_cleanup_loop(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            self.delete_unassigned_state(monotonic())
            await self.purge_tiers()

    async def purge_tiers(self) -> None:
        offsets = {
            (topic, task.partition): offset
            for task in self._tasks.get_open_tasks().values()
            for topic, offset in task.purgeable_offsets.items()
            if offset != self._purged_offsets.get((topic, task.partition), 0)
        }
        if offsets and await self._broker.try_delete_records(offsets):
            self._purged_offsets |= offsets

    def delete_unassigned_state(self, now: float) -> None:
        """No task here applies an erase to these rows, so they must not stay for long."""
        database = self._state_directory.database
        assigned_prefixes = {get_task_prefix(*partition_id) for partition_id in self._tasks.get_assignment()}
        prefixes = set(database.list_prefixes(2)) - assigned_prefixes
        self._unassigned_since = {prefix: self._unassigned_since.get(prefix, now) for prefix in prefixes}
        for prefix, unassigned_since in self._unassigned_since.items():
            if now - unassigned_since > _UNASSIGNED_RETENTION_SECONDS:
                database.delete_prefix(prefix)
                database.compact_prefix(prefix)
