"""The only code that changes a task's ledger."""

from topology.formats.status import Ledger


class RecordCounts:
    """Each method is one transition of a record, and keeps failed = recovered + waiting + dead + closed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @property
    def dead_count(self) -> int:
        return self._ledger.dead

    def count_passes(self, record_count: int) -> None:
        """Records were handled without a tier."""
        self._ledger.passed += record_count

    def count_first_retry(self) -> None:
        """A record entered a tier for the first time."""
        self._ledger.failed += 1
        self._ledger.waiting += 1

    def count_retry_success(self) -> None:
        self._ledger.waiting -= 1
        self._ledger.recovered += 1

    def count_death(self, *, was_waiting: bool) -> None:
        ledger = self._ledger
        if was_waiting:
            ledger.waiting -= 1
        else:
            ledger.failed += 1
        ledger.dead += 1
        ledger.died += 1

    def count_ingested_dead_letter(self) -> None:
        """A dead letter was opened for a record that was not counted before, such as an import."""
        self._ledger.failed += 1
        self._ledger.dead += 1

    def count_replay_success(self) -> None:
        self._ledger.dead -= 1
        self._ledger.recovered += 1

    def count_closed_dead_letter(self, *, is_superseded: bool = False) -> None:
        """`is_superseded` means that a second run of the record, after a rewind of the group, replaced it."""
        self._ledger.dead -= 1
        self._ledger.closed += 1
        self._ledger.superseded += is_superseded

    def count_closed_retry(self, *, is_superseded: bool = False) -> None:
        self._ledger.waiting -= 1
        self._ledger.closed += 1
        self._ledger.superseded += is_superseded

    def count_restore(self) -> None:
        self._ledger.closed -= 1
        self._ledger.dead += 1

    def count_hold(self) -> None:
        self._ledger.held += 1

    def count_release(self) -> None:
        """A held record has had its attempt."""
        self._ledger.held -= 1

    def count_erased_held_record(self) -> None:
        self._ledger.held -= 1
        self._ledger.failed += 1
        self._ledger.closed += 1

    def count_replay_start(self) -> None:
        self._ledger.replaying += 1

    def count_replay_end(self) -> None:
        self._ledger.replaying -= 1

    def correct_dead_count(self, dead_count: int) -> None:
        """Takes the count from the dead-letter topic. Uncounted entries have failed, and missing ones are closed."""
        ledger = self._ledger
        ledger.failed += max(0, dead_count - ledger.dead)
        ledger.closed += max(0, ledger.dead - dead_count)
        ledger.dead = dead_count
