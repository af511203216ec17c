"""`dlq repair`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

from topology.cli import EXIT_FAILURE
from topology.cli.command_runner import execute_command
from topology.cli.editor import ExternalEditor
from topology.cli.options import (
    add_command_options,
    add_selection_options,
    build_command,
    build_query,
    open_session,
    require_selector,
    sync_cache,
)
from topology.cli.output import STDERR, STDOUT, print_json, print_line, print_notice, require_confirmation
from topology.cli.parser import Subcommand
from topology.client import repair
from topology.client.lookup import load_full_envelope
from topology.client.session import Session
from topology.config.loader import import_reference
from topology.errors import UserError
from topology.formats.commands import SELECTORS, Command, Repair
from topology.formats.envelope import Envelope
from topology.utils.text import format_count

_DIFF_STYLES = {"-": "red", "+": "green", "@": "dim"}
_MAX_DIFF_LINES = 200


def add_repair_options(parser: ArgumentParser) -> None:
    add_selection_options(parser)
    source_group = parser.add_argument_group("the new bytes (default: one id's value, in $EDITOR)")
    add_source_argument = source_group.add_mutually_exclusive_group().add_argument
    add_source_argument(
        "--whole", dest="edit_whole_record", action="store_true", help="edit one id's key, value and headers, as JSON"
    )
    add_source_argument("--value-file", type=Path, metavar="FILE", help="one id's new value, byte for byte")
    add_source_argument(
        "--repairs", dest="file", type=Path, metavar="FILE", help="repairs in JSON or JSON Lines, each with its id"
    )
    add_source_argument(
        "--function", metavar="MODULE:NAME", help="called for each selected dead letter; returns its new value"
    )
    add_command_options(parser, has_prompt=True)


def run_repair(args: Namespace) -> int:
    with open_session(args) as session:
        selection_command = build_command(session, args, "repair")
        sync_cache(session, selection_command.topic or "")
        editor, exit_code = ExternalEditor(), EXIT_FAILURE
        try:
            exit_code = _apply_changes(session, args, selection_command, editor)
        finally:
            editor.close(keep_edit=exit_code != 0)
        return exit_code


def _apply_changes(session: Session, args: Namespace, selection_command: Command, editor: ExternalEditor) -> int:
    topic = selection_command.topic or ""
    base_command = Command(command="repair", topic=topic, id=args.id, by=args.by, why=args.why)
    with redirect_stdout(sys.stderr):  # keep --function's output out of the command's result
        proposal = repair.build_proposal(
            session, base_command, _build_changes(session, args, selection_command, editor), args.limit
        )
    _print_preview(proposal, use_stderr=args.json or not (args.dry_run or args.yes))
    if args.dry_run or not proposal.commands:
        if args.json:
            print_json({"changed": proposal.changed_count, "unchanged": proposal.unchanged_count, "sent": 0})
        else:
            print_line("Nothing was changed.")
        return 0
    if not args.yes:
        require_confirmation(f"Repair {proposal.changed_count:,}?")
    repair.require_unchanged(session, topic, proposal)
    return max(execute_command(session, args, command) for command in proposal.commands)


def _build_changes(
    session: Session, args: Namespace, selection_command: Command, editor: ExternalEditor
) -> Iterable[repair.PayloadChange]:
    topic, selectors = selection_command.topic or "", selection_command.get_set_fields() & SELECTORS
    if args.function:
        require_selector(selection_command)
        function = import_reference(args.function, session.config.directory, "--function")
        for _ in repair.read_open_dead_letters(session, topic, selection_command.ids) if selection_command.ids else ():
            pass  # raises for an id that the query would skip
        return repair.build_changes_from_function(session, build_query(selection_command), function)
    if args.file:
        if selectors - {"ids", "limit", "all"}:
            raise UserError("--repairs takes no selectors: each repair in the file names its own id.")
        repairs_text = repair.decode_text(repair.read_file(args.file), str(args.file))
        repairs = _require_selected_ids(selection_command.ids, repair.parse_repairs(repairs_text, str(args.file)))
        return (repair.build_change_from_repair(session, topic, item) for item in repairs)
    if selectors != {"ids"} or not selection_command.ids or len(selection_command.ids) > 1:
        raise UserError("Give one id to edit. For several dead letters, use --function or --repairs.")
    envelope = repair.get_open_dead_letter(session, topic, selection_command.ids[0])
    if args.value_file:
        return [repair.build_change_from_bytes(session, envelope, repair.read_file(args.value_file))]
    return _edit_dead_letter(session, topic, envelope, editor, edit_whole_record=args.edit_whole_record)


def _require_selected_ids(ids: list[str] | None, repairs: list[Repair]) -> list[Repair]:
    if ids and (unexpected_ids := {item.id for item in repairs} - set(ids)):
        raise UserError(f"There is a repair of {min(unexpected_ids)}, which is not among the ids given.")
    return repairs


def _edit_dead_letter(
    session: Session, topic: str, envelope: Envelope, editor: ExternalEditor, *, edit_whole_record: bool
) -> list[repair.PayloadChange]:
    full_envelope = load_full_envelope(session, envelope)
    if not edit_whole_record and (value := repair.get_editable_value(full_envelope)) is not None:
        suffix = ".json" if value.removeprefix("\ufeff").startswith(("{", "[")) else ".txt"
        edited = editor.edit_text(value, suffix, resubmit_option="--value-file")
        return [repair.build_change_from_bytes(session, envelope, edited.encode())]
    edited = editor.edit_text(repair.format_editable_record(full_envelope), ".json", resubmit_option="--repairs")
    repairs = repair.parse_repairs(edited, "The edited text")
    return [
        repair.build_change_from_repair(session, topic, item) for item in _require_selected_ids([envelope.id], repairs)
    ]


def _print_preview(proposal: repair.RepairProposal, *, use_stderr: bool) -> None:
    console = STDERR if use_stderr else STDOUT
    for change in proposal.previews:
        print_line(change.before.id, "bold", console)
        lines = change.format_diff()
        for line in lines[:_MAX_DIFF_LINES]:
            print_line(f"  {line}", _DIFF_STYLES.get(line[:1], ""), console)
        if len(lines) > _MAX_DIFF_LINES:
            print_line(f"  ... and {len(lines) - _MAX_DIFF_LINES:,} more lines", "dim", console)
    preview_suffix = f" (the first {len(proposal.previews)} are shown)" * (
        proposal.changed_count > len(proposal.previews)
    )
    print_line(
        f"{format_count(proposal.changed_count, 'dead letter')} to repair{preview_suffix}, "
        f"{proposal.unchanged_count:,} unchanged.",
        "",
        console,
    )
    if proposal.invalid_json_count:
        print_notice(
            f"Warning: {format_count(proposal.invalid_json_count, 'value')} would no longer be valid JSON.", "yellow"
        )


SUBCOMMANDS = {"repair": Subcommand(add_repair_options, run_repair)}
