"""One job on one partition: it counts the entries for the plan, and then acts on them at its rate."""

from collections.abc import Callable, Generator
from copy import deepcopy
from dataclasses import dataclass

from topology.formats.commands import Command
from topology.formats.offsets import OffsetProgress
from topology.formats.status import ExpiredRange, Job, JobPartitionProgress, JobSpec, Plan, PlanBound
from topology.jobs.actions import ACTIONS
from topology.jobs.entries import EntryDeferredError, EntrySkippedError
from topology.jobs.entry_filter import EntryFilter
from topology.jobs.outdated_marker import OutdatedMarker
from topology.jobs.pending_records import PendingRecords
from topology.jobs.rate_limiter import RateLimiter
from topology.jobs.scanner import JobScanner
from topology.kafka.record_collector import RecordCollector
from topology.policy import job_progress
from topology.policy.selection import Selection
from topology.state.rows import JobCheckpoint, TaskMetadata
from topology.stores.task_stores import TaskStores
from topology.tasks.context import TaskContext, TaskControl, WorkerServices
from topology.tasks.steps import ROWS_PER_STEP, Steps

_MAX_ACTIONS_PER_STEP = 500  # a step delays the handlers for some milliseconds
_MAX_BUFFERED_BYTES = 4 << 20  # in the record collector; above it, a job waits for the commit
_MAX_PLAN_CAUSES = 100


@dataclass(frozen=True)
class JobDependencies:
    """The parts of a stream task that its jobs use."""

    task: TaskControl
    metadata: TaskMetadata
    stores: TaskStores
    collector: RecordCollector
    pending_records: PendingRecords
    outdated_marker: OutdatedMarker
    get_source_progress: Callable[[], OffsetProgress]
    get_running_ids: Callable[[], set[str]]


class PartitionJob:
    """All that must survive the task is in its `JobCheckpoint`."""

    def __init__(
        self,
        context: TaskContext,
        services: WorkerServices,
        dependencies: JobDependencies,
        job: Job,
        spec: JobSpec,
        request: Command,
    ) -> None:
        """`request` is that of `spec`, decrypted."""
        stores, partition = dependencies.stores, context.partition
        self._job, self._spec, self._request, self._partition = job, spec, request, partition
        self._dependencies, self._task, self._clock = dependencies, dependencies.task, services.clock
        self._checkpoints, self._collector = stores.job_checkpoints, dependencies.collector
        self._filter = EntryFilter(context, stores, request, dependencies.get_running_ids)
        self._action = ACTIONS[request.command](context, services, stores, request, self._filter.skips_outdated)
        sent_at_ms = None if request.selects_pending else spec.planned_at or job.at
        selection = Selection.from_command(request, sent_at_ms, spec.dead_before)
        self._scanner = JobScanner(partition, stores, services.codec, request, selection, self._filter)
        self._rate_limiter = RateLimiter((partition + 1) / spec.partitions)  # so that partitions start in turn
        self._probe_count: int | None = None
        self._steps = self._run_steps()

    def run_step(self, job: Job) -> bool:
        """`job` is the latest document of the job. Returns whether the next step can run at once."""
        self._job = job
        return next(self._steps)

    def close(self) -> None:
        self._steps.close()
        self._scanner.close()

    def _run_steps(self) -> Generator[bool]:
        """Continues from the checkpoint of the previous owner, if there is one. Only `close` ends it."""
        job_id, partition, scanner = self._job.id, self._partition, self._scanner
        checkpoint = self._checkpoints.checkpoints.get(job_id)
        if self._spec.bounds is not None and partition not in self._spec.bounds:  # the confirmed plan counted none
            checkpoint = checkpoint or self._checkpoints.create(JobPartitionProgress(job_id, partition, Plan()))
        else:
            if self._filter.skips_outdated or self._request.outdated:
                yield from self._dependencies.outdated_marker.wait_until_current()
            scanner.bound = checkpoint.progress.bound if checkpoint else self._create_bound()
            yield from scanner.open(self._dependencies.pending_records)
        if checkpoint is None:
            yield from self._count_entries(plan := Plan(), None)
            checkpoint = self._checkpoints.create(JobPartitionProgress(job_id, partition, plan, bound=scanner.bound))
        progress = checkpoint.progress
        while self._job.phase == "plan":
            if job_progress.needs_recount(self._job, progress):
                yield from self._count_entries(plan := Plan(), self._job.partitions[partition])
                progress.plan, progress.is_recounted = plan, True
                self._checkpoints.mark_dirty(job_id, urgent=True)
            yield False
        while True:
            yield self._job.state == "running" and self._apply_action(checkpoint)

    def _create_bound(self) -> PlanBound:
        if self._spec.bounds is not None:
            return deepcopy(self._spec.bounds[self._partition])
        metadata = self._dependencies.metadata
        metadata.sequence += 1
        source_progress = self._dependencies.get_source_progress() if self._request.selects_pending else None
        return PlanBound(metadata.sequence - 1, source_progress)

    def _count_entries(self, plan: Plan, limit: int | None) -> Steps:
        yield from self._scanner.count_entries(plan, limit)
        plan.causes = dict(sorted(plan.causes.items(), key=lambda pair: -pair[1])[:_MAX_PLAN_CAUSES])

    def _get_allowed_count(self, progress: JobPartitionProgress) -> int:
        """How many entries this step may act on. If the rate is what limits it, a timer wakes the task."""
        job, partition = self._job, self._partition
        allowed_count = min(_MAX_ACTIONS_PER_STEP, job.partitions.get(partition, 0) - progress.sent)
        if job.command != "redrive" or allowed_count <= 0:
            return allowed_count
        if self._probe_count is None:
            self._probe_count = job_progress.split_proportionally(job_progress.PROBE_REPLAY_COUNT, job.partitions)[
                partition
            ]
        allowed_count = min(
            allowed_count, job_progress.get_replay_capacity(job, self._request, progress, self._probe_count)
        )
        if rate := job_progress.get_partition_rate(job, partition):
            now_ms = self._clock.now_ms()
            if (token_count := self._rate_limiter.refill(rate, now_ms)) < allowed_count:
                allowed_count = token_count
                self._task.schedule_timer(now_ms + self._rate_limiter.get_wait_ms(rate), self._task.wake)
        return allowed_count

    def _apply_action(self, checkpoint: JobCheckpoint) -> bool:
        """Acts on the next entries. Returns whether more can follow at once."""
        job, progress, collector = self._job, checkpoint.progress, self._collector
        if progress.is_over_failure_limit or collector.size_bytes > _MAX_BUFFERED_BYTES or self._task.is_overloaded():
            return False
        if (allowed_count := self._get_allowed_count(progress)) <= 0:
            return False
        initial_count, initial_cursor = progress.sent, checkpoint.cursor
        is_scan_complete = is_deferred = False
        for row_count, (cursor, selected) in enumerate(self._scanner.scan(checkpoint.cursor), 1):
            if selected and not selected.skip_reason:
                try:
                    self._action.apply(job, progress, selected)
                    progress.sent += 1
                    if self._spec.dead_before:
                        progress.expired = ExpiredRange.extend(progress.expired, selected.key)
                except EntrySkippedError as error:
                    progress.left_out[str(error)] = progress.left_out.get(str(error), 0) + 1
                except EntryDeferredError:
                    is_deferred = True
                    break
            checkpoint.cursor = cursor
            is_step_full = row_count == ROWS_PER_STEP or collector.size_bytes > _MAX_BUFFERED_BYTES
            if is_step_full or progress.sent - initial_count == allowed_count:
                break
        else:
            is_scan_complete = True
        if job.rate:
            self._rate_limiter.consume(progress.sent - initial_count)
        quota = job.partitions[self._partition]
        if is_scan_complete and (missing_count := quota - progress.sent - sum(progress.left_out.values())) > 0:
            progress.left_out[job_progress.REASON_CHANGED] = missing_count
        if is_deferred and checkpoint.cursor == initial_cursor:
            return False
        progress.finished = is_scan_complete or progress.sent >= quota
        # While few replays may be in flight, each round of them waits for a commit, so that commit is urgent.
        self._checkpoints.mark_dirty(job.id, urgent=progress.finished or progress.in_flight > progress.succeeded)
        return not progress.finished
