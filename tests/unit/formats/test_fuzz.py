"""Fuzzes the decoders of topic data. They may reject input, but must not crash, hang or use unbounded memory."""

import json
import time
import tracemalloc

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict

from tests.support.fuzzing import COMMANDS, command_fields, generate_mutants
from tests.support.strategies import envelopes, seeded
from topology.errors import Undecodable, UserError
from topology.formats.codec import SINGLE_OBJECT_HEADER, Codec
from topology.formats.commands import MAX_COMMAND_BYTES, parse_command, read_command_id
from topology.formats.encryption import Keyring, MissingKeyError
from topology.formats.envelope import Attempt, Envelope, Error, Header, Source
from topology.formats.headers import REPLAY_HEADER, ReplayHeader, split_headers
from topology.formats.index import INDEX_HEADER, build_index, encode_index, read_index
from topology.formats.schemas import load_schema
from topology.formats.status_view import StatusView

pytestmark = pytest.mark.timeout(60)

KEYRING = Keyring({"k": bytes(32)}, "k")
ENVELOPE = Envelope(
    id="orders:1:2:9f86d081",
    app="billing",
    source=Source("orders", 1, 2, 3),
    key=b"k",
    value=b"{}",
    headers=[Header("a", b"1"), Header("b", None)],
    error=Error("OSError", "refused", "trace", None, "abcdef", "shop.charge"),
    history=[Attempt(1, 0, 4, "orders", "worker", "OSError", "refused")],
)
MARK = ReplayHeader(ENVELOPE.id, "billing", "orders", 1, 2, 1, "job", 5)
COMMAND_VALIDATOR = jsonschema.Draft202012Validator(load_schema("command.schema.json"))


@pytest.fixture
def assert_bounded_memory():
    tracemalloc.start()
    yield
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20 << 20


@pytest.mark.parametrize("codec", [Codec(), Codec(schema_id=7), Codec(KEYRING)], ids=["plain", "framed", "sealed"])
def test_mutated_envelope_is_rejected_or_round_trips(codec, assert_bounded_memory):
    rejected_count = 0
    for mutant in generate_mutants(codec.encode(ENVELOPE), 3000):
        try:
            envelope = codec.decode(mutant)
        except Undecodable, MissingKeyError:
            rejected_count += 1
        else:
            assert codec.decode(codec.encode(envelope)) == envelope
    assert 1000 < rejected_count < 3000


@settings(seeded, max_examples=25)
@given(envelopes)
def test_truncated_or_padded_envelope_is_rejected(envelope):
    encoded = Codec().encode(envelope)
    for malformed in [encoded + b"\0", None, *(encoded[:end] for end in range(len(encoded)))]:
        with pytest.raises(Undecodable):
            Codec().decode(malformed)


@seeded
@given(st.sampled_from([b"", SINGLE_OBJECT_HEADER, bytes(5)]), st.binary(max_size=20))
def test_random_bytes_are_rejected_as_an_envelope(prefix, random_bytes):
    with pytest.raises(Undecodable):
        Codec().decode(prefix + random_bytes)


def test_mutated_index_never_matches_another_value(assert_bounded_memory):
    encoded = Codec().encode(ENVELOPE)
    for mutant in generate_mutants(encode_index(build_index(ENVELOPE, encoded)), 5000):
        assert read_index([(INDEX_HEADER, mutant)], b"other bytes") is None


def test_mutated_replay_header_value_is_stripped_and_decodes_to_its_own_fields_or_none(assert_bounded_memory):
    mark_count = 0
    for mutant in generate_mutants(MARK.encode()[1], 5000):
        user_headers, mark = split_headers([("a", b"1"), (REPLAY_HEADER, mutant)])
        assert user_headers == [("a", b"1")]
        if mark:
            mark_count += 1
            assert asdict(mark).items() <= json.loads(mutant.decode(errors="replace")).items()
    assert 100 < mark_count < 2500


def test_header_with_mutated_replay_name_is_a_user_header():
    name, value = MARK.encode()
    assert split_headers([(name, value)]) == ([], MARK)
    for mutated_name in {mutant.decode(errors="replace") for mutant in generate_mutants(name.encode(), 1000)} - {name}:
        assert split_headers([(mutated_name, value)]) == ([(mutated_name, value)], None)


def test_mutated_status_document_is_ignored_or_applied(assert_bounded_memory):
    document = b'{"kind":"task","topic":"t","partition":0,"at":1,"worker":"w","ledger":{"dead":1},"tiers":{"1s":2}}'
    for mutant in generate_mutants(document, 3000):
        status_view = StatusView()
        applied = status_view.apply_message(b"task/t/0", mutant)
        assert status_view.get_tasks("t") == ([applied] if applied else [])


def check_command(data):
    """Return whether `data` is accepted. A command must be encodable, and a rejection must be short valid UTF-8."""
    command_id = read_command_id(data)
    assert command_id is None or command_id.isascii()
    try:
        command = parse_command(data, KEYRING)
    except UserError as error:
        assert 0 < len(str(error).encode()) < 2000
        return False
    assert command.id == command_id
    assert len(command.compute_digest()) == len(command.to_audit_copy().compute_digest()) == 32
    return True


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command["command"])
def test_mutated_command_is_parsed_or_rejected_with_a_short_message(command, assert_bounded_memory):
    data = json.dumps(command).encode()
    accepted_count = sum(map(check_command, generate_mutants(data, 2000)))
    if "sealed" in command:  # its ciphertext is invalid
        assert accepted_count == 0
    else:
        assert check_command(data) and 10 < accepted_count < 1000


@settings(seeded, max_examples=400)
@given(st.sampled_from(COMMANDS), command_fields)
def test_command_with_arbitrary_fields_is_accepted_only_if_it_matches_the_json_schema(command, fields):
    if check_command(json.dumps(command | fields).encode()):
        COMMAND_VALIDATOR.validate(command | fields)


@pytest.mark.parametrize("fragment", [b"[", b'{"a":', b"9", b"\xff", b'"', b" "])
def test_malformed_command_of_maximum_size_is_rejected_within_one_cpu_second(fragment):
    for prefix in (b"", b'{"command":"redrive","x":', b'{"command":"redrive","limit":', b'{"command":"'):
        for size_bytes in (MAX_COMMAND_BYTES, MAX_COMMAND_BYTES + 1):
            data = (prefix + fragment * (size_bytes // len(fragment) + 1))[:size_bytes]
            start_seconds = time.process_time()
            assert read_command_id(data) is None
            with pytest.raises(UserError) as rejection:
                parse_command(data, KEYRING)
            assert time.process_time() - start_seconds < 1
            assert len(str(rejection.value)) < 2000
