"""Runs Kafka transactions one at a time. Every method blocks, and all run on the same thread."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition
from tenacity import Retrying, retry_if_result, wait_fixed

from topology.errors import UserError
from topology.kafka.admin import AUTHORIZATION_ERRORS, get_error_code, get_max_batch_bytes
from topology.kafka.clients import MAX_MESSAGE_BYTES, ClientFactory, dispose_client
from topology.kafka.compression import CompressionMode, CompressionSelector
from topology.kafka.record_collector import CommitBatch, PendingWrite, estimate_wire_bytes
from topology.utils.injection import reach_injection_point

_TRANSACTION_TIMEOUT_SECONDS = 10.0
_MAX_BATCH_BYTES = 512 << 10
_SIZE_REJECTION_ERRORS = frozenset({KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE})
_REJECTION_ERRORS = frozenset(
    {
        KafkaError.INVALID_RECORD,
        KafkaError.INVALID_TIMESTAMP,
        KafkaError.POLICY_VIOLATION,
        KafkaError.TOPIC_AUTHORIZATION_FAILED,
        KafkaError.TOPIC_EXCEPTION,
        KafkaError.UNKNOWN_TOPIC_OR_PART,
        KafkaError._UNKNOWN_PARTITION,
        KafkaError._UNKNOWN_TOPIC,
    }
)
_REBALANCE_ERRORS = frozenset(
    {
        KafkaError.ILLEGAL_GENERATION,
        KafkaError.REBALANCE_IN_PROGRESS,
        KafkaError.STALE_MEMBER_EPOCH,
        KafkaError.UNKNOWN_MEMBER_ID,
    }
)

type Rejection = tuple[CommitBatch, PendingWrite, str]  # the rejected write, its batch and the error message
type GroupCommit = tuple[Any, list[CommitBatch]]  # consumer group metadata, and the batches whose offsets it commits


class TransactionAbortedError(Exception):
    """The transaction published nothing, so the same batches may be sent again."""

    def __init__(self, message: str, rejections: list[Rejection], is_rebalance: bool) -> None:
        super().__init__(message)
        self.rejections = rejections
        self.is_rebalance = is_rebalance


class CommitOutcomeUnknownError(Exception):
    """The transaction may or may not have committed, so its tasks must be restored from Kafka."""


class TransactionalProducer:
    def __init__(self, clients: ClientFactory, transactional_id: str) -> None:
        self._clients, self._transactional_id = clients, transactional_id
        self._producer: Producer | None = None
        self._compression = CompressionSelector(clients.config.kafka)
        self._compression_properties: dict[str, Any] = {}  # of the current producer
        self._batch_size_bytes = self._target_batch_size_bytes = _MAX_BATCH_BYTES
        self._rejections: list[Rejection] = []
        self._size_rejections: list[Rejection] = []  # every reported write of a batch that was too large
        self._reports_every_write = False  # whether every write gets a delivery callback
        self.is_stopping = False

    def limit_batch_size(self, max_message_bytes: int) -> None:
        """Keep producer batches under `max_message_bytes`, since the broker rejects every record of a larger one."""
        self._target_batch_size_bytes = min(self._target_batch_size_bytes, get_max_batch_bytes(max_message_bytes))

    def ensure_producer(self) -> Producer:
        """Return the producer, re-created if its settings changed. A new one ends its id's open transaction."""
        settings = self._target_batch_size_bytes, self._compression.get_properties()
        if self._producer is None or settings != (self._batch_size_bytes, self._compression_properties):
            self._discard_producer()
            self._batch_size_bytes, self._compression_properties = settings
            producer = self._clients.create_producer(
                # The broker returns a retriable error until the previous transaction completes: back off briefly.
                {"retry.backoff.ms": 5, "linger.ms": 20, "queue.buffering.max.messages": 1_000_000}
                | self._compression_properties,
                transactional_id=self._transactional_id,
                transaction_timeout_ms=int(_TRANSACTION_TIMEOUT_SECONDS * 1000),
                batch_size=min(
                    self._batch_size_bytes, int(self._clients.config.kafka.get("batch.size", _MAX_BATCH_BYTES))
                ),
                message_max_bytes=MAX_MESSAGE_BYTES,
                allow_auto_create_topics=False,
            )
            try:
                self._retry_until_deadline(producer, producer.init_transactions)
            except KafkaException as error:
                dispose_client(producer)
                if get_error_code(error) in AUTHORIZATION_ERRORS:
                    prefix = self._clients.config.transaction_prefix
                    raise UserError(
                        f"Not allowed to use transactional ids that start with {prefix}. See `dlq plan`."
                    ) from None
                raise
            self._producer = producer
        return self._producer

    def run_transaction(self, group_commits: list[GroupCommit]) -> None:
        """Publish the batches and their offsets atomically.

        Raises TransactionAbortedError or CommitOutcomeUnknownError.
        """
        self._rejections, self._size_rejections = [], []
        batches = [batch for _, group_batches in group_commits for batch in group_batches]
        mode = self._get_required_mode(batches)
        self._compression.select_mode(mode, sum(batch.size_bytes for batch in batches))
        self._reports_every_write |= mode is CompressionMode.DEFAULT_GZIP  # the broker may reject its size
        try:
            # 1. Flush the records, then send the offsets, where the broker fences a former group member. An abort with
            #    records still queued would leave a gap in the sequence numbers, and fail the next transaction too.
            producer = self.ensure_producer()
            producer.begin_transaction()
            self._produce_batches(producer, batches)
            reach_injection_point("records_produced")
            check_deadline = self._create_deadline_check()
            while producer.flush(0.5):
                check_deadline()
                if self._reports_every_write and (rejections := self._rejections or self._size_rejections):
                    # Records behind a rejected batch would stay queued until the transaction times out.
                    raise KafkaException(KafkaError(KafkaError._STATE, rejections[0][2]))
            self._send_offsets(producer, group_commits)
            reach_injection_point("offsets_sent")
        except KafkaException as error:
            raise self._abort_transaction(error) from None
        # 2. All records are delivered, so a commit error that does not require an abort has an unknown outcome.
        reach_injection_point("before_commit")
        self._commit_transaction(producer)
        self._reports_every_write = False
        self._compression.count_commit()

    def _get_required_mode(self, batches: list[CommitBatch]) -> CompressionMode:
        mode = CompressionMode.ZSTD
        for batch in batches:
            gzip_writes = (
                writes for topic, writes in batch.internal_writes.items() if topic not in self._clients.zstd_topics
            )
            for writes in filter(None, (batch.output_writes, *gzip_writes)):
                if max(map(len, filter(None, map(itemgetter(1), writes))), default=0) > self._target_batch_size_bytes:
                    return CompressionMode.DEFAULT_GZIP
                mode = CompressionMode.FAST_GZIP
        return mode

    def _produce_batches(self, producer: Producer, batches: list[CommitBatch]) -> None:
        for batch in batches:
            for topic, writes in batch.internal_writes.items():
                on_last_delivery = (
                    partial(self._on_delivery, batch, writes[-1], True) if topic in batch.tracked_topics else None
                )
                self._produce_writes(producer, batch, writes, on_last_delivery)
            self._produce_writes(producer, batch, batch.output_writes, None)

    def _produce_writes(
        self, producer: Producer, batch: CommitBatch, writes: list[PendingWrite], on_last_delivery: Any
    ) -> None:
        # A delivery callback on every record halves throughput, so they are set only when a rejection is likely.
        last_write, reports_every_write, produce = (
            writes[-1] if on_last_delivery else None,
            self._reports_every_write,
            producer.produce,
        )
        for write in writes:
            topic, value, key, partition, headers, _ = write
            callback = (
                on_last_delivery
                if write is last_write
                else partial(self._on_delivery, batch, write, False)
                if reports_every_write
                else None
            )
            check_deadline = None
            while True:
                try:
                    produce(topic, value, key, partition, callback, None, 0, headers)  # type: ignore[arg-type]
                    break
                except BufferError:
                    (check_deadline := check_deadline or self._create_deadline_check())()
                    producer.poll(0.05)
                except KafkaException as error:
                    self._on_delivery(batch, write, False, error.args[0], None)
                    raise

    def _on_delivery(
        self, batch: CommitBatch, write: PendingWrite, is_last: bool, error: KafkaError | None, message: Message | None
    ) -> None:
        if error is not None:
            if error.code() in _REJECTION_ERRORS:
                self._rejections.append((batch, write, self._clients.format_error(error)))
            elif error.code() in _SIZE_REJECTION_ERRORS:
                self._size_rejections.append((batch, write, self._clients.format_error(error)))
        elif is_last and message is not None:
            batch.end_offsets[write[0]] = (message.offset() or 0) + 1

    def _send_offsets(self, producer: Producer, group_commits: list[GroupCommit]) -> None:
        """Uses a daemon thread that can be abandoned: after a broker restart, the librdkafka call may never return."""
        future: Future[None] = Future()

        def send_group_offsets() -> None:
            try:
                for metadata, batches in group_commits:
                    offsets = [TopicPartition(*batch.group_offset) for batch in batches]
                    producer.send_offsets_to_transaction(offsets, metadata, _TRANSACTION_TIMEOUT_SECONDS)
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=send_group_offsets, name="dlq-offsets", daemon=True).start()
        check_deadline = self._create_deadline_check()
        while not wait([future], 0.5).done:
            check_deadline()
        future.result()

    def _commit_transaction(self, producer: Producer) -> None:
        started_at = time.monotonic()
        try:
            self._retry_until_deadline(producer, producer.commit_transaction)
        except KafkaException as error:
            if error.args[0].txn_requires_abort() and time.monotonic() - started_at < 1:
                raise self._abort_transaction(error) from None
            self._discard_producer()
            raise CommitOutcomeUnknownError(self._clients.format_error(error)) from None

    def _abort_transaction(self, error: KafkaException) -> TransactionAbortedError:
        is_rebalance = get_error_code(error) in _REBALANCE_ERRORS
        if producer := self._producer:
            try:
                producer.flush(1)  # serves the delivery reports that identify a rejected record
                producer.abort_transaction(_TRANSACTION_TIMEOUT_SECONDS)
            except KafkaException:
                self._discard_producer()
        self._attribute_size_rejections()
        self._reports_every_write = not is_rebalance
        if self._rejections:  # librdkafka caches a topic's error even after its cause is corrected
            self._discard_producer()
        return TransactionAbortedError(self._clients.format_error(error), self._rejections, is_rebalance)

    def _attribute_size_rejections(self) -> None:
        """Reject a write that was alone in its producer batch. If a batch may have had several, halve batch.size."""
        write_counts = Counter(write[0] for _, write, _ in self._size_rejections)
        batched_bytes: Counter[str] = Counter()
        for rejection in self._size_rejections:
            topic, value, key, _, headers, record_id = rejection[1]
            size_bytes = estimate_wire_bytes(key, value, headers or [])
            if size_bytes > self._batch_size_bytes or (self._reports_every_write and write_counts[topic] == 1):
                self._rejections.append(rejection)
                if record_id is None:  # an internal write has no attempt to fail, so the task must encode it smaller
                    self._clients.rejected_sizes[topic] = min(
                        size_bytes, self._clients.rejected_sizes.get(topic, size_bytes)
                    )
            elif self._reports_every_write:  # otherwise most writes had no delivery report; the retry adds them
                batched_bytes[topic] += size_bytes
        for size_bytes in batched_bytes.values():
            self._target_batch_size_bytes = min(
                self._target_batch_size_bytes, max(1, min(size_bytes, self._batch_size_bytes) // 2)
            )

    def _retry_until_deadline(self, producer: Producer, operation: Callable[[float], None]) -> None:
        """Call a resumable librdkafka `operation` with a timeout of 1 s, and again after each retriable error."""

        def try_operation() -> KafkaError | None:
            # tenacity keeps a raised exception in a reference cycle, which would keep a discarded producer running.
            try:
                producer.poll(0)
                operation(1.0)
            except KafkaException as exception:
                error: KafkaError = exception.args[0]
                return error
            return None

        check_deadline = self._create_deadline_check()
        retrying = Retrying(
            retry=retry_if_result(lambda error: error is not None and error.retriable()),
            wait=wait_fixed(0.01),
            before_sleep=lambda _: check_deadline(),
        )
        if (error := retrying(try_operation)) is not None:
            raise KafkaException(error)

    def _create_deadline_check(self) -> Callable[[], None]:
        """Return a check for wait loops. It discards the producer, which can hang after a broker failure."""
        deadline = time.monotonic() + 1.2 * _TRANSACTION_TIMEOUT_SECONDS

        def check_deadline() -> None:
            if self.is_stopping or time.monotonic() > deadline:
                self._discard_producer()
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "timed out waiting for a response from Kafka"))

        return check_deadline

    def get_clients(self) -> list[Producer]:
        """The current producer, if there is one."""
        return [] if self._producer is None else [self._producer]

    def _discard_producer(self) -> None:
        if self._producer is not None:
            with suppress(KafkaException):
                self._producer.purge(blocking=False)
                self._producer.poll(0)
            dispose_client(self._producer)
        self._producer = None
