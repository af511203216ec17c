"""Re-drives and the audit trail, from the replies in the status topic."""

from topology.client.session import Session
from topology.errors import UserError
from topology.formats.status import Job
from topology.policy.job_progress import REASON_BEYOND_LIMIT, REASON_OUTDATED
from topology.utils.text import format_suggestion

# Entries skipped for these reasons are not a shortfall: they are already in the requested state.
_EXPECTED_REASONS = frozenset({REASON_BEYOND_LIMIT, "already open"})


def list_audit_trail(session: Session, topic: str | None = None) -> list[Job]:
    """Return every command except dry runs, including rejected ones, newest first."""
    if topic:
        session.require_topic(topic)
    with session.lock_status_view() as status_view:
        audited_jobs = [entry for entry in status_view.get_all(Job) if not (entry.request and entry.request.dry_run)]
    return sorted(
        (entry for entry in audited_jobs if topic in (None, entry.topic)), key=lambda entry: (-entry.at, -entry.offset)
    )


def list_jobs(session: Session, topic: str | None = None) -> list[Job]:
    """Return all re-drives and every other command that has not ended, newest first."""
    return [entry for entry in list_audit_trail(session, topic) if entry.command == "redrive" or not entry.ended]


def get_job(session: Session, job_id: str) -> Job:
    with session.lock_status_view() as status_view:
        if stored_job := status_view.get(Job, job_id):
            return stored_job
    hint = format_suggestion(job_id, [recent_job.id for recent_job in list_jobs(session)[:10]])
    raise UserError(f"There is no job {job_id!r}; a command becomes a job when a worker reads it. {hint}")


def describe_shortfall(job: Job) -> str | None:
    """Describe the selected entries that `job` skipped (so far, if it is running) by reason, or return None."""
    if job.request is None:
        return None
    acted_count = job.sent if job.ended and not job.request.dry_run else job.total
    if job.request.limit and acted_count >= job.request.limit:
        return None
    skipped_counts = {reason: count for reason, count in job.left_out.items() if reason not in _EXPECTED_REASONS}
    if acted_count:
        skipped_counts.pop(REASON_OUTDATED, None)
    if job.command == "erase" and job.plan and job.plan.waiting:
        skipped_counts["not dead yet (erase them by key or id)"] = job.plan.waiting
    return ", ".join(f"{count:,} {reason}" for reason, count in skipped_counts.items()) or None


def is_successful(job: Job) -> bool:
    return job.state == "done" and not job.failed and not describe_shortfall(job)
