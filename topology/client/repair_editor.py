"""Repairs through an HTML textarea, which normalizes line endings, without revealing redacted values."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from topology.client import repair
from topology.client.json_format import payload_to_json
from topology.client.lookup import load_full_envelope
from topology.client.repair import PayloadChange
from topology.client.session import Session
from topology.errors import UserError
from topology.formats.envelope import Envelope
from topology.formats.redaction import MASK

_MASK_PATTERN = re.compile(rf'("?{re.escape(MASK)}"?)')  # masking may add quotes that the original value lacks
_MASK_PREFIX = MASK[:-1]
_NUMBERED_MASK_PATTERN = re.compile(rf'"?{re.escape(_MASK_PREFIX)} \d+]"?')


@dataclass(frozen=True)
class EditResult:
    change: PayloadChange  # unredacted
    masked_change: PayloadChange  # the same change with masks, for the diff


class RepairEditor:
    """`text` is the value if a textarea preserves it byte for byte, and otherwise the full record as JSON.

    Each redacted substring is replaced by a numbered mask, which is restored if the user leaves it unchanged.
    """

    def __init__(self, session: Session, topic: str, record_id: str, *, edits_full_record: bool = False) -> None:
        self._session, self._topic = session, topic
        self._stored_envelope = repair.get_open_dead_letter(session, topic, record_id)
        self._full_envelope = load_full_envelope(session, self._stored_envelope)
        self._redacted_envelope = session.display.redact_envelope(self._full_envelope)
        self.secrets_by_mask: dict[str, str] = {}
        value = repair.get_editable_value(self._full_envelope)
        self._line_ending = "\r\n" if value and "\r" in value else "\n"
        self.is_value_editable = value is not None
        self.edits_full_record = edits_full_record or not self.is_value_editable
        if not self.edits_full_record:
            self.text = self._insert_numbered_masks(value or "")
        elif session.config.redact and payload_to_json(self._redacted_envelope) != payload_to_json(self._full_envelope):
            raise self._build_redaction_error()
        else:
            self.text = repair.format_editable_record(self._full_envelope)

    def _build_redaction_error(self) -> UserError:
        return UserError(
            f"This edit would show what is redacted. Make it with `dlq repair {self._full_envelope.id} --whole`."
        )

    def _insert_numbered_masks(self, original_text: str) -> str:
        """Normalize line endings to LF and number the masks. `_edit_value` restores the original line endings."""
        value, masked = (
            original_text.replace("\r\n", "\n"),
            self._session.config.redact.mask(original_text).replace("\r\n", "\n"),
        )
        if masked == value:
            return value
        parts = _MASK_PATTERN.split(masked)
        unmasked_parts = parts[::2]
        secrets = _find_gaps(value, unmasked_parts)
        # Also match in reverse. If the results differ, the boundaries are ambiguous and an edit could alter a secret.
        reversed_secrets = _find_gaps(value[::-1], [part[::-1] for part in reversed(unmasked_parts)])
        if (
            secrets is None
            or reversed_secrets != [secret[::-1] for secret in reversed(secrets)]
            or _NUMBERED_MASK_PATTERN.search(value)
        ):
            raise self._build_redaction_error()
        for number, secret in enumerate(secrets, 1):
            parts[2 * number - 1] = mask = parts[2 * number - 1].replace(MASK, f"{_MASK_PREFIX} {number}]")
            self.secrets_by_mask[mask] = secret
        return "".join(parts)

    def apply_edit(self, submitted_text: str) -> EditResult:
        """Raises UserError if `submitted_text` would write a mask into the payload."""
        edited_text = submitted_text.replace("\r\n", "\n")
        edit = self._edit_record(edited_text) if self.edits_full_record else self._edit_value(edited_text)
        if _count_masks(edit.change.after) > _count_masks(edit.change.before):
            raise UserError(
                f"The text holds a mask such as {MASK}, which would be written in place of the true value. "
                "Leave each numbered mask as it is, with its quotes, or type a new value over it."
            )
        return edit

    def _edit_record(self, edited_text: str) -> EditResult:
        repairs = repair.parse_repairs(edited_text, "The text")
        if [parsed_repair.id for parsed_repair in repairs] != [self._full_envelope.id]:
            raise UserError(f"The text must be one repair, with the id {self._full_envelope.id}.")
        change = repair.build_change_from_repair(self._session, self._topic, repairs[0])
        return EditResult(change, change)

    def _edit_value(self, edited_text: str) -> EditResult:
        value = _NUMBERED_MASK_PATTERN.sub(lambda mask: self.secrets_by_mask.get(mask[0], mask[0]), edited_text)
        unnumbered_text = _NUMBERED_MASK_PATTERN.sub(
            lambda mask: re.sub(r" \d+", "", mask[0]) if mask[0] in self.secrets_by_mask else mask[0], edited_text
        )
        if (redact := self._session.config.redact).mask(value) != redact.mask(unnumbered_text):
            raise UserError("The edit moves a redacted part to where it would show. Keep each mask with its field.")
        masked_change = PayloadChange(
            replace(self._redacted_envelope, value=self.text.encode()),
            replace(self._redacted_envelope, value=edited_text.encode()),
        )
        new_value = value.replace("\n", self._line_ending).encode()
        return EditResult(
            repair.build_change_from_bytes(self._session, self._stored_envelope, new_value), masked_change
        )


def _find_gaps(text: str, unmasked_parts: list[str]) -> list[str] | None:
    """Return the substrings of `text` between `unmasked_parts`, matching each part at its leftmost position."""
    if len(unmasked_parts) < 2 or not (text.startswith(unmasked_parts[0]) and text.endswith(unmasked_parts[-1])):
        return None
    gaps, position, end = [], len(unmasked_parts[0]), len(text) - len(unmasked_parts[-1])
    for part in unmasked_parts[1:-1]:
        if (part_index := text.find(part, position, end)) < 0:
            return None
        gaps.append(text[position:part_index])
        position = part_index + len(part)
    return [*gaps, text[position:end]]


def _count_masks(envelope: Envelope) -> int:
    parts = [envelope.key, envelope.value, *(header.value for header in envelope.headers)]
    return sum(part.count(_MASK_PREFIX.encode()) for part in parts if part)
