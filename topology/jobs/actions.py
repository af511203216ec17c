"""What each kind of job does to one entry. To add a kind, subclass `JobAction` and list it in `ACTIONS`."""

from abc import ABC, abstractmethod
from functools import cached_property

from msgspec.structs import replace

from topology.errors import Undecodable
from topology.formats.commands import Command, Repair
from topology.formats.envelope import ORIGINAL_KEY_SUFFIX, Closed, Envelope
from topology.formats.status import Job, JobPartitionProgress
from topology.jobs.entries import (
    DEAD,
    HELD,
    WAITING,
    EntryDeferredError,
    EntrySkippedError,
    SelectedEntry,
    decode_entry,
)
from topology.kafka.clients import UNREADABLE_HEADERS
from topology.policy.job_progress import COHORT_SIZE
from topology.state.envelope_store import EnvelopeEntry
from topology.stores.replay_store import create_run_token
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext, WorkerServices


class JobAction(ABC):
    """One instance serves one job on one task."""

    def __init__(
        self, context: TaskContext, services: WorkerServices, stores: TaskStores, request: Command, skips_outdated: bool
    ) -> None:
        self._context, self._stores, self._request, self._skips_outdated = context, stores, request, skips_outdated
        self._codec, self._clock, self._rejections = services.codec, services.clock, services.send_validator.rejections

    @abstractmethod
    def apply(self, job: Job, progress: JobPartitionProgress, selected: SelectedEntry) -> None:
        """Raises EntrySkippedError or EntryDeferredError, having changed nothing."""

    def _create_closure(self, job: Job) -> Closed:
        request = self._request
        return Closed(request.command, request.by or "", self._clock.now_ms(), request.why or "", job.id)


class CloseAction(JobAction):
    """`skip` and `archive`: moves a dead letter to the archive."""

    def apply(self, job: Job, progress: JobPartitionProgress, selected: SelectedEntry) -> None:
        stores, record_id, index = self._stores, selected.key, selected.entry.index
        envelope = decode_entry(self._codec, selected.entry)
        is_outdated = stores.dead_letters.is_outdated(record_id, envelope.key, index)
        stores.archive.add(record_id, envelope, self._create_closure(job), is_outdated=is_outdated)
        stores.dead_letters.close(record_id, envelope.key, index)
        stores.counts.count_closed_dead_letter()
        stores.blocked_keys.unblock(record_id, envelope.key)
        progress.succeeded += 1


class RedriveAction(CloseAction):
    """Sends the replay of a dead letter. The dead letter stays open until that replay passes."""

    _rerouted_id: str | None = None  # the latest replay that was too large for the source; later ones wait for it

    @cached_property
    def _run(self) -> int:
        return create_run_token()

    def apply(self, job: Job, progress: JobPartitionProgress, selected: SelectedEntry) -> None:
        replays, record_id, entry = self._stores.replays, selected.key, selected.entry
        if self._rerouted_id and replays.get_row(self._rerouted_id):
            raise EntryDeferredError
        envelope = self._decode_payload(entry)
        if envelope.omitted:
            raise EntrySkippedError("stored without their payload (repair them first)")
        if self._has_lost_headers(entry) and not self._request.force:
            raise EntrySkippedError("stored without their headers (repair them, or use force)")
        replay, targets_source = (
            (job.id, self._run, progress.sent // COHORT_SIZE, self._skips_outdated),
            job.target != "private",
        )
        if record_id in self._rejections:
            del self._rejections[record_id]
            progress.failed += 1
        elif self._context.is_managed:  # no handler here reports an outcome, so the dead letter is closed now
            if not replays.write_to_source(envelope, job.id, self._run):
                raise EntrySkippedError("too large for the source")
            super().apply(job, progress, selected)
        elif targets_source and replays.send_replay(envelope, *replay, is_private=False):
            self._stores.dead_letters.local_copy.cache_index(record_id.encode(), entry.index)
        elif targets_source and progress.in_flight:  # a replay in the private tier would overtake those in the source
            raise EntryDeferredError
        elif not replays.send_replay(decode_entry(self._codec, entry), *replay, is_private=True):
            raise EntrySkippedError("too large for the source and for the private tier")
        elif targets_source:
            self._rerouted_id = record_id

    def _decode_payload(self, entry: EnvelopeEntry) -> Envelope:
        """Decodes only the key, value and headers of `entry`, or all of it if it is encrypted or compressed."""
        try:
            envelope = self._codec.decode_without_key(entry.envelope, leading_fields_only=True)
        except Undecodable:
            return decode_entry(self._codec, entry)
        envelope.repaired = entry.index.repaired
        return decode_entry(self._codec, entry) if envelope.value is None else envelope

    def _has_lost_headers(self, entry: EnvelopeEntry) -> bool:
        if entry.index.reason != "undecodable" or entry.index.repaired:
            return False
        return decode_entry(self._codec, entry).error.message.startswith(UNREADABLE_HEADERS)


class RepairAction(JobAction):
    """Replaces the payload of a dead letter, and archives the original."""

    @cached_property
    def _repairs(self) -> dict[str, Repair]:
        return {repair.id: repair for repair in self._request.repairs or ()}

    def apply(self, job: Job, progress: JobPartitionProgress, selected: SelectedEntry) -> None:
        stores, record_id, previous = self._stores, selected.key, decode_entry(self._codec, selected.entry)
        repair = self._repairs[record_id]
        if repair.replaces and not previous.omitted and repair.replaces != previous.get_payload_digest():
            raise EntrySkippedError("changed by another repair")
        repaired = repair.apply(previous)
        if stores.encoder.encode(self._context.topic_names.dlq, repaired) is None:
            raise EntrySkippedError("too large once repaired")
        if not previous.repaired:
            stores.archive.add(record_id + ORIGINAL_KEY_SUFFIX, previous, self._create_closure(job))
        if repaired.key != previous.key:
            stores.tracked_keys.untrack(record_id, previous.key)
            stores.blocked_keys.unblock(record_id, previous.key)
        is_outdated = selected.entry.index.is_outdated and repaired.key == previous.key
        stores.dead_letters.open(repaired, selected.entry, is_outdated=is_outdated)
        progress.succeeded += 1


class RestoreAction(JobAction):
    """Opens an archived dead letter again."""

    def apply(self, job: Job, progress: JobPartitionProgress, selected: SelectedEntry) -> None:
        envelope = replace(decode_entry(self._codec, selected.entry), closed=None, dead_at=self._clock.now_ms())
        self._stores.dead_letters.open(envelope, is_outdated=selected.entry.index.is_outdated)
        self._stores.archive.delete(selected.key)
        self._stores.counts.count_restore()
        progress.succeeded += 1


class EraseAction(JobAction):
    """Deletes a record's payload wherever it is stored, and leaves a receipt in the archive."""

    def apply(self, job: Job, progress: JobPartitionProgress, selected: SelectedEntry) -> None:
        stores, record_id = self._stores, selected.key
        try:
            envelope = decode_entry(self._codec, selected.entry)
        except EntrySkippedError:  # an erase needs no encryption key
            envelope = self._codec.decode_without_key(selected.entry.envelope)
        receipt = replace(envelope.without_payload().without_error_text(), due_at=None, sealed=None)
        stores.archive.add(record_id, receipt, self._create_closure(job))
        if envelope.repaired:
            stores.archive.delete(record_id + ORIGINAL_KEY_SUFFIX, is_erasure=True)
        if selected.store == HELD:
            stores.blocked_keys.erase_held(selected.position)
        elif selected.store == WAITING:
            stores.retries.erase(record_id)
            stores.tracked_keys.untrack(record_id, envelope.key)
            stores.counts.count_closed_retry()
        elif selected.store == DEAD:
            stores.dead_letters.close(record_id, envelope.key, selected.entry.index, is_erasure=True)
            stores.replays.mark_erased(record_id)
            stores.counts.count_closed_dead_letter()
        if selected.store in (WAITING, DEAD):
            if envelope.sealed or envelope.omitted:
                stores.blocked_keys.unblock_unknown_key(record_id)
            else:
                stores.blocked_keys.unblock(record_id, envelope.key)
        stores.erasure_cleanup.request_compaction()
        progress.succeeded += 1


ACTIONS: dict[str, type[JobAction]] = {
    "redrive": RedriveAction,
    "skip": CloseAction,
    "archive": CloseAction,
    "repair": RepairAction,
    "restore": RestoreAction,
    "erase": EraseAction,
}
