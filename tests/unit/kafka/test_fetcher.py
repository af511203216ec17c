"""PartitionFetcher on a fake consumer: batching, backpressure, EOF and error events, and shutdown."""

import asyncio
import queue
import time
from contextlib import asynccontextmanager
from functools import wraps

import pytest
from confluent_kafka import KafkaError, Message

from topology.config.app_config import parse_config
from topology.kafka.clients import ClientFactory
from topology.kafka.fetcher import PartitionFetcher, Subscription

OVERHEAD_BYTES = 400
LIMIT_BYTES = 200_000


class FakeConsumer:
    """Each list in `fetches` is the result of one poll() and the next consume(). An exception is raised."""

    def __init__(self):
        self.fetches, self.assignment, self.is_closed = queue.SimpleQueue(), {}, False
        self._remaining_messages = []

    def poll(self, timeout):
        try:
            fetch = self.fetches.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(fetch, Exception):
            raise fetch
        first_message, *self._remaining_messages = fetch
        return first_message

    def consume(self, _max_count, _timeout):
        return self._remaining_messages

    def incremental_assign(self, partitions):
        for partition in partitions:
            assert (partition.topic, partition.partition) not in self.assignment
            self.assignment[partition.topic, partition.partition] = partition.offset

    def incremental_unassign(self, partitions):
        for partition in partitions:
            del self.assignment[partition.topic, partition.partition]

    def list_topics(self, _topic, _timeout):
        return None

    def close(self):
        self.is_closed = True


def run_in_event_loop(test):
    @wraps(test)
    def run_test(**fixtures):
        asyncio.run(test(**fixtures))

    return run_test


async def wait_for_condition(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met within 10 s"
        await asyncio.sleep(0.002)


class FetcherDriver:
    def __init__(self, max_total_bytes):
        self.consumer, self.errors, self.batches = FakeConsumer(), [], []
        clients = ClientFactory(parse_config({"app": "app"}))
        self.fetcher = PartitionFetcher(clients, self.consumer, max_total_bytes, LIMIT_BYTES, self.errors.append)

    async def subscribe(self, topic="orders", partition=0, offset=0):
        subscription = Subscription(topic, partition, offset, self.batches.append)
        self.fetcher.add_subscription(subscription)
        await wait_for_condition(lambda: self.consumer.assignment.get((topic, partition)) == offset)
        return subscription

    async def fetch_batches(self, *messages):
        """Return the batches that one fetch of `messages` delivers."""
        self.batches.clear()
        self.consumer.fetches.put(messages)
        await wait_for_condition(lambda: self.batches)
        return list(self.batches)


@asynccontextmanager
async def start_fetcher(max_total_bytes=10 * LIMIT_BYTES):
    driver = FetcherDriver(max_total_bytes)
    try:
        yield driver
    finally:
        driver.fetcher.stop()
    assert driver.errors == []


def create_message(offset, partition=0, topic="orders", size_bytes=10):
    return Message(topic, partition, offset, None, bytes(size_bytes))


def create_event(code, offset):
    return Message("orders", 0, offset, error=KafkaError(code))


def get_offsets(batch):
    return [message.offset() for message in batch.messages]


@run_in_event_loop
async def test_fetch_is_split_into_one_batch_for_each_partition():
    async with start_fetcher() as driver:
        subscriptions = [await driver.subscribe(), await driver.subscribe(partition=1), await driver.subscribe("users")]
        messages = create_message(0), create_message(2), create_message(7, 1), create_message(4, topic="users")
        batches = await driver.fetch_batches(*messages)
        assert [batch.subscription for batch in batches] == subscriptions
        assert [(get_offsets(batch), batch.next_offset) for batch in batches] == [([0, 2], 3), ([7], 8), ([4], 5)]
        assert batches[0].size_bytes == 2 * (10 + OVERHEAD_BYTES)
        assert not any(batch.is_at_end or batch.is_out_of_range for batch in batches)


@run_in_event_loop
async def test_eof_event_advances_the_offset_past_transaction_markers():
    async with start_fetcher() as driver:
        await driver.subscribe()
        (batch,) = await driver.fetch_batches(create_message(0), create_event(KafkaError._PARTITION_EOF, 3))
        assert (get_offsets(batch), batch.next_offset, batch.is_at_end) == ([0], 3, True)


@run_in_event_loop
async def test_eof_event_followed_by_a_message_does_not_mark_the_end():
    async with start_fetcher() as driver:
        await driver.subscribe()
        (batch,) = await driver.fetch_batches(create_event(KafkaError._PARTITION_EOF, 3), create_message(3))
        assert (get_offsets(batch), batch.next_offset, batch.is_at_end) == ([3], 4, False)


@run_in_event_loop
async def test_offset_reset_event_marks_the_batch_out_of_range(caplog):
    async with start_fetcher() as driver:
        await driver.subscribe(offset=5)
        (batch,) = await driver.fetch_batches(create_event(KafkaError._AUTO_OFFSET_RESET, 9))
        assert (batch.messages, batch.next_offset, batch.is_out_of_range) == ([], 5, True)
        assert caplog.messages == []


@run_in_event_loop
async def test_error_event_is_logged_and_not_delivered(caplog):
    async with start_fetcher() as driver:
        await driver.subscribe()
        (batch,) = await driver.fetch_batches(create_event(KafkaError.TOPIC_AUTHORIZATION_FAILED, 0), create_message(0))
        assert (get_offsets(batch), batch.is_out_of_range) == ([0], False)
        assert caplog.messages == ["Cannot fetch from orders: Broker: Topic authorization failed"]


@pytest.mark.parametrize("is_stalled", [False, True])
@run_in_event_loop
async def test_full_subscription_is_paused_alone_and_resumes_at_its_next_offset(is_stalled):
    async with start_fetcher() as driver:
        subscription = await driver.subscribe()
        subscription.is_stalled = is_stalled
        await driver.subscribe(partition=1)
        (batch,) = await driver.fetch_batches(create_message(6, size_bytes=LIMIT_BYTES))
        await wait_for_condition(lambda: driver.consumer.assignment == {("orders", 1): 0})
        assert get_offsets((await driver.fetch_batches(create_message(0, 1)))[0]) == [0]
        assert ("orders", 0) not in driver.consumer.assignment

        batch.release()
        await wait_for_condition(lambda: driver.consumer.assignment.get(("orders", 0)) == 7)


@run_in_event_loop
async def test_full_subscription_that_is_released_promptly_is_not_paused(monkeypatch):
    monkeypatch.setattr("topology.kafka.fetcher._BACKPRESSURE_WAIT_SECONDS", 10)
    async with start_fetcher() as driver:
        await driver.subscribe()
        (batch,) = await driver.fetch_batches(create_message(0, size_bytes=LIMIT_BYTES))
        batch.release()
        await driver.fetch_batches(create_message(1))
        assert driver.consumer.assignment == {("orders", 0): 0}  # a resumed partition is assigned at offset 1


@run_in_event_loop
async def test_subscription_may_exceed_its_fair_share_until_the_total_limit_is_reached():
    async with start_fetcher(max_total_bytes=LIMIT_BYTES) as driver:
        await driver.subscribe()
        await driver.subscribe(partition=1)
        await driver.fetch_batches(create_message(0, size_bytes=LIMIT_BYTES * 6 // 10))
        await driver.fetch_batches(create_message(0, 1))
        assert len(driver.consumer.assignment) == 2

        await driver.fetch_batches(create_message(1, 1, size_bytes=LIMIT_BYTES * 6 // 10))
        await wait_for_condition(lambda: driver.consumer.assignment == {("orders", 0): 0})


@run_in_event_loop
async def test_closed_subscription_is_unassigned_and_receives_no_batch():
    async with start_fetcher() as driver:
        closed_subscription, open_subscription = await driver.subscribe(), await driver.subscribe(partition=1)
        closed_subscription.close()
        batches = await driver.fetch_batches(create_message(0), create_message(0, 1))
        assert [batch.subscription for batch in batches] == [open_subscription]
        await wait_for_condition(lambda: driver.consumer.assignment == {("orders", 1): 0})


@run_in_event_loop
async def test_closing_a_replaced_subscription_keeps_its_replacement_assigned():
    async with start_fetcher() as driver:
        old_subscription, new_subscription = await driver.subscribe(), await driver.subscribe(offset=9)
        old_subscription.close()
        for offset in (9, 10):  # the assignment is updated between two fetches
            (batch,) = await driver.fetch_batches(create_message(offset))
            assert batch.subscription is new_subscription
        assert driver.consumer.assignment == {("orders", 0): 9}


@run_in_event_loop
async def test_stop_closes_the_consumer():
    async with start_fetcher() as driver:
        await driver.subscribe()
        assert not driver.consumer.is_closed
    assert driver.consumer.is_closed


@run_in_event_loop
async def test_consumer_exception_is_passed_to_on_error():
    async with start_fetcher() as driver:
        driver.consumer.fetches.put(error := RuntimeError("poll failed"))
        await wait_for_condition(lambda: driver.errors)
        assert driver.errors.pop() is error
