"""What a worker costs with 10 topics of 12 partitions and no traffic."""

import contextlib
import time

from benchmarks import usage
from benchmarks.context import BenchmarkContext
from benchmarks.load_producer import LoadProducer
from benchmarks.product import Service

TOPIC_COUNT, PARTITION_COUNT = 10, 12
SETTLE_SECONDS = 12  # the last traffic reaches the topics' history within 10 s
MEASUREMENT_SECONDS = 20


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    def get_transaction_log_size() -> int:
        return sum(context.get_end_offsets("__transaction_state").values())

    with contextlib.ExitStack() as stack:
        topics = [stack.enter_context(context.temporary_topic(PARTITION_COUNT)) for _ in range(TOPIC_COUNT)]
        worker = stack.enter_context(Service(context, topics).start())
        worker.wait_until_ready(*(LoadProducer(context, topic) for topic in topics))
        time.sleep(SETTLE_SECONDS)
        start_cpu_seconds, start_log_size = usage.read_cpu_seconds(worker.child.pid), get_transaction_log_size()
        time.sleep(MEASUREMENT_SECONDS)
        worker.child.check_running()
        return {
            "percent_of_a_core": (usage.read_cpu_seconds(worker.child.pid) - start_cpu_seconds)
            / MEASUREMENT_SECONDS
            * 100,
            "peak_mb": usage.read_peak_mb(worker.child.pid),
            "transaction_log_writes": get_transaction_log_size() - start_log_size,
        }
