"""`dlq skip`, `archive`, `restore`, `erase` and `classify`."""

from argparse import ArgumentParser, Namespace

from topology.cli.command_runner import confirm_plan, execute_command, report_job
from topology.cli.option_types import parse_text
from topology.cli.options import (
    add_command_options,
    add_plan_option,
    add_selection_options,
    build_command,
    open_session,
    require_selector,
    sync_cache,
)
from topology.cli.parser import Subcommand
from topology.formats.status import Job


def add_close_options(parser: ArgumentParser) -> None:
    add_selection_options(parser)
    add_command_options(parser, has_prompt=True, requires_why=True)
    add_plan_option(parser)


def add_restore_options(parser: ArgumentParser) -> None:
    add_selection_options(parser)
    add_command_options(parser, has_prompt=True)
    add_plan_option(parser)


def run_triage(args: Namespace) -> int:
    with open_session(args) as session:
        require_selector(command := build_command(session, args, args.name))
        if isinstance(confirmed := confirm_plan(session, args, command), Job):
            return report_job(session, args, confirmed)
        exit_code = execute_command(session, args, confirmed)
        if command.command == "erase" and command.topic and session.get_cache(command.topic).path.exists():
            sync_cache(session, command.topic)  # other users' caches drop the payloads at their next sync
    return exit_code


def add_classify_options(parser: ArgumentParser) -> None:
    parser.add_argument("topic", metavar="TOPIC")
    parser.add_argument("--fingerprint", type=parse_text, required=True, help="the cause, as `dlq groups` shows it")
    parser.add_argument("--category", required=True, choices=["bug", "data", "permanent", "none"])
    parser.add_argument("--note", type=parse_text, metavar="TEXT", help="a note on the cause")
    add_command_options(parser)


def run_classify(args: Namespace) -> int:
    with open_session(args) as session:
        return execute_command(session, args, build_command(session, args, "classify"))


SUBCOMMANDS = {
    "skip": Subcommand(add_close_options, run_triage),
    "archive": Subcommand(add_close_options, run_triage),
    "erase": Subcommand(add_close_options, run_triage),
    "restore": Subcommand(add_restore_options, run_triage),
    "classify": Subcommand(add_classify_options, run_classify),
}
