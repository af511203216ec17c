"""Redaction masks field names and known values in text, in linear time."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from topology.formats.envelope import NO_ERROR, Envelope, Source
from topology.formats.redaction import MASK, Redaction

IBAN = "DE89370400440532013000"


def build_redaction(value, fields=("iban",)):
    envelope = Envelope(id="", app="", source=Source("orders", 0, 0, 0), value=value, error=NO_ERROR)
    return Redaction(fields).bind_envelope(envelope)


def test_stack_frames_are_not_masked():
    frame = '  File "shop.py", line 123, in charge\n    pay(123)\n'
    assert build_redaction(b'{"iban": 123}').mask(f"{frame}KeyError: 123") == f"{frame}KeyError: {MASK}"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("QWZ'\"\\é山\n. ", min_size=8), min_size=1, max_size=5), st.integers(1, 20), st.integers(1, 20))
def test_any_truncated_value_is_masked_and_masking_is_idempotent(values, prefix_length, suffix_length):
    redaction = build_redaction(json.dumps({"iban": [f"Q{value}Q" for value in values]}).encode())
    quoted = repr(f"Q{values[0]}Q")[1:-1]
    masked = redaction.mask(f"got <{quoted[:prefix_length]}...{quoted[-suffix_length:]}> here")
    assert masked.startswith("got <") and masked.endswith("> here") and not set(masked) & set("QWZé山")
    assert redaction.mask(masked) == masked


@pytest.mark.timeout(120)  # quadratic time would take hours
@pytest.mark.parametrize("fragment", ["a", "a...", "\\", '"', "iban=", "[", "1,", '  File "'])
def test_large_repetitive_value_is_masked(fragment):
    text = fragment * (200_000 // len(fragment))
    assert build_redaction(b'{"iban": ' + text.encode()).mask(f"<{IBAN}>") == f"<{IBAN}>"
    assert build_redaction(json.dumps({"iban": text[: len(text) // 2]}).encode()).mask(text).count(fragment * 9) == 0


def test_each_of_many_values_is_masked():
    values = [f"DE{number:020}" for number in range(20_000)]
    redaction = build_redaction(json.dumps([{"iban": value} for value in values]).encode())
    assert redaction.mask(" ".join(values)) == " ".join([MASK] * len(values))


def test_escaped_field_name_is_recognized_without_a_record():
    text = json.dumps({"Straße": "Hauptweg 1", "id": 7})
    for encoded in text, repr(text), repr(json.dumps(json.loads(text), ensure_ascii=False).encode()):
        assert "Hauptweg" not in Redaction(("straße",)).mask(encoded)
