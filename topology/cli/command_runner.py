"""The steps shared by all commands that change state: plan, confirm, send, wait and report."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from rich.console import Console

from topology.cli import EXIT_FAILURE, EXIT_NO_REPLY
from topology.cli.output import (
    STDERR,
    STDOUT,
    print_error,
    print_fields,
    print_json,
    print_line,
    print_notice,
    require_confirmation,
    show_progress,
)
from topology.client import commands
from topology.client.jobs import describe_shortfall
from topology.client.session import Session
from topology.client.status import get_causes
from topology.client.timestamps import format_time_span
from topology.formats.commands import Command
from topology.formats.status import Job

_MAX_BREAKDOWN_ITEMS = 12


@contextmanager
def watch_progress(title: str) -> Iterator[commands.PollCallback]:
    """Yield a callback that shows job progress and warns if no worker is up. Exit with EXIT_NO_REPLY on NoReply."""
    was_worker_up = True

    def watch(job: Job | None, is_worker_up: bool) -> None:
        nonlocal was_worker_up
        if was_worker_up and not is_worker_up:
            print_notice("No worker is up. Kafka keeps the command; waiting for a worker to run it.", "yellow")
        was_worker_up = is_worker_up
        if job and job.total:
            completed_count = job.succeeded + job.failed if job.command == "redrive" else job.sent
            bar.update(
                completed_count, job.total, f"{job.failed:,} failed, {'probing' if job.phase == 'probe' else job.state}"
            )

    try:
        with show_progress(title) as bar:
            yield watch
    except commands.NoReplyError as error:
        print_error(str(error))
        raise SystemExit(EXIT_NO_REPLY) from None


@contextmanager
def _print_on_interrupt(message: str, *, dry_run: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if not dry_run:
            print_notice(message)
        raise


def send_command(session: Session, args: Namespace, command: Command) -> commands.CommandHandle:
    command_id = command.id or commands.generate_command_id(command.command)
    message = f"Stopped while sending, so the outcome of {command_id} is unknown. See `dlq jobs {command_id}`."
    with _print_on_interrupt(message, dry_run=command.dry_run), watch_progress(command_id):
        return commands.send_command(session, replace(command, id=command_id), args.timeout or None)


def wait_for_job(
    session: Session,
    args: Namespace,
    handle: commands.CommandHandle,
    condition: Callable[[Job], bool] = commands.is_finished,
) -> Job:
    message = f"Stopped waiting, but {handle.id} goes on. See `dlq jobs {handle.id}`, or `dlq cancel {handle.id}`."
    with _print_on_interrupt(message, dry_run=handle.dry_run), watch_progress(handle.id) as watch:
        return commands.wait_for_reply(session, handle, condition, args.timeout or None, watch)


def confirm_plan(session: Session, args: Namespace, command: Command) -> Command | Job:
    """Return the confirmed command to send, or the plan's job if it is a dry run, has failed or selects nothing."""
    commands.prepare_command(session, command)
    if (args.yes or command.plan) and not command.dry_run:
        return command
    with watch_progress("Planning") as watch:
        plan_job = commands.plan_command(session, command, args.timeout or None, watch)
    if command.dry_run or plan_job.state != "done" or not plan_job.total:
        return plan_job
    print_plan(session, plan_job, STDERR)
    require_confirmation(
        f"{command.command.capitalize()} {plan_job.total:,}{' permanently' * (command.command == 'erase')}?"
    )
    return replace(command, plan=plan_job.id)


def _format_breakdown(counts: dict[str, int]) -> list[str]:
    sorted_counts = sorted(counts.items(), key=lambda pair: -pair[1])
    overflow = (
        [f"and {len(sorted_counts) - _MAX_BREAKDOWN_ITEMS:,} more"] if len(sorted_counts) > _MAX_BREAKDOWN_ITEMS else []
    )
    return [f"{count:,} {name}" for name, count in sorted_counts[:_MAX_BREAKDOWN_ITEMS]] + overflow


def print_plan(session: Session, job: Job, console: Console = STDOUT) -> None:
    if not (plan := job.plan):
        return
    cause_groups = get_causes(session, job.topic, include_closed=True) if job.topic in session.list_topics() else []
    error_types = {group.fingerprint: group.error_type for group in cause_groups}
    causes = _format_breakdown(
        {f"of {name} {error_types.get(name, '')}".rstrip(): count for name, count in plan.causes.items()}
    )
    rate_text = job.rate and f"{job.rate:g} per second, so at least {format_time_span(1000 * (job.seconds or 0))}"
    print_line(f"Plan: {job.command} {job.total:,} of {job.topic}", "bold", console)
    print_fields(
        [
            *(("" if index else "causes", line) for index, line in enumerate(causes)),
            (
                "partitions",
                ", ".join(
                    _format_breakdown({f"in #{name}": count for name, count in sorted(job.partitions.items()) if count})
                ),
            ),
            ("target", job.target),
            ("rate", "no cap" if job.rate == 0 else rate_text),
            *(("" if index else "left out", line) for index, line in enumerate(_format_breakdown(plan.left_out))),
            ("in tiers", f"{plan.waiting:,} more match, but are not dead yet" if plan.waiting else None),
        ],
        console,
    )


def format_outcome(job: Job) -> str:
    if job.command == "redrive" and job.state != "rejected":
        return f"{job.sent:,} of {job.total:,} sent, {job.succeeded:,} succeeded, {job.failed:,} failed"
    return f"{job.sent:,} of {job.total:,} acted on" if job.plan else ""


def report_job(session: Session, args: Namespace, job: Job) -> int:
    """Prints a reply, and returns the exit code for it."""
    is_plan = bool(job.request and job.request.dry_run)
    # Without --dry-run, `job` is a plan only if that left nothing to confirm; its shortfall is then an error.
    shortfall = None if is_plan and getattr(args, "dry_run", True) else describe_shortfall(job)
    succeeded = not shortfall and (not job.ended or (job.state == "done" and not job.failed))
    if args.json:
        print_json(job)
    if job.state == "rejected":
        print_error(f"{job.id} was rejected: {job.message}")
    elif args.json:
        pass
    elif is_plan:
        print_plan(session, job)
        print_line(f"{job.message or f'The {job.command} would be accepted.'} Nothing was changed.")
        if job.state == "done" and job.total:
            print_line(f"To act on these entries and no others, replace --dry-run with --plan {job.id}")
    else:
        print_line(
            f"{job.id} is {job.state}: {format_outcome(job)}".removesuffix(": ") + ".", "green" if succeeded else "red"
        )
        print_fields([("left out", ", ".join(_format_breakdown(job.left_out))), ("message", job.message)])
    if shortfall:
        print_error(f"The {job.command} leaves out selected entries: {shortfall}.")
    return 0 if succeeded else EXIT_FAILURE


def execute_command(session: Session, args: Namespace, command: Command) -> int:
    """Send `command` without confirmation, wait until it has finished, and return the exit code."""
    return report_job(session, args, wait_for_job(session, args, send_command(session, args, command)))
