"""Formatting, escaping and redaction of records for display."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tests.unit.client.envelopes import make_envelope
from topology.client.display import (
    EnvelopeDisplay,
    escape_unprintable,
    format_bytes,
    format_bytes_inline,
    unescape_json,
)
from topology.config.app_config import parse_config
from topology.formats.envelope import Attempt, Error, Header


def test_bytes_are_formatted_by_detected_format_and_escaped():
    assert (format_bytes(None), format_bytes(b"")) == ("(null)", "(empty)")
    assert format_bytes(b'{"a":1.10,"a":2}') == '{\n  "a": 1.10,\n  "a": 2\n}'
    assert format_bytes(b"\xff\xfeA").split() == ["00000000", "ff", "fe", "41", "..A"]
    assert format_bytes(b"[" * 5000 + b"]" * 5000) == "[" * 5000 + "]" * 5000
    assert format_bytes_inline(b"\x83" + b"x" * 100, 8) == "\\x83xxx…"
    assert escape_unprintable("é\x1b[2J\x9b\u202e\r\n") == "é\\x1b[2J\\x9b\\u202e\\r\\n"


def test_redaction_masks_key_value_headers_and_error_text():
    display = EnvelopeDisplay(parse_config({"app": "a", "redact": {"fields": ["card"], "patterns": [r"\w+@\w+"]}}))
    error_text = "card=4111, from ann@example"
    envelope = make_envelope(
        key=b"ann@example",
        value=b'{"card": 4111, "sku": 5}',
        headers=[Header("Card", b"4111"), Header("to", b"\xff ann@example"), Header("none", None)],
        error=Error("E", error_text, error_text, error_text),
        history=[Attempt(1, 0, 0, "orders", "w", "E", error_text)],
    )
    redacted = display.redact_envelope(envelope)
    assert "4111" not in repr(redacted) and "ann@" not in repr(redacted)
    assert redacted.value == b'{"card": "[redacted]", "sku": 5}'
    assert redacted.headers[1:] == [Header("to", b"\xff [redacted]"), Header("none", None)]

    binary_envelope = make_envelope(value=b"\0\0\0\0\1\x084111")
    assert display.redact_envelope(binary_envelope).value == b"[redacted]"
    display.decoder = lambda topic, value: b'{"card": "4111", "sku": 6}'
    assert display.redact_envelope(binary_envelope).value == b'{"card": "[redacted]", "sku": 6}'


@given(st.lists(st.text(st.characters() | st.sampled_from('\\"/u0d8\ud83d\u202e\u00a0\u200d'))), st.booleans())
def test_unescaped_json_has_the_same_value_and_no_new_unsafe_character(strings, escapes_slashes):
    stored = json.dumps(strings).replace("/", "\\/" if escapes_slashes else "/")
    unescaped = unescape_json(stored)
    assert json.loads(unescaped) == json.loads(stored)
    assert escape_unprintable(unescaped) == unescaped


def test_backslashes_outside_json_strings_are_not_decoded():
    assert unescape_json(r"C:\ucafe s/a\/b/ '\u202f'") == r"C:\ucafe s/a\/b/ '\u202f'"
