"""`dlq jobs` and `dlq audit`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import msgspec

from topology.cli.command_runner import format_outcome, print_plan, report_job, wait_for_job
from topology.cli.option_types import parse_integer
from topology.cli.options import add_json_option, add_optional_topic_argument, add_timeout_option, open_session
from topology.cli.output import print_fields, print_json, print_line, print_notice, print_table
from topology.cli.parser import Subcommand
from topology.client.commands import CommandHandle
from topology.client.jobs import get_job, list_audit_trail, list_jobs
from topology.client.session import Session
from topology.client.timestamps import format_time
from topology.errors import UserError
from topology.formats.status import Job

_DEFAULT_ROW_LIMIT = 50


def _add_limit_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--limit", type=parse_integer, metavar="N", help=f"the latest N (default for a table: {_DEFAULT_ROW_LIMIT})"
    )


def _print_jobs(
    args: Namespace, found_jobs: list[Job], headings: list[str], rows: list[list[object]], empty_message: str
) -> None:
    if args.json:
        for listed_job in found_jobs[: args.limit]:
            print_json(listed_job)
    elif not (row_count := print_table(headings, rows[: args.limit or _DEFAULT_ROW_LIMIT])):
        print_line(empty_message)
    elif row_count < len(found_jobs):
        print_notice(f"These are the latest {row_count:,} of {len(found_jobs):,}. For more, add --limit N.", "dim")


def add_jobs_options(parser: ArgumentParser) -> None:
    parser.add_argument("topic_or_job", nargs="?", metavar="TOPIC|JOB", help="one topic's jobs, or one job in full")
    parser.add_argument("--wait", action="store_true", help="follow the job, and exit 0 only if it succeeded")
    _add_limit_option(parser)
    add_timeout_option(parser, "30s", "with --wait, how long to wait for a worker (default: 30s; 0: no timeout)")
    add_json_option(parser)


def run_jobs(args: Namespace) -> int:
    with open_session(args) as session:
        if args.topic_or_job and args.topic_or_job not in session.list_topics():
            return _show_job(session, args, get_job(session, args.topic_or_job))
        if args.wait:
            raise UserError("--wait follows one job. Give its id, as `dlq jobs` lists it.")
        found_jobs = list_jobs(session, args.topic_or_job)
    headings = ["JOB", "TOPIC", "STARTED", "STATE", "TOTAL", "SENT", "SUCCEEDED", "FAILED", "MESSAGE"]
    rows = list(map(_format_job_row, found_jobs))
    _print_jobs(args, found_jobs, headings, rows, "No re-drives yet.")
    return 0


def _format_job_row(listed_job: Job) -> list[object]:
    counts = [listed_job.total, listed_job.sent, listed_job.succeeded, listed_job.failed]
    return [listed_job.id, listed_job.topic, format_time(listed_job.at), listed_job.state, *counts, listed_job.message]


def _show_job(session: Session, args: Namespace, found_job: Job) -> int:
    if not args.json:
        print_plan(session, found_job)
        by, why = (found_job.request.by, found_job.request.why) if found_job.request else (None, None)
        print_fields(
            [
                ("started", format_time(found_job.at)),
                ("by", by),
                ("why", why),
                ("fields", _format_request_fields(found_job)),
            ]
        )
        print_fields(_describe_expired(found_job))
    if args.wait:
        return report_job(session, args, wait_for_job(session, args, CommandHandle(found_job.id, found_job.offset)))
    report_job(session, args, found_job)
    return 0


def _describe_expired(found_job: Job) -> Iterator[tuple[str, str]]:
    for partition, expired in sorted(found_job.expired.items()):
        yield "expired", f"{expired.count:,} in #{partition}, offsets {expired.first_offset} to {expired.last_offset}"
        yield from (("", record_id) for record_id in expired.ids)
        if omitted_count := expired.count - len(expired.ids):
            yield "", f"and {omitted_count:,} more"


def _format_request_fields(found_job: Job) -> str:
    request_fields = msgspec.to_builtins(found_job.request) if found_job.request else {}
    if len(ids := request_fields.get("ids", ())) > 3:
        request_fields["ids"] = [*ids[:3], "..."]
    field_names = (name for name in request_fields if name not in ("command", "id", "topic", "by", "why"))
    return " ".join(f"{name}={json.dumps(request_fields[name], ensure_ascii=False)}" for name in field_names)


def add_audit_options(parser: ArgumentParser) -> None:
    add_optional_topic_argument(parser)
    _add_limit_option(parser)


def run_audit(args: Namespace) -> int:
    with open_session(args) as session:
        found_jobs = list_audit_trail(session, args.topic)
    rows: list[list[object]] = []
    for listed_job in found_jobs:
        by, why = (listed_job.request.by, listed_job.request.why) if listed_job.request else (None, None)
        details = "; ".join(
            filter(None, [why, _format_request_fields(listed_job), format_outcome(listed_job), listed_job.message])
        )
        rows.append(
            [
                format_time(listed_job.at),
                by,
                listed_job.command,
                listed_job.topic,
                listed_job.id,
                listed_job.state,
                details,
            ]
        )
    _print_jobs(
        args, found_jobs, ["WHEN", "WHO", "COMMAND", "TOPIC", "ID", "STATE", "WHY AND WHAT"], rows, "No commands yet."
    )
    return 0


SUBCOMMANDS = {
    "jobs": Subcommand(add_jobs_options, run_jobs),
    "audit": Subcommand(add_audit_options, run_audit),
}
