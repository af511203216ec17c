"""`dlq import`."""

import logging
import signal
import threading
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from msgspec.structs import asdict

from topology.cli import EXIT_FAILURE
from topology.cli.option_types import make_option_type, parse_text
from topology.cli.options import add_json_option, add_timeout_option, open_session
from topology.cli.output import STDOUT, print_fields, print_json, print_line, print_notice, show_progress
from topology.cli.parser import Subcommand
from topology.client.imports.importer import ImportSource, follow_topic, get_follow_group_id, import_file, import_topic
from topology.client.imports.writer import ImportCounts, ImportWriter
from topology.config.topic_settings import parse_topic_name
from topology.errors import UserError
from topology.formats.external_headers import MAPPABLE_FIELDS
from topology.utils.text import format_count, format_suggestion


def _parse_header_mapping(argument: str) -> tuple[str, str]:
    field, _, header = parse_text(argument).partition("=")
    if not header:
        raise ArgumentTypeError(f"{argument!r} names no header. Write it like message=x-error.")
    if field not in MAPPABLE_FIELDS:
        raise ArgumentTypeError(f"{field!r} is not a field. {format_suggestion(field, MAPPABLE_FIELDS)}")
    return field, header


def add_import_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("topic", metavar="TOPIC", help="the source topic whose dead letters they are")
    add_origin_argument = parser.add_mutually_exclusive_group(required=True).add_argument
    add_origin_argument(
        "--from",
        dest="old_topic",
        type=make_option_type(parse_topic_name),
        metavar="OLD_TOPIC",
        help="the other system's dead letters",
    )
    add_origin_argument("--file", type=Path, metavar="FILE", help="a file that `dlq export` wrote")
    add_argument("--follow", action="store_true", help="keep importing new records, until stopped")
    add_argument(
        "--header",
        type=_parse_header_mapping,
        action="append",
        default=[],
        metavar="FIELD=NAME",
        help=f"a custom header, for one of: {', '.join(MAPPABLE_FIELDS)}",
    )
    add_argument("--plain", action="store_true", help="also take records that have no known header")
    add_argument("--dry-run", action="store_true", help="show what would happen, and change nothing")
    add_timeout_option(parser, "30s", "how long to wait without progress by the workers (default: 30s; 0: none)")
    add_json_option(parser)


def run_import(args: Namespace) -> int:
    if args.file and (args.follow or args.header or args.plain):
        raise UserError("--follow, --header and --plain go with --from, not with --file.")
    if args.follow and args.dry_run:
        raise UserError("A dry run reads what is there and ends. Leave out --follow.")
    origin = ImportSource(args.old_topic, dict(args.header), args.plain)
    with open_session(args) as session:
        writer = ImportWriter(session, args.topic, dry_run=args.dry_run)
        if args.follow:
            return _follow_topic(args, writer, origin)
        with show_progress("Reading") as bar:
            import_counts = import_file(writer, args.file) if args.file else import_topic(writer, origin, bar.update)
        with show_progress("Waiting for the workers") as bar:
            writer.wait_for_ingestion(import_counts, args.timeout, bar.update)
        _print_counts(args, import_counts)
        if import_counts.offered and not args.dry_run:
            cause = "The workers have not adopted them all yet" if session.is_worker_up() else "No worker is up"
            print_notice(f"{cause}. Kafka keeps the offers, and they show once a worker has adopted them.", "yellow")
    return EXIT_FAILURE if import_counts.refused else 0


def _follow_topic(args: Namespace, writer: ImportWriter, origin: ImportSource) -> int:
    stop_event, session = threading.Event(), writer.session
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    logging.getLogger("topology.kafka").addHandler(logging.StreamHandler())  # --follow outlasts broker outages
    for batch_index, import_counts in enumerate(follow_topic(writer, origin, stop_event)):
        if not batch_index:
            print_notice(f"Following {origin.topic} as group {get_follow_group_id(session.config.app, args.topic)}.")
            if not session.is_worker_up():
                print_notice("No worker is up. Kafka keeps the offers until one adopts them.", "yellow")
        if import_counts.read:
            _print_counts(args, import_counts)
            STDOUT.file.flush()
    return 0


def _print_counts(args: Namespace, import_counts: ImportCounts) -> None:
    if args.json:
        print_json(
            {
                "topic": args.topic,
                "from": args.old_topic or str(args.file),
                "dry_run": args.dry_run,
                **asdict(import_counts),
            }
        )
        return
    counts_by_label = {
        "imported": import_counts.imported,
        "would be offered" if args.dry_run else "offered": import_counts.offered,
        "already there": import_counts.already_there,
        "of other topics": sum(import_counts.other_topics.values()),
        "refused": sum(refusal.count for refusal in import_counts.refused.values()),
    }
    summary = (
        ", ".join(f"{total:,} {label}" for label, total in counts_by_label.items() if total) or "nothing to import"
    )
    print_line(
        f"Read {format_count(import_counts.read, 'record')} of {args.old_topic or args.file}: {summary}.",
        "red" if import_counts.refused else "green",
    )
    print_fields(("left", f"{total:,} of {name}") for name, total in import_counts.other_topics.items())
    print_fields(
        ("refused", f"{refusal.count:,}: {reason}; first at {refusal.examples[0]}")
        for reason, refusal in import_counts.refused.items()
    )
    if args.dry_run:
        print_line("Nothing was changed.")


SUBCOMMANDS = {"import": Subcommand(add_import_options, run_import)}
