import asyncio
from unittest.mock import Mock

import pytest

from tests.support.async_tests import run_in_event_loop, run_ready_callbacks
from tests.unit.tasks.fakes import create_services, start_task
from topology.kafka.producer import CommitOutcomeUnknownError, TransactionAbortedError
from topology.runtime.commit_manager import MAX_BUFFERED_BYTES, CommitManager


class FakeTransactionRunner:
    """A transaction stays in flight until the test ends it."""

    def __init__(self):
        self.metadata = {"billing": "billing-generation-1", "control": "control-generation-1"}
        self.on_metadata_request = Mock()
        self.transactions = asyncio.Queue()
        self._outcome = None

    async def get_group_metadata(self, group):
        self.on_metadata_request()
        return self.metadata[group]

    async def run_transaction(self, group_commits):
        self._outcome = asyncio.get_running_loop().create_future()
        self.transactions.put_nowait(dict(group_commits))
        if error := await self._outcome:
            raise error

    async def wait_for_batches(self):
        """The batches of the next transaction, which must be of one group."""
        (batches,) = (await self.transactions.get()).values()
        return batches

    async def end_transaction(self, error=None):
        self._outcome.set_result(error)
        await run_ready_callbacks()


def start_manager(interval_seconds=0):
    runner = FakeTransactionRunner()
    manager = CommitManager(runner, interval_seconds)
    services = create_services(manager)
    services.scheduler.spawn(manager.run_commit_loop())
    return runner, manager, services


def start_dirty_tasks(services, groups=("billing", "billing")):
    tasks = [start_task(services, group, partition) for partition, group in enumerate(groups)]
    for task in tasks:
        task.process_record()
    return tasks


def get_commit_counts(tasks):
    return [task.completed_commit_count for task in tasks]


@run_in_event_loop
async def test_tasks_of_all_groups_share_one_transaction_and_complete_after_it():
    runner, manager, services = start_manager()
    tasks = start_dirty_tasks(services, ("billing", "billing", "control"))
    transaction = await runner.transactions.get()
    assert {metadata: [batch.group_offset for batch in batches] for metadata, batches in transaction.items()} == {
        "billing-generation-1": [("orders", 0, 1), ("orders", 1, 1)],
        "control-generation-1": [("orders", 2, 1)],
    }
    assert (get_commit_counts(tasks), manager.is_idle) == ([0, 0, 0], False)
    await runner.end_transaction()
    assert (get_commit_counts(tasks), manager.commit_count, manager.is_idle) == ([1, 1, 1], 1, True)


@run_in_event_loop
async def test_aborted_batches_are_resent_with_new_metadata_and_without_later_writes():
    runner, manager, services = start_manager()
    tasks = start_dirty_tasks(services)
    batches = await runner.wait_for_batches()
    tasks[0].process_record(b"later")
    runner.metadata["billing"] = "billing-generation-2"
    await runner.end_transaction(TransactionAbortedError("rebalance", [], True))
    assert await runner.transactions.get() == {"billing-generation-2": batches}
    assert (get_commit_counts(tasks), len(batches[0].internal_writes["output"])) == ([0, 0], 1)
    await runner.end_transaction()
    assert (get_commit_counts(tasks), manager.commit_count) == ([1, 1], 1)
    assert [batch.group_offset for batch in await runner.wait_for_batches()] == [("orders", 0, 2)]


@run_in_event_loop
async def test_rejected_batch_closes_only_its_task():
    runner, _, services = start_manager()
    tasks = start_dirty_tasks(services)
    rejected, accepted = await runner.wait_for_batches()
    rejection = rejected, rejected.internal_writes["output"][0], "too large"
    await runner.end_transaction(TransactionAbortedError("too large", [rejection], False))
    assert await runner.wait_for_batches() == [accepted]
    await runner.end_transaction()
    assert [task.lifecycle.is_closed for task in tasks] == [True, False]
    assert get_commit_counts(tasks) == [0, 1]


@run_in_event_loop
async def test_unknown_outcome_closes_tasks_of_transaction_and_resends_nothing():
    runner, manager, services = start_manager()
    tasks = [*start_dirty_tasks(services), start_task(services, partition=2)]
    await runner.transactions.get()
    await runner.end_transaction(CommitOutcomeUnknownError("timeout"))
    assert [task.lifecycle.is_closed for task in tasks] == [True, True, False]
    assert (get_commit_counts(tasks), manager.commit_count, manager.is_idle) == ([0, 0, 0], 0, True)
    assert runner.transactions.empty()


@run_in_event_loop
async def test_no_transaction_starts_without_group_metadata():
    runner, _, services = start_manager()
    runner.metadata["billing"] = None
    start_dirty_tasks(services)
    await run_ready_callbacks()
    runner.on_metadata_request.assert_called()
    assert runner.transactions.empty()
    runner.metadata["billing"] = "billing-generation-2"
    assert list(await runner.transactions.get()) == ["billing-generation-2"]


@pytest.mark.parametrize("is_metadata_pending", [False, True])
@run_in_event_loop
async def test_task_closed_before_transaction_is_excluded(is_metadata_pending):
    runner, _, services = start_manager()
    tasks = start_dirty_tasks(services)
    if is_metadata_pending:
        runner.on_metadata_request.side_effect = tasks[0].close_dirty
    else:
        tasks[0].close_dirty()
    assert [batch.group_offset for batch in await runner.wait_for_batches()] == [("orders", 1, 1)]


@run_in_event_loop
async def test_task_closed_during_transaction_gets_no_post_commit_and_successor_can_wait():
    runner, manager, services = start_manager()
    tasks = start_dirty_tasks(services)
    await runner.transactions.get()
    tasks[0].close_dirty()
    waiter = asyncio.create_task(manager.wait_for_transaction())
    await run_ready_callbacks()
    assert not waiter.done()
    await runner.end_transaction()
    assert (waiter.done(), get_commit_counts(tasks)) == (True, [0, 1])


@run_in_event_loop
async def test_unexpected_error_ends_commit_loop_without_post_commit():
    runner, _, services = start_manager()
    tasks = start_dirty_tasks(services)
    await runner.transactions.get()
    await runner.end_transaction(error := RuntimeError("fenced"))
    assert (services.errors, get_commit_counts(tasks)) == ([error], [0, 0])


@run_in_event_loop
async def test_full_buffer_throttles_tasks_until_next_transaction_starts():
    runner, _, services = start_manager()
    writer, other = start_dirty_tasks(services)
    await runner.transactions.get()
    writer.process_record(bytes(MAX_BUFFERED_BYTES // 2))
    writer.request_commit()  # a repeated request must not count the same bytes again
    assert not other.is_overloaded()
    writer.process_record(bytes(MAX_BUFFERED_BYTES // 2))
    assert other.is_overloaded()
    await runner.end_transaction()
    assert (other.wake_count, other.is_overloaded()) == (1, False)


@pytest.mark.parametrize(
    "make_urgent",
    [lambda task: task.request_commit(urgent=True), lambda task: task.process_record(bytes(MAX_BUFFERED_BYTES // 2))],
    ids=["urgent request", "half-full buffer"],
)
@run_in_event_loop
async def test_commit_waits_for_interval_unless_urgent(make_urgent):
    runner, _, services = start_manager(interval_seconds=3600)
    task = start_task(services)
    task.request_commit(urgent=True)
    await runner.transactions.get()
    await runner.end_transaction()
    task.process_record()
    await run_ready_callbacks()
    assert runner.transactions.empty()
    make_urgent(task)
    await run_ready_callbacks()
    assert runner.transactions.qsize() == 1
