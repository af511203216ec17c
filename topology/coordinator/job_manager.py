"""Starts jobs, combines the progress of their partitions, and deletes their documents when those expire."""

import logging

from msgspec.structs import replace

from topology.coordinator.redrive_target import SourceInfo, select_target
from topology.errors import UserError
from topology.formats.commands import DEFAULT_RATE, Command, encrypt_command
from topology.formats.envelope import parse_id
from topology.formats.status import Job, JobPartitionProgress, JobSpec
from topology.policy import job_progress
from topology.stores.coordinator_store import CoordinatorStore
from topology.tasks.context import WorkerServices
from topology.utils.durations import DAY_MS, HOUR_MS, format_duration

log = logging.getLogger("topology.control")

JOB_RETENTION_MS = 400 * DAY_MS  # for the audit trail, and to recognize a repeated id
REPLY_RETENTION_MS = 8 * DAY_MS  # of dry runs and rejections: longer than the control topic keeps their commands
MAX_ACTIVE_JOBS = 100


class JobManager:
    def __init__(self, services: WorkerServices, store: CoordinatorStore) -> None:
        self._config, self._keyring, self._clock = services.config, services.codec.keyring, services.clock
        self._status_view, self._store = services.status_view, store
        self._expiry_started_at_ms: dict[str, int] = {}  # by topic
        self._pruned_at_ms = 0

    def start_job(self, command: Command, job: Job, source: SourceInfo, dead_before_ms: int | None = None) -> Job:
        """Publishes the job's spec, at which the tasks start to plan. Returns `job`, updated. Raises UserError."""
        if len(self._store.view.get_all(JobSpec)) >= MAX_ACTIVE_JOBS:
            raise UserError(f"{MAX_ACTIVE_JOBS} jobs are under way, which is the limit. Wait for one, or cancel one.")
        record_ids = [*(command.ids or ()), *(repair.id for repair in command.repairs or ())]
        partitions = [*(command.partitions or ()), *(parse_id(record_id)[1] for record_id in record_ids)]
        if partitions and max(partitions) >= source.partition_count:
            raise UserError(
                f"{command.topic} has partitions 0 to {source.partition_count - 1}, and no {max(partitions)}."
            )
        job = replace(job, state="running", phase="plan")
        if command.command == "redrive":
            job.target = select_target(
                self._config, command, source, self._status_view.get_ledger(job.topic or "").dead
            )
            job.rate = DEFAULT_RATE if command.rate is None else command.rate
        spec = JobSpec(job.id, encrypt_command(command, self._keyring), source.partition_count, dead_before_ms)
        if command.dry_run:
            job.selection_digest = command.get_selection_digest()
        if command.plan:
            plan = self._get_confirmed_plan(command)
            spec.planned_at, spec.bounds = plan.at, plan.bounds
        self._store.put(spec)
        return job

    def _get_confirmed_plan(self, command: Command) -> Job:
        plan = self._store.view.get(Job, command.plan)
        if plan is None or plan.state != "done" or not plan.selection_digest:
            raise UserError(f"plan {command.plan} is not a finished dry run of the last 8 days. Make a new plan.")
        if plan.selection_digest != command.get_selection_digest():
            raise UserError(
                f"plan {plan.id} is of another command or selection. Repeat its fields, or make a new plan."
            )
        return plan

    def create_changed_job(self, command: Command) -> Job:
        """The document of `command.job` after a pause, resume, cancel or throttle. Raises UserError."""
        job = self._store.view.get(Job, command.job)
        if job is None:
            raise UserError(f"There is no job {command.job}. `dlq jobs` lists them.")
        if job.ended:
            raise UserError(f"Job {job.id} is already {job.state}.")
        job = replace(job, updated_at=self._clock.now_ms())
        match command.command:
            case "pause":
                job.state = "paused"
            case "resume":
                job.state = "running"
            case "cancel":
                job.state = "cancelled"
            case _ if job.command != "redrive":
                raise UserError(f"Job {job.id} is not a re-drive, so it has no rate.")
            case _:
                job.rate, job.seconds = command.rate, job.total / command.rate if command.rate else None
        return job

    def advance_jobs(self) -> None:
        """Updates each job from the progress that its partitions have committed."""
        for spec in list(self._store.view.get_all(JobSpec)):
            job = self._store.view.get(Job, spec.job)
            if job is None or self._advance_job(job, spec).phase == "over":
                self._store.delete(spec.key())

    def _advance_job(self, job: Job, spec: JobSpec) -> Job:
        reports = (
            self._status_view.get(JobPartitionProgress, job.id, partition) for partition in range(spec.partitions)
        )
        plan = self._store.view.get(Job, spec.request.plan) if spec.request.plan else None
        try:
            updated = job_progress.advance_job(job, spec.request, list(filter(None, reports)), spec.partitions, plan)
        except Exception as error:  # raising would stop every coordinator that takes this job over
            log.exception("Job %s failed.", job.id)
            updated = replace(job_progress.abort_on_error(job, type(error).__name__), phase="over")
        if updated != job:
            is_transition = (updated.phase, updated.state) != (job.phase, job.state)
            self._store.put(replace(updated, updated_at=self._clock.now_ms()), urgent=is_transition)
            if updated.state != job.state:
                log.info("Job %s is %s. %s", updated.id, updated.state, updated.message)
        return updated

    def on_tick(self, now_ms: int) -> None:
        for topic, settings in self._config.topics.items():
            if settings.dead_ttl:
                self._start_due_expiry(topic, settings.dead_ttl, now_ms)
        if now_ms - self._pruned_at_ms > HOUR_MS:
            self._pruned_at_ms = now_ms
            self._delete_expired_jobs(now_ms)

    def _delete_expired_jobs(self, now_ms: int) -> None:
        for job in list(self._store.view.get_all(Job)):
            had_no_effect = job.state == "rejected" or (job.request and job.request.dry_run)
            retention_ms = REPLY_RETENTION_MS if had_no_effect else JOB_RETENTION_MS
            if job.phase == "over" and now_ms - job.updated_at > retention_ms:
                self._store.delete(job.key())

    def _start_due_expiry(self, topic: str, ttl_ms: int, now_ms: int) -> None:
        """Archives what has been dead for longer than `ttl_ms`. It reads every dead letter, so it runs rarely."""
        if now_ms - self._expiry_started_at_ms.get(topic, 0) < min(HOUR_MS, ttl_ms // 10):
            return
        if (oldest_ms := self._status_view.get_oldest_dead_at(topic)) is None or oldest_ms >= now_ms - ttl_ms:
            return
        self._expiry_started_at_ms[topic] = now_ms
        specs = self._store.view.get_all(JobSpec)
        if len(specs) < MAX_ACTIVE_JOBS and not any(spec.dead_before and spec.request.topic == topic for spec in specs):
            reason = f"dead for longer than dead_ttl, {format_duration(ttl_ms)}"
            command = Command(command="archive", topic=topic, all=True, by="faust-dlq", why=reason)
            job = Job(f"expire-{topic[:60]}-{now_ms}", "running", now_ms, now_ms, -1, "archive", topic, command)
            source = SourceInfo(self._status_view.get_tasks(topic)[-1].partition + 1)
            self._store.put(self.start_job(command, job, source, now_ms - ttl_ms))
