"""Long work on a task's stores, split into steps so that handlers keep running in between."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import islice

from topology.kafka.fetcher import FetchedBatch
from topology.tasks.context import TaskControl
from topology.tasks.events import SCAN_STAGE

# Each item ends one step: True if the next step can run at once, False if it must wait until the task is woken.
type Steps = Iterator[bool]

ROWS_PER_STEP = 4000


def visit_in_steps[C, T](
    scan: Callable[[C], Iterator[tuple[C, T]]], cursor: C, visit: Callable[[C, T], None], step_size: int = ROWS_PER_STEP
) -> Steps:
    """Calls `visit` for each row that `scan` gives after `cursor`. No RocksDB iterator stays open between steps."""
    while True:
        row_count = 0
        for cursor, row in islice(scan(cursor), step_size):
            visit(cursor, row)
            row_count += 1
        if row_count < step_size:
            return
        yield True


class PartitionScanner:
    """Reads the task's partition of a topic a second time, without moving the queue that consumes it."""

    def __init__(self, task: TaskControl) -> None:
        self._task = task
        self._batches: dict[str, deque[FetchedBatch]] = {}  # for each topic that is being scanned

    def receive(self, batch: FetchedBatch) -> None:
        self._batches[batch.subscription.topic].append(batch)
        self._task.wake()

    def scan(self, topic: str, offset: int) -> Generator[FetchedBatch | None]:
        """Batches from `offset` on, without end, and None while there is none. The caller must close it."""
        while topic in self._batches:  # a fetcher has one subscription for each partition
            yield None
        batches = self._batches[topic] = deque()
        subscription = self._task.subscribe(SCAN_STAGE, topic, offset, is_scan=True)
        try:
            while True:
                batch = batches.popleft() if batches else None
                yield batch
                if batch:
                    batch.release()
        finally:
            del self._batches[topic]
            subscription.close()
