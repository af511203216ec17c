"""Reads the status topic into the worker's status view, and notifies the tasks."""

import asyncio
from collections.abc import Callable, Sequence

from topology.formats.status import Document, Job, JobPartitionProgress, JobSpec, Pause
from topology.kafka.fetcher import FetchedBatch
from topology.tasks.context import WorkerServices
from topology.tasks.events import STATUS_STAGE, StatusBatch


class StatusReader:
    def __init__(self, services: WorkerServices, on_update: Callable[[Sequence[Document]], None]) -> None:
        """`on_update` is called with the documents that tasks act on, once the view has them."""
        self._services, self._on_update = services, on_update
        self._next_offset = 0
        self._has_advanced = asyncio.Event()

    def start(self) -> None:
        def post_batch(batch: FetchedBatch) -> None:
            self._services.scheduler.post_event(STATUS_STAGE, StatusBatch(self, batch))

        self._services.partition_reader.subscribe(self._services.config.status_topic_name, 0, 0, post_batch)

    def on_status_batch(self, batch: FetchedBatch) -> None:
        documents = self._services.status_view.apply_messages(batch.messages)
        self._next_offset = batch.next_offset
        self._has_advanced.set()
        batch.release()
        if updates := [
            document for document in documents if isinstance(document, Job | JobSpec | JobPartitionProgress | Pause)
        ]:
            self._on_update(updates)

    async def wait_for_offset(self, offset: int) -> None:
        while self._next_offset < offset:
            self._has_advanced.clear()
            await self._has_advanced.wait()
