"""Measures from the call log how long a partition is unprocessed when it moves to another worker."""

import time
from itertools import count, pairwise

from tests.chaos.call_log import read_calls
from tests.chaos.run import prepare_service
from tests.chaos.supervisor import WorkerSupervisor
from tests.chaos.traffic import ScriptProducer
from tests.chaos.workload import PARTITION_COUNT, Script

SESSION_TIMEOUT_SECONDS = 10  # the product's default
RECORDS_PER_SECOND = 1200
BURST_RECORD_COUNT = 60_000
RECOVERED_THROUGHPUT_RATIO = 0.75  # of the same worker's burst throughput before the fault


def _get_max_gap_seconds(directory, start_time):
    """In seconds: from a partition's last call in one process to its first in another."""
    calls = [call for call in read_calls(directory) if call.timestamp_ms > (start_time - 1) * 1000]
    gaps = [
        (after.timestamp_ms - before.timestamp_ms) / 1000
        for partition in range(PARTITION_COUNT)
        for before, after in pairwise(call for call in calls if call.number % PARTITION_COUNT == partition)
        if before.pid != after.pid
    ]
    assert gaps, "No partition moved to another worker."
    return max(gaps)


def measure_handover_times(service, protocol):
    """Returns each duration and its limit, in seconds."""
    prepare_service(service, protocol, "default", SESSION_TIMEOUT_SECONDS)
    producer, permanent_supervisor = (
        ScriptProducer(service, map(Script, count())),
        WorkerSupervisor(service, "permanent"),
    )

    def wait_for_owners(worker_count):
        """Waits until `worker_count` workers own the partitions and records sent after that are committed."""
        start_time = time.time() * 1000

        def is_assigned():
            tasks = [
                task for task in service.status_view.get_tasks(service.topic) if task.running and task.at > start_time
            ]
            return len(tasks) == PARTITION_COUNT and len({task.worker for task in tasks}) == worker_count

        service.wait_until(is_assigned, f"{worker_count} workers to share the partitions")
        sent_count = len(producer.sent)
        service.wait_until(
            lambda: service.status_view.get_ledger(service.topic).passed > sent_count + RECORDS_PER_SECOND,
            "new records to be committed",
        )

    def time_burst():
        start_time = time.monotonic()
        producer.send(BURST_RECORD_COUNT)
        producer.flush()
        service.wait_for_ledger(passed=len(producer.sent))
        return time.monotonic() - start_time

    with producer.send_at_rate(RECORDS_PER_SECOND):
        wait_for_owners(1)
        start_time, temporary_supervisor = time.time(), WorkerSupervisor(service, "temporary")
        wait_for_owners(2)
        join_seconds, start_time = _get_max_gap_seconds(service.directory, start_time), time.time()
        temporary_supervisor.stop()
        wait_for_owners(1)
        leave_seconds = _get_max_gap_seconds(service.directory, start_time)
    baseline_seconds = sorted(time_burst() for _ in range(3))[1]
    with producer.send_at_rate(RECORDS_PER_SECOND):
        temporary_supervisor.start()
        wait_for_owners(2)
        killed_at = time.time()
        temporary_supervisor.worker.kill()
        wait_for_owners(1)
    while (
        time_burst() * RECOVERED_THROUGHPUT_RATIO > baseline_seconds
        and time.time() < killed_at + SESSION_TIMEOUT_SECONDS + 60
    ):
        pass
    recovery_seconds = time.time() - killed_at
    permanent_supervisor.stop()
    kill_seconds = _get_max_gap_seconds(service.directory, killed_at)
    return {
        "flowing after a worker joins": (join_seconds, 3),
        "flowing after SIGTERM": (leave_seconds, 3),
        "flowing after kill -9": (kill_seconds, SESSION_TIMEOUT_SECONDS + 15),
        "then at full speed": (recovery_seconds - kill_seconds, 30),
    }
