"""A service that holds many waiting or dead records. It is slow to build, so scenarios share it."""

import functools
from dataclasses import dataclass
from typing import Literal

from benchmarks import usage
from benchmarks.context import BenchmarkContext
from benchmarks.load_producer import LoadProducer
from benchmarks.orders import WORKLOADS, Workload
from benchmarks.product import Service

_WORKLOADS = {"waiting": Workload("All wait", failure_interval=1, failure_count=1), "dead": WORKLOADS["all-die"]}


@dataclass(frozen=True)
class Backlog:
    service: Service  # stopped gracefully
    load_producer: LoadProducer
    peak_mb: dict[int, float]  # the worker's, by the number of records that it held


@functools.cache
def build_backlog(context: BenchmarkContext, state: Literal["waiting", "dead"]) -> Backlog:
    topic = context.create_unique_topic()
    service, load_producer = Service(context, [topic], retry=["1h"]), LoadProducer(context, topic)
    record_count, peak_mb = 0, {}
    with service.start() as worker:
        for target_count in (context.scale_count(100_000), context.scale_count(1_000_000)):
            worker.wait_until_committed(load_producer.send_orders(_WORKLOADS[state], target_count - record_count))
            service.wait_for_status(worker, **{state: target_count})
            record_count, peak_mb[target_count] = target_count, usage.read_peak_mb(worker.child.pid)
        worker.child.stop()
    return Backlog(service, load_producer, peak_mb)
