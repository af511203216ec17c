"""Reads partitions from given offsets up to given end offsets."""

import threading
import time
from collections.abc import Generator

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from topology.errors import UserError
from topology.kafka.admin import AUTHORIZATION_ERRORS, REQUEST_TIMEOUT_SECONDS, PartitionId
from topology.kafka.clients import ClientFactory

_MAX_POLL_RECORDS = 2000
_IDLE_TIMEOUT_SECONDS = 3 * REQUEST_TIMEOUT_SECONDS
# These limits count compressed bytes, and envelopes of one cause can compress by a factor of 50.
_CONSUMER_PROPERTIES = {
    "fetch.wait.max.ms": 10,
    "queued.max.messages.kbytes": 16 << 10,
    "max.partition.fetch.bytes": 256 << 10,
}


class RangeReader:
    """One consumer, which fetches only during a read. Reads from several threads are serialized."""

    def __init__(self, clients: ClientFactory, tuning: dict[str, int] | None = None) -> None:
        self._clients, self._tuning = clients, _CONSUMER_PROPERTIES | (tuning or {})
        self._consumer: Consumer | None = None
        self._lock = threading.Lock()

    def read_batches(
        self, positions: dict[PartitionId, int], end_offsets: dict[PartitionId, int]
    ) -> Generator[list[Message]]:
        """Yield batches of committed messages, possibly empty. `positions` is advanced before each is yielded.

        A partition is finished when a message or EOF event reaches its end offset. The last offset is usually a
        transaction marker, which consumers do not receive, and an empty poll does not indicate the end.
        """
        unfinished = {
            partition_id
            for partition_id, end_offset in end_offsets.items()
            if positions.setdefault(partition_id, 0) < end_offset
        }
        if not unfinished:
            return
        with self._lock:
            consumer = self._consumer = self._consumer or self._clients.create_consumer(self._tuning)
            consumer.assign([TopicPartition(*partition_id, positions[partition_id]) for partition_id in unfinished])
            try:
                last_message_at = time.monotonic()
                while unfinished:
                    if polled := consumer.consume(_MAX_POLL_RECORDS, 0.01):
                        yield self._advance_positions(polled, positions)
                        unfinished = {
                            partition_id
                            for partition_id in unfinished
                            if positions[partition_id] < end_offsets[partition_id]
                        }
                        last_message_at = time.monotonic()
                    elif time.monotonic() - last_message_at > _IDLE_TIMEOUT_SECONDS:
                        raise UserError(
                            f"Kafka at {self._clients.bootstrap} returned no records from {min(unfinished)[0]} for "
                            f"{_IDLE_TIMEOUT_SECONDS:.0f} s. Check that its brokers are up, and try again."
                        )
            finally:
                consumer.unassign()

    def _advance_positions(self, polled: list[Message], positions: dict[PartitionId, int]) -> list[Message]:
        messages = []
        for message in polled:
            partition_id, offset = (message.topic() or "", message.partition() or 0), message.offset() or 0
            if (error := message.error()) is None:
                messages.append(message)
                positions[partition_id] = offset + 1
            elif error.code() == KafkaError._PARTITION_EOF:
                positions[partition_id] = offset
            elif error.code() in AUTHORIZATION_ERRORS:
                cause = self._clients.format_error(error)
                raise UserError(
                    f"Not allowed to read {partition_id[0]}: {cause}. `dlq plan` lists the ACLs that are needed."
                )
            else:
                raise KafkaException(error)
        return messages

    def close(self) -> None:
        if self._consumer:
            self._consumer.close()
            self._consumer = None
