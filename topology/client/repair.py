"""Builds payload changes for dead letters from text, a file or a function, and batches them into repair commands."""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from topology.client.commands import prepare_command
from topology.client.display import format_bytes, format_bytes_inline, indent_json, try_decode_utf8
from topology.client.json_format import payload_to_json
from topology.client.listing import Query, iterate_entries
from topology.client.lookup import load_full_envelope
from topology.client.session import Session
from topology.errors import UserError
from topology.formats.commands import MAX_COMMAND_BYTES, MAX_ID_COUNT, Command, Repair
from topology.formats.envelope import Envelope, Header, Headers
from topology.policy.selection import Selection
from topology.record import convert_to_bytes

_MAX_REPAIR_BYTES = 64 << 20  # per invocation, since all repairs stay in memory until the user confirms
_PREVIEW_COUNT = 3
_MAX_BATCH_BYTES = MAX_COMMAND_BYTES * 3 // 4 - (32 << 10)  # base64 of the ciphertext adds a third
_MAX_DIFF_LINES = 2000  # difflib can take minutes on longer input
_BOM = "\ufeff"
_NOT_CRLF = re.compile(r"\r(?!\n)|(?<!\r)\n")
_FORMAT_HINT = 'Write each like {"id": "orders:3:1042:9f86d081", "value": "the new value, as a string"}.'


@dataclass(frozen=True)
class PayloadChange:
    before: Envelope
    after: Envelope

    def __bool__(self) -> bool:
        return payload_to_json(self.before) != payload_to_json(self.after)

    def to_repair(self) -> Repair:
        """Return a Repair with only the changed fields, or with all fields if the envelope omits its payload."""
        old, new = payload_to_json(self.before), payload_to_json(self.after)
        parts = {name: part for name, part in new.items() if self.after.omitted or old.get(name, ...) != part}
        return msgspec.convert({"id": self.before.id, "replaces": self.before.get_payload_digest(), **parts}, Repair)

    @property
    def breaks_json(self) -> bool:
        return indent_json(self.before.value or b"") is not None and indent_json(self.after.value or b"") is None

    def format_diff(self) -> list[str]:
        """Return escaped unified diff lines. They are not redacted, because the user must see what they confirm."""
        old, new = _format_payload_lines(self.before), _format_payload_lines(self.after)
        if old == new:  # the values differ only in whitespace
            return [
                f"-value: {format_bytes_inline(self.before.value, 2000)}",
                f"+value: {format_bytes_inline(self.after.value, 2000)}",
            ]
        if max(len(old), len(new)) > _MAX_DIFF_LINES:
            start_index = next(
                (index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None
            )
            start_index = max(0, (min(len(old), len(new)) if start_index is None else start_index) - 3)
            old, new = (
                old[start_index : start_index + _MAX_DIFF_LINES],
                new[start_index : start_index + _MAX_DIFF_LINES],
            )
            return [
                f"@@ only {_MAX_DIFF_LINES:,} lines from line {start_index + 1:,} are compared @@",
                *_diff_lines(old, new),
            ]
        return _diff_lines(old, new)


def _diff_lines(old: list[str], new: list[str]) -> list[str]:
    return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def _format_payload_lines(envelope: Envelope) -> list[str]:
    headers = [
        f"header {format_bytes_inline(header.name.encode())}: {format_bytes_inline(header.value)}"
        for header in envelope.headers
    ]
    return [f"key: {format_bytes_inline(envelope.key)}", *headers, "value:", *format_bytes(envelope.value).split("\n")]


def get_open_dead_letter(session: Session, topic: str, record_id: str) -> Envelope:
    """Return the unredacted envelope of an open dead letter, as of the last refresh of `topic`."""
    (envelope,) = read_open_dead_letters(session, topic, [record_id])
    return envelope


def read_open_dead_letters(session: Session, topic: str, record_ids: Iterable[str]) -> Iterator[Envelope]:
    """Yield the unredacted envelopes, then raise UserError if any of `record_ids` is not an open dead letter."""
    missing_ids = set(record_ids)
    for entry in iterate_entries(session, Query(topic, Selection(ids=frozenset(missing_ids)))):
        missing_ids.discard(entry.decrypted.id)
        yield entry.decrypted
    if missing_ids:
        raise UserError(f"{min(missing_ids)} is not an open dead letter of {topic}. `dlq show` prints its state.")


def _build_change(session: Session, envelope: Envelope, transform: Callable[[Envelope], Envelope]) -> PayloadChange:
    before = load_full_envelope(session, envelope)
    return PayloadChange(before, replace(transform(before), omitted=envelope.omitted))


def get_editable_value(envelope: Envelope) -> str | None:
    """Return the value as text, or None if an editor would corrupt it: null, binary or mixed line endings."""
    text = None if envelope.value is None else try_decode_utf8(envelope.value)
    return None if text is None or "\0" in text or ("\r" in text and _NOT_CRLF.search(text)) else text


def format_editable_record(envelope: Envelope) -> str:
    """Format the key, value and headers as one JSON repair, which `parse_repairs` accepts."""
    text = json.dumps({"id": envelope.id, **payload_to_json(envelope)}, indent=2, ensure_ascii=False)
    return text.replace(_BOM, "\\ufeff") + "\n"


def undo_editor_additions(original: str, edited: bytes) -> bytes:
    """Remove a BOM, carriage returns and a trailing newline that the editor added and that `original` lacks."""
    if not original.startswith(_BOM):
        edited = edited.removeprefix(_BOM.encode())
    if "\r" not in original:
        edited = edited.replace(b"\r\n", b"\n")
    return edited if original.endswith("\n") else re.sub(rb"\r?\n\Z", b"", edited)


def build_change_from_bytes(session: Session, envelope: Envelope, value: bytes) -> PayloadChange:
    return _build_change(session, envelope, lambda before: replace(before, value=value))


def build_change_from_repair(session: Session, topic: str, repair: Repair) -> PayloadChange:
    prepare_command(session, Command(command="repair", topic=topic, repairs=[repair]))
    return _build_change(session, get_open_dead_letter(session, topic, repair.id), repair.apply)


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_REPAIR_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _MAX_REPAIR_BYTES:
        raise UserError(f"{path} is over {_MAX_REPAIR_BYTES >> 20} MiB, the limit for one repair. Split it.")
    return data


def decode_text(data: bytes, source_name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{source_name} is not UTF-8 text. Save it as UTF-8.") from None


def parse_repairs(text: str, source_name: str) -> list[Repair]:
    """Parse one JSON repair, a JSON array of repairs, or JSON Lines. `source_name` is used in error messages."""
    try:
        if text.lstrip().startswith("["):
            repairs = msgspec.json.decode(text, type=list[Repair])
        else:
            repairs = msgspec.json.Decoder(Repair).decode_lines(text)
    except (ValueError, RecursionError) as error:
        detail = re.sub(r"\(byte (\d+)\)", lambda match: f"(line {_get_line_number(text, int(match[1]))})", str(error))
        raise UserError(f"{source_name} holds no valid repairs: {detail}. {_FORMAT_HINT}") from None
    if not repairs:
        raise UserError(f"{source_name} holds no repair. {_FORMAT_HINT}")
    seen_ids: set[str] = set()
    for repair in repairs:
        if repair.id in seen_ids:
            raise UserError(f"{source_name} repairs {repair.id} twice. Keep one.")
        seen_ids.add(repair.id)
    return repairs


def _get_line_number(text: str, byte_offset: int) -> int:
    return text.encode()[:byte_offset].count(b"\n") + 1


@dataclass
class RepairDraft:
    """The argument of a repair function, which returns the new value or mutates the draft and returns None."""

    id: str
    key: bytes | None
    value: bytes | None
    headers: Headers


def build_changes_from_function(
    session: Session, query: Query, function: Callable[[RepairDraft], object]
) -> Iterator[PayloadChange]:
    def transform(before: Envelope) -> Envelope:
        draft = RepairDraft(before.id, before.key, before.value, before.get_header_pairs())
        try:
            result = function(draft)
            value = draft.value if result is None or result is draft else result
            headers = [
                Header(str(name), convert_to_bytes(content, "a header value")) for name, content in draft.headers
            ]
            return replace(
                before, key=convert_to_bytes(draft.key, "key"), value=convert_to_bytes(value, "value"), headers=headers
            )
        except Exception as error:
            detail = session.config.redact.bind_envelope(before).mask(f"{type(error).__name__}: {error}")
            raise UserError(f"The function failed on {before.id}: {detail}. Nothing was repaired.") from None

    return (_build_change(session, entry.decrypted, transform) for entry in iterate_entries(session, query))


@dataclass
class RepairProposal:
    """Repair commands that await the user's confirmation."""

    commands: list[Command] = field(default_factory=list)
    previews: list[PayloadChange] = field(default_factory=list)
    changed_count: int = 0
    unchanged_count: int = 0
    invalid_json_count: int = 0  # values that were valid JSON before the change and are invalid after it
    original_digests: dict[str, str] = field(default_factory=dict)  # record id to digest of the replaced payload


def build_proposal(
    session: Session, base_command: Command, changes: Iterable[PayloadChange], limit: int | None = None
) -> RepairProposal:
    """Batch up to `limit` changes into copies of `base_command`, and validate every command before any is sent."""
    proposal, batch_bytes, total_bytes = RepairProposal(), 0, 0
    batches: list[list[Repair]] = []
    for change in changes:
        if not change:
            proposal.unchanged_count += 1
            continue
        repair = change.to_repair()
        repair_bytes = len(msgspec.json.encode(repair)) + 1
        if (total_bytes := total_bytes + repair_bytes) > _MAX_REPAIR_BYTES:
            raise UserError(
                f"The repairs are over {_MAX_REPAIR_BYTES >> 20} MiB. "
                f"Repair in batches with --limit {proposal.changed_count}."
            )
        if not batches or batch_bytes + repair_bytes > _MAX_BATCH_BYTES or len(batches[-1]) == MAX_ID_COUNT:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(repair)
        batch_bytes += repair_bytes
        proposal.original_digests[repair.id] = change.before.get_payload_digest()
        proposal.changed_count += 1
        proposal.invalid_json_count += change.breaks_json
        if len(proposal.previews) < _PREVIEW_COUNT:
            proposal.previews.append(change)
        if proposal.changed_count == limit:
            break
    for batch_number, batch in enumerate(batches, 1):
        command_id = f"{base_command.id}.{batch_number}" if base_command.id and len(batches) > 1 else base_command.id
        proposal.commands.append(replace(base_command, id=command_id, repairs=batch))
        prepare_command(session, proposal.commands[-1])
    return proposal


def require_unchanged(session: Session, topic: str, proposal: RepairProposal) -> None:
    """Refresh `topic`. Raises UserError if a dead letter was closed or repaired after `proposal` read it."""
    session.refresh(topic)
    for envelope in read_open_dead_letters(session, topic, proposal.original_digests):
        if load_full_envelope(session, envelope).get_payload_digest() != proposal.original_digests[envelope.id]:
            raise UserError(f"{envelope.id} was changed by another repair in the meantime. Nothing was repaired.")
