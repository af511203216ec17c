"""How long after its delay a retry runs, while the source topic has a backlog. Below zero is early."""

import time

from benchmarks import samples
from benchmarks.contenders import get_recovered_topic
from benchmarks.context import BenchmarkContext
from benchmarks.load_producer import LoadProducer
from benchmarks.orders import Workload
from benchmarks.outputs import OutputVerifier
from benchmarks.product import Service
from benchmarks.scenarios.percentiles import summarize_durations

DELAY_MS = 500
WORKLOAD = Workload("1% fail once", failure_interval=100, failure_count=1)


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    with context.temporary_topic() as topic:
        recovered_topic = context.create_topic(get_recovered_topic(topic))
        service, load_producer = (
            Service(context, [topic], "note_retries", retry=[f"{DELAY_MS}ms"]),
            LoadProducer(context, topic),
        )
        with service.start() as worker:
            worker.wait_until_ready(load_producer)
            with OutputVerifier(context, worker.dead_letter_topic, recovered_topic) as verifier:
                produced_orders = load_producer.send_orders(WORKLOAD, context.scale_count(1_200_000))
                worker.wait_until_committed(produced_orders)
                drained_at = time.monotonic()
                verifier.expect_orders(produced_orders)
                worker.wait_until(verifier.is_recovery_complete, "the last retries")
                verifier.verify_outputs()
    retries = [
        (failed_at + DELAY_MS / 1000, ran_at) for failed_at, ran_at in samples.read_samples(service.samples_path)
    ]
    lateness_seconds = [ran_at - due_at for due_at, ran_at in retries if due_at < drained_at]
    if len(lateness_seconds) < 2:
        raise RuntimeError("The backlog was gone before two retries were due. Increase --scale.")
    early_count = sum(ran_at < due_at for due_at, ran_at in retries)
    return {"retries_under_load": len(lateness_seconds), "early": early_count, **summarize_durations(lateness_seconds)}
