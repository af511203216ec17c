"""Commits the buffered writes and the input offsets of all of a worker's tasks in one Kafka transaction."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from topology.kafka.producer import CommitOutcomeUnknownError, TransactionAbortedError
from topology.kafka.record_collector import CommitBatch
from topology.runtime.broker import TransactionRunner
from topology.tasks.context import Committable

log = logging.getLogger("topology.commit")

COMMIT_INTERVAL_SECONDS = 0.1
MAX_BUFFERED_BYTES = 8 << 20  # of all tasks together; above it, handlers and jobs wait for the next transaction
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.01, 0.5


class CommitManager:
    """One transaction is in flight at a time. Meanwhile the tasks continue, and buffer their writes for the next."""

    def __init__(self, broker: TransactionRunner, interval_seconds: float = COMMIT_INTERVAL_SECONDS) -> None:
        self._broker, self._interval_seconds = broker, interval_seconds
        self.commit_count = 0
        self._dirty_tasks: dict[Committable, int] = {}  # each with the bytes that it has buffered
        self._buffered_bytes = 0
        self._throttled_tasks: set[Committable] = set()
        self._is_requested, self._is_urgent = asyncio.Event(), asyncio.Event()
        self._is_committing = False
        self._transaction: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._dirty_tasks or self._is_committing)

    def request_commit(self, task: Committable, size_bytes: int, *, urgent: bool) -> None:
        if not self._dirty_tasks:
            self._is_requested.set()
        self._buffered_bytes += size_bytes - self._dirty_tasks.get(task, 0)
        self._dirty_tasks[task] = size_bytes
        if urgent or self._buffered_bytes > MAX_BUFFERED_BYTES // 2:
            self._is_urgent.set()

    def is_overloaded(self, task: Committable) -> bool:
        if self._buffered_bytes <= MAX_BUFFERED_BYTES:
            return False
        self._throttled_tasks.add(task)
        return True

    async def wait_for_transaction(self) -> None:
        """Returns when the transaction now in flight, which may have writes of closed tasks, has ended."""
        if self._transaction:
            await asyncio.wait([self._transaction])

    async def run_commit_loop(self) -> None:
        started_at = 0.0
        while True:
            await self._is_requested.wait()
            if (remaining_seconds := started_at + self._interval_seconds - monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._is_urgent.wait(), remaining_seconds)
            started_at, self._is_committing = monotonic(), True
            try:
                await self._commit_dirty_tasks()
            finally:
                self._is_committing = False

    async def _commit_dirty_tasks(self) -> None:
        # 1. Each task hands over what it has buffered, and starts a new buffer.
        tasks, self._dirty_tasks, self._buffered_bytes = self._dirty_tasks, {}, 0
        self._is_requested.clear()
        self._is_urgent.clear()
        batches = {task: task.prepare_commit() for task in tasks if not task.lifecycle.is_closed}
        while self._throttled_tasks:
            self._throttled_tasks.pop().wake()
        # 2. Kafka commits. After an abort, the same batches are sent again, except those of closed tasks.
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while not await self._try_transaction(batches):
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
        # 3. Only now do the tasks write to RocksDB, so that it never has a row that Kafka lacks.
        for task in batches:
            if not task.lifecycle.is_closed:
                task.post_commit()

    async def _try_transaction(self, batches: dict[Committable, CommitBatch]) -> bool:
        """Returns true once each task of `batches` is either committed or closed."""
        # The broker fences only by group membership. So the metadata is read first, and ownership is checked after.
        groups = {task.group for task in batches if not task.lifecycle.is_closed}
        metadata = {group: await self._broker.get_group_metadata(group) for group in groups}
        open_tasks = [task for task in batches if not task.lifecycle.is_closed]
        group_commits = [
            (metadata[group], [batches[task] for task in open_tasks if task.group == group])
            for group in {task.group for task in open_tasks}
        ]
        if not group_commits:
            return True
        if any(group_metadata is None for group_metadata, _ in group_commits):
            return False
        self._transaction = asyncio.create_task(self._broker.run_transaction(group_commits))
        await self.wait_for_transaction()
        try:
            self._transaction.result()
        except TransactionAbortedError as error:
            rejected_batches = {batch for batch, _, _ in error.rejections}
            for task in open_tasks:
                if batches[task] in rejected_batches:  # Kafka would refuse it again, so the task restarts
                    task.close_dirty()
            return False
        except CommitOutcomeUnknownError as error:
            log.warning("The outcome of a commit is unknown (%s). Restoring its partitions from Kafka.", error)
            for task in open_tasks:
                task.close_dirty()
            return True
        self.commit_count += 1
        return True
