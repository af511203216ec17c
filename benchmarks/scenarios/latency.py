"""The time from `produce` to the handler at about 100 records a second, against the bare loop."""

import random
import time
from pathlib import Path

from confluent_kafka import Producer

from benchmarks import samples
from benchmarks.contenders import get_peer_samples_path, start_peer
from benchmarks.context import BenchmarkContext
from benchmarks.load_producer import LoadProducer
from benchmarks.orders import create_order
from benchmarks.process import ContenderProcess
from benchmarks.product import Service
from benchmarks.scenarios.percentiles import summarize_durations

RECORDS_PER_SECOND = 100
WARM_UP_RECORD_COUNT = 30


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    with context.temporary_topic() as topic, start_peer(context, topic, "bare", "note_latency") as bare_process:
        bare_metrics = summarize_durations(
            _measure_latencies(context, topic, bare_process, get_peer_samples_path(context, topic)), "bare_"
        )
    with context.temporary_topic() as topic:
        service = Service(context, [topic], "note_latency")
        with service.start() as worker:
            product_metrics = summarize_durations(_measure_latencies(context, topic, worker, service.samples_path))
    return (
        product_metrics | bare_metrics | {"p99_over_bare_ms": product_metrics["p99_ms"] - bare_metrics["bare_p99_ms"]}
    )


def _measure_latencies(
    context: BenchmarkContext, topic: str, process: ContenderProcess, samples_path: Path
) -> list[float]:
    process.wait_until_ready(LoadProducer(context, topic))
    skipped_count, record_count = (
        len(samples.read_samples(samples_path)) + WARM_UP_RECORD_COUNT,
        context.scale_count(400),
    )
    producer = Producer(context.client_config | {"linger.ms": 0, "socket.nagle.disable": True})
    rng = random.Random(0)  # uneven, so that arrivals do not synchronize with a consumer's timers
    for sequence_number in range(WARM_UP_RECORD_COUNT + record_count):
        producer.produce(topic, create_order(sequence_number), str(time.monotonic()))
        time.sleep(rng.expovariate(RECORDS_PER_SECOND))
    producer.flush(30)
    process.wait_until(
        lambda: len(samples.read_samples(samples_path)) >= skipped_count + record_count,
        f"{record_count} records to reach the handler",
    )
    return samples.read_samples(samples_path)[skipped_count:]
