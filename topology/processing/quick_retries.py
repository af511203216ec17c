"""The `quick` setting: failed records that wait in memory, still in progress, instead of in a tier."""

import heapq
from itertools import count

from topology.processing.record_queues import RecordQueue
from topology.record import Record


class QuickRetries:
    def __init__(self) -> None:
        self.heap: list[tuple[int, int, RecordQueue, Record]] = []  # by due time, then by order of arrival
        self._sequence = count()

    def add(self, queue: RecordQueue, record: Record, due_at_ms: int) -> None:
        heapq.heappush(self.heap, (due_at_ms, next(self._sequence), queue, record))

    @property
    def wake_at_ms(self) -> int | None:
        return self.heap[0][0] if self.heap else None

    def requeue_due(self, now_ms: int) -> None:
        while self.heap and self.heap[0][0] <= now_ms:
            _, _, queue, record = heapq.heappop(self.heap)
            queue.ready.append(record)

    def take_all(self) -> list[tuple[int, RecordQueue, Record]]:
        waiting, self.heap = self.heap, []
        return [(due_at_ms, queue, record) for due_at_ms, _, queue, record in waiting]
