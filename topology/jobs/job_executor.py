"""Keeps a `PartitionJob` for each job of a task's topic, as the status topic lists them."""

import logging

from topology.errors import UserError
from topology.formats.commands import decrypt_command
from topology.formats.status import Job, JobPartitionProgress, JobSpec, Plan
from topology.jobs.partition_job import JobDependencies, PartitionJob
from topology.state.rocksdb import StoreError
from topology.state.rows import JobCheckpoint
from topology.tasks.context import TaskContext, WorkerServices
from topology.utils.durations import DAY_MS

log = logging.getLogger("topology.task")

_ORPHAN_CHECKPOINT_RETENTION_MS = DAY_MS  # for the checkpoint of a job that has no document


class JobExecutor:
    def __init__(self, context: TaskContext, services: WorkerServices, dependencies: JobDependencies) -> None:
        self._context, self._services, self._dependencies = context, services, dependencies
        self._status_view, self._stores = services.status_view, dependencies.stores
        self._checkpoints = dependencies.stores.job_checkpoints
        self._active_jobs: dict[str, PartitionJob] = {}

    def has_work(self) -> bool:
        return bool(self._checkpoints.checkpoints or self._active_jobs or self._status_view.get_all(JobSpec))

    def run_step(self) -> bool:
        """Runs one step of each job. Returns whether any of them can run its next step at once."""
        context, has_more = self._context, False
        self._delete_obsolete_checkpoints()
        current_jobs = self._find_current_jobs()
        for job_id in self._active_jobs.keys() - current_jobs.keys():
            self._active_jobs.pop(job_id).close()
        for job, spec in current_jobs.values():
            try:
                has_more |= self._advance_job(job, spec)
            except StoreError:
                raise
            except Exception as error:
                # The step may be half applied, so this instance must not commit. The next one reports the error.
                log.exception("Job %s failed on %s. Aborting the job and restarting the task.", job.id, context.task_id)
                self._services.job_errors[job.id, context.partition] = f"{type(error).__name__} on {context.task_id}"
                self._dependencies.task.close_dirty()
                return False
        return has_more

    def _find_current_jobs(self) -> dict[str, tuple[Job, JobSpec]]:
        topic, partition = self._context.topic_names.source, self._context.partition
        jobs = ((self._status_view.get(Job, spec.job), spec) for spec in self._status_view.get_all(JobSpec))
        return {
            job.id: (job, spec)
            for job, spec in jobs
            if job and job.phase != "over" and job.topic == topic and partition < spec.partitions
        }

    def _advance_job(self, job: Job, spec: JobSpec) -> bool:
        context, checkpoint = self._context, self._checkpoints.checkpoints.get(job.id)
        if checkpoint and checkpoint.progress.finished:
            return False
        if error_message := self._services.job_errors.get((job.id, context.partition)):
            checkpoint = checkpoint or self._checkpoints.create(JobPartitionProgress(job.id, context.partition, Plan()))
            checkpoint.progress.error = error_message
            self._finish_job(checkpoint)
            return False
        if checkpoint and job.phase != "plan" and (job.ended or not job.partitions.get(context.partition)):
            self._finish_job(checkpoint)
            return False
        if job.id not in self._active_jobs:
            try:
                request = decrypt_command(spec.request, self._services.codec.keyring)
            except UserError as error:  # this worker lacks the key of an encrypted command
                self._stores.warnings.report("missing_key", f"Job {job.id} is blocked on {context.task_id}: {error}")
                return False
            self._active_jobs[job.id] = PartitionJob(context, self._services, self._dependencies, job, spec, request)
        return self._active_jobs[job.id].run_step(job)

    def _finish_job(self, checkpoint: JobCheckpoint) -> None:
        checkpoint.progress.finished = True
        self._checkpoints.mark_dirty(checkpoint.progress.job, urgent=True)

    def _delete_obsolete_checkpoints(self) -> None:
        oldest_ms = self._services.clock.now_ms() - _ORPHAN_CHECKPOINT_RETENTION_MS
        for job_id, checkpoint in list(self._checkpoints.checkpoints.items()):
            job = self._status_view.get(Job, job_id)
            if job.phase == "over" if job else checkpoint.started_at_ms < oldest_ms:
                self._checkpoints.delete(job_id)
                self._services.job_errors.pop((job_id, self._context.partition), None)
                if job and job.command == "erase":  # even if it matched nothing: closed records stay until compaction
                    self._stores.erasure_cleanup.schedule_segment_roll()
