"""The Avro body of an envelope. fastavro decodes it; encoding is implemented here, because it runs for every failure.

fastavro takes eight times as long to encode, mostly to select union branches. A property test compares the output of
both, so a change to `schemas/envelope.avsc` fails that test until `write_body` is updated.
"""

from functools import lru_cache
from io import BytesIO

import fastavro
import msgspec
from msgspec.structs import astuple

from topology.errors import Undecodable
from topology.formats.envelope import Envelope
from topology.formats.schemas import load_schema

_DEFINITION = load_schema("envelope.avsc")
SCHEMA = fastavro.parse_schema(_DEFINITION)
# Avro has no framing within a record, so a schema of the leading fields decodes a prefix of the body.
_LEADING_FIELDS_SCHEMA = fastavro.parse_schema({**_DEFINITION, "fields": _DEFINITION["fields"][:9]})

_NULL = _ARRAY_END = b"\0"
_NOT_NULL = b"\2"
_BOOLEAN = b"\0", b"\1"


def to_avro(envelope: Envelope) -> dict[str, object]:
    """Return `envelope` as the generic record that an Avro library decodes."""
    fields: dict[str, object] = msgspec.to_builtins(envelope, builtin_types=(bytes,))
    return fields


def from_avro(fields: object) -> Envelope:
    return msgspec.convert(fields, Envelope, builtin_types=(bytes,))


def read_body(body: bytes, *, leading_fields_only: bool = False) -> Envelope:
    """Raises Undecodable. `leading_fields_only` decodes the fields up to `redrives`, in a third of the time."""
    buffer = BytesIO(body)
    try:
        fields = fastavro.schemaless_reader(buffer, _LEADING_FIELDS_SCHEMA if leading_fields_only else SCHEMA)
        envelope = from_avro({**fields, "error": {}} if leading_fields_only else fields)  # type: ignore[dict-item]
    except Exception as error:  # fastavro raises arbitrary exception types on corrupt input
        raise Undecodable(f"the envelope is corrupt or truncated ({type(error).__name__})") from None
    if envelope.format != 1 or not (leading_fields_only or buffer.tell() == len(body)):
        raise Undecodable("the bytes do not match the envelope schema")
    return envelope


def _encode_long(number: int) -> bytes:
    """Encode `number` as a zigzag varint."""
    remainder, encoded = number << 1 if number >= 0 else ~(number << 1), []
    while remainder > 0x7F:
        encoded.append(remainder & 0x7F | 0x80)
        remainder >>= 7
    encoded.append(remainder)
    return bytes(encoded)


_encode_long_cached = lru_cache(maxsize=8192)(_encode_long)  # lengths and timestamps repeat


@lru_cache(maxsize=4096)
def _encode_fields_cached(*fields: int | str | bytes) -> bytes:
    """Encode adjacent fields whose values repeat across failures. A bytes field is copied unencoded."""
    return b"".join(
        [
            _encode_string(field)
            if isinstance(field, str)
            else _encode_long_cached(field)
            if isinstance(field, int)
            else field
            for field in fields
        ]
    )


def _encode_string(text: str) -> bytes:
    data = text.encode()
    return _encode_long_cached(len(data)) + data


def _encode_optional(field: int | str | None) -> bytes:
    return _NULL if field is None else _encode_fields_cached(_NOT_NULL, field)


def _encode_optional_bytes(data: bytes | None) -> bytes:
    return _NULL if data is None else b"".join((_NOT_NULL, _encode_long_cached(len(data)), data))


@lru_cache(maxsize=256)
def _encode_retry_state(
    attempts: int, redrives: int, first_failed_at: int, last_failed_at: int, *optional_fields: int | str | None
) -> bytes:
    """Encode the end of the `headers` array and the fields from `attempts` to `reason`."""
    return b"".join(
        [
            _ARRAY_END,
            *map(_encode_long_cached, (attempts, redrives, first_failed_at, last_failed_at)),
            *map(_encode_optional, optional_fields),
        ]
    )


def write_body(envelope: Envelope, framing: bytes = b"") -> bytes:
    source, error = envelope.source, envelope.error
    parts = [
        _encode_fields_cached(framing, envelope.format),
        _encode_string(envelope.id),
        _encode_fields_cached(envelope.app, source.topic, source.partition),
        _encode_long(source.offset),
        _encode_long_cached(source.timestamp),
        _encode_optional_bytes(envelope.key),
        _encode_optional_bytes(envelope.value),
    ]
    if envelope.headers:
        parts.append(_encode_long_cached(len(envelope.headers)))
        for header in envelope.headers:
            parts += _encode_fields_cached(header.name), _encode_optional_bytes(header.value)
    parts += (
        _encode_retry_state(
            envelope.attempts,
            envelope.redrives,
            envelope.first_failed_at,
            envelope.last_failed_at,
            envelope.due_at,
            envelope.dead_at,
            envelope.reason,
        ),
        _encode_fields_cached(error.type),
        _encode_string(error.message),
        _encode_string(error.trace),
        _NULL if error.cause is None else _NOT_NULL + _encode_string(error.cause),
        _encode_fields_cached(error.fingerprint, error.where, len(envelope.history) or b""),
    )
    for attempt in envelope.history:
        parts += (
            _encode_fields_cached(
                attempt.attempt, attempt.redrives, attempt.at, attempt.topic, attempt.worker, attempt.type
            ),
            _encode_string(attempt.message),
        )
    parts.append(
        _encode_fields_cached(
            _ARRAY_END,
            envelope.worker,
            envelope.release,
            envelope.run,
            _encode_optional(envelope.job),
            _BOOLEAN[envelope.repaired],
            _BOOLEAN[envelope.omitted],
        )
    )
    parts.append(_NULL if envelope.closed is None else _encode_fields_cached(_NOT_NULL, *astuple(envelope.closed)))
    if envelope.sealed:
        parts += (
            _encode_fields_cached(_NOT_NULL, envelope.sealed.key_id, len(envelope.sealed.data)),
            envelope.sealed.data,
        )
    else:
        parts.append(_NULL)
    return b"".join(parts)
