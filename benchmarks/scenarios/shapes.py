"""Records a second on other records, partition counts and handlers. One record in ten fails."""

import base64
import dataclasses
import os

from benchmarks import throughput
from benchmarks.contenders import CONTENDERS, PRODUCT_NAME
from benchmarks.context import PARTITION_COUNT, BenchmarkContext
from benchmarks.orders import WORKLOADS, Workload
from benchmarks.product import Service

FATAL_WORKLOAD, RETRY_WORKLOAD = WORKLOADS["some-die"], WORKLOADS["some-retry"]


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    metrics = {}

    def measure_case(
        name: str, workload: Workload, partition_count: int = 0, handler: str = "handle", **settings
    ) -> None:
        """With `partition_count` given, the case varies the input, so the bare loop is measured too."""

        def start(context: BenchmarkContext, topic: str):
            return Service(context, [topic], handler, retry=["50ms", "100ms"], **settings).start()

        contenders = [
            dataclasses.replace(CONTENDERS[PRODUCT_NAME], start=start),
            *[CONTENDERS["bare"]] * bool(partition_count),
        ]
        result, *bare = throughput.compare_throughput(context, contenders, workload, partition_count or PARTITION_COUNT)
        metrics.update({f"{name}_bare": bare_result.records_per_second for bare_result in bare})
        metrics.update({name: result.records_per_second, f"{name}_peak_mb": result.peak_mb})

    inputs = {
        "100_kb": (dataclasses.replace(FATAL_WORKLOAD, padding_bytes=100_000), PARTITION_COUNT),
        "30_headers": (dataclasses.replace(FATAL_WORKLOAD, header_count=30), PARTITION_COUNT),
        "1_partition": (FATAL_WORKLOAD, 1),
        "200_partitions": (FATAL_WORKLOAD, 200),
    }
    for name, (workload, partition_count) in inputs.items():
        measure_case(name, workload, partition_count)
    measure_case("varied_errors", FATAL_WORKLOAD, handler="varied_errors")
    measure_case("plain_def", FATAL_WORKLOAD, handler="plain")
    measure_case("batch_500", FATAL_WORKLOAD, handler="batch", batch=500)
    measure_case("concurrency_64", FATAL_WORKLOAD, concurrency=64)
    measure_case("key_order_hot_key", dataclasses.replace(FATAL_WORKLOAD, has_hot_key=True), order="key")
    key = base64.b64encode(os.urandom(32)).decode()
    measure_case("retries_encrypted", RETRY_WORKLOAD, extra_toml=f'encryption = {{key = "k", keys = {{k = "{key}"}}}}')
    return metrics
