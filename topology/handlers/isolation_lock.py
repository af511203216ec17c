"""Lets one record run with no other handler in the process, so that a crash can have no other cause."""

import asyncio


class IsolationLock:
    """A readers-writer lock. A shared holder first waits for `is_available`, and acquires without another `await`."""

    def __init__(self) -> None:
        self.is_available = asyncio.Event()
        self.is_available.set()
        self._exclusive_lock = asyncio.Lock()
        self._shared_count = 0
        self._is_unshared: asyncio.Event | None = None  # while an exclusive holder waits

    def acquire_shared(self) -> None:
        self._shared_count += 1

    def release_shared(self) -> None:
        self._shared_count -= 1
        if self._is_unshared and not self._shared_count:
            self._is_unshared.set()

    async def acquire_exclusive(self) -> None:
        await self._exclusive_lock.acquire()
        self.is_available.clear()
        if self._shared_count:
            self._is_unshared = asyncio.Event()
            await self._is_unshared.wait()
            self._is_unshared = None

    def release_exclusive(self) -> None:
        self._exclusive_lock.release()
        self.is_available.set()
