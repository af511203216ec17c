"""The faults. `inject` takes the supervisor of an active worker, leaves a worker running, and returns success."""

import math
import random
import signal
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.chaos import disks
from tests.chaos.supervisor import WORKER_TIMEOUT_SECONDS, WorkerSupervisor, poll_until

SESSION_TIMEOUT_SECONDS = 3
TRANSACTION_TIMEOUT_SECONDS = 10
FAILPOINT_TIMEOUT_SECONDS = 8
INJECTION_POINTS = {
    None: "at any moment",
    "handler": "in a handler",
    "produce": "after a transaction's records",
    "offsets": "after a transaction's offsets",
    "commit": "in the commit",
    "store": "between the commit and the RocksDB write",
    "restore": "in a restore",
    "redrive": "in a re-drive",
    "between": "between the two halves of a broken commit",
}


def _send_signal_at(supervisor, injection_point, signal_number):
    if injection_point is None:
        supervisor.worker.process.send_signal(signal_number)
        return True
    if injection_point != "restore":
        return supervisor.wait_for_failpoint(
            supervisor.set_failpoint(injection_point, signal_number), FAILPOINT_TIMEOUT_SECONDS
        )
    supervisor.stop()
    disks.delete_directory(supervisor.worker.datadir)
    failpoint = supervisor.set_failpoint(injection_point, signal_number)
    supervisor.start()
    return supervisor.wait_for_failpoint(failpoint, WORKER_TIMEOUT_SECONDS)


@dataclass(frozen=True)
class Kill:
    injection_point: str | None
    disk_fault: str

    def __str__(self):
        return f"kill -9 {INJECTION_POINTS[self.injection_point]}"

    def inject(self, supervisor, rng):
        if is_injected := _send_signal_at(supervisor, self.injection_point, signal.SIGKILL):
            supervisor.worker.process.wait(WORKER_TIMEOUT_SECONDS)
            disks.DISK_FAULTS[self.disk_fault](supervisor.worker.datadir, rng)
            supervisor.start()
        return is_injected


@dataclass(frozen=True)
class Suspend:
    injection_point: str | None

    def __str__(self):
        return f"SIGSTOP past the session timeout {INJECTION_POINTS[self.injection_point]}"

    def inject(self, supervisor, rng):
        if is_injected := _send_signal_at(supervisor, self.injection_point, signal.SIGSTOP):
            time.sleep(
                rng.choice([SESSION_TIMEOUT_SECONDS + 1, SESSION_TIMEOUT_SECONDS + 2, TRANSACTION_TIMEOUT_SECONDS + 2])
            )
            supervisor.worker.process.send_signal(signal.SIGCONT)
            time.sleep(1)  # lets the resumed worker run before the next fault
        return is_injected


class Restart:
    def __str__(self):
        return "SIGTERM, then a new worker joins"

    def inject(self, supervisor, rng):
        supervisor.stop()
        supervisor.start()
        return True


class FullDisk:
    def __str__(self):
        return "a full disk"

    def inject(self, supervisor, rng):
        supervisor.stop()
        with disks.mount_small_disk(supervisor.worker.datadir) as fill_disk:
            supervisor.start()
            supervisor.wait_for_handler_call()
            log_length = len(supervisor.worker.log)
            poll_until(
                WORKER_TIMEOUT_SECONDS / 2, lambda: fill_disk(supervisor.worker) or not supervisor.worker.is_alive
            )
            new_log = supervisor.worker.log[log_length:]
            if not supervisor.worker.is_alive and (supervisor.worker.process.returncode <= 0 or "Traceback" in new_log):
                supervisor.record_error(
                    f"exited on a full disk with status {supervisor.worker.process.returncode}, or a traceback"
                )
            supervisor.worker.kill()
        supervisor.start()
        return any(fragment in new_log for fragment in ("No space left", "File too large", "RocksDB"))


@contextmanager
def _suspend_workers(service):
    """Suspends the workers, so that Kafka completes the commits that it has accepted. Open transactions stay open.

    Kafka 4.4 drops the marker of a transaction that ends while its partition has no leader, which no client can
    repair. For the same reason the last broker is shut down, not killed. docs/guarantees.md states this limit.
    """
    suspended_workers = []
    for worker in list(service.workers):
        with suppress(OSError):
            if worker.is_alive and "\nState:\tT" not in Path(f"/proc/{worker.process.pid}/status").read_text():
                worker.process.send_signal(signal.SIGSTOP)
                suspended_workers.append(worker)
    try:
        time.sleep(1)
        yield
    finally:
        for worker in suspended_workers:
            worker.process.send_signal(signal.SIGCONT)


class BrokerFault:
    """Can overlap with worker faults, but not with another broker fault."""

    _lock = threading.Lock()

    def __init__(self, cluster, target):
        self.cluster, self.target = cluster, target

    def __str__(self):
        if self.target == "all":
            return "Kafka stopped past the transaction timeout"
        return f"kill -9 of the broker that is {self.target}"

    def _get_node_ids(self, service):
        if self.target == "all":
            return self.cluster.node_ids
        if self.target == "a leader":
            return [service.admin.list_topics(service.topic, timeout=30).topics[service.topic].partitions[0].leader]
        group = f"{service.app}.dlq"
        return [service.admin.describe_consumer_groups([group], request_timeout=30)[group].result().coordinator.id]

    def inject(self, supervisor, rng):
        with self._lock:
            node_ids = self._get_node_ids(supervisor.service)
            WorkerSupervisor.kafka_recovery_time = math.inf
            with _suspend_workers(supervisor.service) if self.target == "all" else nullcontext():
                for node_id in node_ids:
                    self.cluster.stop_node(node_id, kill=self.target != "all")
            time.sleep(TRANSACTION_TIMEOUT_SECONDS + 1 if self.target == "all" else SESSION_TIMEOUT_SECONDS + 2)
            for node_id in node_ids:
                self.cluster.start_node(node_id)
            WorkerSupervisor.kafka_recovery_time = time.monotonic()
        return True


def generate_faults(seed, cluster=None):
    """Yields shuffled rounds indefinitely. Each round has every fault type; broker faults require `cluster`."""
    rng = random.Random(seed)
    while True:
        faults = [
            Kill(injection_point, disk_fault)
            for injection_point in INJECTION_POINTS
            if injection_point != "between"
            for disk_fault in disks.DISK_FAULTS
        ]
        faults += [Kill(injection_point, "kept") for injection_point in (None, "handler", "store", "redrive")]
        faults += [
            Suspend(injection_point) for injection_point in (None, "handler", "produce", "offsets", "commit", "store")
        ]
        faults += [*[Restart()] * 13, FullDisk()]
        if cluster:
            targets = ["a leader", "the coordinator"] if len(cluster.node_ids) > 1 else ["all"]
            faults += [BrokerFault(cluster, target) for target in targets]
        rng.shuffle(faults)
        yield from faults
