"""Decides from its index whether a job acts on an entry that matches its selectors."""

from collections.abc import Callable

from topology.formats.commands import Command
from topology.formats.envelope import ORIGINAL_KEY_SUFFIX
from topology.jobs.entries import ARCHIVED, SelectedEntry
from topology.policy.job_progress import REASON_OUTDATED
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext

_IN_FLIGHT = "in flight"
_OTHER_TOPIC = "not from the source topic (use force)"


class EntryFilter:
    def __init__(
        self, context: TaskContext, stores: TaskStores, request: Command, get_running_ids: Callable[[], set[str]]
    ) -> None:
        self._dead_letters, self._archive, self._replays = stores.dead_letters, stores.archive, stores.replays
        self._request, self._get_running_ids = request, get_running_ids
        self._max_redrives, self._id_prefix = context.settings.max_redrives, f"{context.topic_names.source}:"
        self._redrives_exhausted = f"re-driven {self._max_redrives} times already (use force)"
        self._selects_pending, self._running_ids = request.selects_pending, set[str]()
        is_redrive = request.command == "redrive"
        self.skips_outdated = is_redrive and stores.tracked_keys.is_enabled and not request.include_outdated

    def begin_step(self) -> None:
        if self._selects_pending:
            self._running_ids = self._get_running_ids()

    def is_in_scope(self, selected: SelectedEntry) -> bool:
        """No job selects the receipt of an erase, and only an erase selects the original of a repaired record."""
        if selected.entry.index.closed == "erase":
            return False
        if not selected.key.endswith(ORIGINAL_KEY_SUFFIX):
            return True
        if self._request.command != "erase":
            return False
        record_id, archive = selected.key.removesuffix(ORIGINAL_KEY_SUFFIX), self._archive.local_copy
        repaired = self._dead_letters.get(record_id) or (archive and archive.get(record_id.encode()))
        return not repaired or repaired.index.closed == "erase"  # erasing the repaired entry erases its original

    def get_skip_reason(self, selected: SelectedEntry) -> str | None:
        request, key, index = self._request, selected.key, selected.entry.index
        if selected.store == ARCHIVED:
            return "already open" if request.command == "restore" and self._dead_letters.get(key) else None
        if self._selects_pending:  # it withdraws a replay that is in flight
            return "being handled" if key in self._running_ids else None
        if self._replays.get_row(key):
            return _IN_FLIGHT
        if self.skips_outdated and index.is_outdated:
            return REASON_OUTDATED
        if request.command == "redrive" and not request.force:
            if index.redrives >= self._max_redrives:
                return self._redrives_exhausted
            if not key.startswith(self._id_prefix):
                return _OTHER_TOPIC
        return None

    def can_end_without_rewrite(self, skip_reason: str) -> bool:
        """The other reasons end only when the entry is written again, with a sequence number outside the plan."""
        return skip_reason not in (_IN_FLIGHT, REASON_OUTDATED, _OTHER_TOPIC, self._redrives_exhausted)
