"""The state machine of a job: each partition's quota, rate and in-flight limit, and the transitions between phases.

plan   every task counts the entries that it would act on
probe  a re-drive sends a few replays, and more only as they succeed
act    every task processes its quota
over   the counts are final
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from topology.formats.commands import DEFAULT_ABORT_ABOVE, Command
from topology.formats.status import Job, JobPartitionProgress, Plan

PROBE_REPLAY_COUNT = 24
COHORT_SIZE = 100  # consecutive replays of one partition whose failure ratio is evaluated together
# Keys of `left_out`. They are stored, and printed by `--json`.
REASON_OUTDATED = "outdated by a later record of their key (use include_outdated)"
REASON_ERASED = "erased while in flight"
REASON_CHANGED = "closed or changed since the plan"
REASON_BEYOND_LIMIT = "beyond the limit"
_MIN_ABORT_SAMPLE_SIZE = 10
_IN_FLIGHT_WINDOW_SECONDS = 10
_MIN_IN_FLIGHT, _MAX_IN_FLIGHT = 100, 40_000


def split_proportionally(total: int, sizes: Mapping[int, int]) -> dict[int, int]:
    """Split at most `total` in proportion to `sizes`, by the largest remainder method."""
    total_size = sum(sizes.values())
    if total >= total_size:
        return dict(sizes)
    quotas = {key: size * total // total_size for key, size in sizes.items()}
    for key in sorted(sizes, key=lambda key: (-(sizes[key] * total % total_size), key))[: total - sum(quotas.values())]:
        quotas[key] += 1
    return quotas


def get_abort_threshold(request: Command) -> float:
    return DEFAULT_ABORT_ABOVE if request.abort_above is None else request.abort_above


def get_partition_rate(job: Job, partition: int) -> float:
    """Split `job.rate` by quota, so that all partitions finish together and the total rate stays constant."""
    return (job.rate or 0) * job.partitions[partition] / job.total


def get_replay_capacity(job: Job, request: Command, progress: JobPartitionProgress, probe_count: int) -> int:
    """Return how many more replays the partition may send now. `probe_count` is its part of PROBE_REPLAY_COUNT."""
    rate_based_limit = (job.rate or _MAX_IN_FLIGHT) * _IN_FLIGHT_WINDOW_SECONDS
    job_limit = request.max_in_flight or min(max(rate_based_limit, _MIN_IN_FLIGHT), _MAX_IN_FLIGHT)
    partition_limit = max(1, int(job_limit * job.partitions[progress.partition] / job.total))
    slow_start_credit = 4 * progress.succeeded
    if job.phase == "probe":  # a failure frees no capacity, so a broken handler receives only the probes
        return min(partition_limit - progress.in_flight, probe_count + slow_start_credit - progress.sent)
    return min(partition_limit, max(probe_count, 4) + slow_start_credit) - progress.in_flight


def _sum_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for partition_counts in counts:
        total.update(partition_counts)
    return dict(total.most_common())


def needs_recount(job: Job, progress: JobPartitionProgress) -> bool:
    """Return true if a dry run must wait for the partition to count which entries are within the job's `limit`."""
    return not progress.is_recounted and 0 < job.partitions.get(progress.partition, 0) < progress.plan.matched


def advance_job(
    job: Job,
    request: Command,
    progresses: list[JobPartitionProgress],
    partition_count: int,
    confirmed_plan: Job | None = None,
) -> Job:
    """Return `job` updated from the progress of its partitions. The result equals `job` if nothing has changed.

    `confirmed_plan` is the dry run that `request.plan` names.
    """
    if not job.ended and (error := next((progress.error for progress in progresses if progress.error), None)):
        job = abort_on_error(job, error)
    if job.phase == "plan":
        if job.ended:
            return replace(job, phase="over")
        if len(progresses) < partition_count:
            return job
        return _finish_plan(
            job if job.plan else _build_plan(job, request, progresses, confirmed_plan), request, progresses
        )
    progresses = [progress for progress in progresses if job.partitions.get(progress.partition)]
    job = replace(
        job,
        sent=sum(progress.sent - sum(progress.withdrawn.values()) for progress in progresses),
        succeeded=sum(progress.succeeded for progress in progresses),
        failed=sum(progress.failed for progress in progresses),
        left_out=_sum_counts(
            [job.plan.left_out if job.plan else {}]
            + [progress.left_out for progress in progresses]
            + [progress.withdrawn for progress in progresses]
        ),
        expired={progress.partition: progress.expired for progress in progresses if progress.expired},
    )
    if len(progresses) < len(job.partitions):
        return job
    if all(progress.finished for progress in progresses):
        if any(progress.in_flight for progress in progresses):
            return job
        return replace(job, phase="over", state=job.state if job.ended else "done")
    if job.ended or job.command != "redrive":
        return job
    # A success is reported immediately and a failure only after its retries, so the ratio's denominator is `sent`.
    abort_threshold = get_abort_threshold(request)
    if job.failed > abort_threshold * max(job.sent, _MIN_ABORT_SAMPLE_SIZE) or any(
        progress.is_over_failure_limit for progress in progresses
    ):
        message = (
            f"More than {abort_threshold:.0%} of recent replays failed again. "
            "Check the fix with `dlq try`, then re-drive."
        )
        return replace(job, state="aborted", message=message)
    if job.phase == "probe":
        probe_quotas = split_proportionally(PROBE_REPLAY_COUNT, job.partitions)
        is_probe_finished = all(
            not progress.in_flight and (progress.finished or progress.sent >= probe_quotas[progress.partition])
            for progress in progresses
        )
        if is_probe_finished or job.succeeded >= (1 - abort_threshold) * sum(probe_quotas.values()):
            return replace(job, phase="act")
    return job


def abort_on_error(job: Job, error: str) -> Job:
    message = f"An internal error ended the job: {error}. Nothing is lost, and the worker's log has the trace."
    return replace(job, state="aborted", message=message)


def _build_plan(job: Job, request: Command, progresses: list[JobPartitionProgress], confirmed_plan: Job | None) -> Job:
    matched = {progress.partition: progress.plan.matched for progress in progresses if progress.plan.matched}
    if confirmed_plan:
        quotas = {
            partition: min(count, confirmed_plan.partitions.get(partition, 0)) for partition, count in matched.items()
        }
    else:
        quotas = split_proportionally(request.limit or sum(matched.values()), matched)
    total = sum(quotas.values())
    if confirmed_plan:
        left_out = {**confirmed_plan.left_out, REASON_CHANGED: confirmed_plan.total - total}
    else:
        left_out = {
            **_sum_counts(progress.plan.left_out for progress in progresses),
            REASON_BEYOND_LIMIT: sum(matched.values()) - total,
        }
    plan = Plan(
        matched=sum(matched.values()),
        left_out={reason: count for reason, count in left_out.items() if count},
        waiting=sum(progress.plan.waiting for progress in progresses),
    )
    quotas = {partition: quota for partition, quota in quotas.items() if quota}
    seconds = total / job.rate if job.rate else None
    return replace(job, plan=plan, partitions=quotas, total=total, seconds=seconds, left_out=plan.left_out)


def _finish_plan(job: Job, request: Command, progresses: list[JobPartitionProgress]) -> Job:
    assert job.plan is not None
    progresses = [progress for progress in progresses if progress.partition in job.partitions]
    if request.dry_run and any(needs_recount(job, progress) for progress in progresses):
        return job
    job = replace(job, plan=replace(job.plan, causes=_sum_counts(progress.plan.causes for progress in progresses)))
    if not job.total:
        reasons = ", ".join(f"{count} {reason}" for reason, count in job.left_out.items())
        job.message = f"Nothing to do. Left out: {reasons}." if reasons else "Nothing matches."
    if request.dry_run:
        job.bounds = {progress.partition: progress.bound for progress in progresses if progress.bound}
    if not job.total or request.dry_run:
        return replace(job, state="done", phase="over")
    return replace(job, phase="probe" if job.command == "redrive" else "act")
