"""A worker that decodes values and frames envelopes with Schema Registry."""

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.support.mock_registry import TOPIC_NAME_STRATEGY, get_registry_url, serialize_avro_order, start_mock_registry


@pytest.fixture
def server():
    with start_mock_registry() as server:
        yield server


HANDLER = """
from tests.support.scripted import log_call

async def handle(record):
    log_call(record, data=record.data)
    if record.key == b"bad":
        raise ValueError("no")
"""


def test_worker_decodes_values_and_frames_envelopes(service, server):
    url = get_registry_url(server)
    topic = service.create_topic()
    top_level_settings = {"registry": {"url": url}, "frame_envelopes": True, "redact": {"fields": ["card"]}}
    service.write_config(code=HANDLER, decode="registry", retry=["100ms"], top_level_settings=top_level_settings)
    value = serialize_avro_order(url, topic)
    service.produce([value, None, value[:-1], b"\0\0\xff\0\0x", b"malformed"])
    service.produce([value], key=b"bad")
    service.start_worker()
    service.wait_for_ledger(passed=2, dead=4)
    assert [call["data"] for call in service.read_calls()[:2]] == [{"sku": "kettle", "card": "4111"}, None]

    client, dlq = SchemaRegistryClient({"url": url}), service.get_internal_topic("dlq")
    deserializer, context = (
        AvroDeserializer(client, conf=TOPIC_NAME_STRATEGY),
        SerializationContext(dlq, MessageField.VALUE),
    )
    dead_letters = sorted(
        (deserializer(message.value(), context) for message in service.read_topic(dlq)),
        key=lambda envelope: envelope["id"],
    )
    assert [(envelope["reason"], envelope["attempts"]) for envelope in dead_letters] == [("undecodable", 1)] * 3 + [
        ("exhausted", 2)
    ]
    assert dead_letters[-1]["value"] == value
    for suffix in "retry.0s", "retry.100ms", "dlq", "archive":
        assert "Envelope" in client.get_latest_version(f"{service.get_internal_topic(suffix)}-value").schema.schema_str

    output = service.run_cli("show", dead_letters[-1]["id"]).stdout
    assert '"sku": "kettle"' in output and "4111" not in output
    assert "undecodable" in service.run_cli("show", dead_letters[0]["id"]).stdout


def test_registry_outage_is_retried_and_does_not_block_commands(service, server):
    topic = service.create_topic()
    service.write_config(
        code=HANDLER, decode="registry", retry=["200ms"] * 100, top_level_settings={"registry": {"url": server.url}}
    )
    value, initial_request_count = serialize_avro_order(server.url, topic), server.request_count
    server.status = 503
    server.responding.clear()
    service.produce([value])
    service.start_worker()
    service.wait_until(lambda: server.request_count > initial_request_count, "the worker's request")
    assert service.run_command("redrive", all=True).state == "done"
    assert service.status_view.get_ledger(topic).failed == 0  # the command completed while the first request hung
    server.responding.set()
    service.wait_for_ledger(waiting=1)
    (envelope, *_) = service.read_envelopes("retry.200ms").values()
    assert envelope.error.type.endswith("RegistryUnavailable")
    output = service.run_cli("show", envelope.id)
    assert "as hex" in output.stdout and "Values are shown as bytes" in output.stderr
    server.status = None
    service.wait_for_ledger(recovered=1, dead=0)
