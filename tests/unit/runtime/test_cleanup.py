from unittest.mock import AsyncMock, call

from tests.support.async_tests import run_in_event_loop
from tests.support.in_memory_app import PARTITION_1, run_app

TIER_PARTITION = "orders.billing.retry.1s", 0
HOUR_SECONDS = 3600


def list_task_prefixes(app):
    return app.state_directory.database.list_prefixes(2)


@run_in_event_loop
async def test_tier_is_purged_only_up_to_first_waiting_record():
    async with run_app() as app:
        await app.send_order(failure_count=1)
        await app.worker.storage_cleaner.purge_tiers()
        assert app.broker.deleted_offsets == {}
        await app.advance_clock(1000)
        await app.send_order(failure_count=1)
        await app.worker.storage_cleaner.purge_tiers()
        assert app.broker.deleted_offsets == {TIER_PARTITION: 1}


@run_in_event_loop
async def test_purge_is_repeated_only_after_failure():
    async with run_app() as app:
        await app.send_order(failure_count=1)
        await app.advance_clock(1000)
        app.broker.try_delete_records = AsyncMock(side_effect=[False, True])
        for _ in range(3):
            await app.worker.storage_cleaner.purge_tiers()
        assert app.broker.try_delete_records.call_args_list == [call({TIER_PARTITION: 1})] * 2


@run_in_event_loop
async def test_state_of_unassigned_partition_is_deleted_after_an_hour():
    async with run_app(partition_count=2) as app:
        await app.revoke_partitions([PARTITION_1])
        for now in (0, HOUR_SECONDS):
            app.worker.storage_cleaner.delete_unassigned_state(now)
        assert list_task_prefixes(app) == [b"orders/0/", b"orders/1/"]
        app.worker.storage_cleaner.delete_unassigned_state(HOUR_SECONDS + 1)
        assert list_task_prefixes(app) == [b"orders/0/"]


@run_in_event_loop
async def test_reassignment_resets_retention_of_unassigned_state():
    async with run_app(partition_count=2) as app:
        await app.revoke_partitions([PARTITION_1])
        app.worker.storage_cleaner.delete_unassigned_state(0)
        await app.assign_partitions([PARTITION_1])
        app.worker.storage_cleaner.delete_unassigned_state(1)
        await app.revoke_partitions([PARTITION_1])
        app.worker.storage_cleaner.delete_unassigned_state(2 * HOUR_SECONDS)
        assert list_task_prefixes(app) == [b"orders/0/", b"orders/1/"]
