import asyncio

from topology.handlers.isolation_lock import IsolationLock


async def is_done_when_idle(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return task.done()


def test_exclusive_holder_waits_for_every_shared_holder_and_blocks_new_ones():
    async def run_scenario():
        lock = IsolationLock()
        lock.acquire_shared()
        lock.release_shared()  # an earlier release must not admit the exclusive holder
        lock.acquire_shared()
        lock.acquire_shared()
        acquisition = asyncio.create_task(lock.acquire_exclusive())
        for _ in range(2):
            assert not await is_done_when_idle(acquisition)
            assert not lock.is_available.is_set()
            lock.release_shared()
        assert await is_done_when_idle(acquisition)
        assert not lock.is_available.is_set()
        lock.release_exclusive()
        assert lock.is_available.is_set()

    asyncio.run(run_scenario())


def test_second_exclusive_holder_waits_for_the_first_and_for_a_shared_holder_in_between():
    async def run_scenario():
        lock = IsolationLock()
        await lock.acquire_exclusive()
        acquisition = asyncio.create_task(lock.acquire_exclusive())
        assert not await is_done_when_idle(acquisition)
        lock.release_exclusive()
        lock.acquire_shared()
        assert not await is_done_when_idle(acquisition)
        lock.release_shared()
        assert await is_done_when_idle(acquisition)
        assert not lock.is_available.is_set()

    asyncio.run(run_scenario())
