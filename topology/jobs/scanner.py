"""Finds the entries that a job selects among a task's held, waiting, dead and archived records."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from topology.formats.codec import Codec
from topology.formats.commands import Command
from topology.formats.envelope import ORIGINAL_KEY_SUFFIX, parse_id
from topology.formats.status import Plan, PlanBound
from topology.jobs.entries import ARCHIVED, DEAD, HELD, WAITING, EntrySkippedError, SelectedEntry, decode_entry
from topology.jobs.entry_filter import EntryFilter
from topology.jobs.pending_records import PendingRecords, Rows
from topology.policy.selection import Selection
from topology.state.envelope_store import EnvelopeStore, get_sort_key
from topology.state.rows import RetryRow
from topology.stores.task_stores import TaskStores
from topology.tasks.steps import Steps, visit_in_steps

_MAX_EXCLUDED_IDS = 100
_OFFSET_BYTES = 8  # at the start of a position in a local copy


class JobScanner:
    """A cursor is one byte that names a store, then a position in it. Positions ascend with the source offset."""

    def __init__(
        self,
        partition: int,
        stores: TaskStores,
        codec: Codec,
        request: Command,
        selection: Selection,
        entry_filter: EntryFilter,
    ) -> None:
        self._partition, self._stores, self._codec = partition, stores, codec
        self._request, self._selection, self._filter = request, selection, entry_filter
        self._record_ids = selection.get_partition_ids(partition)  # None if the job does not select by id
        self._scans: dict[bytes, Callable[[bytes], Rows]] = {}  # by the byte that names the store
        self._local_copies: list[EnvelopeStore] = []
        self._resources = ExitStack()
        self.bound: PlanBound | None = None  # None only for a job that was planned without one

    def open(self, pending: PendingRecords) -> Steps:
        """Ends when the scans cover all that was written before this call."""
        command, selection, stores = self._request.command, self._selection, self._stores
        if self._record_ids == []:
            return
        tier_offsets = pending.get_tier_offsets()
        if command != "restore":
            self._scans[DEAD] = self._create_scan(stores.dead_letters.local_copy)
        if command in ("restore", "erase"):
            self._scans[ARCHIVED] = self._create_scan(self._resources.enter_context(stores.archive.use_local_copy()))
        yield from stores.dead_letters.wait_until_read_back(urgent=True)
        yield from stores.archive.wait_until_read_back()
        if self._request.selects_pending:
            if selection.before is None:  # a held record has no time of failure
                self._scans[HELD] = partial(pending.scan_held, selection.key)
            waiting = self._resources.enter_context(pending.use_temporary_store())
            yield from pending.copy_waiting(selection, tier_offsets, waiting)
            self._scans[WAITING] = partial(pending.scan_waiting, waiting)

    def close(self) -> None:
        self._resources.close()

    def _create_scan(self, local_copy: EnvelopeStore) -> Callable[[bytes], Rows]:
        self._local_copies.append(local_copy)
        if self._record_ids is None:
            return local_copy.scan
        keys = ((record_id + suffix).encode() for record_id in self._record_ids for suffix in ("", ORIGINAL_KEY_SUFFIX))
        positions = sorted(map(get_sort_key, keys))

        def scan_ids(after: bytes) -> Rows:
            for position in positions:
                if position > after:
                    yield position, position[_OFFSET_BYTES:], local_copy.get(position[_OFFSET_BYTES:])

        return scan_ids

    def scan(self, after: bytes) -> Iterator[tuple[bytes, SelectedEntry | None]]:
        """Each cursor after `after`, with its entry if the job selects it. The entry may have a `skip_reason`."""
        bound = self.bound
        self._filter.begin_step()
        for store in sorted(store for store in self._scans if store >= after[:1]):
            for position, key, entry in self._scans[store](after[1:] if after[:1] == store else b""):
                cursor = store + position
                if bound and bound.last_cursor and cursor > bound.last_cursor:
                    return
                yield cursor, self._select_entry(SelectedEntry(store, position, key.decode(), entry)) if entry else None

    def _select_entry(self, candidate: SelectedEntry) -> SelectedEntry | None:
        selection = self._selection
        if not selection.matches(
            candidate.key.removesuffix(ORIGINAL_KEY_SUFFIX), self._partition, candidate.entry.index
        ):
            return None
        if (self.bound and not self._is_within(self.bound, candidate)) or not self._filter.is_in_scope(candidate):
            return None
        try:
            if selection.key is not None and decode_entry(self._codec, candidate.entry).key != selection.key:
                return None
            candidate.skip_reason = self._filter.get_skip_reason(candidate)
        except EntrySkippedError as error:
            candidate.skip_reason = str(error)
        return candidate

    def _is_within(self, bound: PlanBound, candidate: SelectedEntry) -> bool:
        if candidate.key in bound.excluded_ids:
            return False
        if candidate.store in (HELD, WAITING):
            return bound.source is not None and bound.source.is_finished(parse_id(candidate.key)[2])
        index = candidate.entry.index
        return max(index.sequence, index.outdated_sequence if self._selection.outdated else 0) <= bound.sequence

    def count_entries(self, plan: Plan, limit: int | None = None) -> Steps:
        """Fills in `plan`, and then narrows `bound` to what it counted: with a `limit`, the first entries only."""
        assert self.bound is not None
        bound, excluded_ids, matched_ids = self.bound, list[str](), set[str]()

        def count_entry(cursor: bytes, selected: SelectedEntry | None) -> None:
            if selected is None:
                return
            if self._record_ids is not None:
                matched_ids.add(selected.key.removesuffix(ORIGINAL_KEY_SUFFIX))
            if reason := selected.skip_reason:
                plan.left_out[reason] = plan.left_out.get(reason, 0) + 1
                if self._filter.can_end_without_rewrite(reason) and len(excluded_ids) < _MAX_EXCLUDED_IDS:
                    excluded_ids.append(selected.key)
                return
            plan.matched += 1
            if fingerprint := selected.entry.index.fingerprint:
                plan.causes[fingerprint] = plan.causes.get(fingerprint, 0) + 1
            if plan.matched == limit:
                bound.last_cursor = cursor

        def count_waiting(record_id: bytes, row: RetryRow) -> None:
            plan.waiting += not row.is_replay and self._selection.matches(
                record_id.decode(), self._partition, row.index
            )

        yield from visit_in_steps(self.scan, b"", count_entry)
        bound.excluded_ids |= set(excluded_ids)
        unmatched_ids = (record_id for record_id in self._record_ids or () if record_id not in matched_ids)
        if missing_count := sum(not self._has_entry(record_id) for record_id in unmatched_ids):
            plan.left_out["not found"] = missing_count
        if self._record_ids != [] and not self._request.selects_pending:
            yield from visit_in_steps(self._stores.retries.scan_rows, b"", count_waiting)

    def _has_entry(self, record_id: str) -> bool:
        """Whether the id is in one of the scanned topics, where another selector may have excluded it."""
        keys = record_id.encode(), (record_id + ORIGINAL_KEY_SUFFIX).encode()
        return any(local_copy.get(key) for local_copy in self._local_copies for key in keys)
