"""The filter that selects entries for a command or a query."""

from dataclasses import dataclass
from datetime import datetime

from topology.formats.commands import Command
from topology.formats.envelope import parse_id
from topology.formats.index import Index, compute_key_hint


def _to_epoch_ms(instant: datetime | None) -> int | None:
    return None if instant is None else round(instant.timestamp() * 1000)


@dataclass(frozen=True, slots=True)
class Selection:
    """An entry must match every field that is set. The time range is `after <= last_failed_at < before`."""

    ids: frozenset[str] | None = None
    fingerprint: str | None = None
    error_type: str | None = None
    reason: str | None = None
    release: str | None = None
    key: bytes | None = None
    partitions: frozenset[int] | None = None
    after: int | None = None
    before: int | None = None
    dead_before: int | None = None
    outdated: bool = False

    @classmethod
    def from_command(cls, command: Command, sent_at: int | None = None, dead_before: int | None = None) -> Selection:
        """Exclude entries that failed after `sent_at`, so that a job never selects its own failed replays."""
        ids = [repair.id for repair in command.repairs] if command.repairs else command.ids
        before = _to_epoch_ms(command.before)
        if sent_at is not None:
            before = sent_at + 1 if before is None else min(before, sent_at + 1)
        return cls(
            ids=None if ids is None else frozenset(ids),
            fingerprint=command.fingerprint,
            error_type=command.error_type,
            reason=command.reason,
            release=command.release,
            key=command.key_base64 if command.key is None else command.key.encode(),
            partitions=None if command.partitions is None else frozenset(command.partitions),
            after=_to_epoch_ms(command.after),
            before=before,
            dead_before=dead_before,
            outdated=command.outdated,
        )

    def get_partition_ids(self, partition: int) -> list[str] | None:
        """Return the ids to look up in `partition`, or None if the partition must be scanned."""
        if self.partitions is not None and partition not in self.partitions:
            return []
        return (
            None if self.ids is None else [record_id for record_id in self.ids if parse_id(record_id)[1] == partition]
        )

    def matches(self, record_id: str, partition: int, index: Index) -> bool:
        """`index` has only a 16-bit hash of the key. If `key` is set, the caller must also compare the envelope's."""
        return (
            (self.before is None or index.last_failed_at < self.before)
            and (self.after is None or index.last_failed_at >= self.after)
            and (self.ids is None or record_id in self.ids)
            and (self.fingerprint is None or index.fingerprint == self.fingerprint)
            and (self.error_type is None or f".{index.error_type}".endswith(f".{self.error_type}"))
            and (self.reason is None or index.reason == self.reason)
            and (self.release is None or index.release == self.release)
            and (self.partitions is None or partition in self.partitions)
            and (self.key is None or index.key_hint == compute_key_hint(self.key))
            and (self.dead_before is None or index.dead_at < self.dead_before)
            and (not self.outdated or index.is_outdated)
        )
