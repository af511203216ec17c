"""Tracks the finished offsets of a partition whose records finish out of order."""

from collections.abc import Iterable

from msgspec import Struct, field


class OffsetProgress(Struct, frozen=True):
    """Every offset below `end_offset` is finished, except those in `unfinished`.

    Storing both lets an outcome be committed as soon as it is known. A slow record delays the consumer group's
    offset, but no other record's outcome, and no finished record is processed again after a rebalance.
    """

    end_offset: int = field(default=0, name="high")
    unfinished: frozenset[int] = frozenset()

    @property
    def position(self) -> int:
        """The end of the finished prefix: the offset to commit, and to read from after a restart."""
        return min(self.unfinished, default=self.end_offset)

    def is_finished(self, offset: int) -> bool:
        return offset < self.end_offset and offset not in self.unfinished

    def advance(self, next_offset: int, in_flight_offsets: Iterable[int]) -> OffsetProgress:
        """Return the progress once all records below `next_offset` are finished, except `in_flight_offsets`."""
        unread_offsets = (offset for offset in self.unfinished if offset >= next_offset)
        return OffsetProgress(max(self.end_offset, next_offset), frozenset(in_flight_offsets).union(unread_offsets))
