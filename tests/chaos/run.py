"""One run: produce, re-drive and inject faults concurrently, then drain, delete all state and collect results."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import cycle

from confluent_kafka import KafkaException
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from tests.chaos import disks, workload
from tests.chaos.faults import SESSION_TIMEOUT_SECONDS
from tests.chaos.results import collect_results, get_tier_topics
from tests.chaos.supervisor import WorkerSupervisor
from tests.chaos.traffic import PeriodicThread, ScriptProducer, TierReader
from topology.policy.job_progress import REASON_OUTDATED

MAX_CONSECUTIVE_MISSES = 10  # after this many, the workers are assumed to be stuck


def prepare_service(service, protocol, mode, session_timeout_seconds=SESSION_TIMEOUT_SECONDS):
    """Creates the topics and dlq.toml. With the consumer protocol, the broker sets the session timeout."""
    service.create_topic(partitions=workload.PARTITION_COUNT)
    service.create_topic(f"{service.topic}-out", partitions=2)
    group_config = (
        {"group.protocol": "consumer"}
        if protocol == "consumer"
        else {"session.timeout.ms": session_timeout_seconds * 1000}
    )
    service.write_config(
        top_level_settings={"kafka": service.kafka | group_config}, **workload.get_topic_settings(mode)
    )


class FaultRun:
    def __init__(
        self,
        service,
        seed,
        *,
        protocol="classic",
        mode="default",
        worker_count=3,
        env=None,
        log_progress=lambda _: None,
    ):
        prepare_service(service, protocol, mode)
        self.service, self.seed, self.mode, self.log_progress = service, seed, mode, log_progress
        self.injected_faults = []
        self._supervisors = [WorkerSupervisor(service, f"worker{index}", env) for index in range(worker_count)]
        self._producer = ScriptProducer(service, workload.generate_scripts(seed, mode))
        self._targets = cycle(["source", "private"])
        self._jobs, self._job_id, self._liveness_errors = [], None, []
        self._lock, self._counts, self._is_stopped = threading.Lock(), Counter(), False

    def execute(self, faults, fault_count, record_count, rate, progress_timeout_seconds=90):
        """Injects `fault_count` of `faults` while producing at least `record_count` records.

        Draining fails if the ledger does not change for `progress_timeout_seconds`.
        """
        service, restored_count = self.service, None
        service.wait_until(
            lambda: (
                len(service.status_view.get_tasks(service.topic)) == workload.PARTITION_COUNT
                or self._send_probe_records()
            ),
            "tasks",
        )
        self._shorten_changelog_segments()
        with closing(TierReader(service, get_tier_topics(service))) as tier_reader, PeriodicThread(tier_reader.poll, 0):
            with self._producer.send_at_rate(rate), PeriodicThread(lambda: self._poll_redrive(rate=100), 0.2):
                self._inject_faults(faults, fault_count)
            self._producer.send(record_count - len(self._producer.sent))
            self._producer.flush()
            self.log_progress("all faults are injected")
            if self._wait_until_drained(progress_timeout_seconds):
                restored_count = self._restore_and_skip_half()
            for supervisor in self._supervisors:
                if supervisor.worker.is_alive:
                    supervisor.stop()
        worker_errors = [error for supervisor in self._supervisors for error in supervisor.worker_errors]
        run_fields = {
            "jobs": self._jobs,
            "is_key_ordered": self.mode == "key",
            "liveness_errors": self._liveness_errors,
            "worker_errors": worker_errors,
        }
        return collect_results(
            service,
            tier_reader.messages,
            scripts=self._producer.sent,
            restored_dead_letter_count=restored_count,
            **run_fields,
        )

    def _send_probe_records(self):
        self._producer.send(workload.PARTITION_COUNT)

    def _shorten_changelog_segments(self):
        """Lowers segment.ms, so that restores read a compacted changelog, as they do in production."""
        entry = ConfigEntry("segment.ms", "5000", incremental_operation=AlterConfigOpType.SET)
        topic = ConfigResource(
            ResourceType.TOPIC, self.service.get_internal_topic("state"), incremental_configs=[entry]
        )
        self.service.admin.incremental_alter_configs([topic])[topic].result()

    def _inject_faults(self, faults, fault_count):
        with ThreadPoolExecutor(len(self._supervisors)) as pool:
            try:
                list(
                    pool.map(
                        lambda supervisor: self._run_fault_loop(supervisor, faults, fault_count), self._supervisors
                    )
                )
            finally:
                self._is_stopped = True
        if len(self.injected_faults) < fault_count:
            self._liveness_errors.append(f"only {len(self.injected_faults)} of {fault_count} faults were injected")

    def _run_fault_loop(self, supervisor, faults, fault_count):
        rng = random.Random(f"{self.seed}/{supervisor.name}")
        while not self._is_stopped:
            is_active = supervisor.wait_for_handler_call()
            time.sleep(rng.uniform(0.2, 1.5))
            with self._lock:
                if (
                    len(self.injected_faults) + self._counts["in progress"] >= fault_count
                    or self._counts["misses"] >= MAX_CONSECUTIVE_MISSES
                ):
                    return
                fault = next(faults) if is_active else None
                self._counts["in progress"] += 1
            supervisor.restart_if_exited()
            is_injected = fault and fault.inject(supervisor, rng)
            with self._lock:
                self._counts["in progress"] -= 1
                self._counts["misses"] = 0 if is_injected else self._counts["misses"] + 1
                self.injected_faults += [fault] if is_injected else []
            description = f"{fault or 'no handler call'}{'' if is_injected else ' (missed)'}"
            self.log_progress(f"{len(self.injected_faults):3} {supervisor.name}: {description}")

    def _poll_redrive(self, rate):
        """Keeps one re-drive of everything running. Returns a job that has just ended."""
        finished_job = None
        if self._job_id:
            with suppress(KafkaException):
                finished_job = self.service.status_view.get_reply(self._job_id, -1)
            if not finished_job or finished_job.phase != "over":
                return None
            self._jobs.append(finished_job)
        # Every record must reach its scripted final state, so outdated dead letters are replayed too.
        options = {"rate": rate, "abort_above": 1, "include_outdated": True, "target": next(self._targets)}
        self._job_id = self.service.send_command("redrive", all=True, **options)
        return finished_job

    def _wait_until_drained(self, progress_timeout_seconds):
        """Waits for an empty re-drive during which the ledger does not change. Returns false on timeout."""
        sent = self._producer.sent
        long_delay_count = sum(script.has_long_delay for script in sent)
        ledger, changed_at, idle_ledger = None, time.monotonic(), None
        while time.monotonic() - changed_at < progress_timeout_seconds:
            for supervisor in self._supervisors:
                supervisor.restart_if_exited()
            finished_job, current_ledger = (
                self._poll_redrive(rate=0),
                self.service.status_view.get_ledger(self.service.topic),
            )
            if current_ledger != ledger:
                ledger, changed_at = current_ledger, time.monotonic()
            if (
                finished_job
                and current_ledger.passed + current_ledger.failed >= len(sent)
                and current_ledger.waiting <= long_delay_count
                and not finished_job.total
            ):
                if current_ledger == idle_ledger and not current_ledger.held and not current_ledger.replaying:
                    return True
                idle_ledger = current_ledger
            time.sleep(0.05)
        self._liveness_errors.append(
            f"the ledger did not change for {progress_timeout_seconds} s, "
            f"with {len(sent)} records sent, {long_delay_count} in the 1h tier: {ledger}"
        )
        return False

    def _restore_and_skip_half(self):
        """Returns the restored dead-letter count. Skipping half of them makes the worker publish its ledger."""
        for supervisor in self._supervisors:
            supervisor.stop()
            disks.delete_directory(supervisor.worker.datadir)
        self._supervisors[0].start()
        plan = self.service.run_command("redrive", all=True, force=True, dry_run=True, target="private")
        restored_count = plan.plan.matched + plan.left_out.get(REASON_OUTDATED, 0)
        self.service.run_command("skip", why="the run is over", limit=max(restored_count // 2, 1))
        return restored_count
