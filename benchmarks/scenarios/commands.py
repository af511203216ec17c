"""Seconds for each `dlq` command, as a new process, with 10,000 and with 100,000 dead letters."""

import json
import time

from benchmarks.context import BenchmarkContext
from benchmarks.load_producer import LoadProducer
from benchmarks.orders import WORKLOADS
from benchmarks.product import Service


def run_scenario(context: BenchmarkContext) -> dict[str, float]:
    return _time_commands(context, context.scale_count(10_000)) | _time_commands(context, context.scale_count(100_000))


def _time_commands(context: BenchmarkContext, record_count: int) -> dict[str, float]:
    metrics = {}
    with context.temporary_topic() as topic:
        service, export_path = (
            Service(context, [topic], "fixed_before_redrive"),
            str(context.directory / f"{topic}.avro"),
        )

        def time_command(name: str, *arguments: str) -> str:
            start_time = time.monotonic()
            output = service.run_command(*arguments)
            metrics[f"{record_count}_{name}"] = time.monotonic() - start_time
            return output

        with service.start() as worker:
            worker.wait_until_committed(LoadProducer(context, topic).send_orders(WORKLOADS["all-die"], record_count))
            service.wait_for_status(worker, dead=record_count)
            time_command("help", "--help")
            for name in ("status", "groups", "jobs", "audit", "plan", "check"):
                time_command(name, name)
            record_id = json.loads(time_command("list_first_time", "list", topic, "--limit", "1", "--json"))["id"]
            time_command("list", "list", topic)
            time_command("list_search", "list", topic, "--search", "no such text")
            time_command("show", "show", record_id)
            time_command("try", "try", record_id)
            time_command("export", "export", topic, "--all", "--output", export_path)
            time_command("redrive_dry_run", "redrive", topic, "--all", "--dry-run")
            for name in ("pause", "resume"):
                time_command(name, name, topic)
            time_command("skip_all", "skip", topic, "--all", "--why", "benchmark", "--yes")
            time_command("restore_all", "restore", topic, "--all", "--yes")
            time_command("erase_one", "erase", record_id, "--why", "benchmark", "--yes")
            time_command("redrive_all", "redrive", topic, "--all", "--rate", "0", "--yes", "--wait")
            time_command("import", "import", topic, "--file", export_path)
            service.wait_for_status(worker, dead=record_count - 1)  # import does not restore the erased record
    return metrics
