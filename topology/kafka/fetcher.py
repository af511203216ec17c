"""Reads partitions on a thread, and delivers their messages to the event loop in batches."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from topology.kafka.clients import ClientFactory

_MAX_POLL_RECORDS = 5000
_MIN_FAIR_SHARE_BYTES = 64 << 10
_MESSAGE_OVERHEAD_BYTES = 400  # bytes of memory that a message takes beyond its value
_BACKPRESSURE_WAIT_SECONDS = 0.15  # how long a full subscription may block the others before it is paused
_MAX_BACKPRESSURE_WAIT_SECONDS = 0.6  # applies instead if, at its release rate, it will have capacity by then
_IDLE_AFTER_SECONDS = 5.0  # without a message for this long, polls use a longer timeout


@dataclass(eq=False)
class Subscription:
    """One partition, read from `next_offset`. Fetching stops while its unreleased bytes exceed the limit."""

    topic: str
    partition: int
    next_offset: int
    on_batch: Callable[[FetchedBatch], None]
    is_stalled: bool = False  # its consumer is blocked, so the fetcher pauses it without waiting
    is_closed: bool = False
    delivered_bytes: int = 0  # only the fetcher's thread writes it
    released_bytes: int = 0  # only the event loop writes it
    on_release: Callable[[Subscription], None] = lambda _: None

    @property
    def partition_id(self) -> tuple[str, int]:
        return self.topic, self.partition

    def release(self, size_bytes: int) -> None:
        self.released_bytes += size_bytes
        self.on_release(self)

    def close(self) -> None:
        self.is_closed = True
        self.on_release(self)


@dataclass(slots=True)
class FetchedBatch:
    subscription: Subscription
    messages: list[Message] = field(default_factory=list)
    next_offset: int = 0  # the offset after these messages, and after any markers and gaps that follow them
    is_at_end: bool = False
    is_out_of_range: bool = False
    size_bytes: int = 0

    def release(self) -> None:
        self.subscription.release(self.size_bytes)


class PartitionFetcher:
    """Pauses a partition by unassigning it, so that a pause cannot outlive its subscription."""

    def __init__(
        self,
        clients: ClientFactory,
        consumer: Consumer,
        max_total_bytes: int,
        max_subscription_bytes: int,
        on_error: Callable[[BaseException], None],
    ) -> None:
        """The limits apply to unreleased bytes. Above `max_total_bytes`, each subscription gets an equal share."""
        self._clients, self._consumer, self._on_error = clients, consumer, on_error
        self._max_total_bytes, self._max_subscription_bytes = max_total_bytes, max_subscription_bytes
        self._fair_share_bytes = max_subscription_bytes
        self._buffered_bytes = 0  # unreleased, over all subscriptions
        self._loop = asyncio.get_running_loop()
        self._changed_subscriptions: deque[Subscription] = deque()
        self._assigned: dict[tuple[str, int], Subscription] = {}
        self._paused: set[Subscription] = set()
        self._topics: set[str] = set()
        self._awaited: Subscription | None = None
        self._capacity_available = threading.Event()
        self._last_message_at = time.monotonic()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run_fetch_loop, name="dlq-fetcher", daemon=True)
        self._thread.start()

    def add_subscription(self, subscription: Subscription) -> None:
        subscription.on_release = self._on_release
        self._changed_subscriptions.append(subscription)
        self._capacity_available.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._capacity_available.set()
        self._thread.join(2)

    def _on_release(self, subscription: Subscription) -> None:
        if subscription.is_closed:
            self._changed_subscriptions.append(subscription)
        if subscription is self._awaited and not self._is_full(subscription):
            self._capacity_available.set()

    def _is_full(self, subscription: Subscription, fraction: float = 1.0) -> bool:
        limit_bytes = (
            self._max_subscription_bytes
            if self._buffered_bytes < self._max_total_bytes and not subscription.is_stalled
            else self._fair_share_bytes
        )
        return (
            not subscription.is_closed
            and subscription.delivered_bytes - subscription.released_bytes > limit_bytes * fraction
        )

    def _update_buffered_bytes(self) -> None:
        self._buffered_bytes = sum(
            subscription.delivered_bytes - subscription.released_bytes
            for subscription in (*self._assigned.values(), *self._paused)
        )

    def _run_fetch_loop(self) -> None:
        try:
            while not self._is_stopping:
                self._update_assignment()
                if batches := list(self._split_into_batches(self._poll_messages())):
                    self._loop.call_soon_threadsafe(_deliver_batches, batches)
                    self._apply_backpressure({batch.subscription for batch in batches})
            self._consumer.close()
        except Exception as error:
            if not self._is_stopping:
                self._loop.call_soon_threadsafe(partial(self._on_error, error))

    def _poll_messages(self) -> list[Message]:
        """The poll returns at the first message, so its timeout delays only the next assignment change."""
        if self._paused:
            timeout_seconds = 0.05 if all(subscription.is_stalled for subscription in self._paused) else 0.005
        else:
            timeout_seconds = 0.05 if time.monotonic() - self._last_message_at < _IDLE_AFTER_SECONDS else 0.2
        if (first := self._consumer.poll(timeout_seconds)) is None:  # consume() would wait for a whole batch
            return []
        self._last_message_at = time.monotonic()
        return [first, *self._consumer.consume(_MAX_POLL_RECORDS, 0)]

    def _update_assignment(self) -> None:
        if self._paused:
            self._update_buffered_bytes()
        to_assign = [subscription for subscription in self._paused if not self._is_full(subscription, 0.75)]
        self._paused.difference_update(to_assign)
        changes = [self._changed_subscriptions.popleft() for _ in range(len(self._changed_subscriptions))]
        self._unassign(closed := [subscription for subscription in changes if subscription.is_closed])
        self._paused.difference_update(closed)
        if latest := {
            subscription.partition_id: subscription
            for subscription in (*to_assign, *changes)
            if not subscription.is_closed
        }:
            self._unassign([self._assigned[partition_id] for partition_id in latest if partition_id in self._assigned])
            self._assigned |= latest
            to_assign = list(latest.values())
            self._consumer.incremental_assign(
                [
                    TopicPartition(subscription.topic, subscription.partition, subscription.next_offset)
                    for subscription in to_assign
                ]
            )
            for topic in {subscription.topic for subscription in to_assign} - self._topics:
                self._topics.add(topic)
                with suppress(KafkaException):  # an optimization: librdkafka would look up leaders 1 s later
                    self._consumer.list_topics(topic, 0.1)
            subscription_count = len(self._assigned) + len(self._paused)
            self._fair_share_bytes = min(
                self._max_subscription_bytes, max(self._max_total_bytes // subscription_count, _MIN_FAIR_SHARE_BYTES)
            )

    def _unassign(self, subscriptions: list[Subscription]) -> None:
        """Uses one call, since the cost of incremental_unassign is linear in the size of the whole assignment."""
        if partition_ids := {
            subscription.partition_id
            for subscription in subscriptions
            if self._assigned.get(subscription.partition_id) is subscription
        }:
            for partition_id in partition_ids:
                del self._assigned[partition_id]
            self._consumer.incremental_unassign([TopicPartition(*partition_id) for partition_id in partition_ids])

    def _apply_backpressure(self, subscriptions: set[Subscription]) -> None:
        """Wait for full subscriptions to drain, and pause the slow ones. A pause discards librdkafka's prefetch."""
        started_at = time.monotonic()
        initial_released_bytes = {subscription: subscription.released_bytes for subscription in subscriptions}
        self._update_buffered_bytes()
        initial_total_bytes, full_subscriptions = self._buffered_bytes, []
        for subscription, initial_released in initial_released_bytes.items():
            self._awaited = subscription
            while self._is_full(subscription) and not subscription.is_stalled:
                waited_seconds, buffered_bytes = (
                    time.monotonic() - started_at,
                    subscription.delivered_bytes - subscription.released_bytes,
                )
                # Linear extrapolation of the bytes released so far, up to the maximum wait.
                projection_factor = max(0, _MAX_BACKPRESSURE_WAIT_SECONDS - waited_seconds) / max(
                    waited_seconds, _BACKPRESSURE_WAIT_SECONDS
                )
                projected_bytes = buffered_bytes - (subscription.released_bytes - initial_released) * projection_factor
                projected_total_bytes = (
                    self._buffered_bytes - (initial_total_bytes - self._buffered_bytes) * projection_factor
                )
                limit_bytes = (
                    self._max_subscription_bytes
                    if projected_total_bytes < self._max_total_bytes
                    else self._fair_share_bytes
                )
                if waited_seconds > _BACKPRESSURE_WAIT_SECONDS and projected_bytes >= limit_bytes:
                    break
                self._capacity_available.wait(0.03)
                self._capacity_available.clear()
                self._update_buffered_bytes()
            if self._is_full(subscription):
                full_subscriptions.append(subscription)
        self._unassign(full_subscriptions)
        self._paused.update(full_subscriptions)
        self._awaited = None

    def _split_into_batches(self, messages: list[Message]) -> Iterator[FetchedBatch]:
        # A fetch returns long runs of one partition, which groupby splits with no Python code per message.
        by_topic: Any = groupby(messages, Message.topic) if len(self._topics) > 1 else [(None, messages)]
        for topic, topic_messages in by_topic:
            for partition, group in groupby(topic_messages, Message.partition):
                partition_messages = list(group)
                partition_id: Any = topic or partition_messages[0].topic() or "", partition
                subscription = self._assigned.get(partition_id)
                batch = self._build_batch(subscription, partition_messages)
                if batch and not batch.subscription.is_closed:
                    yield batch

    def _build_batch(self, subscription: Subscription | None, partition_messages: list[Message]) -> FetchedBatch | None:
        events = list(filter(Message.error, partition_messages))
        for event in events:
            if (error := event.error()) and error.code() not in (
                KafkaError._PARTITION_EOF,
                KafkaError._AUTO_OFFSET_RESET,
            ):
                self._clients.log_throttled_warning(
                    f"Cannot fetch from {event.topic() or 'Kafka'}: {self._clients.format_error(error)}"
                )
        if subscription is None:
            return None
        batch = FetchedBatch(subscription, partition_messages, subscription.next_offset)
        if events:
            batch.messages = (
                partition_messages[:-1]
                if events == partition_messages[-1:]
                else [message for message in partition_messages if not message.error()]
            )
        if batch.messages:
            batch.next_offset = (batch.messages[-1].offset() or 0) + 1
            batch.size_bytes = sum(map(len, batch.messages)) + _MESSAGE_OVERHEAD_BYTES * len(batch.messages)
        for event in events:
            code = (error := event.error()) and error.code()
            if code == KafkaError._PARTITION_EOF:
                batch.next_offset, batch.is_at_end = (
                    max(batch.next_offset, event.offset() or 0),
                    event is partition_messages[-1],
                )
            batch.is_out_of_range |= code == KafkaError._AUTO_OFFSET_RESET
        subscription.next_offset = batch.next_offset
        subscription.delivered_bytes += batch.size_bytes
        return batch


def _deliver_batches(batches: list[FetchedBatch]) -> None:
    for batch in batches:
        batch.subscription.on_batch(batch)
