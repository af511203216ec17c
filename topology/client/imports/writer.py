"""Writes envelopes to the dead-letter topic as offers for the tasks to ingest, and counts the outcomes."""

import time
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property

from confluent_kafka import KafkaError, KafkaException, Message, Producer
from msgspec import Struct

from topology.client.cache import ProgressCallback
from topology.client.session import Session
from topology.errors import UserError
from topology.formats.envelope import IMPORT_KEY_PREFIX, Envelope
from topology.formats.error_info import truncate_utf8
from topology.formats.external_headers import ImportRefusedError, OtherTopicError
from topology.kafka.admin import AUTHORIZATION_ERRORS, DEFAULT_MAX_MESSAGE_BYTES, REQUEST_TIMEOUT_SECONDS, PartitionId
from topology.kafka.record_collector import get_max_value_bytes
from topology.kafka.registry import create_envelope_codec
from topology.kafka.topics import ensure_topics, format_missing_source, plan_topics

type ImportCandidate = tuple[str, Envelope | Exception]  # (location, the envelope or the reason for skipping it)

_MAX_EXAMPLES = 5
_MAX_OTHER_TOPICS = 100
_SIZE_MARGIN_BYTES = 2048  # below max.message.bytes, so that the task's copy with its index header also fits
_ENTRY_EXISTS_SQL = "SELECT 1 FROM dead WHERE name = ?1 UNION ALL SELECT 1 FROM archive WHERE name = ?1"
_OFFER_KEY_PREFIX = IMPORT_KEY_PREFIX.encode()


class RefusalSummary(Struct):
    count: int = 0
    examples: list[str] = []  # the locations of the first few records


class ImportCounts(Struct):
    """Every record that was read is counted in exactly one of the other fields."""

    read: int = 0
    imported: int = 0  # ingested by a worker
    offered: int = 0  # written but not yet ingested; in a dry run, the records that would be written
    already_there: int = 0
    other_topics: dict[str, int] = {}
    refused: dict[str, RefusalSummary] = {}  # by reason

    def count_skipped(self, location: str, reason: Exception) -> None:
        if isinstance(reason, OtherTopicError):
            topic = truncate_utf8(str(reason), 249)
            topic = topic if topic in self.other_topics or len(self.other_topics) < _MAX_OTHER_TOPICS else "(others)"
            self.other_topics[topic] = self.other_topics.get(topic, 0) + 1
            return
        refusal = self.refused.setdefault(str(reason), RefusalSummary())
        refusal.count += 1
        if len(refusal.examples) < _MAX_EXAMPLES:
            refusal.examples.append(location)


class ImportWriter:
    def __init__(self, session: Session, topic: str, *, dry_run: bool = False) -> None:
        self.session, self.topic, self._dry_run = session, session.require_topic(topic), dry_run
        self._dlq_topic = session.config.get_topic_names(topic).dlq
        self.partition_count, self._max_message_bytes = 0, DEFAULT_MAX_MESSAGE_BYTES
        self._codec = session.codec
        self._positions: dict[PartitionId, int] = {}  # dead-letter topic offsets, starting before the first offer
        self._last_offers: dict[int, tuple[int, bytes | None]] = {}  # by partition, the last offer's offset and key
        self._delivery_error: KafkaError | None = None

    def prepare_import(self) -> None:
        """Call before the first `write_offers`."""
        self.load_topic_metadata()
        self.session.get_cache(self.topic).sync()
        if not self._dry_run:
            self._codec = create_envelope_codec(self.session.config, [self.topic])
            self._positions = self.session.cluster.get_end_offsets(
                (self._dlq_topic, partition) for partition in range(self.partition_count)
            )

    def load_topic_metadata(self) -> None:
        """Load the partition count and size limit. If needed, create or expand the internal topics like a worker."""
        cluster = self.session.cluster
        topic_infos = cluster.describe_topics([self.topic, self._dlq_topic])
        if not (source := topic_infos.get(self.topic)):
            raise UserError(format_missing_source(self.topic))
        dlq_info = topic_infos.get(self._dlq_topic)
        if not self._dry_run and (not dlq_info or dlq_info.partition_count < source.partition_count):
            dlq_info = ensure_topics(cluster, [self.topic])[self._dlq_topic]
        plan = next(
            topic_plan
            for topic_plan in plan_topics(self.session.config, {self.topic: source})
            if topic_plan.name == self._dlq_topic
        )
        self.partition_count, self._max_message_bytes = (
            source.partition_count,
            dlq_info.max_message_bytes if dlq_info else int(plan.settings["max.message.bytes"]),
        )

    @cached_property
    def _producer(self) -> Producer:
        queue_kbytes = max(32 << 10, self._max_message_bytes >> 9)
        producer_config = {"compression.type": "zstd", "linger.ms": 20, "queue.buffering.max.kbytes": queue_kbytes}
        batch_size = min(self._max_message_bytes // 2, 1 << 20)
        return self.session.clients.create_producer(
            producer_config, batch_size=batch_size, message_timeout_ms=int(3000 * REQUEST_TIMEOUT_SECONDS)
        )

    def write_offers(self, candidates: Iterable[ImportCandidate], counts: ImportCounts) -> None:
        """Skip ids that are already open or archived, since offering them could restore an erased payload."""
        with self.session.get_cache(self.topic).connect() as db:
            for location, envelope in candidates:
                counts.read += 1
                if isinstance(envelope, Exception):
                    counts.count_skipped(location, envelope)
                elif db.execute(_ENTRY_EXISTS_SQL, [envelope.id]).fetchall():
                    counts.already_there += 1
                else:
                    try:
                        self._produce_offer(envelope, self._encode_envelope(envelope))
                        counts.offered += 1
                    except ImportRefusedError as reason:
                        counts.count_skipped(location, reason)

    def _encode_envelope(self, envelope: Envelope) -> bytes:
        if envelope.source.partition >= self.partition_count:
            raise ImportRefusedError(f"from a partition beyond the {self.partition_count} that {self.topic} has")
        codec, max_size_bytes = self._codec, get_max_value_bytes(self._max_message_bytes, _SIZE_MARGIN_BYTES)
        try:
            data = codec.encode_within(envelope, max_size_bytes) or codec.encode_within(
                envelope.without_error_text(), max_size_bytes
            )
        except ValueError, OverflowError:
            raise ImportRefusedError("a number or a text in it does not fit the envelope's schema") from None
        if data is None:
            raise ImportRefusedError(
                f"too large for {self._dlq_topic}, which takes {self._max_message_bytes:,} bytes "
                "(raise max.message.bytes)"
            )
        return data

    def _produce_offer(self, envelope: Envelope, data: bytes) -> None:
        key, partition = _OFFER_KEY_PREFIX + envelope.id.encode(), envelope.source.partition
        while not self._dry_run:
            try:
                self._producer.produce(self._dlq_topic, data, key, partition, on_delivery=self._on_delivery)
                return
            except BufferError:
                self._producer.poll(0.05)
                self._raise_delivery_error()

    def _on_delivery(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self._delivery_error = self._delivery_error or error
        else:
            self._last_offers[message.partition() or 0] = message.offset() or 0, message.key()

    def _raise_delivery_error(self) -> None:
        error, self._delivery_error = self._delivery_error, None
        if error and error.code() in AUTHORIZATION_ERRORS:
            raise UserError(f"Not allowed to write to {self._dlq_topic}. An import needs Write on it.")
        if error:
            raise KafkaException(error)

    def flush(self, timeout_seconds: float = -1) -> bool:
        """Return whether Kafka acknowledged every offer within `timeout_seconds`. A negative value means no timeout."""
        queued_count = 0 if self._dry_run else self._producer.flush(timeout_seconds)
        self._raise_delivery_error()
        return not queued_count

    def wait_for_ingestion(
        self, counts: ImportCounts, timeout_seconds: float | None, on_progress: ProgressCallback | None = None
    ) -> None:
        """Move `counts.offered` to `imported` or `already_there` once the tasks have processed every offer.

        Returns early, with `counts` unchanged, if no worker is up or no offer is processed for `timeout_seconds`.
        Only a task can recognize an id that was imported earlier and has since been replayed successfully. It writes a
        tombstone for each offer, in order, followed by the dead letter if the id is new.
        """
        if self._dry_run:
            return
        session, pending_offers, processed_count, ingested_count = self.session, dict(self._last_offers), 0, 0
        last_processed_ids: dict[int, bytes] = {}  # by partition, the id of the last tombstoned offer
        last_progress_time = time.monotonic()
        while pending_offers:
            if not session.is_worker_up() or (
                timeout_seconds and time.monotonic() - last_progress_time > timeout_seconds
            ):
                return
            previous_count, end_offsets = processed_count, session.cluster.get_end_offsets(self._positions, stable=True)
            with closing(session.reader.read_batches(self._positions, end_offsets)) as batches:
                for message in (message for batch in batches for message in batch):
                    key, partition = message.key() or b"", message.partition() or 0
                    if not key.startswith(_OFFER_KEY_PREFIX):
                        ingested_count += last_processed_ids.pop(partition, None) == key and len(message) > 0
                    elif not len(message):
                        processed_count, last_processed_ids[partition] = (
                            processed_count + 1,
                            key[len(_OFFER_KEY_PREFIX) :],
                        )
                        last_offset, last_key = pending_offers.get(partition, (0, None))
                        if key == last_key and (message.offset() or 0) > last_offset:
                            del pending_offers[partition]
            if on_progress:
                on_progress(min(processed_count, counts.offered), counts.offered)
            if processed_count > previous_count:
                last_progress_time = time.monotonic()
            else:
                time.sleep(0.05)
        counts.imported = min(ingested_count, counts.offered)  # capped, since a concurrent import's offers count too
        counts.already_there, counts.offered = counts.already_there + counts.offered - counts.imported, 0
