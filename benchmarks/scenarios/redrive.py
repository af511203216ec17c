"""An uncapped re-drive, from its command until every replay is handled, against a bare topic-to-topic copy."""

import time

from benchmarks import throughput
from benchmarks.contenders import create_python_peer
from benchmarks.context import BenchmarkContext
from benchmarks.load_producer import LoadProducer
from benchmarks.orders import WORKLOADS
from benchmarks.product import Service
from benchmarks.reader import TopicReader


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    record_count = context.scale_count(200_000)
    redrive_rate = record_count / _time_redrive(context, record_count)
    copy_rate = throughput.measure_throughput(
        context, create_python_peer("bare copy", "bare", "copy"), WORKLOADS["all-die"]
    ).records_per_second
    return {
        "records": record_count,
        "records_per_second": redrive_rate,
        "bare_copy_per_second": copy_rate,
        "share_of_bare": redrive_rate / copy_rate,
    }


def _time_redrive(context: BenchmarkContext, record_count: int) -> float:
    with context.temporary_topic() as topic:
        service = Service(context, [topic], "fixed_before_redrive")
        with service.start() as worker:
            worker.wait_until_committed(LoadProducer(context, topic).send_orders(WORKLOADS["all-die"], record_count))
            service.wait_for_status(worker, dead=record_count)
            job = service.run_json_command("redrive", topic, "--all", "--rate", "0", "--yes", "--wait")
            ended_at = time.time()
            if job["succeeded"] != record_count:
                raise RuntimeError(f"Expected {record_count:,} replays to succeed, but the job reports {job}.")
            service.wait_for_status(worker, dead=0, waiting=0)
        # The clock starts at the command's timestamp, which leaves out the CLI's own start-up.
        with TopicReader(context, f"{service.app}.dlq.control") as control_reader:
            command_records = [
                message for message in control_reader.read_to_end() if job["id"].encode() in (message.value() or b"")
            ]
        return ended_at - command_records[0].timestamp()[1] / 1000
