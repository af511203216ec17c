"""With encryption on, only the source topic has the plaintext of a payload, and a re-drive restores it exactly."""

import base64
import json
import os
import shutil

from rocksdict import AccessType, Options, Rdict

from topology.formats.codec import Codec

MARKER = b"4111-MARKER-Lovelace"
KEYS = {name: base64.b64encode(os.urandom(32)).decode() for name in ("old", "new")}
HEADERS = [("card", MARKER), ("none", None), (MARKER.decode(), b"\xff\xfe"), ("card", b"")]
PAYLOAD_QUOTING_HANDLER = """
    from tests.support.scripted import is_fixed, log_call

    async def handle(record):
        headers = [(name, value and value.hex()) for name, value in record.headers]
        log_call(record, key=record.key.hex(), value=record.value.hex(), headers=repr(headers))
        if not is_fixed() and not record.value.startswith(b"good"):
            raise ValueError(f"bad {record.value} of {record.key}") from KeyError(record.value)
"""


class NonDecryptingCodec(Codec):
    """Reads envelopes as they are stored, with no key."""

    decode = Codec.decode_without_key


def configure_encryption(service, active_key_id, *key_ids, top_level_settings=None, **settings):
    encryption = {"key": active_key_id, "keys": {name: KEYS[name] for name in key_ids}}
    service.write_config(
        code=PAYLOAD_QUOTING_HANDLER,
        top_level_settings={"encryption": encryption, **(top_level_settings or {})},
        order="key",
        **settings,
    )


def get_marker_encodings():
    """Return MARKER as raw bytes, in hex, and in base64 at each alignment, as JSON would encode it."""
    return [MARKER, MARKER.hex().encode(), *(base64.b64encode(MARKER[alignment:])[:20] for alignment in range(3))]


def concatenate_message(message):
    headers = [part for name, value in message.headers() or () for part in (name.encode(), value)]
    return b"|".join(filter(None, [message.key(), message.value(), *headers]))


def read_rocksdb_rows(directory):
    """RocksDB compresses its files, so a search of them alone could miss what they hold."""
    for current_file in directory.rglob("CURRENT"):
        db = Rdict(str(current_file.parent), Options(raw_mode=True), access_type=AccessType.read_only())
        yield from (key + b"|" + value for key, value in db.items())
        db.close()


def read_stored_data(service):
    """Return everything that faust-dlq has written, by location. The workers must be stopped."""
    topics = [name for name in service.admin.list_topics(timeout=10).topics if service.app in name]
    data_by_location = {
        name.removeprefix(service.get_internal_topic("")).removeprefix(service.app + "."): list(
            map(concatenate_message, service.read_topic(name))
        )
        for name in topics
        if name != service.topic
    }
    directories = {worker.datadir for worker in service.workers if worker.datadir.exists()}
    data_by_location["rows"] = [row for directory in directories for row in read_rocksdb_rows(directory)]
    data_by_location["files"] = [
        path.read_bytes() for directory in directories for path in directory.rglob("*") if path.is_file()
    ]
    data_by_location["cache"] = [
        path.read_bytes() for path in (service.directory / "cache").rglob("*") if path.is_file()
    ]
    data_by_location["logs"] = [worker.log.encode() for worker in service.workers]
    return data_by_location


def find_leaks(data_by_location):
    return {
        location
        for location, items in data_by_location.items()
        for item in items
        for encoding in get_marker_encodings()
        if encoding in item
    }


def produce_failures(service):
    """Produce three dead letters and a record that is held behind the first. Return the dead letters' ids."""
    for index in range(3):
        service.produce([MARKER + b"\xff\0%d" % index], key=MARKER + b"%d" % index, headers=HEADERS)
    service.produce([b"good " + MARKER], key=MARKER + b"0", headers=HEADERS)
    service.wait_for_ledger(dead=3, held=1)
    return [json.loads(line)["id"] for line in service.run_cli("list", service.topic, "--json").stdout.splitlines()]


def get_payloads_by_offset(calls):
    return {call["offset"]: (call["key"], call["value"], call["headers"]) for call in calls}


def test_marker_is_found_in_every_location_without_encryption(service):
    service.create_topic()
    service.write_config(code=PAYLOAD_QUOTING_HANDLER, order="key", on_dead="hold")
    worker = service.start_worker()
    produce_failures(service)
    service.run_cli("archive", service.topic, "--key", f"{MARKER.decode()}1", "--why", "later", "--yes")
    worker.stop()
    expected = {"retry.100ms", "dlq", "archive", "state", "dlq.control", "dlq.status", "rows", "cache", "logs"}
    assert find_leaks(read_stored_data(service)) >= expected


def test_encrypted_marker_is_stored_nowhere_and_is_redriven_after_key_rotation(service):
    service.create_topic()
    configure_encryption(service, "old", "old", on_dead="hold")
    worker = service.start_worker()
    first, second, third = produce_failures(service)
    originals = get_payloads_by_offset(service.read_calls())
    assert MARKER.decode() in service.run_cli("show", first).stdout
    service.run_cli("archive", service.topic, "--key", f"{MARKER.decode()}1", "--why", "later", "--yes")
    (service.directory / "repaired").write_bytes(repaired_value := b"repaired " + MARKER)
    service.run_cli("repair", third, "--value-file", "repaired", "--yes")
    assert set(service.read_envelopes("dlq", NonDecryptingCodec())) == {first, third}
    assert len(service.read_envelopes("archive", NonDecryptingCodec())) == 2
    service.run_cli("export", service.topic, "--all", "-o", "cache/export.jsonl")
    worker.stop()
    stored_before_rotation = read_stored_data(service)
    assert find_leaks(stored_before_rotation) == set()
    assert all(
        stored_before_rotation[location]
        for location in ("retry.200ms", "archive", "dlq.control", "rows", "files", "cache")
    )
    assert any(b"held/" in row for row in stored_before_rotation["rows"])

    # The new key encrypts and the old one still decrypts. A failing replay is written again, with the new key.
    configure_encryption(service, "new", "old", "new", on_dead="hold")
    worker = service.start_worker()
    assert service.run_command("restore", ids=[second]).state == "done"
    assert service.run_command("redrive", ids=[second], target="private").failed == 1
    stored_key_ids = {
        record_id: envelope.sealed.key_id
        for record_id, envelope in service.read_envelopes("dlq", NonDecryptingCodec()).items()
    }
    assert stored_key_ids == {first: "old", second: "new", third: "old"}
    service.mark_fixed()
    service.run_cli("redrive", service.topic, "--all", "--yes", "--wait")
    service.wait_for_ledger(dead=0, held=0, recovered=3, passed=1)
    worker.stop()

    replays = [message for message in service.read_topic(service.topic) if message.offset() > 3]
    assert [message.value() for message in replays] == [
        MARKER + b"\xff\0" + b"0",
        MARKER + b"\xff\0" + b"1",
        repaired_value,
    ]
    for index, message in enumerate(replays):
        original_headers = [(name, value) for name, value in message.headers() if not name.startswith("dlq.")]
        assert (message.key(), original_headers) == (MARKER + b"%d" % index, HEADERS)
    last_payloads = get_payloads_by_offset(service.read_calls())
    assert (last_payloads[0], last_payloads[1], last_payloads[3][1]) == (
        originals[0],
        originals[1],
        (b"good " + MARKER).hex(),
    )
    assert find_leaks(read_stored_data(service)) == set()


def test_missing_key_is_reported_and_processing_resumes_without_loss_once_restored(service):
    service.create_topic()
    configure_encryption(service, "old", "old", retry=[])
    worker = service.start_worker()
    service.produce([MARKER], key=b"dead")
    service.wait_for_ledger(dead=1)
    worker.stop()
    configure_encryption(service, "old", "old", retry=["3s"])
    worker = service.start_worker()
    service.produce([MARKER, b"good " + MARKER], key=b"waiting")
    service.wait_for_ledger(waiting=1, held=1)
    worker.stop()

    configure_encryption(service, "new", "new", retry=["3s"])
    service.mark_fixed()
    worker = service.start_worker()
    service.wait_until(
        lambda: "encrypted with key 'old', which is not set here" in worker.log, "the missing key to be logged"
    )
    service.produce([b"good"], key=b"other")
    service.wait_for_ledger(passed=1, waiting=1, held=1, dead=1)
    assert "key 'old'" in service.run_cli("status", expect=None).stdout
    (record_id,) = service.read_envelopes("dlq", NonDecryptingCodec())
    assert "old" in (show_output := service.run_cli("show", record_id).stdout) and MARKER.decode() not in show_output
    assert (
        "key 'old'"
        in service.run_cli("export", service.topic, "--all", "--decrypt", "-o", "out.jsonl", expect=1).stderr
    )
    for command in (("try", record_id), ("repair", record_id, "--value-file", "dlq.toml", "--yes")):
        assert "key 'old'" in service.run_cli(*command, expect=1).stderr
    redrive_result = service.run_cli("redrive", service.topic, "--all", "--yes", "--wait", expect=1)
    assert "a key that the worker does not have" in redrive_result.stdout + redrive_result.stderr
    worker.stop()
    shutil.rmtree(worker.datadir)

    configure_encryption(service, "new", "old", "new", retry=["3s"])
    service.start_worker()
    assert service.run_command("redrive", all=True).succeeded == 1
    assert service.wait_for_ledger(passed=2, recovered=2, waiting=0, held=0, dead=0).balanced


def test_redaction_masks_output_and_leaves_the_replay_unchanged(service):
    service.create_topic()
    service.write_config(
        code=PAYLOAD_QUOTING_HANDLER,
        retry=[],
        top_level_settings={"redact": {"fields": ["email", "card"], "patterns": [r"DE\d{20}"]}},
    )
    worker = service.start_worker()
    value = json.dumps({"order": 7001, "user": {"email": "ada@example.com"}, "note": "pay DE" + "1" * 20}).encode()
    service.produce([value], key=b"k", headers=[("card", MARKER)])
    service.wait_for_ledger(dead=1)
    ((record_id, envelope),) = service.read_envelopes().items()
    commands = [("show", record_id), ("show", record_id, "--json"), ("list", service.topic), ("groups",), ("status",)]
    outputs = [service.run_cli(*command, expect=None).stdout for command in commands]
    assert "7001" in outputs[0] and "[redacted]" in outputs[0] and "[redacted]" in envelope.error.trace
    service.mark_fixed()
    assert service.run_command("redrive", all=True).succeeded == 1
    status = b"".join(map(concatenate_message, service.read_topic(service.status_topic))).decode()
    all_output = "".join([*outputs, status, worker.log, repr(envelope.error), repr(envelope.history)])
    assert not [secret for secret in ("ada@", "DE111", MARKER.decode()) if secret in all_output]
    assert service.read_topic(service.topic)[-1].value() == value
