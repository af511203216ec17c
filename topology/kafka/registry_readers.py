"""Readers of framed values, one for each schema type. None uses the network. They need the `registry` extra.

Function names and raising lines here are fingerprint inputs: see the comment on `Registry`.
"""

import base64
import json
from collections.abc import Callable
from io import BytesIO
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401 - loads the well-known types, which no schema lists
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory  # type: ignore[import-untyped]
from jsonschema.validators import Draft7Validator, validator_for  # type: ignore[import-untyped]
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7

type Reader = Callable[[bytes], Any]


def avro_reader(schema: Schema, client: SchemaRegistryClient) -> Reader:
    reader: Reader = AvroDeserializer(client, schema)
    return reader


def json_reader(schema: Schema, references: dict[str, str]) -> Reader:
    """The client's JSON deserializer would fetch any URL that a schema references, while decoding a record."""
    document = json.loads(schema.schema_str or "")
    resources = {name: Resource.from_contents(json.loads(each), DRAFT7) for name, each in references.items()}
    kind = validator_for(document, Draft7Validator)
    validator = kind(document, registry=Registry[Any]().with_resources(resources.items()))

    def read(value: bytes) -> Any:
        data = json.loads(SchemaId("JSON").from_bytes(BytesIO(value)).read())
        if fault := next(validator.iter_errors(data), None):
            raise ValueError(f"{fault.json_path} fails its schema's rule `{fault.validator}`: {fault.message}")
        return data

    return read


def protobuf_reader(schema: Schema, references: dict[str, str]) -> Reader:
    """The client's deserializer needs generated classes. This reader builds them from the registry's descriptors."""
    pool, texts, files = descriptor_pool.DescriptorPool(), {**references, "default": schema.schema_str or ""}, {}

    def load(name: str) -> Any:
        if name not in files:
            known = descriptor_pool.Default().FindFileByName
            serialized = base64.b64decode(texts[name], validate=True) if name in texts else known(name).serialized_pb
            files[name] = file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
            file.name = name
            for dependency in file.dependency:
                load(dependency)
            pool.Add(file)
        return files[name]

    root = load("default")

    def read(value: bytes) -> Any:
        frame = SchemaId("PROTOBUF")
        body = frame.from_bytes(BytesIO(value)).read()
        names, choices = [root.package] if root.package else [], root.message_type
        for index in frame.message_indexes or ():
            if not 0 <= index < len(choices):
                raise ValueError(f"its schema has no message number {index}")
            names.append(choices[index].name)
            choices = choices[index].nested_type
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(".".join(names))).FromString(body)

    return read


def convert_protobuf_to_dict(message: Any) -> Any:
    """Convert a Protobuf message to JSON-compatible values."""
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
