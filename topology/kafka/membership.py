"""Membership of a consumer group. It only receives the assignment: fetchers read the partitions."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Protocol

from confluent_kafka import OFFSET_END, Consumer, KafkaError, Message, TopicPartition

from topology.errors import UserError
from topology.kafka.admin import PartitionId
from topology.kafka.clients import ClientFactory

_FAST_POLL_SECONDS = 5.0  # after one step of a rebalance, the next is polled for more often for this long

type _Callback = Callable[[list[PartitionId]], Coroutine[Any, Any, None]]


class RebalanceListener(Protocol):
    async def on_partitions_assigned(self, partition_ids: list[PartitionId]) -> None: ...

    async def on_partitions_revoked(self, partition_ids: list[PartitionId]) -> None:
        """The group waits for this call, and until it returns the partitions' offsets can still be committed."""

    async def on_partitions_lost(self, partition_ids: list[PartitionId]) -> None: ...


class GroupMembership:
    """The consumer is used only on its own thread. The listener is called on the event loop."""

    def __init__(self, clients: ClientFactory, group: str, on_error: Callable[[BaseException], None]) -> None:
        self._clients, self._group, self._on_error = clients, group, on_error
        self._consumer = clients.create_group_consumer(group)
        self._loop = asyncio.get_running_loop()
        self._metadata_requests: queue.SimpleQueue[concurrent.futures.Future[Any] | None] = queue.SimpleQueue()
        self._metadata: Any = None
        self._rebalanced_at = monotonic()
        self._is_leaving = False
        self._left: concurrent.futures.Future[None] = concurrent.futures.Future()

    def join(self, topics: list[str], listener: RebalanceListener) -> None:
        threading.Thread(target=self._poll_group, args=(topics, listener), name="dlq-group", daemon=True).start()

    async def get_metadata(self) -> Any:
        """The group metadata with which the broker fences a transaction, or None while this worker is no member.

        A stale copy is safe, since the broker refuses it. Check that a partition is still assigned after this returns.
        """
        if self._metadata is None and not self._left.done():
            self._metadata_requests.put(request := concurrent.futures.Future[Any]())
            return await asyncio.wrap_future(request)
        return self._metadata

    def invalidate_metadata(self) -> None:
        self._metadata = None

    async def leave(self) -> None:
        self._is_leaving = True
        self._metadata_requests.put(None)
        await asyncio.shield(asyncio.wrap_future(self._left))

    def _poll_group(self, topics: list[str], listener: RebalanceListener) -> None:
        def on_assign(consumer: Consumer, partitions: list[TopicPartition]) -> None:
            consumer.incremental_assign([TopicPartition(tp.topic, tp.partition, OFFSET_END) for tp in partitions])
            consumer.pause(partitions)
            self._call_listener(listener.on_partitions_assigned, partitions, can_commit=False)

        def on_revoke(_: Consumer, partitions: list[TopicPartition]) -> None:
            self._call_listener(listener.on_partitions_revoked, partitions, can_commit=True)

        def on_lost(_: Consumer, partitions: list[TopicPartition]) -> None:
            self._call_listener(listener.on_partitions_lost, partitions, can_commit=False)

        try:
            self._consumer.subscribe(topics, on_assign, on_revoke, on_lost)
            while not self._is_leaving:
                self._check_event(self._consumer.poll(0))
                is_rebalancing = monotonic() - self._rebalanced_at < _FAST_POLL_SECONDS
                self._serve_metadata_request(0.05 if is_rebalancing else 0.3)
            self._consumer.close()
        except Exception as error:
            if not self._is_leaving:
                self._loop.call_soon_threadsafe(partial(self._on_error, error))
        finally:
            self._left.set_result(None)

    def _check_event(self, event: Message | None) -> None:
        if event is not None and (error := event.error()):
            message = f"The group {self._group} fails: {self._clients.format_error(error)}"
            if error.fatal() or error.code() in (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError._FATAL):
                raise UserError(f"{message}. Run `dlq check`.")
            self._clients.log_throttled_warning(message)

    def _serve_metadata_request(self, timeout_seconds: float) -> None:
        with suppress(queue.Empty):
            request = self._metadata_requests.get(timeout=timeout_seconds)
            if request and request.set_running_or_notify_cancel():
                metadata = self._consumer.consumer_group_metadata()
                # The broker accepts offsets from a client with no member id without fencing it at all.
                self._metadata = metadata if self._consumer.memberid() else None
                request.set_result(self._metadata)

    def _call_listener(self, callback: _Callback, partitions: list[TopicPartition], *, can_commit: bool) -> None:
        """Blocks until `callback` has returned. With `can_commit`, metadata requests are served meanwhile."""
        self._metadata = None
        call = asyncio.run_coroutine_threadsafe(callback([(tp.topic, tp.partition) for tp in partitions]), self._loop)
        call.add_done_callback(lambda _: self._metadata_requests.put(None))
        while can_commit and not call.done():
            self._serve_metadata_request(0.1)
        call.result()
        self._metadata, self._rebalanced_at = None, monotonic()
