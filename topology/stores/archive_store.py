"""A task's archive: closed dead letters, the originals of repaired ones, and the receipts of erased ones."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from topology.formats.envelope import Closed, Envelope
from topology.kafka.fetcher import FetchedBatch, Subscription
from topology.state.envelope_store import EnvelopeStore
from topology.state.rocksdb import RocksDBStore
from topology.state.state_manager import OffsetCheckpoint, get_task_prefix
from topology.stores.entry_writer import EntryWriter
from topology.tasks.context import TaskContext, TaskControl
from topology.tasks.events import get_dead_letter_stage
from topology.tasks.steps import Steps


class ArchiveStore:
    """Few jobs read the archive, so it has a local copy only while one of them uses it."""

    def __init__(self, context: TaskContext, task: TaskControl, database: RocksDBStore, writer: EntryWriter) -> None:
        self._task, self._database, self._writer = task, database, writer
        self._stage = get_dead_letter_stage(context.topic_names.source)
        self._prefix = get_task_prefix(context.topic_names.source, context.partition) + b"archive/"
        self.local_copy: EnvelopeStore | None = None
        self._subscription: Subscription | None = None
        self._user_count = 0

    def add(self, key: str, envelope: Envelope, closed: Closed, *, is_outdated: bool = False) -> None:
        entry = self._writer.create_entry(replace(envelope, closed=closed), is_outdated)
        self._writer.write(key.encode(), entry, self.local_copy, closed.action == "erase")

    def delete(self, key: str, *, is_erasure: bool = False) -> None:
        self._writer.write(key.encode(), None, self.local_copy, is_erasure)

    @contextmanager
    def use_local_copy(self) -> Iterator[EnvelopeStore]:
        """The topic is read from its start for the first user, and the copy is deleted after the last."""
        if self.local_copy is None:
            self.local_copy = EnvelopeStore(self._database, self._prefix, OffsetCheckpoint(""))
            self.local_copy.delete_all()
            self._subscription = self._task.subscribe(self._stage, self._writer.topic, 0)
        local_copy = self.local_copy
        self._user_count += 1
        try:
            yield local_copy
        finally:
            self._user_count -= 1
            # After a close, the prefix may belong to the task's successor.
            if not self._user_count and self._subscription and not self._task.lifecycle.is_closed:
                self._subscription.close()
                self.local_copy = None
                local_copy.delete_all()
                local_copy.compact_files()

    def receive(self, batch: FetchedBatch) -> None:
        assert self.local_copy is not None
        for _ in self.local_copy.apply_messages(batch.messages):
            pass  # only the dead-letter topic accepts messages of other producers
        self.local_copy.position = batch.next_offset
        batch.release()

    def wait_until_read_back(self) -> Steps:
        """Ends when the local copy, if there is one, can scan all that is committed now."""
        end_offset = self._writer.end_offset
        while self.local_copy and self.local_copy.position < end_offset:
            yield False
