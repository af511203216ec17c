"""Makes the records of one key start in order, and never overlap."""

from collections import deque

from topology.processing.record_queues import RecordQueue
from topology.record import Record


class KeyLocks:
    """In memory only. `BlockedKeyStore` orders a key's records across retry tiers and restarts."""

    def __init__(self) -> None:
        self._waiters: dict[bytes, deque[tuple[RecordQueue, Record]] | None] = {}  # for each locked key
        self.waiting_count = 0

    def acquire(self, queue: RecordQueue, records: list[Record]) -> None:
        """Appends each record to `queue.ready`, now if its key is unlocked, and otherwise when it gets the lock."""
        all_waiters, ready = self._waiters, queue.ready
        for record in records:
            if (key := record.key) is None:
                ready.append(record)
            elif key not in all_waiters:
                all_waiters[key] = None
                ready.append(record)
            else:
                if (waiters := all_waiters[key]) is None:
                    waiters = all_waiters[key] = deque()
                waiters.append((queue, record))
                self.waiting_count += 1

    def release(self, records: list[Record]) -> None:
        for record in records:
            if (key := record.key) is None:
                continue
            if waiters := self._waiters[key]:
                queue, next_record = waiters.popleft()
                queue.ready.append(next_record)
                self.waiting_count -= 1
            else:
                del self._waiters[key]
