"""The current code reads every field of the data that commit 0c42521 stored, and writes each back unchanged."""

import json

import fastavro
import msgspec
import pytest

from tests.formats import adapter, scenarios
from tests.formats.fixtures import (
    ENCRYPTION_KEYS,
    FIXTURE_DIRECTORY,
    START_TIME_MS,
    extract_fields,
    find_differences,
    load_fixtures,
    parametrize_fixtures,
)

RECORD_ID = "orders:3:1042:9f86d081"
ENVELOPES = load_fixtures("envelopes")
ENCRYPTED_ENVELOPE_NAMES = [name for name in ENVELOPES if name.endswith("encrypted")]
HEADERS = load_fixtures("headers")
LIFECYCLE = load_fixtures("lifecycle")


def assert_fields(decoded, expected):
    assert find_differences(extract_fields(decoded, adapter.RENAMED_FIELDS), expected) == []


def assert_stored_values_preserved(reencoded, stored, decode=msgspec.msgpack.decode):
    """Each key and array index of `stored` must have the same value in `reencoded`, which may have more."""
    assert find_differences(decode(reencoded), decode(stored), allow_trailing_items=True) == []


@parametrize_fixtures("rows")
def test_changelog_row_keeps_its_key_and_every_field(case):
    assert case["key"].startswith(adapter.KEY_PREFIXES[case["table"]])
    row = adapter.decode_row(case["table"], case["data"])
    assert_fields(row, case["expected"])
    assert_stored_values_preserved(adapter.encode_row(row), case["data"])


def test_held_row_keeps_its_key_and_its_envelope():
    case = load_fixtures("raw_rows")["held"]
    assert case["key"] == adapter.KEY_PREFIXES["held"] + adapter.hash_record_key(b"customer-7") + (7).to_bytes(8)
    assert_fields(adapter.decode_envelope(case["data"]), case["expected"])


def test_import_marker_keeps_its_key():
    assert load_fixtures("raw_rows")["imported"]["key"] == adapter.KEY_PREFIXES["imported"] + RECORD_ID.encode()


def test_rocksdb_only_rows_are_found_by_key_and_keep_every_field(tmp_path):
    cases = load_fixtures("local_rows")
    stored_rows = [(case["key"], case["data"]) for case in cases.values()]
    bookmark, entry = adapter.read_local_rows(tmp_path, stored_rows, "orders", 3, RECORD_ID)
    for row, case in (bookmark, cases["bookmark"]), (entry, cases["entry"]):
        assert_fields(row, case["expected"])
        assert_stored_values_preserved(adapter.encode_row(row), case["data"])


@parametrize_fixtures("documents")
def test_status_document_keeps_its_key_and_every_field(case):
    document = adapter.decode_document(case["key"], case["data"])
    assert_fields(document, case["expected"])
    assert_stored_values_preserved(adapter.encode_document(document), case["data"], json.loads)


def test_sealed_request_of_work_document_decrypts():
    case = load_fixtures("documents")["work_sealed"]
    request = adapter.decrypt_work_request(adapter.decode_document(case["key"], case["data"]), ENCRYPTION_KEYS)
    assert_fields(request, load_fixtures("commands")["redrive"]["expected"])


@parametrize_fixtures("commands")
def test_command_keeps_every_field_and_its_digest(case):
    command = adapter.parse_command(case["data"], ENCRYPTION_KEYS)
    assert_fields(command, case["expected"])
    assert adapter.compute_command_digest(command) == case["digest"]


@parametrize_fixtures("envelopes")
def test_envelope_keeps_every_field(case):
    envelope = adapter.decode_envelope(case["data"], ENCRYPTION_KEYS)
    assert_fields(envelope, case["expected"])
    assert_fields(adapter.decode_envelope(adapter.encode_envelope(envelope)), case["expected"])


@parametrize_fixtures("envelopes")
def test_envelope_prefix_contains_the_fields_of_a_replay(case):
    stored = case.get("expected_without_key", case["expected"])
    expected = {name: stored[name] for name in ("id", "source", "key", "value", "headers", "redrives")}
    assert_fields(adapter.decode_envelope_prefix(case["data"]), expected)


@pytest.mark.parametrize("name", ENCRYPTED_ENVELOPE_NAMES)
def test_encrypted_envelope_keeps_its_unencrypted_fields_without_the_key(name):
    case = ENVELOPES[name]
    assert_fields(adapter.decode_envelope_without_key(case["data"]), case["expected_without_key"])


def read_export_records(path):
    with path.open("rb") as file:
        return list(fastavro.reader(file) if path.suffix == ".avro" else map(json.loads, file))


@parametrize_fixtures("exports")
def test_export_keeps_every_envelope_and_field(case, tmp_path):
    stored_path, output_path = FIXTURE_DIRECTORY / case["file_name"], tmp_path / case["file_name"]
    envelopes = list(adapter.read_export(stored_path))
    expected = [ENVELOPES[name]["expected"] for name in case["envelope_names"]]
    assert_fields([adapter.decrypt_envelope(each, ENCRYPTION_KEYS) for each in envelopes], expected)
    with output_path.open("wb") as file:
        adapter.write_export(envelopes, file, output_path.suffix.removeprefix("."))
    stored_records = read_export_records(stored_path)
    assert {record["sealed"] is not None for record in stored_records} == {case["is_encrypted"]}
    assert find_differences(read_export_records(output_path), stored_records) == []


def test_replay_header_marks_its_record_and_keeps_every_field():
    case = HEADERS["replay"]
    mark = adapter.read_replay_mark([(case["name"], case["data"])], "orders", 3, case["message_value"])
    assert_fields(mark, case["expected"])
    name, reencoded = adapter.encode_replay_mark(mark)
    assert name == case["name"]
    assert_stored_values_preserved(reencoded, case["data"], json.loads)


@pytest.mark.parametrize("name", [name for name in HEADERS if name.startswith("index")])
def test_index_header_matches_its_envelope_and_keeps_every_field(name):
    case = HEADERS[name]
    index = adapter.read_index([(case["name"], case["data"])], case["message_value"])
    assert_fields(index, case["expected"])
    assert_stored_values_preserved(adapter.encode_index(index), case["data"])
    assert_fields(adapter.compute_index(case["message_value"]), case["expected"] | {"stamp": 0})


@pytest.fixture(scope="module")
def current_messages():
    """The messages that the current code writes in the scenario that `format1/lifecycle.json` records, by topic."""
    with adapter.set_harness_start_time(START_TIME_MS), scenarios.create_lifecycle_harness() as harness:
        scenarios.run_lifecycle(harness)
        return {topic: list(adapter.get_harness_messages(harness, topic)) for topic in LIFECYCLE}


@pytest.mark.parametrize("topic", LIFECYCLE)
def test_task_uses_the_released_topic_names_message_keys_and_row_keys(topic, current_messages):
    assert {message["key"] for message in LIFECYCLE[topic]} <= {message.key() for message in current_messages[topic]}


@pytest.mark.parametrize("header_name", ["dlq.wake", "dlq.erased"])
def test_task_writes_the_released_header_bytes(header_name, current_messages):
    expected = {
        (topic, message["key"], value)
        for topic, messages in LIFECYCLE.items()
        for message in messages
        for name, value in message["headers"]
        if name == header_name
    }
    actual = {
        (topic, message.key(), value)
        for topic, messages in current_messages.items()
        for message in messages
        for name, value in message.headers() or ()
        if name == header_name
    }
    assert expected
    assert actual == expected


@pytest.mark.parametrize("topic", ["orders.test.dlq", "orders.test.archive"])
def test_dead_letters_tombstones_and_receipts_of_a_released_task_have_a_valid_index(topic):
    for message in LIFECYCLE[topic]:
        index = adapter.read_index(list(map(tuple, message["headers"])), message["value"])
        assert_stored_values_preserved(adapter.encode_index(index), dict(message["headers"])["dlq.index"])


def test_changelog_of_a_released_task_keeps_every_field():
    tables = set()
    for message in LIFECYCLE["orders.test.state"]:
        table = message["key"].partition(b"/")[0].decode()
        if message["value"] is not None and table != "held":
            row = adapter.decode_row(table, message["value"])
            assert_stored_values_preserved(adapter.encode_row(row), message["value"])
            tables.add(table)
    assert tables == load_fixtures("rows").keys()
