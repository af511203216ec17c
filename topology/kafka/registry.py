"""Confluent Schema Registry, through confluent-kafka's own client, which is imported only when it is first needed."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from time import monotonic
from typing import Any

import msgspec

from topology.config.app_config import Config
from topology.errors import UserError
from topology.formats.codec import Codec
from topology.formats.schemas import load_schema

log = logging.getLogger("topology.registry")

_FRAME = 5  # bytes: the magic byte 0, then the schema id
_SCHEMA_NOT_FOUND = 40403  # the registry's error code. Any other 404 may come from a proxy or a wrong URL.
_NUMERIC_SETTINGS = (
    "timeout",
    "cache.capacity",
    "cache.latest.ttl.sec",
    "max.retries",
    "retries.wait.ms",
    "retries.max.wait.ms",
)
_DEFAULT_SETTINGS = {"timeout": 5, "max.retries": 0}  # the client has no default timeout, and the tiers retry


class RegistryUnavailable(Exception):
    """The registry is unreachable or rejects the request. The record itself may be valid."""


def _format_error(config: Config, error: Exception) -> str:
    message = config.mask_secrets(f"{type(error).__name__}: {error}")
    return re.sub(r"(?<=//)[^/\s]*@", "[secret]@", message)[:300]


def _create_client(config: Config) -> Any:
    if "url" not in config.registry:
        raise UserError('Schema Registry is not set. Add a [registry] table with its url = "https://...".')
    try:
        from confluent_kafka.schema_registry import SchemaRegistryClient

        import topology.kafka.registry_readers  # noqa: F401 - reports a missing library at startup
    except ImportError as error:
        remedy = "Install faust-dlq with its `registry` extra."
        raise UserError(f"Schema Registry needs {error.name or 'a library'}, which is missing. {remedy}") from None
    settings: dict[str, Any] = _DEFAULT_SETTINGS | config.registry
    for name in settings.keys() & _NUMERIC_SETTINGS:
        try:
            settings[name] = float(settings[name])
        except ValueError:
            raise UserError(f"registry.{name} must be a number, got {settings[name]!r}.") from None
    try:
        return SchemaRegistryClient(settings)
    except (ValueError, TypeError, OSError) as error:
        raise UserError(f"[registry] is rejected by its client: {_format_error(config, error)}") from None


# Error fingerprints hash the qualified name of each function in a decoder's traceback, and the text of the line that
# raised. So `read`, the methods that it calls, the readers in registry_readers.py, and every line of theirs that can
# raise must not be renamed or edited: users' causes would get new fingerprints.
class Registry:
    """Decodes values in Schema Registry's wire format. It is thread-safe."""

    def __init__(self, config: Config, backoff_seconds: float = 1.0) -> None:
        """After a failure, requests fail at once for `backoff_seconds`, so that records do not each time out."""
        self._config, self._backoff_seconds = config, backoff_seconds
        # A client caches a schema by its id alone, and Protobuf schemas must be requested in another format.
        self._client, self._protobuf_client = _create_client(config), _create_client(config)
        self._readers: dict[bytes, Callable[[bytes], Any]] = {}  # by frame
        self._trouble, self._backoff_until = "", 0.0

    def needs_schema_fetch(self, value: bytes) -> bool:
        return value.startswith(b"\0") and value[:_FRAME] not in self._readers

    def read(self, value: bytes) -> Any:
        """Decode `value`. Any error other than RegistryUnavailable means that `value` is invalid."""
        if (reader := self._readers.get(value[:_FRAME])) is None:
            if len(value) < _FRAME or value[0]:
                raise ValueError("it does not start with Schema Registry's zero byte and schema id")
            reader = self._readers[value[:_FRAME]] = self._reader(int.from_bytes(value[1:_FRAME]))
        return reader(value)

    def _reader(self, schema_id: int) -> Callable[[bytes], Any]:
        from topology.kafka import registry_readers as readers

        schema = self._ask(self._client.get_schema, schema_id)
        if schema.schema_type == "PROTOBUF":
            schema = self._ask(self._protobuf_client.get_schema, schema_id, fmt="serialized")
            return readers.protobuf_reader(schema, self._references(self._protobuf_client, schema, "serialized", {}))
        references = self._references(self._client, schema, None, {})  # also caches them for the Avro reader
        if schema.schema_type == "JSON":
            return readers.json_reader(schema, references)
        return readers.avro_reader(schema, self._client)

    def _references(self, client: Any, schema: Any, form: str | None, found: dict[str, str]) -> dict[str, str]:
        """Return the text of each schema that `schema` references, transitively, by name."""
        for reference in schema.references or ():
            if reference.name not in found:
                other = self._ask(client.get_version, reference.subject, reference.version, True, form).schema
                found[reference.name] = other.schema_str
                self._references(client, other, form, found)
        return found

    def _ask(self, request: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if monotonic() < self._backoff_until:
            raise RegistryUnavailable(self._trouble)
        try:
            return request(*arguments, **options)
        except Exception as error:  # the client propagates the errors of its HTTP, TLS, OAuth and JSON libraries
            if getattr(error, "error_code", None) == _SCHEMA_NOT_FOUND:
                raise ValueError(f"the registry has no schema {arguments[0]}") from None
            self._trouble = f"Schema Registry request failed: {_format_error(self._config, error)}"
            self._backoff_until = monotonic() + self._backoff_seconds
            raise RegistryUnavailable(self._trouble) from None


class FramedValueRenderer:
    """Renders a framed value as JSON for display. Returns None for a value that cannot be decoded now."""

    def __init__(self, config: Config) -> None:
        self._config, self._last_warning = config, ""

    @cached_property
    def _registry(self) -> Registry:
        return Registry(self._config, backoff_seconds=30)

    def __call__(self, topic: str, value: bytes) -> bytes | None:
        if value.startswith(b"\0"):
            with suppress(Exception):  # an invalid value, which may be why the record is a dead letter
                try:
                    data = self._registry.read(value)
                except (RegistryUnavailable, UserError) as error:
                    if self._last_warning != (message := str(error)):
                        self._last_warning = message
                        log.warning("Values are shown as bytes. %s", message)
                    return None
                from topology.kafka.registry_readers import convert_protobuf_to_dict

                return msgspec.json.encode(data, enc_hook=convert_protobuf_to_dict)
        return None


def create_envelope_codec(config: Config, topics: Iterable[str]) -> Codec:
    """With `frame_envelopes`, block to register the schema for the envelope topics of `topics`. Raises UserError."""
    if not config.frame_envelopes:
        return Codec(config.keyring)
    client, schema_id = _create_client(config), None
    from confluent_kafka.schema_registry import Schema

    schema = Schema(json.dumps(load_schema("envelope.avsc")), "AVRO")
    for topic in topics:
        topic_names = config.get_topic_names(topic)
        for name in (
            *map(topic_names.get_tier_topic, config.get_topic_settings(topic).tiers),
            topic_names.archive,
            topic_names.dlq,
        ):
            try:
                schema_id = client.register_schema(f"{name}-value", schema)
            except Exception as error:
                raise UserError(
                    f"Cannot register the envelope's schema as {name}-value: {_format_error(config, error)}. "
                    "Check [registry] and the permission to write that subject, or set frame_envelopes = false."
                ) from None
    return Codec(config.keyring, schema_id)
