"""A task's open dead letters: every write to the dead-letter topic, and a local copy for lookups and scans."""

from msgspec.structs import replace

from topology.formats.envelope import Envelope
from topology.formats.index import Index
from topology.state.envelope_store import EnvelopeEntry, EnvelopeStore
from topology.stores.cause_store import CauseStore
from topology.stores.dead_letter_reader import DeadLetterReader
from topology.stores.entry_writer import EntryWriter
from topology.stores.key_tracker import KeyTracker
from topology.tasks.context import TaskControl
from topology.tasks.steps import Steps


class DeadLetterStore:
    """It keeps the causes and the tracked keys in step. Its callers update `RecordCounts`, since they know why."""

    def __init__(
        self,
        task: TaskControl,
        local_copy: EnvelopeStore,
        writer: EntryWriter,
        reader: DeadLetterReader,
        causes: CauseStore,
        keys: KeyTracker,
    ) -> None:
        self.local_copy = local_copy
        self._task, self._writer, self._reader, self._causes, self._keys = task, writer, reader, causes, keys
        self._initial_end_offset = writer.end_offset

    @property
    def is_restored(self) -> bool:
        """Whether the local copy has every dead letter that earlier owners of the partition wrote."""
        return self.local_copy.position >= self._initial_end_offset

    def get(self, record_id: str) -> EnvelopeEntry | None:
        return self.local_copy.get(record_id.encode())

    def is_outdated(self, record_id: str, key: bytes | None, index: Index | None) -> bool:
        """Unlike `index` alone, this covers a dead letter that has not been marked yet."""
        return (index is not None and index.is_outdated) or self._keys.is_outdated(key, record_id)

    def wait_until_read_back(self, *, urgent: bool = False) -> Steps:
        """Ends when all that the task has written so far is committed, and the local copy can scan it."""
        commit_count = self._task.prepared_commit_count + 1
        self._task.request_commit(urgent=urgent)
        while self._task.completed_commit_count < commit_count:
            yield False
        end_offset = self._writer.end_offset
        while self.local_copy.position < end_offset:
            yield False

    def open(
        self,
        envelope: Envelope,
        previous: EnvelopeEntry | None = None,
        *,
        is_new_id: bool = False,
        is_new_death: bool = False,
        is_outdated: bool = False,
    ) -> None:
        """Writes a dead letter, replacing `previous`. With `is_new_id`, `get` finds it only once it is read back."""
        entry = self._writer.create_entry(envelope, is_outdated)
        if is_outdated:
            self._keys.untrack(envelope.id, envelope.key)
        elif self._keys.is_enabled:
            self._keys.track_dead(envelope, is_backdated=not is_new_id)
        if previous:
            self._causes.remove(envelope.id, previous.index)
        self._causes.add(envelope.id, entry.index, envelope.error, is_new_death=is_new_death)
        self.write_entry(envelope.id.encode(), entry, updates_copy=not is_new_id)

    def close(
        self, record_id: str, key: bytes | None, index: Index, *, is_recovered: bool = False, is_erasure: bool = False
    ) -> None:
        self._keys.untrack(record_id, key)
        self._causes.remove(record_id, index, is_recovered=is_recovered)
        self.write_entry(record_id.encode(), None, is_erasure=is_erasure)

    def mark_outdated(self, record_id: str) -> bool:
        """Writes the dead letter again with the mark in its index. Returns false if the local copy lacks it."""
        entry = self.get(record_id)
        if entry and not entry.index.is_outdated:
            self._rewrite_index(record_id, entry, outdated_sequence=self._writer.sequence)
        return entry is not None

    def renew_sequence(self, record_id: str) -> None:
        """For a dead letter whose replay ended without an attempt: plans made while it was in flight left it out."""
        if entry := self.get(record_id):
            self._rewrite_index(record_id, entry, sequence=self._writer.sequence)

    def _rewrite_index(self, record_id: str, entry: EnvelopeEntry, **changes: int) -> None:
        self.write_entry(record_id.encode(), EnvelopeEntry(replace(entry.index, **changes), entry.envelope))

    def write_entry(
        self, key: bytes, entry: EnvelopeEntry | None, *, updates_copy: bool = True, is_erasure: bool = False
    ) -> None:
        """Writes `entry`, or for None a tombstone, and changes no cause."""
        written = self._writer.write(key, entry, self.local_copy if updates_copy else None, is_erasure)
        self._reader.buffer_write(key, written, must_fetch=is_erasure)

    def rebuild_causes(self) -> int:
        """Counts the local copy again, after the changelog or the dead-letter topic was replaced. Returns its size."""
        self._causes.clear_counts()
        dead_count = 0
        for key, entry in self.local_copy.scan_with_pending():
            self._causes.add(key.decode(), entry.index)
            dead_count += 1
        return dead_count
