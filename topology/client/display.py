"""Formats records for display: decoded, redacted, and with terminal control characters escaped."""

import re
import unicodedata
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec.structs import replace

from topology.config.app_config import Config
from topology.formats.envelope import Envelope, Header
from topology.formats.error_info import mask_error_text
from topology.formats.redaction import MASK
from topology.kafka.registry import FramedValueRenderer
from topology.utils.escapes import decode_escapes

type DisplayFormat = Literal["auto", "json", "text", "hex"]
type ValueDecoder = Callable[[str, bytes], bytes | None]  # (source topic, value) to JSON, or None to keep the value

_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]")
_JOINERS = frozenset("\u200c\u200d\u2060")
_JSON_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"?')  # the closing quote is missing in truncated text
_JSON_ESCAPE = re.compile(r"\\u(?i:d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}|[0-9a-f]{4})|\\.")
_MAX_BYTES_PER_CHARACTER = 12  # an escaped surrogate pair
_HEX_LINE_BYTES = 16

OUTDATED_NOTICE = (
    "A later record of its key has passed, so a replay could overwrite newer data. "
    "A re-drive leaves it out unless outdated dead letters are included."
)


def _is_ordinary_text(character: str) -> bool:
    return character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs"


def escape_unprintable(text: str, *, keep_newlines: bool = False, strict: bool = False) -> str:
    """Escape control, invisible and bidirectional characters. `keep_newlines` leaves line feeds unescaped.

    `strict` also escapes joiners and every space other than U+0020, which are visually indistinguishable.
    """
    is_kept = str.isprintable if strict else _is_ordinary_text

    def escape_match(match: re.Match[str]) -> str:
        character = match[0]
        if is_kept(character) or (keep_newlines and character == "\n"):
            return character
        return character.encode("unicode_escape").decode()

    return _NOT_PRINTABLE_ASCII.sub(escape_match, text)


def unescape_json(text: str) -> str:
    """Decode the escapes of printable characters in each double-quoted string, preserving the JSON value.

    Quotes, backslashes and the characters that `escape_unprintable` escapes remain escaped.
    """

    def decode_escape(match: re.Match[str]) -> str:
        decoded = decode_escapes(match[0])
        return decoded if len(decoded) == 1 and decoded not in '"\\' and _is_ordinary_text(decoded) else match[0]

    return _JSON_STRING.sub(lambda string: _JSON_ESCAPE.sub(decode_escape, string[0]), text) if "\\" in text else text


def try_decode_utf8(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def indent_json(data: bytes) -> str | None:
    """Indent `data`, preserving numbers, escapes and duplicate keys. Return None if it is not JSON."""
    if data.count(b"[") + data.count(b"{") > 200 and re.search(rb"(?:[\[{][^\]}\[{]*+){200}", data):
        return None  # the output size is quadratic in the nesting depth
    try:
        return msgspec.json.format(data).decode()
    except ValueError, RecursionError:
        return None


def detect_format(data: bytes) -> DisplayFormat:
    if (text := try_decode_utf8(data)) is None or "\0" in text:
        return "hex"
    return "text" if indent_json(data) is None else "json"


def format_bytes(data: bytes | None, display_format: DisplayFormat = "auto", *, readable: bool = False) -> str:
    """Format `data` as multi-line text. Invalid JSON is formatted as plain text.

    `readable` keeps spaces and joiners and, unless `display_format` is "text", decodes JSON escapes. Diffs leave it
    false, because it hides differences in encoding.
    """
    if not data:
        return format_bytes_inline(data)
    decodes_escapes = readable and display_format != "text"
    display_format = detect_format(data) if display_format == "auto" else display_format
    if display_format == "hex":
        return "\n".join(
            _format_hex_line(offset, data[offset : offset + _HEX_LINE_BYTES])
            for offset in range(0, len(data), _HEX_LINE_BYTES)
        )
    indented = indent_json(data) if display_format == "json" else None
    text = indented or data.decode(errors="backslashreplace")
    return escape_unprintable(unescape_json(text) if decodes_escapes else text, keep_newlines=True, strict=not readable)


def _format_hex_line(offset: int, data: bytes) -> str:
    ascii_column = _NOT_PRINTABLE_ASCII.sub(".", data.decode("latin-1"))
    return f"{offset:08x}  {data.hex(' '):<{3 * _HEX_LINE_BYTES}} {ascii_column}"


def format_bytes_inline(data: bytes | None, width: int | None = None, *, readable: bool = False) -> str:
    """Format `data` as one line of at most `width` characters. `readable` is as in `format_bytes`."""
    if not data:
        return "(null)" if data is None else "(empty)"
    text = data[: width and _MAX_BYTES_PER_CHARACTER * (width + 1)].decode(errors="backslashreplace")
    return truncate_text(unescape_json(text) if readable else escape_unprintable(text, strict=True), width)


def truncate_text(text: str, width: int | None) -> str:
    text = escape_unprintable(text[: width and width + 1])
    return text if width is None or len(text) <= width else text[: width - 1] + "…"


class EnvelopeDisplay:
    def __init__(self, config: Config) -> None:
        self.redaction = config.redact
        self.decoder: ValueDecoder | None = FramedValueRenderer(config) if config.registry else None

    def redact_envelope(self, envelope: Envelope) -> Envelope:
        """Decode and redact `envelope` for views and search. Export, repair and replay must use the original."""
        if self.decoder and envelope.value and (decoded := self.decoder(envelope.source.topic, envelope.value)):
            envelope = replace(envelope, value=decoded)
        if not self.redaction:
            return envelope
        # Fields cannot be located in a binary value, and a hex dump would reveal them, so all of it is masked.
        must_mask_value = bool(self.redaction.fields and envelope.value and detect_format(envelope.value) == "hex")
        return replace(
            mask_error_text(envelope, self.redaction.bind_envelope(envelope)),
            key=self._mask_bytes(envelope.key),
            value=MASK.encode() if must_mask_value else self._mask_bytes(envelope.value),
            headers=[
                Header(
                    self.redaction.mask(header.name),
                    MASK.encode() if self.redaction.is_redacted_field(header.name) else self._mask_bytes(header.value),
                )
                for header in envelope.headers
            ],
        )

    def _mask_bytes(self, data: bytes | None) -> bytes | None:
        return data and self.redaction.mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
