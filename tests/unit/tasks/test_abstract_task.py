import asyncio
from unittest.mock import Mock

import pytest

from tests.support.async_tests import run_in_event_loop, run_ready_callbacks
from tests.unit.tasks.fakes import create_services, start_task
from topology.kafka.fetcher import FetchedBatch
from topology.tasks.events import RecordBatch
from topology.tasks.lifecycle import TaskState


@pytest.fixture
def services():
    return create_services()


@pytest.fixture
def task(services):
    return start_task(services)


async def start_coroutine(coroutine):
    future = asyncio.create_task(coroutine)
    await run_ready_callbacks()
    return future


async def complete_commit(task):
    task.prepare_commit()
    task.post_commit()
    await run_ready_callbacks()


def set_time(services, time_ms):
    services.clock.time_ms = time_ms
    while services.scheduler.run_due_timer():
        pass


def test_prepare_commit_returns_each_write_once_with_input_offset(task):
    task.process_record(b"first")
    batch = task.prepare_commit()
    assert [write[1] for write in batch.internal_writes["output"]] == [b"first"]
    assert batch.group_offset == ("orders", 0, 1)
    task.post_commit()
    assert task.prepare_commit().internal_writes == {}
    assert (task.prepared_commit_count, task.completed_commit_count) == (2, 1)


@run_in_event_loop
async def test_commit_now_is_not_released_by_commit_already_in_flight(services, task):
    task.prepare_commit()
    commit = await start_coroutine(task.commit_now())
    services.commit_requester.request_commit.assert_called_once_with(task, 0, urgent=True)
    task.post_commit()
    await run_ready_callbacks()
    assert not commit.done()
    await complete_commit(task)
    assert commit.done()


@run_in_event_loop
async def test_commit_now_returns_when_task_is_closed(services, task):
    commit = await start_coroutine(task.commit_now())
    task.close_dirty()
    await commit
    await task.commit_now()
    assert services.commit_requester.request_commit.call_count == 1


@run_in_event_loop
async def test_cancelled_commit_now_does_not_affect_other_waiters(task):
    cancelled, commit = await start_coroutine(task.commit_now()), await start_coroutine(task.commit_now())
    cancelled.cancel()
    await complete_commit(task)
    assert commit.done()


@run_in_event_loop
async def test_close_clean_waits_for_handler_then_commits_then_closes(services, task):
    task.is_handler_idle.clear()
    closing = await start_coroutine(task.close_clean())
    services.commit_requester.request_commit.assert_not_called()
    task.is_handler_idle.set()
    await run_ready_callbacks()
    services.commit_requester.request_commit.assert_called_once()
    assert task.lifecycle.state is TaskState.CLOSING
    await complete_commit(task)
    assert closing.done()
    assert task.lifecycle.is_closed


@run_in_event_loop
async def test_second_close_clean_waits_for_first(services, task):
    await start_coroutine(task.close_clean())
    second_closing = await start_coroutine(task.close_clean())
    assert not second_closing.done()
    await complete_commit(task)
    await second_closing
    services.commit_requester.request_commit.assert_called_once()


@run_in_event_loop
async def test_close_clean_after_error_closes_without_commit(services, task):
    task.finish_error = OSError("disk full")
    with pytest.raises(OSError, match="disk full"):
        await task.close_clean()
    assert task.lifecycle.is_closed
    services.commit_requester.request_commit.assert_not_called()


@run_in_event_loop
async def test_cancelled_close_clean_closes_task(task):
    (await start_coroutine(task.close_clean())).cancel()
    await run_ready_callbacks()
    assert task.lifecycle.is_closed


def test_close_dirty_closes_subscriptions_and_timers_and_is_idempotent(services, task):
    subscriptions, callback = [task.subscribe("stage", topic, 0) for topic in ("orders", "retries")], Mock()
    task.schedule_timer(2000, callback)
    task.close_dirty()
    task.close_dirty()
    task.schedule_timer(1500, callback)
    set_time(services, 3000)
    assert [subscription.is_closed for subscription in subscriptions] == [True, True]
    callback.assert_not_called()
    services.commit_requester.request_commit.assert_not_called()


def test_subscription_posts_batches_of_own_partition_to_stage(services):
    task = start_task(services, partition=3)
    subscription = task.subscribe("orders.source", "orders", 7)
    subscription.on_batch(batch := FetchedBatch(subscription))
    assert (subscription.partition_id, subscription.next_offset) == (("orders", 3), 7)
    assert services.posted_events == [("orders.source", RecordBatch(task, batch))]


@pytest.mark.parametrize("times_ms", [(2000, 3000), (3000, 2000), (2000, 2000)])
def test_callback_scheduled_twice_runs_once_at_earlier_time(services, task, times_ms):
    callback = Mock()
    for at_ms in times_ms:
        task.schedule_timer(at_ms, callback)
    for time_ms, expected_count in [(1999, 0), (2000, 1), (4000, 1)]:
        set_time(services, time_ms)
        assert callback.call_count == expected_count


def test_callback_can_reschedule_itself(services, task):
    callback = Mock(side_effect=lambda: task.schedule_timer(services.clock.time_ms + 1000, callback))
    task.schedule_timer(500, callback)  # in the past, so due at once
    for time_ms in (1000, 2000, 3000):
        set_time(services, time_ms)
    assert callback.call_count == 3


def test_error_in_timer_callback_is_reported_to_worker(services, task):
    task.schedule_timer(1000, Mock(side_effect=(error := OSError())))
    set_time(services, 1000)
    assert services.errors == [error]
