import asyncio

from tests.support.async_tests import run_in_event_loop, run_ready_callbacks
from tests.unit.tasks.fakes import FakeTask, create_services
from topology.runtime import task_manager
from topology.runtime.task_manager import TaskManager
from topology.tasks.lifecycle import TaskState

PARTITION_0, PARTITION_1 = ("orders", 0), ("orders", 1)
PARTITION_WITHOUT_TASK = ("control", 1)


class FakeWorker:
    """A TaskManager whose restores and transactions the test can block. Only the test completes a commit."""

    def __init__(self):
        self.services = create_services()
        self.tasks = []  # every instance, in order of creation
        self.can_restore, self.is_transaction_ended = asyncio.Event(), asyncio.Event()
        self.can_restore.set()
        self.is_transaction_ended.set()
        self.manager = TaskManager(self._create_task, self.is_transaction_ended.wait, self.services.scheduler, 0)

    async def _create_task(self, partition_id, lifecycle):
        if partition_id == PARTITION_WITHOUT_TASK:
            return None
        await self.can_restore.wait()
        self.tasks.append(FakeTask(self.services, lifecycle, partition=partition_id[1]))
        return self.tasks[-1]

    async def assign(self, *partition_ids):
        await self.manager.on_partitions_assigned(list(partition_ids))
        await run_ready_callbacks()

    async def start_revocation(self, *partition_ids):
        revocation = asyncio.create_task(self.manager.on_partitions_revoked(list(partition_ids)))
        await run_ready_callbacks()
        return revocation

    def get_states(self):
        return [task.lifecycle.state.name for task in self.tasks]

    def count_commit_requests(self):
        return self.services.commit_requester.request_commit.call_count


async def start_worker(*partition_ids):
    worker = FakeWorker()
    await worker.assign(*partition_ids)
    return worker


@run_in_event_loop
async def test_repeated_assignment_creates_one_task_per_partition():
    worker = await start_worker(PARTITION_0)
    await worker.assign(PARTITION_0, PARTITION_1, PARTITION_WITHOUT_TASK)
    assert worker.manager.get_open_tasks() == dict(zip((PARTITION_0, PARTITION_1), worker.tasks, strict=True))
    assert [task.task_id for task in worker.tasks] == ["orders[0]", "orders[1]"]


@run_in_event_loop
async def test_manager_is_ready_once_joined_and_restored():
    worker = FakeWorker()
    assert not worker.manager.is_ready
    worker.can_restore.clear()
    await worker.assign(PARTITION_0, PARTITION_WITHOUT_TASK)
    assert not worker.manager.is_ready
    worker.can_restore.set()
    await run_ready_callbacks()
    assert worker.manager.is_ready


@run_in_event_loop
async def test_closed_task_is_recreated_only_after_its_handler_and_transaction_end():
    worker = await start_worker(PARTITION_0)
    for blocker_index in range(2):
        task = worker.tasks[-1]
        blocker = (task.is_handler_idle, worker.is_transaction_ended)[blocker_index]
        blocker.clear()
        task.close_dirty()
        await run_ready_callbacks()
        assert (worker.tasks[-1], worker.manager.get_open_tasks(), worker.manager.is_ready) == (task, {}, False)
        blocker.set()
        await run_ready_callbacks()
    assert worker.get_states() == ["CLOSED", "CLOSED", "RUNNING"]


@run_in_event_loop
async def test_revocation_waits_for_handler_and_final_commit():
    worker = await start_worker(PARTITION_0, PARTITION_1)
    task = worker.tasks[0]
    task.is_handler_idle.clear()
    revocation = await worker.start_revocation(PARTITION_0)
    assert (task.lifecycle.state, worker.count_commit_requests()) == (TaskState.CLOSING, 0)
    task.is_handler_idle.set()
    await run_ready_callbacks()
    assert (revocation.done(), worker.count_commit_requests()) == (False, 1)
    task.prepare_commit()
    task.post_commit()
    await revocation
    await run_ready_callbacks()
    assert (worker.get_states(), worker.manager.get_assignment()) == (["CLOSED", "RUNNING"], {PARTITION_1})


@run_in_event_loop
async def test_final_commit_timeout_starts_after_handler_returns(monkeypatch):
    monkeypatch.setattr(task_manager, "_FINAL_COMMIT_TIMEOUT_SECONDS", 0.01)
    worker = await start_worker(PARTITION_0)
    worker.tasks[0].is_handler_idle.clear()
    revocation = await worker.start_revocation(PARTITION_0)
    await asyncio.sleep(0.03)
    assert worker.get_states() == ["CLOSING"]
    worker.tasks[0].is_handler_idle.set()
    await revocation
    assert (worker.get_states(), worker.services.errors) == (["CLOSED"], [])


@run_in_event_loop
async def test_revocation_abandons_restore():
    worker = FakeWorker()
    worker.can_restore.clear()
    await worker.assign(PARTITION_0)
    await worker.manager.on_partitions_revoked([PARTITION_0])
    worker.can_restore.set()
    await run_ready_callbacks()
    assert (worker.tasks, worker.manager.get_assignment()) == ([], set())


@run_in_event_loop
async def test_lost_task_does_not_commit_and_successor_waits_for_its_handler():
    worker = await start_worker(PARTITION_0)
    worker.tasks[0].is_handler_idle.clear()
    await worker.manager.on_partitions_lost([PARTITION_0])
    assert worker.manager.get_assignment() == set()
    await worker.assign(PARTITION_0)
    assert worker.get_states() == ["CLOSED"]
    worker.tasks[0].is_handler_idle.set()
    await run_ready_callbacks()
    assert (worker.get_states(), worker.count_commit_requests()) == (["CLOSED", "RUNNING"], 0)


@run_in_event_loop
async def test_restart_all_closes_revoked_task_without_commit_and_recreates_only_assigned_task():
    worker = await start_worker(PARTITION_0, PARTITION_1)
    worker.tasks[0].is_handler_idle.clear()
    revocation = await worker.start_revocation(PARTITION_0)
    worker.manager.restart_all()
    assert worker.get_states() == ["CLOSED", "CLOSED"]
    worker.tasks[0].is_handler_idle.set()
    await revocation
    await run_ready_callbacks()
    assert (worker.manager.get_open_tasks(), worker.count_commit_requests()) == ({PARTITION_1: worker.tasks[2]}, 0)


@run_in_event_loop
async def test_error_in_revocation_is_reported_and_task_does_not_commit():
    worker = await start_worker(PARTITION_0)
    worker.tasks[0].finish_error = error = OSError("disk full")
    await worker.manager.on_partitions_revoked([PARTITION_0])
    await run_ready_callbacks()
    assert (worker.services.errors, worker.get_states(), worker.count_commit_requests()) == ([error], ["CLOSED"], 0)


@run_in_event_loop
async def test_close_commits_and_ignores_later_assignment():
    worker = await start_worker(PARTITION_0)
    closing = asyncio.create_task(worker.manager.close())
    await run_ready_callbacks()
    await worker.assign(PARTITION_1)
    assert worker.get_states() == ["CLOSING"]
    worker.tasks[0].prepare_commit()
    worker.tasks[0].post_commit()
    await closing
    assert (worker.get_states(), worker.manager.get_assignment()) == (["CLOSED"], set())
