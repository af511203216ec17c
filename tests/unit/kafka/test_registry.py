"""Decoding through the real Schema Registry client, against a mock server."""

import json
import sys
import uuid

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.rpc.error_details_pb2 import QuotaFailure, RetryInfo

from tests.support.mock_registry import (
    ORDER_SCHEMA,
    TOPIC_NAME_STRATEGY,
    get_registry_url,
    serialize_avro_order,
    start_mock_registry,
)
from topology.config.app_config import parse_config
from topology.errors import UserError
from topology.kafka.registry import FramedValueRenderer, Registry, RegistryUnavailable, create_envelope_codec


@pytest.fixture
def server():
    with start_mock_registry() as server:
        yield server


def create_config(url, **settings):
    return parse_config({"app": "app", "registry": {"url": url, **settings}})


def register_schema(url, schema, schema_type="AVRO", **references):
    """Return the new subject, and the frame that a value of `schema` starts with."""
    subject, schema_references = (
        uuid.uuid4().hex,
        [SchemaReference(name, target, 1) for name, target in references.items()],
    )
    schema_id = SchemaRegistryClient({"url": url}).register_schema(
        subject, Schema(json.dumps(schema), schema_type, schema_references)
    )
    return subject, b"\0" + schema_id.to_bytes(4)


def test_avro_schema_with_a_reference_is_fetched_once(server):
    subject, _ = register_schema(server.url, ORDER_SCHEMA)
    cart = {"type": "record", "name": "Cart", "fields": [{"name": "order", "type": "Order"}]}
    value = register_schema(server.url, cart, Order=subject)[1] + b"\x02a\x02b"
    registry = Registry(create_config(server.url))
    assert registry.needs_schema_fetch(value) and not registry.needs_schema_fetch(b"{}")
    with pytest.raises(EOFError):
        registry.read(value[:-1])
    initial_request_count = server.request_count
    assert not registry.needs_schema_fetch(value)
    assert registry.read(value) == {"order": {"sku": "a", "card": "b"}}
    assert server.request_count == initial_request_count


def test_json_value_is_validated_against_its_schema(server):
    url = get_registry_url(server)
    frame = register_schema(url, {"type": "object", "properties": {"n": {"type": "integer"}}}, "JSON")[1]
    registry = Registry(create_config(url))
    assert registry.read(frame + b'{"n": 1}') == {"n": 1}
    with pytest.raises(ValueError, match=r"\$\.n fails"):
        registry.read(frame + b'{"n": "1"}')


def test_json_schema_follows_references_and_fetches_no_url(server):
    subject, _ = register_schema(server.url, {"type": "integer"}, "JSON")
    schema = {"properties": {"n": {"$ref": "count"}, "remote": {"$ref": f"{server.url}/schemas/ids/1"}}}
    frame, registry = register_schema(server.url, schema, "JSON", count=subject)[1], Registry(create_config(server.url))
    assert registry.read(frame + b'{"n": 1}') == {"n": 1}
    initial_request_count = server.request_count
    for body, expected_message in ((b'{"n": "1"}', "integer"), (b'{"remote": 1}', "Unresolvable")):
        with pytest.raises(Exception, match=expected_message):
            registry.read(frame + body)
    assert server.request_count == initial_request_count


def test_protobuf_needs_no_generated_classes(server):
    def serialize_protobuf(message):
        serializer = ProtobufSerializer(type(message), SchemaRegistryClient({"url": server.url}), TOPIC_NAME_STRATEGY)
        return serializer(message, SerializationContext("orders", MessageField.VALUE))

    config = create_config(server.url)
    assert Registry(config).read(serialize_protobuf(RetryInfo(retry_delay={"seconds": 3}))).retry_delay.seconds == 3
    assert (
        json.loads(FramedValueRenderer(config)("orders", serialize_protobuf(QuotaFailure.Violation(subject="a"))))[
            "subject"
        ]
        == "a"
    )


def test_invalid_frame_and_unknown_schema_id_raise_value_error(server):
    url = get_registry_url(server)
    registry = Registry(create_config(url))
    for value, expected_message in (
        (b"", "zero byte"),
        (b'{"a": 1}', "zero byte"),
        (b"\0\0\xff\0\0x", "no schema 16711680"),
    ):
        with pytest.raises(ValueError, match=expected_message):
            registry.read(value)


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, None])
def test_http_error_or_timeout_raises_registry_unavailable_and_backs_off(server, status):
    value, server.status = serialize_avro_order(server.url, "orders"), status
    if status is None:
        server.responding.clear()
    config = create_config(server.url.replace("//", "//user:hunter2@"), timeout=0.5)
    registry, initial_request_count = Registry(config, backoff_seconds=60), server.request_count
    for _ in range(3):
        with pytest.raises(RegistryUnavailable) as raised:
            registry.read(value)
    assert server.request_count == initial_request_count + 1 and "hunter2" not in str(raised.value)
    assert FramedValueRenderer(config)("orders", value) is None


def test_invalid_settings_are_named_in_the_error(server, monkeypatch):
    for config, expected_message in [
        (parse_config({"app": "app"}), r"Add a \[registry\] table"),
        (create_config(server.url, timeout="soon"), "registry.timeout must be a number"),
        (create_config(server.url, password="x"), "Unrecognized properties: password"),
        (create_config("ftp://user:hunter2@127.0.0.1"), r"ftp://\[secret\]@"),
    ]:
        with pytest.raises(UserError, match=expected_message):
            Registry(config)
    server.status = 403
    with pytest.raises(UserError, match=r"Cannot register .* orders\.app\.retry\.0s-value"):
        create_envelope_codec(
            parse_config({"app": "app", "registry": {"url": server.url}, "frame_envelopes": True}), ["orders"]
        )
    monkeypatch.setitem(sys.modules, "topology.kafka.registry_readers", None)
    with pytest.raises(UserError, match="`registry` extra"):
        Registry(create_config(server.url))
