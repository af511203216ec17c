"""Records that fit a topic only when compressed are treated like any other."""

import base64
import json
import random
import re
from zlib import crc32

import pytest
from confluent_kafka import Producer

from tests.support.service import Service
from tests.support.stock_consumer import read_batch_codecs, run_stock_consumer
from topology.formats.codec import Codec
from topology.formats.encryption import Keyring

KEY = bytes(range(32))
ENCRYPTED = {"encryption": {"key": "k", "keys": {"k": base64.b64encode(KEY).decode()}}}
CODEC = Codec(Keyring({"k": KEY}))
FAIL_UNTIL_FIXED = """
    from zlib import crc32

    from tests.support.scripted import is_fixed, log_call

    async def handle(record):
        log_call(record, checksum=crc32(record.value))
        if not is_fixed():
            raise ConnectionError("the gateway is down")
"""
FORWARD = """
    async def handle(record):
        record.send(record.key.decode(), record.value)
"""


def make_json(seed, token_bytes=2):
    """About 2.8 MB, which every codec reduces to less than 1 MB at the default `token_bytes`."""
    generator, padding = random.Random(seed), " " * (60 - 2 * token_bytes)
    lines = [
        {"line": number, "sku": generator.randbytes(token_bytes).hex(), "description": f"a blue widget{padding}"}
        for number in range(25_000)
    ]
    return json.dumps(lines).encode()


def make_zstd_only_json():
    """2.8 MB that repeat at a distance beyond gzip's 32 KiB window."""
    return json.dumps([random.Random(0).randbytes(100_000).hex()] * 14).encode()


def produce_compressed(service, value, codec, key):
    errors, properties = [], {"compression.type": codec, "message.max.bytes": 50 << 20, "log_level": 0}
    producer = Producer(service.kafka | properties)
    producer.produce(service.topic, value, key, on_delivery=lambda error, _: errors.append(error))
    producer.flush(60)
    assert errors == [None]


@pytest.mark.parametrize("top_level_settings", [{}, ENCRYPTED], ids=["plain", "encrypted"])
def test_large_record_is_intact_after_retry_hold_archive_export_import_and_redrive(
    service, top_level_settings, tmp_path_factory
):
    topic = service.create_topic()
    service.write_config(code=FAIL_UNTIL_FIXED, top_level_settings=top_level_settings, order="key", retry=["1s"])
    records = [(make_json(codec), codec) for codec in ("gzip", "zstd", "lz4", "snappy")]
    records.append((make_zstd_only_json(), "zstd"))
    for value, codec in records:
        assert len(value) > 2_800_000
        produce_compressed(service, value, codec, b"same key")
    expected = [crc32(value) for value, _ in records]

    def read_checksums(app, suffix="dlq"):
        envelopes = sorted(app.read_envelopes(suffix, CODEC).values(), key=lambda envelope: envelope.source.offset)
        assert all(
            (envelope.reason, envelope.attempts, bool(envelope.error.trace)) == ("exhausted", 2, True)
            for envelope in envelopes
        )
        return [crc32(envelope.value) for envelope in envelopes]

    worker = service.start_worker()
    service.wait_until(
        lambda: service.status_view.get_ledger(topic).held or service.status_view.get_ledger(topic).dead == 5,
        "a held record",
    )
    worker.stop()
    service.start_worker()  # with an empty disk, so the held records come from the changelog
    service.wait_for_ledger(dead=5)
    assert read_checksums(service) == expected
    assert [call["checksum"] for call in service.read_calls()] == [checksum for checksum in expected for _ in range(2)]

    matches = service.run_cli("list", topic, "--search", '"line": 24999,', "--json").stdout.splitlines()
    assert len(matches) == 4

    assert service.run_command("archive", all=True, why="later").succeeded == 5
    assert read_checksums(service, "archive") == expected
    assert service.run_command("restore", all=True).succeeded == 5
    assert read_checksums(service) == expected

    service.run_cli("export", topic, "-o", "large.avro")
    with Service(service.kafka, tmp_path_factory.mktemp("other")) as other:
        other.topic = topic
        other.write_config(top_level_settings=top_level_settings, handler=None)
        other.start_worker()
        other.wait_until(lambda: other.status_view.get_tasks(topic))
        other.run_cli("import", topic, "--file", service.directory / "large.avro")
        assert read_checksums(other) == expected

        service.mark_fixed()
        assert service.run_command("redrive", all=True, target="source").succeeded == 5
        assert [call["checksum"] for call in service.read_calls() if call["redrives"]] == expected
        # The last one does not fit the source as gzip, so it went through the private tier.
        assert [crc32(message.value()) for message in service.read_topic(topic)[5:]] == expected[:4]
        assert read_batch_codecs(service, topic)[5:] == ["gzip"] * 4


def test_large_output_is_sent_if_it_fits_compressed_and_rejected_otherwise(service):
    service.create_topic(max_message_bytes=4 << 20)
    output = service.create_topic(f"invoices-{service.app}")
    uncompressed = service.create_topic(f"uncompressed-{service.app}", compression_type="uncompressed")
    service.write_config(code=FORWARD, retry=[])
    worker = service.start_worker()
    # The second value fits 1 MB at gzip's default level, and not at level 1.
    accepted = [make_json(1), make_json(2, token_bytes=30), b"small"]
    rejected = [(make_zstd_only_json(), output), (make_json(3), uncompressed)]
    with run_stock_consumer(service, output) as consumer:
        for value, topic in [*rejected, *((value, output) for value in accepted)]:
            produce_compressed(service, value, "zstd", topic)
        service.wait_until(lambda: (ledger := service.status_view.get_ledger(service.topic)).passed + ledger.dead == 5)
        assert {
            envelope.source.offset: envelope.error.type for envelope in service.read_envelopes().values()
        } == dict.fromkeys((0, 1), "topology.SendRefused")
        assert [crc32(record.value) for record in consumer.wait_for_records(output, 3)] == list(map(crc32, accepted))
    assert "aborted" not in worker.log and not re.search("Kafka (refuse|reject)", worker.log)


def test_output_that_only_the_broker_rejects_fails_its_own_attempt_only(service):
    service.create_topic(max_message_bytes=4 << 20)
    output = service.create_topic(f"invoices-{service.app}")
    # The worker cannot compute the size under snappy, and the first value fits as gzip only.
    service.write_config(
        code=FORWARD, retry=[], top_level_settings={"kafka": service.kafka | {"compression.type": "snappy"}}
    )
    values = [make_json(1, token_bytes=25), b"small", make_json(2)]
    for value in values:
        produce_compressed(service, value, "zstd", output)
    service.start_worker()
    service.wait_for_ledger(passed=2, dead=1)
    (dead_letter,) = service.read_envelopes().values()
    assert (dead_letter.error.type, dead_letter.value == values[0]) == ("topology.SendRefused", True)
    assert [crc32(message.value()) for message in service.read_topic(output)] == list(map(crc32, values[1:]))
