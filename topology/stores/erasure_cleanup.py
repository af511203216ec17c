"""Removes what an erase leaves behind: deleted rows in RocksDB's files, and records in Kafka's active segments."""

from topology.state.rocksdb import RocksDBStore
from topology.state.rows import TaskMetadata
from topology.state.state_manager import get_task_prefix
from topology.stores.archive_store import ArchiveStore
from topology.stores.dead_letter_store import DeadLetterStore
from topology.tasks.context import Clock, TaskContext, TaskControl
from topology.utils.durations import DAY_MS, SECOND_MS

_ROLL_KEY = "roll"  # of a tombstone whose only purpose is to be appended


class ErasureCleanup:
    def __init__(
        self,
        context: TaskContext,
        task: TaskControl,
        database: RocksDBStore,
        metadata: TaskMetadata,
        dead_letters: DeadLetterStore,
        archive: ArchiveStore,
        clock: Clock,
    ) -> None:
        self._context, self._task, self._database, self._metadata = context, task, database, metadata
        self._dead_letters, self._archive, self._clock = dead_letters, archive, clock
        self._due_commit_counts: set[int] = set()  # a compaction follows each of these commits

    def request_compaction(self) -> None:
        """Compacts the task's part of RocksDB once all that was written so far is committed."""
        self._due_commit_counts.add(self._task.prepared_commit_count + 1)
        self._task.request_commit()

    def schedule_segment_roll(self) -> None:
        """Kafka compacts only closed segments, and closes one only on an append after `segment.ms`."""
        names = self._context.topic_names
        topics = (self._context.topics[name] for name in (names.dlq, names.archive, names.state))
        segment_ms = max(int(topic.settings.get("segment.ms", DAY_MS)) for topic in topics)
        due_at_ms = self._clock.now_ms() + segment_ms + SECOND_MS
        self._metadata.segment_roll_times = [*self._metadata.segment_roll_times[:1], due_at_ms]

    def run_due_cleanup(self) -> None:
        if completed := {count for count in self._due_commit_counts if count <= self._task.completed_commit_count}:
            self._due_commit_counts -= completed
            self._database.compact_prefix(get_task_prefix(self._context.topic_names.source, self._context.partition))
        roll_times, now_ms = self._metadata.segment_roll_times, self._clock.now_ms()
        if roll_times and roll_times[0] <= now_ms:
            self._metadata.segment_roll_times = [due_at_ms for due_at_ms in roll_times if due_at_ms > now_ms]
            self._dead_letters.write_entry(_ROLL_KEY.encode(), None, updates_copy=False)
            self._archive.delete(_ROLL_KEY)
            self._task.request_commit()  # every commit also appends to the changelog and the status topic
