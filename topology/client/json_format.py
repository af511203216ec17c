"""Envelopes as JSON. As in a repair, UTF-8 bytes are a string in NAME, and other bytes are base64 in NAME_base64."""

import base64
from collections.abc import Iterator
from typing import Any

import msgspec

from topology.client.display import try_decode_utf8, unescape_json
from topology.formats.envelope import Envelope


def _bytes_to_json(name: str, data: bytes | None) -> dict[str, Any]:
    if data is None:
        return {name: None}
    text = try_decode_utf8(data)
    return {f"{name}_base64": base64.b64encode(data).decode()} if text is None else {name: text}


def payload_to_json(envelope: Envelope) -> dict[str, Any]:
    headers = [{"name": header.name, **_bytes_to_json("value", header.value)} for header in envelope.headers]
    return {**_bytes_to_json("key", envelope.key), **_bytes_to_json("value", envelope.value), "headers": headers}


def to_json(envelope: Envelope) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(envelope.without_payload())
    del fields["key"], fields["value"]
    return fields | payload_to_json(envelope)


def to_export_json(envelope: Envelope) -> dict[str, Any]:
    """Like `to_json`, plus NAME_unescaped for each string with JSON escapes. `from_json` ignores those fields."""
    fields = to_json(envelope)
    for container, name in [*_iterate_bytes_fields(fields), (fields["error"], "message")]:
        if (text := container.get(name)) and (unescaped := unescape_json(text)) != text:
            container[f"{name}_unescaped"] = unescaped
    return fields


def from_json(fields: object) -> Envelope:
    """Raises ValueError if `fields` is not a valid envelope."""
    if not isinstance(fields, dict):
        raise ValueError(f"Expected an object, got {type(fields).__name__}")
    for container, name in _iterate_bytes_fields(fields):
        if (encoded := container.pop(f"{name}_base64", None)) is not None:
            container[name] = encoded
        elif isinstance(text := container.get(name), str):
            container[name] = text.encode()
    return msgspec.convert(fields, Envelope)


def _iterate_bytes_fields(fields: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    yield from ((fields, "key"), (fields, "value"))
    if isinstance(headers := fields.get("headers"), list):
        yield from ((header, "value") for header in headers if isinstance(header, dict))
