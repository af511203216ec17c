"""How far a task has come with each job. Each change is also published for the coordinator."""

from typing import Literal

from topology.formats.status import JobPartitionProgress, JobSpec
from topology.formats.status_view import StatusView
from topology.kafka.record_collector import RecordCollector
from topology.policy import job_progress
from topology.state.rows import JobCheckpoint
from topology.state.state_manager import KeyValueStore
from topology.tasks.context import Clock, TaskControl

type ReplayOutcome = Literal["succeeded", "failed", "outdated", "erased"]

_MAX_COHORTS_WITH_FAILURES = 500
_WITHDRAWAL_REASONS = {"outdated": job_progress.REASON_OUTDATED, "erased": job_progress.REASON_ERASED}


class JobCheckpointStore:
    def __init__(
        self,
        task: TaskControl,
        rows: KeyValueStore[JobCheckpoint],
        collector: RecordCollector,
        status_view: StatusView,
        clock: Clock,
    ) -> None:
        self._task, self._rows, self._collector = task, rows, collector
        self._status_view, self._clock = status_view, clock
        self.checkpoints = {key.decode(): checkpoint for key, checkpoint in rows.scan()}  # by job id
        self._dirty_job_ids: set[str] = set()

    def create(self, progress: JobPartitionProgress) -> JobCheckpoint:
        checkpoint = self.checkpoints[progress.job] = JobCheckpoint(progress, self._clock.now_ms())
        self.mark_dirty(progress.job, urgent=True)
        return checkpoint

    def delete(self, job_id: str) -> None:
        self._collector.delete_document(self.checkpoints.pop(job_id).progress.key())
        self.mark_dirty(job_id)

    def mark_dirty(self, job_id: str, *, urgent: bool = False) -> None:
        self._dirty_job_ids.add(job_id)
        self._task.request_commit(urgent=urgent)

    def count_replay_outcome(self, job_id: str, cohort: int, outcome: ReplayOutcome) -> None:
        if (checkpoint := self.checkpoints.get(job_id)) is None:
            return
        progress = checkpoint.progress
        if outcome == "succeeded":
            progress.succeeded += 1
        elif reason := _WITHDRAWAL_REASONS.get(outcome):
            progress.withdrawn[reason] = progress.withdrawn.get(reason, 0) + 1
        else:
            self._count_failure(checkpoint, cohort)
        self._dirty_job_ids.add(job_id)

    def count_reimported_replay(self, job_id: str) -> None:
        """On a managed topic a replay counts as a success until an import shows that it died again."""
        if (checkpoint := self.checkpoints.get(job_id)) and checkpoint.progress.succeeded:
            checkpoint.progress.succeeded -= 1
            self.count_replay_outcome(job_id, checkpoint.progress.sent // job_progress.COHORT_SIZE, "failed")

    def _count_failure(self, checkpoint: JobCheckpoint, cohort: int) -> None:
        progress, failure_counts = checkpoint.progress, checkpoint.failure_counts
        progress.failed += 1
        failure_count = failure_counts[cohort] = failure_counts.get(cohort, 0) + 1
        if len(failure_counts) > _MAX_COHORTS_WITH_FAILURES:
            del failure_counts[min(failure_counts)]
        if spec := self._status_view.get(JobSpec, progress.job):
            progress.is_over_failure_limit |= (
                failure_count > job_progress.get_abort_threshold(spec.request) * job_progress.COHORT_SIZE
            )

    def prepare_commit(self) -> None:
        for job_id in self._dirty_job_ids:
            checkpoint = self.checkpoints.get(job_id)
            self._rows.put(job_id.encode(), checkpoint)
            if checkpoint:
                self._collector.publish_document(checkpoint.progress)
        self._dirty_job_ids.clear()

    def post_commit(self) -> None:
        pass
