"""The waiting and held records that an erase selects, in the same form as dead letters."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from topology.errors import Undecodable
from topology.formats.codec import Codec
from topology.formats.index import Index, build_index, compute_key_hint
from topology.kafka.record_collector import RecordCollector
from topology.policy.selection import Selection
from topology.state.envelope_store import EnvelopeEntry, EnvelopeStore
from topology.state.rocksdb import RocksDBStore
from topology.state.rows import RetryRow, TaskMetadata
from topology.state.state_manager import OffsetCheckpoint, get_task_prefix
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext, TaskControl
from topology.tasks.steps import PartitionScanner, Steps, visit_in_steps

type Rows = Iterator[
    tuple[bytes, bytes, EnvelopeEntry | None]
]  # the position, the key, and the entry unless it is gone


class PendingRecords:
    def __init__(
        self,
        context: TaskContext,
        task: TaskControl,
        database: RocksDBStore,
        metadata: TaskMetadata,
        stores: TaskStores,
        collector: RecordCollector,
        codec: Codec,
        scanner: PartitionScanner,
    ) -> None:
        self._partition, self._task, self._database, self._tiers = context.partition, task, database, metadata.tiers
        self._retries, self._blocked_keys = stores.retries, stores.blocked_keys
        self._collector, self._codec, self._scanner = collector, codec, scanner
        self._temporary_prefix = get_task_prefix(context.topic_names.source, context.partition) + b"waiting/"
        self._temporary_store_count = 0

    def delete_leftover_copies(self) -> None:
        """An earlier instance of the task may have closed during an erase."""
        if next(self._database.scan(self._temporary_prefix), None):
            self._database.delete_prefix(self._temporary_prefix)

    def get_tier_offsets(self) -> dict[str, int]:
        """By topic, an offset from which the tier has every record that waits in it now."""
        topics = self._retries.topics
        return {
            topics[delay_ms]: tier.progress.position for delay_ms, tier in self._tiers.items() if tier.waiting_count
        }

    @contextmanager
    def use_temporary_store(self) -> Iterator[EnvelopeStore]:
        self._temporary_store_count += 1
        store = EnvelopeStore(
            self._database, self._temporary_prefix + b"%d/" % self._temporary_store_count, OffsetCheckpoint("")
        )
        try:
            yield store
        finally:
            if not self._task.lifecycle.is_closed:
                store.delete_all()
                store.compact_files()

    def copy_waiting(self, selection: Selection, tier_offsets: dict[str, int], destination: EnvelopeStore) -> Steps:
        """Reads the tiers for the envelopes of the waiting records whose rows match `selection`."""
        indexes: dict[bytes, Index] = {}

        def select_row(record_id: bytes, row: RetryRow) -> None:
            if not row.is_replay and selection.matches(record_id.decode(), self._partition, row.index):
                indexes[record_id] = row.index

        yield from visit_in_steps(self._retries.scan_rows, b"", select_row)
        for topic, offset in tier_offsets.items():
            if not indexes:
                break
            with closing(self._scanner.scan(topic, offset)) as batches:
                for batch in batches:
                    for message in batch.messages if batch else ():
                        if index := indexes.pop(record_id := message.key() or b"", None):
                            destination.put(record_id, EnvelopeEntry(index, message.value() or b""))
                    if not indexes or (
                        batch and batch.is_at_end and batch.next_offset >= self._collector.end_offsets[topic]
                    ):
                        break
                    yield batch is not None

    def scan_waiting(self, copies: EnvelopeStore, after: bytes) -> Rows:
        for position, record_id, entry in copies.scan(after):
            row = self._retries.get_row(record_id.decode())
            yield position, record_id, entry if row and not row.is_replay else None

    def scan_held(self, key: bytes | None, after: bytes) -> Rows:
        """With a `key`, only its records. A position is a row key of `BlockedKeyStore`."""
        for row_key, data in self._blocked_keys.scan_held(key, after):
            record_id, entry = b"", None
            if data:
                with suppress(Undecodable):
                    envelope = self._codec.decode_without_key(data)
                    index = build_index(envelope)
                    index.key_hint = compute_key_hint(key)  # an encrypted envelope shows no key
                    if envelope.job is None:  # a replay is erased with its dead letter
                        record_id, entry = envelope.id.encode(), EnvelopeEntry(index, data)
            yield row_key, record_id, entry
