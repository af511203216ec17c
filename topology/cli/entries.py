"""`dlq list`, `dlq show` and `dlq export`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from topology.cli.option_types import parse_text
from topology.cli.options import (
    add_json_option,
    add_selection_options,
    build_command,
    build_query,
    open_session,
    sync_cache,
)
from topology.cli.output import (
    print_block,
    print_fields,
    print_json,
    print_line,
    print_notice,
    print_table,
    show_progress,
)
from topology.cli.parser import Subcommand
from topology.client.display import (
    OUTDATED_NOTICE,
    DisplayFormat,
    detect_format,
    format_bytes,
    format_bytes_inline,
    truncate_text,
    unescape_json,
)
from topology.client.export import export_to_file
from topology.client.json_format import to_json
from topology.client.listing import Entry, iterate_entries
from topology.client.lookup import LookupResult, lookup_record
from topology.client.session import Session
from topology.client.timestamps import format_time, format_time_span
from topology.formats.envelope import Attempt, Envelope
from topology.kafka.clients import now_ms
from topology.utils.text import format_count

_DEFAULT_ROW_LIMIT = 50


def _add_query_options(parser: ArgumentParser) -> None:
    add_selection_options(parser)
    parser.add_argument(
        "--search", type=parse_text, default="", metavar="TEXT", help="in id, key, value, headers or error"
    )
    parser.add_argument("--archived", action="store_true", help="the archive instead of the open dead letters")
    parser.add_argument("--newest", action="store_true", help="the latest failure first, instead of source order")
    add_json_option(parser)


def _select_entries(session: Session, args: Namespace) -> Iterator[Entry]:
    command = build_command(session, args, "redrive")  # only carries the selectors, and is never sent
    query = build_query(command, search=args.search, archived=args.archived, newest_first=args.newest)
    sync_cache(session, query.topic)
    return islice(iterate_entries(session, query, min(args.limit or _DEFAULT_ROW_LIMIT + 1, 1000)), args.limit)


def add_list_options(parser: ArgumentParser) -> None:
    _add_query_options(parser)
    parser.epilog = (
        f"The table ends after {_DEFAULT_ROW_LIMIT} rows, unless --limit or --all is given. --json has no limit."
    )


def run_list(args: Namespace) -> int:
    with open_session(args) as session:
        selected_entries = _select_entries(session, args)
        if args.json:
            for entry in selected_entries:
                print_json(_convert_to_json(entry))
            return 0
        outdated_count = 0

        def count_outdated(entry: Entry) -> Entry:
            nonlocal outdated_count
            outdated_count += entry.is_outdated
            return entry

        displayed_entries = map(
            count_outdated, selected_entries if args.all or args.limit else islice(selected_entries, _DEFAULT_ROW_LIMIT)
        )
        if args.archived:
            row_count = print_table(
                ["ID", "ACTION", "CLOSED", "BY", "FINGERPRINT", "WHY"], map(_format_archive_row, displayed_entries)
            )
        else:
            row_count = print_table(
                ["ID", "LAST FAILED", "REASON", "RE-DRIVES", "KEY", "ERROR"],
                map(_format_dead_letter_row, displayed_entries),
            )
        if outdated_count:
            print_notice(f"outdated: {OUTDATED_NOTICE}", "dim")
        if not row_count:
            print_line(f"No {'archived entry' if args.archived else 'dead letter'} matches.")
        elif next(selected_entries, None):
            print_notice(f"These are the first {row_count}. For more, add --limit N or --all.", "dim")
    return 0


def _convert_to_json(entry: Entry) -> dict[str, Any]:
    return to_json(entry.redacted) | {"outdated": entry.is_outdated}


def _format_error(error_type: str, message: str) -> str:
    return f"{error_type}: {unescape_json(message)}".removesuffix(": ")


def _mark_outdated(label: str | None, entry: Entry) -> str | None:
    return f"{label}, outdated" if entry.is_outdated else label


def _format_dead_letter_row(entry: Entry) -> list[object]:
    envelope = entry.redacted
    key = "(encrypted)" if envelope.sealed else format_bytes_inline(envelope.key, 24, readable=True)
    error = truncate_text(_format_error(envelope.error.type, envelope.error.message), 200)
    reason = _mark_outdated(envelope.reason, entry)
    return [envelope.id, format_time(envelope.last_failed_at), reason, envelope.redrives, key, error]


def _format_archive_row(entry: Entry) -> list[object]:
    envelope = entry.redacted
    if not (closed := envelope.closed):
        return [envelope.id, None, None, None, envelope.error.fingerprint, None]
    action = _mark_outdated(closed.action, entry)
    return [envelope.id, action, format_time(closed.at), closed.by, envelope.error.fingerprint, closed.why]


def add_export_options(parser: ArgumentParser) -> None:
    _add_query_options(parser)
    add_argument = parser.add_argument
    add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a new file, NAME.avro or NAME.jsonl")
    add_argument("--format", choices=["avro", "jsonl"], help="default: by the file's name")
    add_argument("--decrypt", action="store_true", help="write encrypted envelopes decrypted")


def run_export(args: Namespace) -> int:
    with open_session(args) as session:
        envelopes = (entry.decrypted if args.decrypt else entry.stored for entry in _select_entries(session, args))
        exported_count = export_to_file(envelopes, args.output, args.format)
    if args.json:
        print_json({"file": str(args.output), "exported": exported_count})
    else:
        print_line(f"Wrote {format_count(exported_count, 'envelope')} to {args.output}.")
    return 0


def add_show_options(parser: ArgumentParser) -> None:
    parser.add_argument("record_id", type=parse_text, metavar="ID", help="a record's id")
    forms = ["auto", "json", "text", "hex"]
    parser.add_argument("--as", dest="form", choices=forms, default="auto", help="how to show the value")
    add_json_option(parser)


def find_record(session: Session, record_id: str) -> LookupResult:
    with show_progress("Reading the dead letters") as bar:
        return lookup_record(session, record_id.strip(), bar.update)


def run_show(args: Namespace) -> int:
    with open_session(args) as session:
        if args.form == "hex":  # show the raw bytes, without Schema Registry decoding
            session.display.decoder = None
        lookup = find_record(session, args.record_id)
        envelope = lookup.entry.redacted
        if args.json:
            original = lookup.original and to_json(lookup.original.redacted)
            location = {"state": lookup.state, "in_flight": lookup.in_flight, "waiting": lookup.waiting}
            print_json(_convert_to_json(lookup.entry) | location | {"original": original})
        else:
            _print_record(lookup, envelope, args.form)
    return 0


def _format_state(lookup: LookupResult, envelope: Envelope) -> str:
    if waiting := lookup.waiting:
        remaining_ms = (waiting.due_at or 0) - now_ms()
        relative_time = f"in {format_time_span(remaining_ms)}" if remaining_ms > 0 else "now"
        due = f"due at {format_time(waiting.due_at)} ({relative_time})"
        if lookup.state == "waiting":
            return f"waiting in {waiting.tier}, {due}"
        return f"dead ({envelope.reason}) and in flight: its replay waits in {waiting.tier}, {due}"
    if closed := envelope.closed:
        reason_suffix = f": {closed.why}" if closed.why else ""
        prefix = "handled; this is its original, from before the" if closed.action == "repair" else "closed by"
        return f"{prefix} {closed.action}, by {closed.by} at {format_time(closed.at)}{reason_suffix}"
    in_flight_suffix = "; perhaps in flight, since its partition is being re-driven" * (lookup.in_flight is None)
    return f"dead ({envelope.reason}) since {format_time(envelope.dead_at)}{in_flight_suffix}"


def _format_attempt_row(attempt: Attempt) -> list[object]:
    error = _format_error(attempt.type, attempt.message)
    return [attempt.attempt, attempt.redrives, format_time(attempt.at), attempt.topic, attempt.worker, error]


def _print_record(lookup: LookupResult, envelope: Envelope, form: DisplayFormat) -> None:
    source, error = envelope.source, envelope.error
    produced = f", produced {format_time(source.timestamp)}" if source.timestamp >= 0 else ""
    print_line(envelope.id, "bold")
    print_fields(
        [
            ("state", _format_state(lookup, envelope)),
            ("outdated", OUTDATED_NOTICE if lookup.entry.is_outdated else None),
            ("source", f"{source.topic}, partition {source.partition}, offset {source.offset}{produced}"),
            ("error", _format_error(error.type, error.message)),
            ("root cause", error.cause and unescape_json(error.cause)),
            ("cause", error.fingerprint + (f" in {error.where}" if error.where else "")),
            ("attempts", f"{envelope.attempts}, after {format_count(envelope.redrives, 're-drive')}"),
            ("release", envelope.release),
            ("repaired", "yes; `--json` has the original" if envelope.repaired else None),
        ]
    )
    print_line()
    if envelope.sealed:
        print_line(
            f"The payload and the error's text are encrypted with key {envelope.sealed.key_id!r}, which is not set."
        )
    elif envelope.closed and envelope.closed.action == "erase":
        print_line("The payload was erased. This is its receipt.")
    elif envelope.omitted:
        print_line(
            "The payload was too large to carry. It is at the source offset, for as long as the source keeps it."
        )
    else:
        print_payload(envelope, form)
    if envelope.history:
        print_line()
        headings = ["ATTEMPT", "RE-DRIVE", "AT", "READ FROM", "WORKER", "ERROR"]
        print_table(headings, map(_format_attempt_row, envelope.history))
    if error.trace:
        print_line()
        print_line("Trace", "bold")
        print_block(unescape_json(error.trace))


def print_payload(envelope: Envelope, form: DisplayFormat = "auto") -> None:
    headers = (
        ("header", f"{header.name} = {format_bytes_inline(header.value, readable=True)}") for header in envelope.headers
    )
    print_fields([("key", format_bytes_inline(envelope.key, readable=True)), *headers])
    if not (value := envelope.value):
        print_fields([("value", format_bytes_inline(value))])
        return
    print_fields(
        [("value", f"{format_count(len(value), 'byte')}, as {detect_format(value) if form == 'auto' else form}")]
    )
    print_block(format_bytes(value, form, readable=True))


SUBCOMMANDS = {
    "list": Subcommand(add_list_options, run_list),
    "show": Subcommand(add_show_options, run_show),
    "export": Subcommand(add_export_options, run_export),
}
