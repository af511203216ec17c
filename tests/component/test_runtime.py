"""Outputs stay exactly once, and the ledger balanced, through restarts, rebalances, failed commits and errors."""

import asyncio
import random
from collections import Counter
from typing import get_args
from unittest.mock import patch

import pytest

from tests.support.async_tests import run_in_event_loop, run_ready_callbacks
from tests.support.in_memory_app import PARTITION_0, PARTITION_1, run_app
from topology.errors import UserError
from topology.formats.status import Ledger
from topology.processing.stream_task import StreamTask
from topology.runtime import worker_runtime
from topology.state.rocksdb import StoreError
from topology.tasks.events import CHANGELOG_STAGE
from topology.testing.in_memory_broker import CommitFailure

COMMIT_FAILURES = get_args(CommitFailure.__value__)
RETRIES_EXHAUSTED_MS = 32_000


def append_order_of_each_outcome(app, partition=0):
    """One order passes, one recovers in a tier, and one is dead-lettered."""
    app.append_order(partition)
    app.append_order(partition, failure_count=1)
    app.append_order(partition, is_fatal=True)


async def assert_each_order_completes_once(app):
    """Runs the remaining retries and re-drives the dead letters."""
    await app.run_until_idle()
    await app.advance_clock(RETRIES_EXHAUSTED_MS)
    assert (await app.redrive_all()).state == "done"
    await app.advance_clock(1000)  # status documents are published at intervals
    assert app.count_outputs() == Counter(range(app.sent_count))
    ledger = app.get_ledger()
    assert ledger == Ledger(app.sent_count - ledger.failed, ledger.failed, ledger.failed, died=ledger.died)
    assert app.worker.status_view.get_ledger("orders") == ledger
    assert app.broker.group_offsets[app.config.group_id] == {
        partition_id: len(app.broker.partitions[partition_id]) for partition_id in app.source_partitions
    }


@run_in_event_loop
async def test_restarted_task_keeps_waiting_retry_and_dead_letter():
    async with run_app() as app:
        append_order_of_each_outcome(app)
        await app.run_until_idle()
        await app.restart_task(PARTITION_0)
        assert app.get_ledger() == Ledger(passed=1, failed=2, waiting=1, dead=1, died=1)
        await app.advance_clock(999)
        assert len(app.calls) == 3
        await app.advance_clock(1)
        assert [call.attempt for call in app.calls[3:]] == [2]
        await assert_each_order_completes_once(app)


@run_in_event_loop
async def test_task_closed_during_handler_call_runs_record_again():
    async with run_app() as app:
        app.call_hooks.append(lambda _: app.get_task(PARTITION_0).close_dirty())
        await app.send_order()
        assert [call.attempt for call in app.calls] == [1, 1]
        await assert_each_order_completes_once(app)


@run_in_event_loop
async def test_partitions_have_independent_tasks_and_internal_partitions():
    async with run_app(partition_count=3) as app:
        for partition in (0, 2, 2):
            append_order_of_each_outcome(app, partition)
        await app.run_until_idle()
        other_task = app.get_task(("orders", 2))
        await app.restart_task(PARTITION_0)
        assert app.get_task(("orders", 2)) is other_task
        for topic in ("orders.billing.retry.1s", "orders.billing.dlq"):
            assert [len(app.broker.partitions[topic, partition]) for partition in range(3)] == [1, 0, 2]
        await assert_each_order_completes_once(app)


@run_in_event_loop
async def test_revoked_partition_is_not_processed_until_reassigned():
    async with run_app(partition_count=2) as app:
        append_order_of_each_outcome(app, 1)
        await app.run_until_idle()
        await app.revoke_partitions([PARTITION_1])
        assert [status.running for status in app.worker.status_view.get_tasks("orders")] == [True, False]
        app.append_order(1)
        assigned_number = app.append_order(0)
        await app.advance_clock(RETRIES_EXHAUSTED_MS)
        assert app.count_outputs() == Counter([0, assigned_number])
        await app.assign_partitions([PARTITION_1])
        await assert_each_order_completes_once(app)


@pytest.mark.parametrize(("callback", "call_count"), [("on_partitions_revoked", 1), ("on_partitions_lost", 2)])
@run_in_event_loop
async def test_call_in_progress_is_committed_on_revocation_and_repeated_on_loss(callback, call_count):
    is_called, can_return = asyncio.Event(), asyncio.Event()

    async def wait_in_handler(record):
        record.send("invoices", "0")
        is_called.set()
        await can_return.wait()

    async with run_app(handler=wait_in_handler) as app:
        sending = asyncio.create_task(app.send_order())
        await is_called.wait()
        rebalance = asyncio.create_task(getattr(app.worker.stream_tasks, callback)([PARTITION_0]))
        await run_ready_callbacks()
        can_return.set()
        await asyncio.gather(sending, rebalance)
        await app.assign_partitions([PARTITION_0])
        await assert_each_order_completes_once(app)
        assert len(app.calls) == call_count


@pytest.mark.parametrize(
    ("failure", "is_restarted", "call_count"),
    [("aborted", False, 3), ("unknown_committed", True, 3), ("unknown_aborted", True, 6)],
)
@run_in_event_loop
async def test_failed_commit_repeats_handler_calls_only_if_their_results_are_lost(failure, is_restarted, call_count):
    async with run_app() as app:
        task = app.get_task(PARTITION_0)
        app.broker.commit_failures.append(failure)
        append_order_of_each_outcome(app)
        await app.run_until_idle()
        assert (task.lifecycle.is_closed, len(app.calls)) == (is_restarted, call_count)
        assert app.get_ledger() == Ledger(passed=1, failed=2, waiting=1, dead=1, died=1)
        await assert_each_order_completes_once(app)


@pytest.mark.parametrize("failure", COMMIT_FAILURES)
@run_in_event_loop
async def test_redrive_replays_once_whichever_of_its_commits_fails(failure):
    for successful_commit_count in range(7):
        async with run_app() as app:
            await app.send_order(is_fatal=True)
            await app.advance_clock(1000)
            app.broker.commit_failures.extend([None] * successful_commit_count + [failure])
            assert (await app.redrive_all()).state == "done"
            assert not app.broker.commit_failures
            await assert_each_order_completes_once(app)


@run_in_event_loop
async def test_store_error_in_commit_loop_rebuilds_database_from_kafka():
    async with run_app(partition_count=2) as app:
        append_order_of_each_outcome(app, 0)
        await app.run_until_idle()
        database = app.state_directory.database
        with patch.object(database, "write", side_effect=StoreError("corrupt")):
            append_order_of_each_outcome(app, 1)
            await app.run_until_idle()
        assert app.state_directory.database is not database
        assert app.get_ledger() == Ledger(passed=2, failed=4, waiting=2, dead=2, died=2)
        await assert_each_order_completes_once(app)


@run_in_event_loop
async def test_second_store_error_within_a_minute_stops_worker():
    async with run_app() as app:
        app.worker.handle_error(StoreError("disk full"))
        await app.run_until_idle()
        app.worker.handle_error(StoreError("disk full"))
        with pytest.raises(UserError, match=r"RocksDB keeps failing in .*: disk full"):
            await app.run_until_idle()


@run_in_event_loop
async def test_background_loop_is_restarted_after_store_error(monkeypatch):
    monkeypatch.setattr(worker_runtime, "_TICK_INTERVAL_SECONDS", 0.001)
    async with run_app() as app:
        task, is_ticked = app.get_task(PARTITION_0), asyncio.Event()
        with patch.object(task, "on_tick", side_effect=StoreError("corrupt")):
            app.worker.start_periodic_work()
            await task.lifecycle.wait_until_closed()
        await app.run_until_idle()
        with patch.object(app.get_task(PARTITION_0), "on_tick", side_effect=is_ticked.set):
            await is_ticked.wait()
        append_order_of_each_outcome(app)
        await assert_each_order_completes_once(app)


@run_in_event_loop
async def test_other_error_in_commit_loop_closes_every_task_without_commit_and_stops_worker():
    async with run_app(partition_count=2) as app:
        tasks = list(app.worker.stream_tasks.get_open_tasks().values())
        with (
            patch.object(tasks[1], "prepare_commit", side_effect=RuntimeError("defect")),
            pytest.raises(RuntimeError, match="defect"),
        ):
            await app.send_order(1)
        assert [task.lifecycle.is_closed for task in tasks] == [True, True]
        await app.worker.stop()
        assert app.broker.outputs == []
        assert app.broker.group_offsets[app.config.group_id] == {PARTITION_0: 0, PARTITION_1: 0}


async def apply_random_action(app, generator):
    partition_id = generator.choice(app.source_partitions)
    match generator.choice(["send", "send", "advance", "restart", "close_in_call", "reassign", "fail", "redrive"]):
        case "send":
            for _ in range(generator.randint(1, 4)):
                failure_count, is_fatal = generator.randint(0, 3), generator.random() < 0.2
                key = b"%d" % generator.randrange(3)
                app.append_order(partition_id[1], failure_count=failure_count, is_fatal=is_fatal, key=key)
        case "advance":
            await app.advance_clock(generator.choice([1, 500, 1000, 30_000]))
        case "restart":
            await app.restart_task(partition_id)
        case "close_in_call":
            app.call_hooks.append(lambda _: app.worker.stream_tasks.restart_all())
        case "reassign":
            await app.revoke_partitions([partition_id])
            await app.assign_partitions([partition_id])
        case "fail":
            app.broker.commit_failures.extend([None] * generator.randrange(4) + [generator.choice(COMMIT_FAILURES)])
        case "redrive":
            await app.redrive_all(generator.choice(["source", "private"]))
    await app.run_until_idle()


@pytest.mark.parametrize("seed", range(12))
@run_in_event_loop
async def test_random_actions_keep_outputs_exactly_once_and_ledger_balanced(seed):
    generator = random.Random(seed)
    async with run_app(partition_count=2, concurrency=generator.choice([1, 4])) as app:
        for _ in range(60):
            await apply_random_action(app, generator)
            ledger, output_counts = app.get_ledger(), app.count_outputs()
            assert ledger.balanced
            assert ledger.passed + ledger.failed == app.sent_count
            assert len(output_counts) == output_counts.total() == ledger.passed + ledger.recovered
        await assert_each_order_completes_once(app)


@run_in_event_loop
async def test_task_that_fails_while_it_starts_commits_nothing():
    def fail_after_partial_update(task):
        patcher.stop()
        task.metadata.ledger.failed += 1
        task.request_commit()
        raise StoreError("the disk failed")

    async with run_app() as app:
        (patcher := patch.object(StreamTask, "on_tick", fail_after_partial_update)).start()
        await app.restart_task(PARTITION_0)
        assert app.get_ledger() == Ledger()


@run_in_event_loop
async def test_store_error_during_a_restore_discards_the_queued_changelog_batch():
    def fail_after_changelog_event(stage, event):
        post_event(stage, event)
        if stage == CHANGELOG_STAGE:
            app.scheduler.post_event = post_event
            asyncio.get_running_loop().call_soon(app.worker.handle_error, StoreError("the disk failed"))

    async with run_app() as app:
        await app.send_order(is_fatal=True)
        app.state_directory.database.delete_prefix(b"orders/0/")
        post_event, app.scheduler.post_event = app.scheduler.post_event, fail_after_changelog_event
        await app.restart_task(PARTITION_0)
        assert app.scheduler.post_event is post_event
        await assert_each_order_completes_once(app)
