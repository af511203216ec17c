"""Produces orders outside the timed interval."""

from dataclasses import dataclass

from confluent_kafka import Producer

from benchmarks.context import BenchmarkContext, Offsets
from benchmarks.orders import ORDER_SIZE_BYTES, Workload

_SETTINGS = {"transaction.timeout.ms": 300_000, "linger.ms": 20, "batch.size": 1 << 18}
_CHUNK_BYTES = 10 << 20


@dataclass(frozen=True)
class ProducedOrders:
    """A range of orders in `topic`, and the topic's end offsets after they were produced."""

    topic: str
    workload: Workload
    sequence_numbers: range
    end_offsets: Offsets

    def get_failing_orders(self) -> list[bytes]:
        return [
            self.workload.create_order(sequence_number)
            for sequence_number in self.sequence_numbers
            if self.workload.is_failing(sequence_number)
        ]


class LoadProducer:
    """Stages orders in an open transaction, which hides them from a read_committed consumer until `commit`.

    A warmed-up consumer thus receives the whole backlog at a known time, without competing with the producer for CPU.
    """

    def __init__(self, context: BenchmarkContext, topic: str) -> None:
        self._context = context
        self._topic = topic
        self._next_sequence_number = 0
        self.partition_count = len(context.get_partitions(topic))
        self._producer = Producer(context.client_config | _SETTINGS | {"transactional.id": f"load-producer-{topic}"})
        self._producer.list_topics(topic, timeout=30)
        self._producer.init_transactions(30)

    def stage_orders(self, workload: Workload, record_count: int) -> ProducedOrders:
        sequence_numbers = range(self._next_sequence_number, self._next_sequence_number + record_count)
        self._next_sequence_number = sequence_numbers.stop
        produce, topic, partition_count = self._producer.produce, self._topic, self.partition_count
        self._producer.begin_transaction()
        records_per_chunk = _CHUNK_BYTES // (ORDER_SIZE_BYTES + workload.padding_bytes)
        headers = [(f"x-header-{index}", b"value-%08d" % index) for index in range(workload.header_count)] or None
        for start in range(0, record_count, records_per_chunk):
            for sequence_number in sequence_numbers[start : start + records_per_chunk]:
                # Ten consecutive orders per partition, so that failing orders are evenly distributed.
                produce(
                    topic,
                    workload.create_value(sequence_number),
                    workload.create_key(sequence_number),
                    sequence_number // 10 % partition_count,
                    headers=headers,
                )
            self._producer.flush()
        return ProducedOrders(topic, workload, sequence_numbers, self._context.get_end_offsets(topic))

    def commit(self) -> None:
        self._producer.commit_transaction(30)

    def send_orders(self, workload: Workload, record_count: int) -> ProducedOrders:
        produced_orders = self.stage_orders(workload, record_count)
        self.commit()
        return produced_orders
