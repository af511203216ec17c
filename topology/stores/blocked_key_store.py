"""`order = "key"`: while a key has a record in retry, its later records are held here, in order."""

from collections import deque
from collections.abc import Iterator
from hashlib import blake2b

from topology.formats.codec import Codec
from topology.formats.envelope import Envelope
from topology.kafka.record_collector import RecordCollector
from topology.state.rows import BlockedKey, TaskMetadata
from topology.state.state_manager import KeyValueStore
from topology.stores.envelope_encoder import EnvelopeEncoder
from topology.stores.record_counts import RecordCounts
from topology.tasks.context import TaskContext, TaskControl

_NUMBER_BYTES = 8


def hash_key(key: bytes) -> bytes:
    """Row keys hold this digest, since a record's key may be long or personal, and row keys are not encrypted."""
    return blake2b(key, digest_size=16).digest()


def _get_row_key(digest: bytes, number: int) -> bytes:
    return digest + number.to_bytes(_NUMBER_BYTES)


class BlockedKeyStore:
    def __init__(
        self,
        context: TaskContext,
        task: TaskControl,
        blocked_keys: KeyValueStore[BlockedKey],
        held_records: KeyValueStore[bytes],
        metadata: TaskMetadata,
        counts: RecordCounts,
        collector: RecordCollector,
        encoder: EnvelopeEncoder,
        codec: Codec,
    ) -> None:
        self._changelog_topic, self._task = context.topic_names.state, task
        self._blocked_keys, self._held_records, self._metadata = blocked_keys, held_records, metadata
        self._counts, self._collector, self._encoder, self._codec = counts, collector, encoder, codec
        # The digests of the keys whose first held record may run. `HeldRecordQueue` takes them.
        self.runnable_digests = deque(digest for digest, blocked in blocked_keys.scan() if not blocked.blocking_id)

    @property
    def is_empty(self) -> bool:
        return not self._metadata.blocked_key_count

    def _get(self, digest: bytes) -> BlockedKey | None:
        return self._blocked_keys.get(digest) if self._metadata.blocked_key_count else None

    def is_blocked(self, key: bytes | None, record_id: str) -> bool:
        """Whether the record must be held. A replay of the record that blocks the key is not."""
        blocked = None if key is None else self._get(hash_key(key))
        return blocked is not None and blocked.blocking_id != record_id

    def hold(self, envelope: Envelope) -> bool:
        """Returns false if the record is too large for the changelog."""
        digest = hash_key(envelope.key or b"")
        blocked, encoded = self._get(digest), self._encoder.encode(self._changelog_topic, envelope)
        if blocked is None or encoded is None:
            return False
        self._held_records.put(_get_row_key(digest, blocked.end_number), encoded)
        self._collector.size_bytes += len(encoded)  # the row reaches the collector only at the commit
        blocked.end_number += 1
        self._blocked_keys.put(digest, blocked)
        self._counts.count_hold()
        return True

    def record_outcome(self, record_id: str, key: bytes | None, *, was_held: bool, blocks_key: bool) -> None:
        """With `blocks_key`, later records of `key` wait for this one. Otherwise any that waited for it may run."""
        if key is not None:
            self._update_key(record_id, hash_key(key), was_held=was_held, blocks_key=blocks_key)

    def unblock(self, record_id: str, key: bytes | None) -> None:
        self.record_outcome(record_id, key, was_held=False, blocks_key=False)

    def unblock_unknown_key(self, record_id: str) -> None:
        """As `unblock`, for a record whose key cannot be read. It checks every blocked key."""
        for digest in [digest for digest, blocked in self._blocked_keys.scan() if blocked.blocking_id == record_id]:
            self._update_key(record_id, digest, was_held=False, blocks_key=False)

    def _update_key(self, record_id: str, digest: bytes, *, was_held: bool, blocks_key: bool) -> None:
        blocked = self._get(digest)
        if blocked is not None and was_held:
            self._held_records.put(_get_row_key(digest, blocked.first_number), None)
            blocked.first_number += 1
            self._counts.count_release()
        elif blocked is not None and blocked.blocking_id != record_id:
            return
        if blocks_key:
            self._metadata.blocked_key_count += blocked is None
            blocked = blocked or BlockedKey(record_id)
            blocked.blocking_id = record_id
            self._blocked_keys.put(digest, blocked)
        elif blocked is not None and blocked.first_number < blocked.end_number:
            blocked.blocking_id = ""
            self._blocked_keys.put(digest, blocked)
            self.runnable_digests.append(digest)
            self._task.wake()
        elif blocked is not None:
            self._blocked_keys.put(digest, None)
            self._metadata.blocked_key_count -= 1

    def take_runnable(self) -> Envelope | None:
        """The first held record of the next runnable key, or None if all of its records were erased.

        Raises MissingKeyError, and the key then stays runnable.
        """
        data = self._get_first_held(self.runnable_digests[0])
        envelope = None if data is None else self._codec.decode(data)
        digest = self.runnable_digests.popleft()
        if envelope is None:
            self._update_key("", digest, was_held=False, blocks_key=False)
            self._task.request_commit()
        return envelope

    def _get_first_held(self, digest: bytes) -> bytes | None:
        """Moves `first_number` past the numbers of erased records."""
        blocked = self._get(digest)
        while blocked and blocked.first_number < blocked.end_number:
            if data := self._held_records.get(_get_row_key(digest, blocked.first_number)):
                return data
            blocked.first_number += 1
            self._blocked_keys.put(digest, blocked)
        return None

    def holds_offset(self, key: bytes, offset: int) -> bool:
        """Whether the source record of this key and offset, which the source queue has finished, is held."""
        data = self._get_first_held(hash_key(key))
        return (
            data is not None and self._codec.decode_without_key(data, leading_fields_only=True).source.offset <= offset
        )

    def scan_held(self, key: bytes | None, after: bytes) -> Iterator[tuple[bytes, bytes | None]]:
        """Row keys after `after`, each with its envelope, or None if it is gone. With a `key`, only that key's."""
        digest = b"" if key is None else hash_key(key)
        for suffix, _ in self._held_records.scan(after[len(digest) :], prefix=digest):
            yield digest + suffix, self._held_records.get(digest + suffix)

    def erase_held(self, row_key: bytes) -> None:
        """The record must not be running."""
        self._held_records.put(row_key, None)
        self._counts.count_erased_held_record()
        self._get_first_held(row_key[:-_NUMBER_BYTES])
