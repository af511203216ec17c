"""`dlq pause`, `resume`, `cancel`, `throttle` and `handback`."""

from argparse import ArgumentParser, Namespace

from topology.cli.command_runner import execute_command, watch_progress
from topology.cli.option_types import parse_rate, parse_text
from topology.cli.options import add_command_options, add_json_option, add_timeout_option, build_command, open_session
from topology.cli.output import print_json, print_line, print_notice, print_table
from topology.cli.parser import Subcommand
from topology.client.handback import hand_back
from topology.errors import UserError
from topology.formats.status import Ledger


def add_resume_options(parser: ArgumentParser) -> None:
    target_group = parser.add_mutually_exclusive_group(required=True)
    target_group.add_argument("topic", nargs="?", metavar="TOPIC", help="a source topic")
    target_group.add_argument("--job", type=parse_text, help="a re-drive, instead of a topic")
    add_command_options(parser)


def add_pause_options(parser: ArgumentParser) -> None:
    add_resume_options(parser)
    parser.add_argument("--source-only", action="store_true", help="keep processing the topic's retries")


def add_cancel_options(parser: ArgumentParser) -> None:
    target_group = parser.add_mutually_exclusive_group(required=True)
    target_group.add_argument("job_id", nargs="?", type=parse_text, metavar="JOB", help="the re-drive's id")
    target_group.add_argument("--job", type=parse_text, help="the same as JOB")
    add_command_options(parser)


def add_throttle_options(parser: ArgumentParser) -> None:
    add_cancel_options(parser)
    parser.add_argument("--rate", type=parse_rate, required=True, metavar="N", help="records per second (0: no cap)")


def run_control(args: Namespace) -> int:
    with open_session(args) as session:
        job_id = args.job or getattr(args, "job_id", None)
        return execute_command(session, args, build_command(session, args, args.name, job=job_id))


def add_handback_options(parser: ArgumentParser) -> None:
    parser.add_argument("topic", metavar="TOPIC")
    parser.add_argument(
        "--group", type=parse_text, help="the group to read it next (default: the one it was taken from)"
    )
    parser.add_argument("--why", type=parse_text, metavar="TEXT", help="the reason, for the audit trail")
    add_timeout_option(parser, "0", "how long to wait for the topic to drain (default: no timeout)")
    add_json_option(parser)


def run_handback(args: Namespace) -> int:
    reported_digit_count = None

    def on_drain(ledger: Ledger) -> None:
        nonlocal reported_digit_count
        # Print only when the digit count changes, so the output is logarithmic in remaining_count.
        remaining_count = ledger.waiting + ledger.held + ledger.replaying
        if remaining_count and len(str(remaining_count)) != reported_digit_count:
            reported_digit_count = len(str(remaining_count))
            print_notice(f"Draining: {ledger.waiting:,} waiting, {ledger.held:,} held, {ledger.replaying:,} in flight.")

    with open_session(args) as session:
        topic = session.require_topic(args.topic)
        # Only the workers see a decorator's `start` and a Faust app's `version`.
        with session.lock_status_view() as status_view:
            previous_group = next(
                (task.previous_group for task in status_view.get_tasks(topic) if task.previous_group), None
            )
        if not (group := args.group or previous_group or session.config.get_previous_group(topic)):
            raise UserError(f"{topic} was not taken over from a group. Name the one to read it next with --group.")
        pause_command = build_command(
            session, args, "pause", source_only=True, why=args.why or f"handback to group {group}"
        )
        try:
            with watch_progress("Draining") as watch:
                offsets = hand_back(session, pause_command, group, args.timeout or None, watch, on_drain)
        except KeyboardInterrupt:
            print_notice(f"Stopped, and {topic} stays paused. Run this again, or `dlq resume {topic}`.")
            raise
        with session.lock_status_view() as status_view:
            dead_count = status_view.get_ledger(topic).dead
    if args.json:
        print_json({"topic": topic, "group": group, "offsets": offsets, "dead": dead_count})
        return 0
    print_table(["PARTITION", "OFFSET"], ([partition, str(offset)] for partition, offset in offsets.items()))
    print_line(f"Group {group} now has these offsets of {topic}. Start its consumers.", "green")
    print_line(f"{topic} stays paused here, with {dead_count:,} dead. Resuming it would handle records a second time.")
    return 0


SUBCOMMANDS = {
    "pause": Subcommand(add_pause_options, run_control),
    "resume": Subcommand(add_resume_options, run_control),
    "cancel": Subcommand(add_cancel_options, run_control),
    "throttle": Subcommand(add_throttle_options, run_control),
    "handback": Subcommand(add_handback_options, run_handback),
}
