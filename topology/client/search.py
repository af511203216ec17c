"""Full-text search in envelopes, ignoring case, Unicode composition and JSON's escapes."""

import re
from unicodedata import normalize

from topology.client.display import unescape_json
from topology.formats.codec import may_be_compressed
from topology.formats.envelope import Envelope
from topology.utils.escapes import iterate_decodings

_ASCII_BYTES = bytes(range(128))
_HAS_SHORT_ESCAPE = re.compile(r'["\\/\b\f\n\r\t]')
_ANY_ESCAPE = re.compile(rb'\\["\\/bfnrtu]')
_UNICODE_ESCAPE = re.compile(rb"\\u")


def _fold_text(text: str) -> str:
    return normalize("NFC", text.casefold())


class Search:
    def __init__(self, text: str) -> None:
        self._needle = _fold_text(text)
        self._ascii_needle = self._needle.encode() if self._needle.isascii() else None
        self._relevant_escape = _ANY_ESCAPE if _HAS_SHORT_ESCAPE.search(text) else _UNICODE_ESCAPE

    def may_match_bytes(self, data: bytes) -> bool:
        """Return False only if the unencrypted, encoded envelope `data` cannot match. Much cheaper than decoding."""
        if self._ascii_needle is None or self._ascii_needle in data.lower() or may_be_compressed(data):
            return True
        if b"\\" in data and self._relevant_escape.search(data):
            return True
        # A few other characters fold to ASCII, as ß does to ss.
        non_ascii = data.translate(None, _ASCII_BYTES).decode(errors="ignore")
        return bool(non_ascii and _fold_text(non_ascii).encode("ascii", errors="ignore"))

    def matches_envelope(self, envelope: Envelope) -> bool:
        """`envelope` must be redacted already, or a search would confirm guesses of masked values."""
        error, headers = envelope.error, envelope.headers
        texts = [envelope.id, error.type, error.message, error.cause, error.trace, *(header.name for header in headers)]
        parts = [envelope.key, envelope.value, *(header.value for header in headers)]
        texts += [part.decode(errors="replace") for part in parts if part]
        return any(self._matches_text(text) for text in texts if text)

    def _matches_text(self, text: str) -> bool:
        if any(self._needle in _fold_text(decoded_text) for decoded_text in iterate_decodings(text)):
            return True
        # Text copied from a view has only some of its escapes decoded.
        return "\\" in self._needle and self._needle in _fold_text(unescape_json(text))
