"""Tracks the keys of a task's dead letters, to detect that a later record of the same key has passed."""

from collections.abc import Iterable, Iterator

from topology.formats.envelope import Envelope
from topology.record import Record
from topology.state.rows import KeyTracking, TrackedKey
from topology.state.state_manager import KeyValueStore
from topology.stores.blocked_key_store import hash_key
from topology.tasks.context import Clock, TaskContext


class KeyTracker:
    """Owns the tracking rows. `OutdatedMarker` copies their result to the index of each dead letter.

    A record is tracked until it passes, is closed or is marked as outdated. While `state.record_count` is 0,
    callers skip `record_passes`, so a partition without dead letters pays nothing.
    """

    def __init__(
        self,
        context: TaskContext,
        state: KeyTracking,
        keys: KeyValueStore[TrackedKey],
        dead_offsets: KeyValueStore[bytes],
        waiting_offsets: KeyValueStore[bytes],
        keys_to_mark: KeyValueStore[bytes],
        clock: Clock,
    ) -> None:
        self.state, self._source, self._clock = state, context.source, clock
        self._keys, self._keys_to_mark = keys, keys_to_mark
        self._dead_offsets, self._waiting_offsets = dead_offsets, waiting_offsets
        settings = context.settings
        by_default = settings.order == "key" or context.source.is_compacted
        is_requested = by_default if settings.detect_outdated is None else settings.detect_outdated
        self.is_enabled = is_requested and not context.is_managed
        # Under order = "key", no later record of a waiting record's key can pass.
        self.tracks_waiting = self.is_enabled and settings.order != "key"
        self.digests_to_mark = {digest for digest, _ in keys_to_mark.scan()}
        self.history_requested_at_ms = 0  # strictly increasing, so that a scan notices a request made meanwhile

    def start(self, source_offset: int) -> None:
        """`source_offset` is the first that the task has not consumed."""
        if not self.is_enabled:
            self.state.start_offset = None
        elif self.state.start_offset is None:
            self.state.start_offset, self.state.needs_backfill = source_offset, True

    def track_waiting(self, envelope: Envelope) -> None:
        self._add(self._waiting_offsets, envelope)

    def track_dead(self, envelope: Envelope, *, is_backdated: bool) -> None:
        """`is_backdated` means that later records of the key may have passed while it was not tracked."""
        if envelope.key is None:
            return
        digest, offset = hash_key(envelope.key), self._get_comparable_offset(envelope)
        tracked = self._add(self._dead_offsets, envelope)
        self._remove(self._waiting_offsets, digest, envelope.id)  # after the addition, which keeps `passed_offset`
        if tracked is None:
            return
        if tracked.passed_offset > offset:
            self._request_marking(digest)
        # An imported record without a source timestamp may have no true source offset either.
        elif (is_backdated or offset < (self.state.start_offset or 0)) and envelope.source.timestamp >= 0:
            start_offset = self.state.history_offset
            self.state.history_offset = offset + 1 if start_offset is None else min(start_offset, offset + 1)
            self.history_requested_at_ms = max(self._clock.now_ms(), self.history_requested_at_ms + 1)

    def _add(self, offsets: KeyValueStore[bytes], envelope: Envelope) -> TrackedKey | None:
        """Returns None if the record cannot be tracked, or is tracked already."""
        if envelope.key is None or envelope.source.topic != self._source.name:
            return None
        digest = hash_key(envelope.key)
        if offsets.get(row_key := digest + envelope.id.encode()) is not None:
            return None
        offsets.put(row_key, b"%d" % self._get_comparable_offset(envelope))
        return self._update_counts(offsets, digest, 1)

    def _get_comparable_offset(self, envelope: Envelope) -> int:
        """-1 for a record of a source that was re-created since, which every present record follows."""
        is_current = envelope.id.endswith(self._source.topic_id_hash) or envelope.reason == "imported"
        return envelope.source.offset if is_current else -1

    def untrack(self, record_id: str, key: bytes | None) -> None:
        if self.state.record_count and key is not None:
            digest = hash_key(key)
            self._remove(self._waiting_offsets, digest, record_id)
            self.untrack_dead(digest, record_id)

    def untrack_dead(self, digest: bytes, record_id: str) -> None:
        self._remove(self._dead_offsets, digest, record_id)

    def _remove(self, offsets: KeyValueStore[bytes], digest: bytes, record_id: str) -> None:
        if offsets.get(row_key := digest + record_id.encode()) is not None:
            offsets.put(row_key, None)
            self._update_counts(offsets, digest, -1)

    def _update_counts(self, offsets: KeyValueStore[bytes], digest: bytes, change: int) -> TrackedKey:
        tracked = self._keys.get(digest) or TrackedKey()
        tracked.record_count += change
        tracked.dead_count += change * (offsets is self._dead_offsets)
        self.state.record_count += change
        self._keys.put(digest, tracked if tracked.record_count else None)
        return tracked

    def has_dead_letters(self, key: bytes) -> bool:
        return (tracked := self._keys.get(hash_key(key))) is not None and tracked.dead_count > 0

    def is_tracked_dead(self, key: bytes, record_id: str) -> bool:
        return self._dead_offsets.get(hash_key(key) + record_id.encode()) is not None

    def is_outdated(self, key: bytes | None, record_id: str) -> bool:
        """For a dead letter that is still tracked. The index of any other has the answer."""
        if key is None or not self.state.record_count or (tracked := self._keys.get(digest := hash_key(key))) is None:
            return False
        offset = self._dead_offsets.get(digest + record_id.encode())
        return offset is not None and int(offset) < tracked.passed_offset

    def record_passes(self, records: Iterable[Record]) -> None:
        for record in records:
            if (key := record.key) is not None:
                self.record_pass(key, record.offset)

    def record_pass(self, key: bytes, offset: int) -> None:
        if (tracked := self._keys.get(digest := hash_key(key))) and offset > tracked.passed_offset:
            tracked.passed_offset = offset
            self._keys.put(digest, tracked)
            if tracked.dead_count:
                self._request_marking(digest)

    def _request_marking(self, digest: bytes) -> None:
        self.digests_to_mark.add(digest)
        self._keys_to_mark.put(digest, b"1")

    def scan_dead(self, digest: bytes, after_id: str) -> Iterator[tuple[str, bool]]:
        """The ids of a key's committed, tracked dead letters after `after_id`, each with whether it is outdated."""
        if tracked := self._keys.get(digest):
            for record_id, offset in self._dead_offsets.scan(after_id.encode(), prefix=digest):
                yield record_id.decode(), int(offset) < tracked.passed_offset

    def finish_marking(self, digest: bytes) -> None:
        if digest not in self.digests_to_mark:
            self._keys_to_mark.put(digest, None)
