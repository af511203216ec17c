"""Arroyo: RunTask and CommitOffsets, under its own dead-letter policy."""

from collections.abc import Mapping

from arroyo.backends.kafka import KafkaConsumer, KafkaPayload, KafkaProducer, build_kafka_consumer_configuration
from arroyo.commit import CommitPolicy
from arroyo.dlq import DlqPolicy, InvalidMessage, KafkaDlqProducer
from arroyo.processing import StreamProcessor
from arroyo.processing.strategies import CommitOffsets, ProcessingStrategyFactory, RunTask
from arroyo.types import Commit, Message, Partition, Topic

from benchmarks.orders import InvalidOrderError, validate_order
from benchmarks.peers import (
    BOOTSTRAP,
    COMMIT_INTERVAL_SECONDS,
    CONSUMER_CONFIG,
    DEAD_LETTER_TOPIC,
    GROUP,
    PRODUCER_CONFIG,
    TOPIC,
)


def handle(message: Message[KafkaPayload]) -> None:
    try:
        validate_order(message.payload.value)
    except InvalidOrderError:
        raise InvalidMessage(message.value.partition, message.value.offset, log_exception=False) from None


class Factory(ProcessingStrategyFactory[KafkaPayload]):
    def create_with_partitions(self, commit: Commit, partitions: Mapping[Partition, int]) -> RunTask:
        return RunTask(handle, CommitOffsets(commit))


def main() -> None:
    broker = {"bootstrap.servers": BOOTSTRAP}
    settings = build_kafka_consumer_configuration(broker, GROUP, auto_offset_reset="earliest")
    consumer = KafkaConsumer(
        settings | CONSUMER_CONFIG | {"auto.commit.interval.ms": int(COMMIT_INTERVAL_SECONDS * 1000)}
    )
    # The processor polls for a second at a time, and commits only between polls. Without a shorter timeout,
    # every run would end with an idle second that is unrelated to throughput.
    poll = consumer.poll
    consumer.poll = lambda timeout: poll(min(timeout, 0.01))
    dead_letters = DlqPolicy(KafkaDlqProducer(KafkaProducer(broker | PRODUCER_CONFIG), Topic(DEAD_LETTER_TOPIC)))
    StreamProcessor(consumer, Topic(TOPIC), Factory(), CommitPolicy(COMMIT_INTERVAL_SECONDS, None), dead_letters).run()


if __name__ == "__main__":
    main()
