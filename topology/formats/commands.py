"""Control messages. `schemas/command.schema.json` is generated from these types."""

import base64
import json
import re
from collections import Counter
from datetime import datetime
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from topology.errors import UserError
from topology.formats.encryption import Keyring
from topology.formats.envelope import Envelope, Header, Sealed, parse_id
from topology.formats.headers import RESERVED_HEADERS
from topology.utils.text import format_suggestion

MAX_COMMAND_BYTES = 3 << 20
MAX_ID_COUNT = 10_000
DEFAULT_RATE = 100.0
MIN_RATE = 0.001
DEFAULT_ABORT_ABOVE = 0.2

Identifier = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._:-]{1,100}$")]
NonEmptyString = Annotated[str, Meta(min_length=1, max_length=1000)]
Instant = Annotated[datetime, Meta(tz=True, description="RFC 3339, with a zone")]
CommandType = Literal[
    "redrive", "pause", "resume", "cancel", "throttle", "repair", "skip", "archive", "restore", "erase", "classify"
]


class RepairedHeader(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    value: str | None = None
    value_base64: bytes | None = None


class Repair(Struct, forbid_unknown_fields=True):
    """New parts for one dead letter, each as text or base64. A part left out stays, and null makes it null."""

    id: str
    key: str | UnsetType | None = UNSET
    key_base64: bytes | UnsetType = UNSET
    value: str | UnsetType | None = UNSET
    value_base64: bytes | UnsetType = UNSET
    headers: list[RepairedHeader] | UnsetType = UNSET
    replaces: Annotated[str, Meta(description="Applies only to the payload with this digest")] | UnsetType = UNSET

    def apply(self, envelope: Envelope) -> Envelope:
        headers = envelope.headers
        if self.headers is not UNSET:
            headers = [
                Header(header.name, _select_bytes(header.value, header.value_base64, None)) for header in self.headers
            ]
        return replace(
            envelope,
            key=_select_bytes(self.key, self.key_base64, envelope.key),
            value=_select_bytes(self.value, self.value_base64, envelope.value),
            headers=headers,
            repaired=True,
            omitted=envelope.omitted and self.value is UNSET and self.value_base64 is UNSET,
        )


def _select_bytes(text: str | UnsetType | None, raw: bytes | UnsetType | None, current: bytes | None) -> bytes | None:
    if isinstance(raw, bytes):
        return raw
    if text is UNSET:
        return current
    return None if text is None else text.encode()


class Command(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A message on the control topic."""

    command: CommandType
    id: Identifier | None = None
    topic: NonEmptyString | None = None
    job: Identifier | None = None
    by: NonEmptyString | None = None
    why: NonEmptyString | None = None
    dry_run: bool = False
    plan: Annotated[Identifier, Meta(description="Acts only on entries that this dry run counted")] | None = None
    # Selection
    all: bool = False
    ids: Annotated[list[str], Meta(min_length=1, max_length=MAX_ID_COUNT)] | None = None
    fingerprint: NonEmptyString | None = None
    error_type: NonEmptyString | None = None
    reason: NonEmptyString | None = None
    release: NonEmptyString | None = None
    key: str | None = None
    key_base64: bytes | None = None
    partitions: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1, max_length=MAX_ID_COUNT)] | None = None
    after: Instant | None = None
    before: Instant | None = None
    outdated: bool = False
    limit: Annotated[int, Meta(ge=1, le=10**12)] | None = None
    # Re-drive
    rate: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    target: Literal["source", "private"] | None = None
    force: bool = False
    include_outdated: bool = False
    abort_above: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_in_flight: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    # Others
    repairs: Annotated[list[Repair], Meta(min_length=1, max_length=MAX_ID_COUNT)] | None = None
    source_only: bool = False
    category: Literal["bug", "data", "permanent", "none"] | None = None
    note: Annotated[str, Meta(max_length=1000)] | None = None
    sealed: Annotated[str, Meta(description="key, key_base64 and repairs, encrypted: KEY_ID:BASE64")] | None = None

    def get_set_fields(self) -> set[str]:
        """Return the names of the fields that are neither None nor False."""
        values = ((name, getattr(self, name)) for name in self.__struct_fields__)
        return {name for name, value in values if value is not None and value is not False}

    def compute_digest(self) -> str:
        """Identifies the command's body. `plan` is excluded, so that a script may plan again and reuse its `id`."""
        return sha256(msgspec.json.encode(replace(self, plan=None))).hexdigest()[:32]

    def get_selection_digest(self) -> str:
        """Identifies the fields that decide which entries are acted on."""
        fields = {name: getattr(self, name) for name in ("command", "topic", "force", "include_outdated", *SELECTORS)}
        return Command(**fields).compute_digest()

    @property
    def selects_pending(self) -> bool:
        """Whether it covers waiting and held records too: only an erase that names its records does."""
        return self.command == "erase" and bool(self.get_set_fields() & {"ids", "key", "key_base64"})

    def to_audit_copy(self) -> Command:
        """Return the copy that the status topic retains permanently: no payload, and at most 100 ids."""
        ids = [repair.id for repair in self.repairs] if self.repairs else self.ids
        key = None if self.key is None and self.key_base64 is None else "(not kept)"
        return replace(self, ids=ids and ids[:100], key=key, key_base64=None, repairs=None, sealed=None)


SELECTORS = frozenset(
    {"all", "ids", "fingerprint", "error_type", "reason", "release", "key", "key_base64", "partitions"}
    | {"after", "before", "outdated", "limit"}
)
_COMMON_FIELDS = {"command", "id", "by", "why", "dry_run"}
_SELECTION_FIELDS = {"topic", "plan", *SELECTORS}
_REDRIVE_OPTIONS = {"rate", "target", "force", "include_outdated", "abort_above", "max_in_flight"}
# The required and the optional fields of each command.
_FIELDS_BY_COMMAND: dict[str, tuple[set[str], set[str]]] = {
    "redrive": ({"topic"}, _SELECTION_FIELDS | _REDRIVE_OPTIONS),
    "skip": ({"topic", "why"}, _SELECTION_FIELDS),
    "archive": ({"topic", "why"}, _SELECTION_FIELDS),
    "restore": ({"topic"}, _SELECTION_FIELDS),
    "erase": ({"topic", "why"}, _SELECTION_FIELDS),
    "repair": ({"topic", "repairs"}, set()),
    "pause": (set(), {"topic", "job", "source_only"}),
    "resume": (set(), {"topic", "job"}),
    "cancel": ({"job"}, set()),
    "throttle": ({"job", "rate"}, set()),
    "classify": ({"topic", "fingerprint", "category"}, {"note"}),
}
_ASSOCIATED_DATA = "the command"  # authenticated by AES-GCM, so part of the stored format
_ENCRYPTED_FIELDS = ("key", "key_base64", "repairs")


def _validate_command(command: Command) -> None:
    """Raises UserError if the combination of fields is invalid."""
    kind, given = command.command, command.get_set_fields()
    required, allowed = _FIELDS_BY_COMMAND[kind]
    if missing := required - given:
        raise UserError(f"{kind} needs {' and '.join(sorted(missing))}.")
    if extra := given - required - allowed - _COMMON_FIELDS:
        raise UserError(f"{kind} does not take {', '.join(sorted(extra))}.")
    if "all" in allowed and not given & SELECTORS:
        raise UserError(f'{kind} selects nothing. Give ids or another selector, or "all": true.')
    if kind in ("pause", "resume") and ("topic" in given) == ("job" in given):
        raise UserError(f"{kind} needs either a topic or a job.")
    if command.rate and command.rate < MIN_RATE:
        raise UserError(f"rate must be at least {MIN_RATE} records a second, or 0 for no cap, got {command.rate}.")
    if command.plan and command.dry_run:
        raise UserError("plan confirms an earlier dry run, so it cannot be combined with dry_run.")
    if {"key", "key_base64"} <= given:
        raise UserError("Give key or key_base64, not both.")
    if command.after and command.before and command.after >= command.before:
        raise UserError(
            f"after ({command.after.isoformat()}) is not earlier than before ({command.before.isoformat()}), "
            "so nothing can match."
        )
    for record_id in [*(command.ids or ()), *(repair.id for repair in command.repairs or ())]:
        try:
            parse_id(record_id)
        except ValueError as error:
            raise UserError(f"{error}.") from None
    for repair in command.repairs or ():
        if any(
            getattr(repair, field_name) is not UNSET and getattr(repair, f"{field_name}_base64") is not UNSET
            for field_name in ("key", "value")
        ):
            raise UserError(f"The repair of {repair.id} gives its key or value both as text and as base64.")
        for header in repair.headers or ():
            if header.name in RESERVED_HEADERS or "\0" in header.name:
                raise UserError(
                    f"The repair of {repair.id} has the header {header.name!r}, whose name is reserved or holds a NUL."
                )


def encrypt_command(command: Command, keyring: Keyring) -> Command:
    """Return `command` with its record keys and payloads encrypted, if `keyring` has an active key."""
    sensitive_fields = {
        name: getattr(command, name) for name in _ENCRYPTED_FIELDS if getattr(command, name) is not None
    }
    if keyring.active_key_id is None or not sensitive_fields:
        return command
    sealed = keyring.encrypt(msgspec.json.encode(sensitive_fields), _ASSOCIATED_DATA)
    token = f"{sealed.key_id}:{base64.b64encode(sealed.data).decode()}"
    return replace(command, key=None, key_base64=None, repairs=None, sealed=token)


def decrypt_command(command: Command, keyring: Keyring) -> Command:
    if command.sealed is None:
        return command
    key_id, _, data = command.sealed.rpartition(":")
    try:
        sensitive_fields = msgspec.json.decode(
            keyring.decrypt(Sealed(key_id, base64.b64decode(data)), _ASSOCIATED_DATA), type=dict
        )
        return msgspec.convert({**msgspec.to_builtins(command), **sensitive_fields, "sealed": None}, Command)
    except ValueError:
        raise UserError("sealed is damaged: expected KEY_ID:BASE64 of encrypted command fields.") from None


def _format_decode_error(error: Exception) -> str:
    message = str(error)[:300]
    if unknown := re.match(r"Object contains unknown field `(.*)`$", message):
        return f"{unknown[1]!r} is not a field of a command. {format_suggestion(unknown[1], Command.__struct_fields__)}"
    if unknown := re.match(r"Invalid enum value '(.*)' - at `\$\.command`", message):
        return f"{unknown[1]!r} is not a command. {format_suggestion(unknown[1], _FIELDS_BY_COMMAND)}"
    if re.search(r"`\$\.(before|after)`", message):
        return f"{message}. Write a time with its zone, such as 2027-01-05T12:00:00Z."
    return f"The command is not valid: {message}."


def _reject_duplicate_fields(pairs: list[tuple[str, object]]) -> None:
    if duplicates := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise UserError(f"The command has the field {duplicates[0]!r} more than once. Give each field once.")


def parse_command(data: bytes | None, keyring: Keyring) -> Command:
    """Decode, decrypt and validate a control message. Raises UserError."""
    if not data:
        raise UserError("The command is empty.")
    if len(data) > MAX_COMMAND_BYTES:
        raise UserError(f"The command has {len(data):,} bytes, and the limit is {MAX_COMMAND_BYTES:,}. Split it.")
    try:
        command = decrypt_command(msgspec.json.decode(text := data.decode("utf-8-sig"), type=Command), keyring)
        json.loads(text, object_pairs_hook=_reject_duplicate_fields)  # msgspec keeps the last value of each
    except (ValueError, RecursionError) as error:
        raise UserError(_format_decode_error(error)) from None
    _validate_command(command)
    return command


class _CommandId(Struct):
    id: Identifier


def read_command_id(data: bytes | None) -> str | None:
    """Return the id of a possibly invalid command, so that its sender can find the rejection."""
    try:
        return msgspec.json.decode((data or b"").decode("utf-8-sig"), type=_CommandId).id
    except ValueError, RecursionError:
        return None
