"""Reads a topic as a `read_committed` consumer sees it."""

from collections.abc import Iterator

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from benchmarks.context import BenchmarkContext, Offsets
from devtools.processes import wait_for

_SETTINGS = {
    "group.id": "benchmark-reader",
    "auto.offset.reset": "earliest",
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "isolation.level": "read_committed",
    "fetch.queue.backoff.ms": 10,
}


class TopicReader:
    """Starts at `start_offsets`, or else the beginning. Each call continues where the last one stopped."""

    def __init__(
        self, context: BenchmarkContext, topic: str, start_offsets: Offsets | None = None, fetch_wait_ms: int = 50
    ) -> None:
        self._context = context
        self._topic = topic
        self._positions = dict(start_offsets or dict.fromkeys(context.get_end_offsets(topic), 0))
        self._consumer = Consumer(context.client_config | _SETTINGS | {"fetch.wait.max.ms": fetch_wait_ms})
        self._consumer.assign([TopicPartition(topic, *position) for position in self._positions.items()])

    def __enter__(self) -> TopicReader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._consumer.close()

    def poll_records(self) -> list[Message]:
        """Returns the records that are already fetched, without blocking."""
        records = []
        for message in self._consumer.consume(100_000, 0):
            if (error := message.error()) is None:
                records.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                self._positions[message.partition()] = message.offset()
            else:
                raise KafkaException(error)
        return records

    def read_to_end(self) -> Iterator[Message]:
        """Everything written so far. This waits for open transactions."""
        end_offsets = self._context.get_end_offsets(self._topic)

        def is_at_end() -> bool:
            return all(self._positions[partition] >= end for partition, end in end_offsets.items())

        while not is_at_end():
            batch = wait_for(
                lambda: self.poll_records() or is_at_end(), f"the end of {self._topic}", interval_seconds=0.002
            )
            if batch is not True:
                yield from batch
