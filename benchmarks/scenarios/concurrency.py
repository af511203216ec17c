"""A 10 ms async handler with `concurrency = 256` on one partition, against the ideal of 256 every 10 ms."""

import dataclasses

from benchmarks import throughput
from benchmarks.contenders import CONTENDERS, PRODUCT_NAME
from benchmarks.context import BenchmarkContext
from benchmarks.handlers import SLOW_HANDLER_SECONDS
from benchmarks.orders import WORKLOADS
from benchmarks.product import Service

CONCURRENCY = 256


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    slow_contender = dataclasses.replace(
        CONTENDERS[PRODUCT_NAME],
        start=lambda context, topic: Service(context, [topic], "slow", concurrency=CONCURRENCY).start(),
    )
    result = throughput.measure_throughput(context, slow_contender, WORKLOADS["pass"], partition_count=1)
    return {
        "records_per_second": result.records_per_second,
        "share_of_ideal": result.records_per_second / (CONCURRENCY / SLOW_HANDLER_SECONDS),
        "cpu_us_per_record": result.cpu_us_per_record,
    }
