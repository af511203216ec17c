"""A confluent-kafka batch loop: the limit for anything in Python. The argument says what to do with a batch."""

import sys
import time

from confluent_kafka import Consumer, Message, Producer

from benchmarks import samples
from benchmarks.orders import InvalidOrderError, validate_order
from benchmarks.peers import (
    BATCH_SIZE,
    BOOTSTRAP,
    COMMIT_INTERVAL_SECONDS,
    CONSUMER_CONFIG,
    DEAD_LETTER_TOPIC,
    GROUP,
    PRODUCER_CONFIG,
    TOPIC,
)

producer = Producer({"bootstrap.servers": BOOTSTRAP, **PRODUCER_CONFIG})


def handle(batch: list[Message]) -> None:
    for message in batch:
        try:
            validate_order(message.value())
        except InvalidOrderError:
            producer.produce(DEAD_LETTER_TOPIC, message.value(), message.key())


def copy_batch(batch: list[Message]) -> None:
    for message in batch:
        producer.produce(DEAD_LETTER_TOPIC, message.value(), message.key(), message.partition())


def record_latency(batch: list[Message]) -> None:
    for message in batch:
        samples.write_latency(message.key())


def main() -> None:
    process_batch = {"handle": handle, "copy": copy_batch, "note_latency": record_latency}[sys.argv[1]]
    group = {"group.id": GROUP, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    consumer = Consumer({"bootstrap.servers": BOOTSTRAP, **group, **CONSUMER_CONFIG})
    consumer.subscribe([TOPIC])
    commit_deadline = None
    while True:
        # Waiting for one record, not for a full batch, keeps latency low at low record rates.
        if batch := consumer.consume(BATCH_SIZE, 0) or consumer.consume(1, 0.01):
            process_batch(batch)
            commit_deadline = commit_deadline or time.monotonic() + COMMIT_INTERVAL_SECONDS
        if commit_deadline and time.monotonic() >= commit_deadline:
            producer.flush()
            consumer.commit(asynchronous=True)
            commit_deadline = None


if __name__ == "__main__":
    main()
