"""`Broker` on real Kafka. It runs the blocking clients of `topology.kafka` on threads."""

import asyncio
import atexit
from collections.abc import Callable, Collection, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

from cachetools import LRUCache
from confluent_kafka import KafkaError, KafkaException
from tenacity import AsyncRetrying, RetryCallState, retry_if_result, wait_fixed

from topology.config.app_config import Config
from topology.coordinator.redrive_target import SourceInfo
from topology.errors import UserError
from topology.kafka.admin import ClusterAdmin, GroupInfo, PartitionId, TopicInfo, get_error_code
from topology.kafka.clients import ClientFactory, destroy_clients
from topology.kafka.connection import connect_to_cluster
from topology.kafka.fetcher import FetchedBatch, PartitionFetcher, Subscription
from topology.kafka.membership import GroupMembership, RebalanceListener
from topology.kafka.producer import GroupCommit, TransactionAbortedError, TransactionalProducer
from topology.kafka.send_validator import OutputValidator
from topology.kafka.topics import ensure_topics, format_missing_source
from topology.record import Send

_FIRST_TRANSACTION_TIMEOUT_SECONDS, _LEAVE_TIMEOUT_SECONDS = 60, 2
_RETRY_INTERVAL_SECONDS, _SILENT_RETRY_SECONDS = 0.2, 15
_MAX_REJECTIONS = 10_000  # an evicted one is recorded again when Kafka next refuses its record
_HANGING_TRANSACTION_HINT = (
    ". If this lasts, a broker has left a transaction hanging: run `kafka-transactions.sh find-hanging`."
)
_SOURCE_FETCH_PROPERTIES = {
    "queued.max.messages.kbytes": 16_384,
    "queued.min.messages": 40_000,
    "fetch.max.bytes": 8 << 20,
    "fetch.wait.max.ms": 250,
}
# Envelopes compress well, so a small fetch is already many records.
_ENVELOPE_FETCH_PROPERTIES = {
    "queued.max.messages.kbytes": 8192,
    "fetch.max.bytes": 1 << 20,
    "max.partition.fetch.bytes": 128 << 10,
}


class KafkaBroker:
    def __init__(
        self,
        admin: ClusterAdmin,
        producer: TransactionalProducer,
        producer_thread: ThreadPoolExecutor,
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`on_error` is called on the event loop if a client's thread fails."""
        self._admin, self._clients, self._on_error = admin, admin.clients, on_error
        self._producer, self._producer_thread = producer, producer_thread
        self._output_validator = OutputValidator(admin, producer.limit_batch_size)
        self.rejections: MutableMapping[str, str] = LRUCache(_MAX_REJECTIONS)
        self._memberships: dict[str, GroupMembership] = {}
        self._fetchers: list[PartitionFetcher] = []
        self._topic_checks: dict[str, asyncio.Task[dict[str, TopicInfo] | None]] = {}  # by source

    @classmethod
    async def open(cls, config: Config, directory_id: str, on_error: Callable[[BaseException], None]) -> Self:
        """Connects, creates the missing topics and fences the worker's previous producer. Raises UserError."""
        clients, thread = ClientFactory(config), ThreadPoolExecutor(1, "dlq-commit")
        producer = TransactionalProducer(clients, config.transaction_prefix + directory_id)
        try:
            admin = await asyncio.to_thread(connect_to_cluster, clients)
            await asyncio.to_thread(lambda: ensure_topics(admin, config.topics, log_warnings=True))
            async with asyncio.timeout(_FIRST_TRANSACTION_TIMEOUT_SECONDS):
                await asyncio.get_running_loop().run_in_executor(thread, producer.ensure_producer)
        except (KafkaException, TimeoutError) as error:
            reason = clients.format_error(error) if isinstance(error, KafkaException) else "it starts no transactions"
            raise UserError(f"Kafka at {clients.bootstrap} is not ready: {reason}. Run `dlq check`.") from None
        if config.oauth_callback:  # the consumers are closed by their own threads
            atexit.register(lambda: destroy_clients([admin.admin, *producer.get_clients()]))
        return cls(admin, producer, thread, on_error)

    async def close(self) -> None:
        self._producer.is_stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_TIMEOUT_SECONDS):
                await asyncio.gather(*(membership.leave() for membership in self._memberships.values()))
        await asyncio.gather(*(asyncio.to_thread(fetcher.stop) for fetcher in self._fetchers))

    def log_throttled_warning(self, message: str) -> None:
        self._clients.log_throttled_warning(message)

    # Groups and transactions

    def join_group(self, group: str, topics: list[str], listener: RebalanceListener) -> None:
        self._memberships[group] = GroupMembership(self._clients, group, self._on_error)
        self._memberships[group].join(topics, listener)

    async def get_group_metadata(self, group: str) -> Any:
        return await self._memberships[group].get_metadata()

    async def run_transaction(self, group_commits: list[GroupCommit]) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(
                self._producer_thread, self._producer.run_transaction, group_commits
            )
        except TransactionAbortedError as error:
            self._record_abort(error)
            raise
        self._clients.mark_reachable()

    def _record_abort(self, error: TransactionAbortedError) -> None:
        for membership in self._memberships.values():
            membership.invalidate_metadata()
        for _, (topic, *_, record_id), reason in error.rejections:
            self._clients.log_throttled_warning(f"Kafka refuses a record for {topic}: {reason}")
            self._output_validator.invalidate_metadata(topic)
            if record_id is not None:
                self.rejections[record_id] = f"Kafka refuses the record for {topic}: {reason}"
        if not error.is_rebalance:
            self._clients.log_throttled_warning(f"A transaction was aborted, and is tried again: {error}")

    async def load_topic_metadata(self, topics: set[str]) -> None:
        if uncached_topics := self._output_validator.list_uncached_topics(topics):
            await self._call_with_retry(lambda: self._output_validator.load_topic_metadata(uncached_topics))

    def get_rejection_reason(self, send: Send) -> str | None:
        return self._output_validator.get_rejection_reason(send)

    # Fetching. Each fetcher is created for its first subscription.

    def subscribe(
        self,
        topic: str,
        partition: int,
        offset: int,
        on_batch: Callable[[FetchedBatch], None],
        *,
        is_scan: bool = False,
    ) -> Subscription:
        is_source = topic in self._clients.config.topics
        fetcher = self._scan_fetcher if is_scan else self._source_fetcher if is_source else self._internal_fetcher
        fetcher.add_subscription(subscription := Subscription(topic, partition, offset, on_batch))
        return subscription

    @cached_property
    def _source_fetcher(self) -> PartitionFetcher:
        consumer = self._clients.create_consumer(_SOURCE_FETCH_PROPERTIES, auto_offset_reset="error")
        self._fetchers.append(PartitionFetcher(self._clients, consumer, 40 << 20, 7 << 20, self._on_error))
        return self._fetchers[-1]

    @cached_property
    def _internal_fetcher(self) -> PartitionFetcher:
        return self._create_envelope_fetcher()

    @cached_property
    def _scan_fetcher(self) -> PartitionFetcher:
        return self._create_envelope_fetcher()

    def _create_envelope_fetcher(self) -> PartitionFetcher:
        consumer = self._clients.create_consumer(_ENVELOPE_FETCH_PROPERTIES)
        self._fetchers.append(PartitionFetcher(self._clients, consumer, 16 << 20, 2 << 20, self._on_error))
        return self._fetchers[-1]

    # Topics, offsets and other groups

    async def ensure_task_topics(self, source: str, partition: int) -> dict[str, TopicInfo]:
        while True:
            if source not in self._topic_checks or self._topic_checks[source].done():
                self._topic_checks[source] = asyncio.create_task(self._check_topics(source))
            topics = await asyncio.shield(self._topic_checks[source])  # tasks that start together share one check
            if topics and partition < topics[source].partition_count:
                return topics
            await asyncio.sleep(1)

    async def _check_topics(self, source: str) -> dict[str, TopicInfo] | None:
        try:
            topics = await self._call_with_retry(lambda: ensure_topics(self._admin, [source]))
        except UserError as error:  # the other sources continue, and this one does once that is corrected
            self._clients.log_throttled_warning(str(error))
            return None
        self._producer.limit_batch_size(min(topic.max_message_bytes for topic in topics.values()))
        return topics

    async def describe_topics(self, names: Collection[str], *, include_settings: bool = True) -> dict[str, TopicInfo]:
        return await self._call_with_retry(
            lambda: self._admin.describe_topics(names, include_settings=include_settings)
        )

    async def describe_group(self, group: str) -> GroupInfo:
        return await self._call_with_retry(lambda: self._admin.describe_group(group))

    async def get_committed_offsets(self, group: str, partition_ids: list[PartitionId]) -> dict[PartitionId, int]:
        return await self._call_with_retry(lambda: self._admin.get_committed_offsets(group, partition_ids))

    async def get_start_offsets(self, partition_ids: list[PartitionId]) -> dict[PartitionId, int]:
        return await self._call_with_retry(lambda: self._admin.get_start_offsets(partition_ids))

    async def get_end_offsets(
        self, partition_ids: list[PartitionId], *, stable: bool = False
    ) -> dict[PartitionId, int]:
        return await self._call_with_retry(lambda: self._admin.get_end_offsets(partition_ids, stable=stable))

    async def try_get_end_offsets(self, partition_ids: list[PartitionId]) -> dict[PartitionId, int] | None:
        try:
            return await asyncio.to_thread(lambda: self._admin.get_end_offsets(partition_ids, stable=True))
        except KafkaException, UserError:
            return None

    async def try_delete_records(self, offsets: dict[PartitionId, int]) -> bool:
        try:
            await asyncio.to_thread(self._admin.delete_records_before, offsets)
        except UserError as error:
            self._clients.log_throttled_warning(str(error))
        except KafkaException as error:
            self._clients.log_throttled_warning(f"Kafka does not answer: {self._clients.format_error(error)}")
        else:
            return True
        return False

    async def inspect_source(self, topic: str, *, includes_groups: bool) -> SourceInfo:
        if (source := (await self.describe_topics([topic])).get(topic)) is None:
            raise UserError(format_missing_source(topic))
        if not includes_groups:
            return SourceInfo(source.partition_count, source.is_compacted, source.is_writable)
        groups = await self._call_with_retry(lambda: self._admin.list_consuming_groups(topic, source.partition_count))
        other_groups = tuple(group for group in groups if group != self._clients.config.group_id)
        is_complete = await self._call_with_retry(lambda: self._admin.can_check_replay_safety(source))
        return SourceInfo(
            source.partition_count, source.is_compacted, source.is_writable, other_groups, not is_complete
        )

    async def _call_with_retry[T](self, request: Callable[[], T]) -> T:
        """Runs a blocking `request` on a thread until it does not raise KafkaException."""

        def attempt_request() -> T | KafkaException:
            try:
                return request()
            except KafkaException as error:
                return KafkaException(*error.args)  # its traceback would keep a discarded client alive

        def log_long_wait(state: RetryCallState) -> None:
            if state.outcome and (state.seconds_since_start or 0) > _SILENT_RETRY_SECONDS:
                error = state.outcome.result()
                hint = _HANGING_TRANSACTION_HINT if get_error_code(error) == KafkaError.UNSTABLE_OFFSET_COMMIT else ""
                self._clients.log_throttled_warning(f"Waiting for Kafka: {self._clients.format_error(error)}{hint}")

        is_failure = retry_if_result(lambda result: isinstance(result, KafkaException))
        retrying = AsyncRetrying(retry=is_failure, wait=wait_fixed(_RETRY_INTERVAL_SECONDS), before_sleep=log_long_wait)
        result: T = await retrying(partial(asyncio.to_thread, attempt_request))
        return result
