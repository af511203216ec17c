"""`dlq redrive`."""

import time
from argparse import ArgumentParser, Namespace

from topology.cli.command_runner import confirm_plan, print_plan, report_job, send_command, wait_for_job
from topology.cli.option_types import parse_integer, parse_rate, parse_ratio
from topology.cli.options import (
    add_command_options,
    add_plan_option,
    add_selection_options,
    build_command,
    open_session,
    require_selector,
)
from topology.cli.output import print_notice
from topology.cli.parser import Subcommand
from topology.client import commands
from topology.formats.status import Job

_START_TIMEOUT_SECONDS = 10.0  # a low rate can delay the first replay for much longer


def add_redrive_options(parser: ArgumentParser) -> None:
    add_selection_options(parser)
    add_argument = parser.add_argument
    add_argument(
        "--rate", type=parse_rate, metavar="N", help="records per second over the whole job (default: 100; 0: no cap)"
    )
    add_argument("--target", choices=["source", "private"], help="the source topic, or a tier that only this app reads")
    add_argument("--force", action="store_true", help="also entries that have had their max_redrives")
    add_argument(
        "--include-outdated", action="store_true", help="also entries whose key has a later record that passed"
    )
    add_argument(
        "--abort-above", type=parse_ratio, metavar="RATIO", help="abort when more recent replays fail (default: 20%%)"
    )
    add_argument("--max-in-flight", type=parse_integer, metavar="N", help="the maximum number of replays in flight")
    add_argument("--wait", action="store_true", help="follow it to its end, and exit 0 only if every replay succeeded")
    add_command_options(parser, has_prompt=True)
    add_plan_option(parser)


def run_redrive(args: Namespace) -> int:
    with open_session(args) as session:
        require_selector(command := build_command(session, args, "redrive"))
        if isinstance(confirmed := confirm_plan(session, args, command), Job):
            return report_job(session, args, confirmed)
        handle = send_command(session, args, confirmed)
        job = wait_for_job(session, args, handle, commands.is_planned)
        if args.yes and not args.json:
            print_plan(session, job)
        # Workers detect an unusable entry only when they read it, after planning, so wait for the first replay.
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS

        def has_started(current: Job) -> bool:
            return bool(current.sent) or current.state != "running" or time.monotonic() > deadline

        job = wait_for_job(session, args, handle, commands.is_finished if args.wait else has_started)
        exit_code = report_job(session, args, job)
    if not job.ended and not args.json:
        print_notice(f"Follow it with `dlq jobs {job.id} --wait`.", "dim")
    return exit_code


SUBCOMMANDS = {"redrive": Subcommand(add_redrive_options, run_redrive)}
