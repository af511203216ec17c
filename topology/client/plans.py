"""Two-step commands: a dry run produces a plan, and a later request, possibly from another process, confirms it."""

from typing import Any

from msgspec.structs import replace

from topology.client import commands
from topology.client.session import Session
from topology.errors import UserError
from topology.formats.commands import Command
from topology.formats.status import Job

_PLAN_ID_PREFIX = "plan-"


def request_plan(session: Session, command: Command) -> commands.CommandHandle:
    """Send `command` as a dry run. `why` is a placeholder until confirmation, since even a dry-run skip requires it."""
    return commands.send_command(
        session, replace(command, id=commands.generate_command_id("plan"), dry_run=True, why="a plan")
    )


def get_planned_command(plan: Job, key: str | None = None) -> Command:
    """Reconstruct the command that `plan` is a dry run of.

    The reply stores no `key` and at most 100 ids, so the digest verifies that the selection is complete.
    """
    request = plan.request and replace(plan.request, key=key)
    if not (request and request.dry_run and request.topic and request.compute_digest() == plan.digest):
        raise UserError(f"{plan.id} does not hold its whole selection, so it cannot be carried out. Make a new plan.")
    # The id is derived from the plan's id, so repeated confirmations are deduplicated.
    command_id = f"{request.command}-{plan.id.removeprefix(_PLAN_ID_PREFIX)}"[:100]
    return replace(request, id=command_id, dry_run=False, by=None, why=None)


def build_confirmed_command(plan: Job, key: str | None, **overrides: Any) -> Command:
    """`overrides` are fields that do not affect the selection, such as `by`, `why` and `rate`."""
    if plan.state != "done" or not plan.total:
        raise UserError(f"{plan.id} has nothing to carry out. Make a new plan.")
    return replace(get_planned_command(plan, key), plan=plan.id, **overrides)


def get_accepted_job(session: Session, command_id: str | None) -> Job | None:
    """Return the job that has used `command_id`, as of the last `session.refresh`."""
    with session.lock_status_view() as status_view:
        return status_view.get_accepted_job(command_id)
