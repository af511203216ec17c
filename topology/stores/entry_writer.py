"""Writes entries to the dead-letter topic or the archive, each with its index in a header."""

from topology.formats.envelope import Envelope, Headers
from topology.formats.index import ERASED_HEADER, INDEX_HEADER, Index, build_index, encode_index
from topology.kafka.record_collector import RecordCollector
from topology.state.envelope_store import EnvelopeEntry, EnvelopeStore
from topology.state.rows import TaskMetadata
from topology.stores.envelope_encoder import EnvelopeEncoder


class EntryWriter:
    def __init__(
        self, topic: str, metadata: TaskMetadata, collector: RecordCollector, encoder: EnvelopeEncoder
    ) -> None:
        self.topic, self._metadata, self._collector, self._encoder = topic, metadata, collector, encoder

    @property
    def sequence(self) -> int:
        return self._metadata.sequence

    @property
    def end_offset(self) -> int:
        """No committed write of this task is at or after this offset."""
        return self._collector.end_offsets[self.topic]

    def create_entry(self, envelope: Envelope, is_outdated: bool) -> EnvelopeEntry:
        encoded = self._encoder.encode_or_omit_payload(self.topic, envelope)
        index = build_index(envelope, encoded)
        index.sequence = self._metadata.sequence
        if is_outdated:
            index.outdated_sequence = index.sequence
        return EnvelopeEntry(index, encoded)

    def write(
        self, key: bytes, entry: EnvelopeEntry | None, local_copy: EnvelopeStore | None, is_erasure: bool
    ) -> EnvelopeEntry:
        """Writes `entry`, or for None a tombstone, and returns what it wrote. `local_copy` shows the change at once."""
        written = entry or EnvelopeEntry(Index("", "", "", "", 0), b"")
        if local_copy:
            written.index.change_number = local_copy.record_change(key, entry)
        headers: Headers = [(INDEX_HEADER, encode_index(written.index))]
        if is_erasure:
            headers.append((ERASED_HEADER, None))
        self._collector.write(self.topic, key, written.envelope or None, headers)
        return written
