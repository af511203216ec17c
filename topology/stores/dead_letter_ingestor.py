"""Applies the dead-letter topic to its local copy, and ingests the messages that other producers wrote to it."""

from contextlib import suppress

from confluent_kafka import Message
from msgspec.structs import replace

from topology.errors import Undecodable
from topology.formats.encryption import MissingKeyError
from topology.formats.envelope import IMPORT_KEY_PREFIX, Envelope, Header, Source, make_id
from topology.formats.error_info import describe_error
from topology.kafka.clients import read_headers_or_none
from topology.kafka.fetcher import FetchedBatch
from topology.state.rows import TaskMetadata
from topology.state.state_manager import KeyValueStore
from topology.stores.dead_letter_store import DeadLetterStore
from topology.stores.envelope_encoder import check_envelope_source
from topology.stores.erasure_cleanup import ErasureCleanup
from topology.stores.job_checkpoint_store import JobCheckpointStore
from topology.stores.record_counts import RecordCounts
from topology.tasks.context import TaskContext, TaskControl, WorkerServices


class DeadLetterIngestor:
    def __init__(
        self,
        context: TaskContext,
        services: WorkerServices,
        task: TaskControl,
        imported_ids: KeyValueStore[bytes],
        metadata: TaskMetadata,
        counts: RecordCounts,
        dead_letters: DeadLetterStore,
        job_checkpoints: JobCheckpointStore,
        erasure_cleanup: ErasureCleanup,
    ) -> None:
        self._context, self._task, self._imported_ids, self._metadata = context, task, imported_ids, metadata
        self._config, self._worker_id = services.config, services.worker_id
        self._codec, self._clock = services.codec, services.clock
        self._counts, self._dead_letters, self._local_copy = counts, dead_letters, dead_letters.local_copy
        self._job_checkpoints, self._erasure_cleanup = job_checkpoints, erasure_cleanup
        # Batches with ingested messages hold back the fetcher until they are committed.
        self._uncommitted_batches: list[FetchedBatch] = []
        self._committing_batches: list[FetchedBatch] = []

    def receive(self, batch: FetchedBatch) -> None:
        has_ingested = False
        for message, own_headers in self._local_copy.apply_messages(batch.messages):
            if own_headers:
                self._erasure_cleanup.request_compaction()
            elif (offset := message.offset() or 0) >= self._metadata.ingested_offset:
                self._ingest_message(message)
                self._metadata.ingested_offset, has_ingested = offset + 1, True
            elif message.value() is None:
                self._local_copy.remove(message.key() or b"")
        self._local_copy.position = batch.next_offset
        if has_ingested:
            self._uncommitted_batches.append(batch)
            self._task.request_commit()
        else:
            batch.release()
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        # With a checkpoint past an uncommitted ingestion, a restarted task would never fetch that message again.
        if not self._uncommitted_batches and not self._committing_batches:
            self._local_copy.save_checkpoint(self._clock.now_ms())

    def _ingest_message(self, message: Message) -> None:
        key = message.key() or b""
        existing = self._local_copy.get(key)
        if message.value() is None:
            if existing:
                self._dead_letters.close(key.decode(), None, existing.index)
                self._counts.count_closed_dead_letter()
            return
        # Otherwise compaction would let the message replace an open dead letter, or keep it forever.
        self._dead_letters.write_entry(key, existing, updates_copy=existing is not None)
        try:
            envelope = self._codec.decode_without_key(message.value())
            check_envelope_source(envelope, self._context)
            if key != (IMPORT_KEY_PREFIX + envelope.id).encode() and (existing or key != envelope.id.encode()):
                raise Undecodable("the envelope was not written by this app's workers or by `dlq import`")
        except Undecodable as error:
            self.ingest_malformed_record(message, self._context.topic_names.dlq, error)
            return
        self._import_envelope(envelope)

    def _import_envelope(self, envelope: Envelope) -> None:
        key = envelope.id.encode()
        if self._imported_ids.get(key) is not None:
            return
        self._imported_ids.put(key, b"1")
        if self._local_copy.get(key):
            return
        with suppress(MissingKeyError, Undecodable):  # then it is stored as it came, and opens wherever its key is set
            envelope = self._codec.decrypt_envelope(envelope)
        if envelope.job:
            self._job_checkpoints.count_reimported_replay(envelope.job)
        self._open_dead_letter(replace(envelope, dead_at=self._clock.now_ms(), due_at=None, closed=None))

    def ingest_malformed_record(self, message: Message, topic: str, error: Undecodable) -> None:
        """Makes a dead letter of a message in an internal topic that is not an envelope of this task."""
        partition, offset, now_ms = self._context.partition, message.offset() or 0, self._clock.now_ms()
        envelope = Envelope(
            id=make_id(topic, partition, offset, self._context.topics[topic].topic_id_hash),
            app=self._config.app,
            source=Source(topic, partition, offset, message.timestamp()[1]),
            key=message.key(),
            value=message.value(),
            headers=[Header(*pair) for pair in read_headers_or_none(message) or ()],
            first_failed_at=now_ms,
            last_failed_at=now_ms,
            dead_at=now_ms,
            reason="undecodable",
            error=describe_error(error, self._config.redact),
            worker=self._worker_id,
            release=self._config.release,
        )
        self._open_dead_letter(envelope)

    def _open_dead_letter(self, envelope: Envelope) -> None:
        self._dead_letters.open(envelope, is_new_death=True)
        self._counts.count_ingested_dead_letter()

    def prepare_commit(self) -> None:
        self._committing_batches, self._uncommitted_batches = self._uncommitted_batches, []

    def post_commit(self) -> None:
        while self._committing_batches:
            self._committing_batches.pop().release()
        self._save_checkpoint()
