"""A minimal AbstractTask, and the worker's services that it uses."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from topology.kafka.fetcher import Subscription
from topology.kafka.record_collector import RecordCollector
from topology.tasks.abstract_task import AbstractTask
from topology.tasks.lifecycle import TaskLifecycle, TaskState
from topology.testing.virtual_time import VirtualClock, VirtualTimeScheduler


def create_services(commit_requester=None):
    """`posted_events` and `errors` collect what the scheduler passes on."""
    clock, posted_events, errors = VirtualClock(1000), [], []
    return SimpleNamespace(
        clock=clock,
        scheduler=VirtualTimeScheduler(clock, lambda *event: posted_events.append(event), errors.append),
        partition_reader=SimpleNamespace(subscribe=lambda *arguments, is_scan: Subscription(*arguments)),
        commit_requester=commit_requester or Mock(),
        posted_events=posted_events,
        errors=errors,
    )


class FakeTask(AbstractTask):
    def __init__(self, services, lifecycle, group="billing", partition=0):
        super().__init__(services, lifecycle, group, partition, RecordCollector(partition, "status", {}))
        self.input_offset = self.wake_count = 0
        self.finish_error = None
        self.is_handler_idle = asyncio.Event()  # cleared to simulate a handler call in progress
        self.is_handler_idle.set()

    def process_record(self, value=b"value"):
        self._collector.write("output", None, value, None)
        self.input_offset += 1
        self.request_commit()

    def start(self):
        self.lifecycle.transition_to(TaskState.RUNNING)

    def on_tick(self):
        """It has no periodic work."""

    def on_status_update(self, documents):
        """It acts on no document."""

    def wake(self):
        self.wake_count += 1

    async def wait_for_handlers(self):
        await self.is_handler_idle.wait()

    async def _finish_work(self):
        await self.wait_for_handlers()
        if self.finish_error:
            raise self.finish_error

    def _flush_state(self):
        return "orders", self.input_offset


def start_task(services, group="billing", partition=0):
    lifecycle = TaskLifecycle(f"orders[{partition}]")
    lifecycle.transition_to(TaskState.RESTORING)
    task = FakeTask(services, lifecycle, group, partition)
    task.start()
    return task
