"""A record's own values of redacted fields are masked wherever error text quotes them."""

import json
from collections import namedtuple
from dataclasses import dataclass
from io import BytesIO
from urllib.parse import quote_plus

import fastavro
import msgspec
import pydantic
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from topology.client.display import EnvelopeDisplay
from topology.config.app_config import parse_config
from topology.formats.redaction import MASK
from topology.testing import Harness

IBAN = "DE89370400440532013000"
PAYLOAD = json.dumps({"id": 7, "iban": IBAN}).encode()


@pytest.fixture
def run_handler(tmp_path):
    """Returns the dead letter of one record, which `handler` fails."""

    def run(handler, value, *, fields=("iban",), decode=None, **send_options):
        globals().update(current_handler=handler, current_decode=decode)
        (path := tmp_path / "dlq.toml").write_text(
            f'app = "billing"\nredact.fields = {json.dumps(fields)}\n'
            f'[topics.orders]\nhandler = "{__name__}:current_handler"\nretry = ["1s"]\n'
            + (f'decode = "{__name__}:current_decode"\n' if decode else "")
        )
        with Harness.of(path, "orders") as harness:
            harness.send(value, **send_options)
            harness.advance("1s")
            (dead_letter,) = harness.dead_letters
        assert dead_letter.value == value
        return dead_letter

    return run


@pytest.fixture
def mask_message(run_handler):
    """Returns `message` as it is stored for a record that fails with it."""

    def mask(message, value, **options):
        async def handle(record):
            raise ValueError(message)

        dead_letter = run_handler(handle, value, **options)
        assert [attempt.message for attempt in dead_letter.history] == [dead_letter.error.message] * 2
        return dead_letter.error.message

    return mask


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (f"Key (iban)=({IBAN}) already exists.", f"Key (iban)=({MASK}) already exists."),
        (f"Failing row contains (7, {IBAN}, null).", f"Failing row contains (7, {MASK}, null)."),
        (f"Failing row contains (7, {IBAN[:12]}..., null).", f"Failing row contains (7, {MASK}..., null)."),
        ("input_value='DE89...3000', input_type=str", f"input_value='{MASK}...{MASK}', input_type=str"),
        (f"{{'note': 'abc...{IBAN[9:]}'}}", f"{{'note': 'abc...{MASK}'}}"),
        (f"no account_{IBAN.lower()}", f"no account_{MASK}"),
        (f"no account {IBAN[:10]}", f"no account {MASK}"),
        (f"iban={IBAN}, id=7", f'iban="{MASK}", id=7'),
    ],
    ids=["key", "row", "truncated-row", "ellipsis", "suffix", "lower-case", "prefix", "named"],
)
def test_quoted_value_is_masked(mask_message, message, expected):
    assert mask_message(message, PAYLOAD) == expected


@pytest.mark.parametrize(
    ("value", "options"),
    [
        (json.dumps([{"payer": {"accounts": [{"IBAN": IBAN}]}}]), {}),
        (json.dumps({"iban": {"previous": ["x1y2", IBAN]}}), {}),
        (json.dumps({"body": PAYLOAD.decode()}), {}),
        (f'{{"iban": "{IBAN}", "iban": "other"}}', {}),
        (f'{{"\\u0069b\\u0041n": "{IBAN}"}}', {}),
        (f'{{"iban": "\\u0044{IBAN[1:]}"}}', {}),
        (f'{{"iban": "{IBAN}', {}),
        (f"id=7&iban={IBAN}&x=1", {}),
        ("{}", {"key": PAYLOAD}),
        ("{}", {"headers": [("Iban", IBAN.encode()), ("iban", None)]}),
        ("{}", {"headers": [("context", PAYLOAD)]}),
    ],
    ids=[
        *("nested", "container", "json-in-string", "duplicate-name", "escaped-name", "escaped-value"),
        *("invalid-json", "form", "key", "header", "json-header"),
    ],
)
def test_value_is_found_anywhere_in_the_record(mask_message, value, options):
    assert mask_message(f"no account {IBAN}!", value.encode(), **options) == f"no account {MASK}!"


@pytest.mark.parametrize(
    "encode",
    [repr, ascii, json.dumps, quote_plus, lambda text: repr(text.encode()), lambda text: repr(json.dumps(text))],
    ids=["repr", "ascii", "json", "url", "bytes", "repr-of-json"],
)
def test_escaped_value_is_masked(mask_message, encode):
    name = 'Zoë "Z" O\'Müller\\\n山田😀'
    masked = mask_message(encode(name), json.dumps({"name": name}).encode(), fields=["name"])
    assert masked.strip("b'\"") == MASK


AVRO_SCHEMA = {"type": "record", "name": "Payment", "fields": [{"name": "iban", "type": "string"}]}


def test_value_of_avro_data_is_masked(mask_message):
    fastavro.schemaless_writer(buffer := BytesIO(), AVRO_SCHEMA, {"iban": IBAN})

    def decode(value):
        return fastavro.schemaless_reader(BytesIO(value), AVRO_SCHEMA)

    assert mask_message(f"({IBAN})", buffer.getvalue(), decode=decode) == f"({MASK})"


def test_value_of_protobuf_data_is_masked(mask_message):
    value = FileDescriptorProto(message_type=[{"reserved_name": [IBAN]}]).SerializeToString()
    masked = mask_message(f"({IBAN})", value, decode=FileDescriptorProto.FromString, fields=["reserved_name"])
    assert masked == f"({MASK})"


@dataclass(slots=True)
class DataclassAccount:
    iban: str


class StructAccount(msgspec.Struct):
    iban: str


class PydanticAccount(pydantic.BaseModel):
    iban: str


@pytest.mark.parametrize("model", [DataclassAccount, StructAccount, PydanticAccount, namedtuple("Account", "iban")])
def test_value_of_an_object_in_cyclic_data_is_masked(mask_message, model):
    def decode(value):
        data = [model(iban=value.decode())]
        data.append(data)
        return data

    assert mask_message(f"({IBAN})", IBAN.encode(), decode=decode) == f"({MASK})"


class Payment(pydantic.BaseModel):
    amount: int
    iban: str = pydantic.Field(max_length=10)


@pytest.mark.parametrize("padding_length", range(0, 40, 3))
@pytest.mark.parametrize("is_valid_json", [True, False])
def test_no_fragment_of_a_value_survives_pydantic_truncation(run_handler, padding_length, is_valid_json):
    secret = "".join(f"Q{character}" for character in "BCDFGHJKLMNPRSTVWXZ" * 2)[: 22 + padding_length]
    document = {"a": "x" * (padding_length % 7), "iban": secret, "z": "y" * (padding_length % 11)}
    value = json.dumps(document).encode()[: None if is_valid_json else -1]

    async def handle(record):
        pass

    dead_letter = run_handler(handle, value, decode=Payment)
    assert "input_value" in dead_letter.error.message
    assert "Q" not in repr((dead_letter.error, dead_letter.history))


def test_note_and_cause_are_masked_after_the_handler_replaces_the_value(run_handler):
    async def handle(record):
        record.value = b"{}"
        error = ValueError("failed")
        error.add_note(f"account {IBAN}")
        raise error from KeyError(IBAN)

    error = run_handler(handle, PAYLOAD).error
    assert (error.cause, error.trace.splitlines()[-1]) == (f"KeyError: '{MASK}'", f"account {MASK}")


@pytest.mark.parametrize(
    ("value", "message", "expected"),
    [
        (1, "1 error in 12 rows: Key (iban)=(1)", f"1 error in 12 rows: Key (iban)=({MASK})"),
        ("a", "not a valid value: 'a'", f"not a valid value: '{MASK}'"),
        ("Ann", "Annual fee of Ann cannot be paid", f"Annual fee of {MASK} cannot be paid"),
        ("山田", "顧客山田は", f"顧客{MASK}は"),
        ("ada@example.com", "example.com is down", "example.com is down"),
        ("", "empty: ''", "empty: ''"),
        (None, "null or None", "null or None"),
    ],
)
def test_short_or_partial_match_leaves_other_text(mask_message, value, message, expected):
    assert mask_message(message, json.dumps({"iban": value}).encode()) == expected


def test_envelope_stored_with_unmasked_error_text_is_masked_when_shown(run_handler):
    async def handle(record):
        raise ValueError(f"Key (iban)=({IBAN})") from KeyError(IBAN)

    stored = run_handler(handle, PAYLOAD, fields=[])
    displayed = EnvelopeDisplay(parse_config({"app": "billing", "redact": {"fields": ["iban"]}})).redact_envelope(
        stored
    )
    assert IBAN in stored.error.message and "DE89" not in repr(displayed)
    assert displayed.error.message == f"Key (iban)=({MASK})"
