"""Marks dead letters as outdated in the dead-letter topic, where jobs, the CLI and the console all see it."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from confluent_kafka import Message

from topology.errors import Undecodable
from topology.formats.encryption import MissingKeyError
from topology.formats.envelope import make_id
from topology.formats.headers import split_headers
from topology.formats.offsets import OffsetProgress
from topology.kafka.clients import read_headers_or_none
from topology.state.envelope_store import EnvelopeEntry, EnvelopeStore
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext, TaskControl, WorkerServices
from topology.tasks.steps import PartitionScanner, Steps, visit_in_steps
from topology.utils.durations import SECOND_MS

_ENTRIES_PER_STEP = 200
# A restore or an import opens many dead letters. One scan of the source after the last serves them all.
_HISTORY_DELAY_MS = 5 * SECOND_MS


class OutdatedMarker:
    """Works in rounds, each of which covers all that `KeyTracker` had requested when the round began."""

    def __init__(
        self,
        context: TaskContext,
        services: WorkerServices,
        task: TaskControl,
        stores: TaskStores,
        get_source_progress: Callable[[], OffsetProgress],
        scanner: PartitionScanner,
    ) -> None:
        self._source, self._task, self._clock, self._codec = (
            context.source_partition,
            task,
            services.clock,
            services.codec,
        )
        self._stores, self._keys, self._dead_letters = stores, stores.tracked_keys, stores.dead_letters
        self._get_source_progress, self._scanner = get_source_progress, scanner
        self._round: Steps | None = None
        self._completed_count = 0
        self._awaited_count = 0  # the value of `_completed_count` that a job waits for

    def has_work(self) -> bool:
        keys = self._keys
        return self._round is not None or (
            keys.is_enabled and (bool(keys.digests_to_mark) or keys.state.needs_backfill or self._is_history_due())
        )

    def _is_history_due(self) -> bool:
        return self._keys.state.history_offset is not None and (
            self._awaited_count > self._completed_count
            or self._clock.now_ms() >= self._keys.history_requested_at_ms + _HISTORY_DELAY_MS
        )

    def wait_until_current(self) -> Steps:
        """Ends when every dead letter that is outdated now is marked. `run_step` must follow each of its steps."""
        expected_count = self._awaited_count = self._completed_count + 1 + (self._round is not None)
        while self._completed_count < expected_count and self.has_work():
            yield False
        if self._awaited_count == expected_count:
            self._awaited_count = 0

    def run_step(self) -> bool:
        """Returns whether the task is to run another job step at once."""
        if not self.has_work() or self._task.is_overloaded():
            return False
        self._round = self._round or self._run_round()
        can_continue = next(self._round, None)
        if can_continue is False:
            return False
        if can_continue is None:  # the round has ended, and a job may be waiting for that
            self._round, self._completed_count = None, self._completed_count + 1
        self._task.request_commit()
        return True

    def _run_round(self) -> Steps:
        keys = self._keys
        if keys.state.needs_backfill:
            yield from self._track_existing_dead_letters()
        if self._is_history_due():
            yield from self._scan_history()
        digests, keys.digests_to_mark = keys.digests_to_mark, set()
        if digests:
            yield from self._dead_letters.wait_until_read_back()
        for digest_count, digest in enumerate(digests, 1):
            mark_dead_letter = partial(self._mark_dead_letter, digest)
            yield from visit_in_steps(partial(keys.scan_dead, digest), "", mark_dead_letter, _ENTRIES_PER_STEP)
            keys.finish_marking(digest)
            if digest_count % _ENTRIES_PER_STEP == 0:
                yield True

    def _mark_dead_letter(self, digest: bytes, record_id: str, is_outdated: bool) -> None:
        # One that is not found was closed without its key, or is not read back yet and is marked in the next round.
        if is_outdated and (self._dead_letters.mark_outdated(record_id) or digest not in self._keys.digests_to_mark):
            self._keys.untrack_dead(digest, record_id)

    def _track_existing_dead_letters(self) -> Steps:
        """For the dead letters from before detection was enabled."""

        def track_entry(_: bytes, entry: EnvelopeEntry | None) -> None:
            if entry and not entry.index.is_outdated:
                with suppress(MissingKeyError, Undecodable):  # a re-drive skips these for that reason
                    self._keys.track_dead(self._codec.decode(entry.envelope), is_backdated=True)

        if self._stores.counts.dead_count:
            yield from self._dead_letters.wait_until_read_back()
            yield from visit_in_steps(self._dead_letters.local_copy.scan_entries, b"", track_entry, _ENTRIES_PER_STEP)
        self._keys.state.needs_backfill = False

    def _scan_history(self) -> Steps:
        """Reads the source for records that passed while a dead letter of their key was not tracked."""
        keys, requested_at_ms = self._keys, self._keys.history_requested_at_ms
        start_offset, end_offset = keys.state.history_offset or 0, self._get_source_progress().end_offset
        if start_offset < end_offset and keys.state.record_count:
            with (
                self._stores.archive.use_local_copy() as archive,
                closing(self._scanner.scan(self._source.topic, start_offset)) as batches,
            ):
                yield from self._dead_letters.wait_until_read_back()
                yield from self._stores.archive.wait_until_read_back()
                for batch in batches:
                    if batch:
                        self._record_passes(batch.messages, archive)
                        if batch.next_offset >= end_offset:
                            break
                    yield batch is not None
        if keys.history_requested_at_ms == requested_at_ms:
            keys.state.history_offset = None

    def _record_passes(self, messages: list[Message], archive: EnvelopeStore) -> None:
        progress = self._get_source_progress()
        for message in messages:
            key, offset = message.key(), message.offset() or 0
            if key is None or not self._keys.has_dead_letters(key) or not progress.is_finished(offset):
                continue
            if not self._is_replay(message) and not self._is_unhandled(key, offset, archive):
                self._keys.record_pass(key, offset)

    def _is_replay(self, message: Message) -> bool:
        replay_header = split_headers(read_headers_or_none(message) or [])[1]
        return replay_header is not None and replay_header.matches_record(
            self._source.topic, self._source.partition, message.value()
        )

    def _is_unhandled(self, key: bytes, offset: int, archive: EnvelopeStore) -> bool:
        """Whether the source record at `offset` is waiting, held, dead or closed."""
        record_id = make_id(self._source.topic, self._source.partition, offset, self._source.topic_id_hash)
        return (
            self._keys.is_tracked_dead(key, record_id)
            or self._stores.retries.get_row(record_id) is not None
            or self._stores.blocked_keys.holds_offset(key, offset)
            or self._dead_letters.local_copy.has_offset(offset)
            or archive.has_offset(offset)
        )
