"""Options shared by several commands, and the Session, Command and Query that are built from them."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from topology.cli.option_types import (
    make_option_type,
    parse_base64,
    parse_fingerprint,
    parse_integer,
    parse_partitions,
    parse_record_ids,
    parse_seconds,
    parse_text,
)
from topology.cli.output import print_notice, show_progress
from topology.client.listing import Query
from topology.client.session import Session
from topology.client.timestamps import format_time, parse_time
from topology.config.loader import load_config
from topology.errors import UserError
from topology.formats.commands import SELECTORS, Command, CommandType
from topology.policy.selection import Selection

_REASONS = ("exhausted", "fatal", "undecodable", "crashed", "stale", "oversize", "imported")


@contextmanager
def open_session(args: Namespace) -> Iterator[Session]:
    """Open a Session for --config, and read the status topic."""
    # Silence the clients' retry warnings: a command does not retry, and prints its own error.
    logging.getLogger("topology.kafka").addHandler(logging.NullHandler())
    with Session(load_config(args.config)) as session:
        session.refresh()
        yield session


def sync_cache(session: Session, topic: str) -> None:
    with show_progress(f"Reading the dead letters of {topic}") as bar:
        session.get_cache(topic).sync(bar.update)


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_optional_topic_argument(parser: ArgumentParser) -> None:
    parser.add_argument("topic", nargs="?", metavar="TOPIC", help="a source topic (default: all)")
    add_json_option(parser)


def add_selection_options(parser: ArgumentParser) -> None:
    parser.add_argument("targets", nargs="+", metavar="TOPIC|ID", help="a source topic, or the ids of its records")
    add_argument = parser.add_argument_group("selection (an entry must match all of them)").add_argument
    add_argument("--all", action="store_true", help="every entry")
    add_argument(
        "--ids", nargs="+", action="extend", type=make_option_type(parse_record_ids), metavar="ID", help="these records"
    )
    add_argument("--fingerprint", type=parse_fingerprint, help="one cause, as `dlq groups` shows it")
    add_argument(
        "--error-type", type=parse_text, metavar="TYPE", help="the exception's name, with or without its module"
    )
    add_argument("--reason", choices=_REASONS, metavar="REASON", help=f"one of {', '.join(_REASONS)}")
    add_argument("--release", type=parse_text, help="the release that last failed")
    add_argument("--key", type=parse_text, help="the record's key, as text")
    add_argument("--key-base64", type=parse_base64, metavar="KEY", help="the record's key, for one that is not text")
    add_argument("--partitions", nargs="+", action="extend", type=parse_partitions, metavar="N", help="such as 0,3")
    add_argument(
        "--after", type=make_option_type(parse_time), metavar="TIME", help="last failed at or after, such as '2h ago'"
    )
    add_argument(
        "--before",
        type=make_option_type(parse_time),
        metavar="TIME",
        help="last failed before, such as '2027-01-05 12:00'",
    )
    add_argument("--outdated", action="store_true", help="a later record of the same key has passed")
    add_argument("--limit", type=parse_integer, metavar="N", help="at most this many")


def add_timeout_option(parser: ArgumentParser, default: str, help_text: str) -> None:
    parser.add_argument(
        "--timeout", type=make_option_type(parse_seconds), default=default, metavar="DURATION", help=help_text
    )


def add_command_options(parser: ArgumentParser, *, has_prompt: bool = False, requires_why: bool = False) -> None:
    add_argument = parser.add_argument
    add_argument(
        "--why", type=parse_text, required=requires_why, metavar="TEXT", help="the reason, for the audit trail"
    )
    add_argument("--by", type=parse_text, metavar="NAME", help="who is acting (default: user@host)")
    add_argument("--id", type=parse_text, help="names the command: the same id twice acts once (default: a new one)")
    add_argument("--dry-run", action="store_true", help="show what would happen, and change nothing")
    if has_prompt:
        add_argument("-y", "--yes", action="store_true", help="do not ask for confirmation")
    add_timeout_option(parser, "30s", "how long to wait for a worker (default: 30s; 0: no timeout)")
    add_json_option(parser)


def add_plan_option(parser: ArgumentParser) -> None:
    help_text = "act only on the entries that this --dry-run counted, without asking"
    parser.add_argument("--plan", type=parse_text, metavar="ID", help=help_text)


def _parse_targets(session: Session, targets: list[str]) -> tuple[str, list[str]]:
    """Split `targets` into one topic and record ids. An id contains colons, which a topic name cannot."""
    try:
        ids = [record_id for target in targets if ":" in target for record_id in parse_record_ids(target)]
    except ValueError as error:
        raise UserError(f"{error}.") from None
    topics = {session.require_topic(target) for target in targets if ":" not in target}
    topics = topics or {topic for record_id in ids for topic in session.get_candidate_topics(record_id)}
    if len(topics) != 1:
        raise UserError(f"Name one topic, out of: {', '.join(sorted(topics)) or 'none'}.")
    return topics.pop(), ids


def build_command(session: Session, args: Namespace, kind: CommandType, **fields: Any) -> Command:
    """Build a Command from the options named like its fields, and print how --after and --before were parsed."""
    option_fields = {name: value for name, value in vars(args).items() if name in Command.__struct_fields__}
    if "targets" in args:
        option_fields["topic"], ids = _parse_targets(session, args.targets)
        option_fields["ids"] = [*ids, *chain.from_iterable(args.ids or ())] or None
        option_fields["partitions"] = list(chain.from_iterable(args.partitions or ())) or None
        for name in ("after", "before"):
            if instant := option_fields[name]:
                print_notice(
                    f"--{name} is {format_time(instant)} ({instant.astimezone():%Y-%m-%d %H:%M:%S %z} here)", "dim"
                )
    return Command(**{**option_fields, **fields, "command": kind})


def require_selector(command: Command) -> None:
    if not command.get_set_fields() & SELECTORS:
        raise UserError(f"{command.command} selects nothing. Give ids, a selector such as --fingerprint, or --all.")


def build_query(command: Command, **fields: Any) -> Query:
    if command.key is not None and command.key_base64 is not None:
        raise UserError("Give --key or --key-base64, not both.")
    return Query(command.topic or "", Selection.from_command(command), **fields)
