"""The running process of a benchmarked library."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.context import BenchmarkContext
from benchmarks.load_producer import LoadProducer, ProducedOrders
from benchmarks.orders import WORKLOADS
from devtools.processes import ChildProcess, wait_for


@dataclass
class ContenderProcess:
    context: BenchmarkContext
    child: ChildProcess
    group_id: str
    dead_letter_topic: str

    def __enter__(self) -> ContenderProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.stop(kill=True)

    def wait_until(self, condition: Callable[[], object], description: str, *, interval_seconds: float = 0.01) -> None:
        try:
            wait_for(lambda: self.child.check_running() or condition(), description, interval_seconds=interval_seconds)
        except TimeoutError as error:
            raise TimeoutError(f"{error} {self.child.read_log_tail()}") from None

    def has_committed(self, produced_orders: ProducedOrders) -> bool:
        return self.context.has_committed(self.group_id, produced_orders.topic, produced_orders.end_offsets)

    def wait_until_committed(self, produced_orders: ProducedOrders) -> None:
        self.wait_until(
            lambda: self.has_committed(produced_orders),
            f"{self.group_id} to commit {len(produced_orders.sequence_numbers):,} records",
        )

    def wait_until_ready(self, *load_producers: LoadProducer) -> None:
        """Wait until every partition has committed new orders, which implies that start-up and restoration are done."""
        for produced_orders in [
            load_producer.send_orders(WORKLOADS["pass"], 10 * load_producer.partition_count)
            for load_producer in load_producers
        ]:
            self.wait_until_committed(produced_orders)
