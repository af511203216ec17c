"""Merges the per-partition `Cause` documents of a topic by fingerprint."""

from collections.abc import Iterable

from msgspec import Struct

from topology.formats.status import Cause


class MergedCause(Struct):
    """The documents of one fingerprint, and their timestamps over all partitions."""

    causes: list[Cause]
    first_seen: int
    last_replay_success_at: int  # 0 if no replay has succeeded
    last_new_failure_at: int  # when a record that was not a replay last became a dead letter

    @property
    def has_returned(self) -> bool:
        """True if a new record failed with this cause after a replay of it had succeeded."""
        return 0 < self.last_replay_success_at < self.last_new_failure_at


def merge_causes(causes: Iterable[Cause]) -> dict[str, MergedCause]:
    """Group `causes`, which must belong to one topic, by fingerprint. The coordinator calls this every second."""
    by_fingerprint: dict[str, MergedCause] = {}
    for cause in causes:
        if (merged := by_fingerprint.get(cause.fingerprint)) is None:
            by_fingerprint[cause.fingerprint] = MergedCause(
                [cause], cause.first_seen, cause.last_replay_success_at, cause.last_new_dead_letter_at
            )
            continue
        merged.causes.append(cause)
        # Comparisons are faster than calls of min() and max().
        if cause.first_seen < merged.first_seen:
            merged.first_seen = cause.first_seen
        if cause.last_replay_success_at > merged.last_replay_success_at:
            merged.last_replay_success_at = cause.last_replay_success_at
        if cause.last_new_dead_letter_at > merged.last_new_failure_at:
            merged.last_new_failure_at = cause.last_new_dead_letter_at
    return by_fingerprint
