"""Finds the record that kills the process, at no cost to normal running.

A task runs at most `max_uncommitted_records` ahead of its last commit, and stores that limit until it closes cleanly.
A task that finds a stored limit knows that the process died within that many records of each queue, and runs them
with a smaller limit. At a limit of 1, each record's id is committed before it runs alone, which identifies the cause.
"""

import secrets
from collections.abc import Sequence

from topology.processing.record_queues import RecordQueue
from topology.state.rows import TaskMetadata
from topology.tasks.context import TaskControl

NORMAL_LIMIT, ISOLATED_LIMIT = 65_536, 1
# For each limit, the records of each queue that it applies to: as many as the previous limit.
_SUSPECT_COUNTS = {NORMAL_LIMIT: 0, 256: NORMAL_LIMIT, 16: 256, ISOLATED_LIMIT: 16}
# A crash at ISOLATED_LIMIT with no stored id came between two records, so it had another cause.
_LIMIT_AFTER_CRASH = {NORMAL_LIMIT: 256, 256: 16, 16: ISOLATED_LIMIT, ISOLATED_LIMIT: 256}
_PROCESS_TOKEN = secrets.randbits(60)


def select_limit(stored_limit: int | None, is_explained: bool) -> tuple[int, int]:
    """Returns the limit for a starting task, and the number of records of each queue that it applies to.

    `stored_limit` is None after a clean close. `is_explained` means that the record that caused the crash is known,
    or that the previous instance of the task ended without a crash.
    """
    limit = NORMAL_LIMIT if stored_limit is None else stored_limit if is_explained else _LIMIT_AFTER_CRASH[stored_limit]
    return limit, _SUSPECT_COUNTS[limit]


class CrashIsolation:
    def __init__(self, task: TaskControl, metadata: TaskMetadata, queues: Sequence[RecordQueue]) -> None:
        self._task, self._metadata, self._queues = task, metadata, queues
        self.crashed_record_ids = metadata.crashed_record_ids  # each must fail its next attempt without running
        self.limit = NORMAL_LIMIT
        # The initial counts let nothing run until the first commit has stored the limit.
        self.uncommitted_count = self._completed_count = NORMAL_LIMIT
        self._committing_count = 0

    def start(self) -> None:
        metadata = self._metadata
        is_same_process = metadata.process_token == _PROCESS_TOKEN  # as after a broker outage
        if metadata.isolated_record_id and not is_same_process:
            self.crashed_record_ids.append(metadata.isolated_record_id)
        is_explained = is_same_process or metadata.isolated_record_id is not None
        self.limit, suspect_count = select_limit(metadata.max_uncommitted_records, is_explained)
        metadata.max_uncommitted_records, metadata.process_token = self.limit, _PROCESS_TOKEN
        metadata.isolated_record_id = None
        for queue in self._queues:
            queue.suspect_count = suspect_count

    def record_clean_close(self) -> None:
        self._metadata.max_uncommitted_records = None

    def set_isolated_record(self, record_id: str | None) -> None:
        self._metadata.isolated_record_id = record_id

    def reset_limit_if_past_suspects(self, now_ms: int) -> None:
        if all(queue.suspect_count <= 0 or queue.is_drained(now_ms) for queue in self._queues):
            self._metadata.max_uncommitted_records = self.limit = NORMAL_LIMIT
            self._task.request_commit()

    def forget_missing_records(self, now_ms: int) -> None:
        """A crashed record that is in no queue has been deleted from its topic."""
        if self.crashed_record_ids and all(queue.is_drained(now_ms) for queue in self._queues):
            self.crashed_record_ids.clear()

    def count_completed(self, record_count: int) -> bool:
        """Returns whether so many completed attempts wait for a commit that the next one is urgent."""
        self._completed_count += record_count
        return self._completed_count * 2 >= self.limit

    def prepare_commit(self) -> None:
        self._committing_count, self._completed_count = self._completed_count, 0

    def post_commit(self) -> None:
        self.uncommitted_count -= self._committing_count
        self._committing_count = 0
