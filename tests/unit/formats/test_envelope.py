"""Envelope encoding, encryption, compression and indexing."""

from compression import zstd
from io import BytesIO

import fastavro
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.strategies import envelopes, seeded
from topology.errors import Undecodable
from topology.formats.avro import to_avro, write_body
from topology.formats.codec import MAX_DECOMPRESSED_BYTES, SINGLE_OBJECT_HEADER, Codec, may_be_compressed
from topology.formats.encryption import Keyring, MissingKeyError
from topology.formats.envelope import NO_ERROR, Envelope, Sealed, Source
from topology.formats.index import INDEX_HEADER, build_index, encode_index, read_index
from topology.formats.schemas import load_schema

KEYS = {"old": bytes(32), "new": bytes(range(32))}
SECRET = "4111-1111-1111-1111"


@seeded
@given(envelopes, st.none() | st.integers(0, 2**31 - 1), st.sampled_from([None, "old"]))
def test_envelope_round_trips_with_either_framing_and_optional_encryption(envelope, schema_id, key):
    encoded = Codec(Keyring(KEYS, key), schema_id).encode(envelope)
    assert Codec(Keyring(KEYS, "new")).decode(encoded) == envelope


@seeded
@given(envelopes)
def test_avro_schema_decodes_every_field(envelope):
    body = BytesIO(Codec().encode(envelope).removeprefix(SINGLE_OBJECT_HEADER))
    assert fastavro.schemaless_reader(body, load_schema("envelope.avsc")) == to_avro(envelope)


@seeded
@given(envelopes, st.sampled_from([None, "new"]))
def test_write_body_matches_fastavro_output(envelope, key):
    envelope, body = Codec(Keyring(KEYS, key)).encrypt_envelope(envelope), BytesIO()
    fastavro.schemaless_writer(body, load_schema("envelope.avsc"), to_avro(envelope))
    assert write_body(envelope) == body.getvalue()


@seeded
@given(envelopes)
def test_encrypted_envelope_hides_payload_and_decrypts_only_with_its_key_and_id(envelope):
    error = replace(envelope.error, message=SECRET, trace=SECRET, cause=SECRET)
    history = [replace(attempt, message=SECRET) for attempt in envelope.history]
    headers = [replace(header, value=SECRET.encode()) for header in envelope.headers]
    sensitive = replace(
        envelope, key=SECRET.encode(), value=SECRET.encode(), headers=headers, error=error, history=history
    )
    codec = Codec(Keyring(KEYS, "new"))
    encoded = codec.encode(sensitive)
    assert SECRET.encode() not in encoded
    assert Codec().decode_without_key(encoded).source == envelope.source
    with pytest.raises(MissingKeyError):
        Codec().decode(encoded)
    with pytest.raises(MissingKeyError):
        codec.decrypt_envelope(replace(codec.decode_without_key(encoded), id=envelope.id + "x"))


@seeded
@given(envelopes, st.none() | st.integers(0, 2**31 - 1), st.sampled_from([None, "old"]))
def test_envelope_is_compressed_only_above_max_size_and_round_trips(envelope, schema_id, key):
    envelope, codec = replace(envelope, value=b"compressible " * 5000), Codec(Keyring(KEYS, key), schema_id)
    size = len(codec.encode(envelope))
    assert len(codec.encode_within(envelope, size)) == size
    compressed = codec.encode_within(envelope, size - 1)
    assert len(compressed) < size - 50_000
    assert codec.decode(compressed) == envelope
    assert Codec().decode_without_key(compressed).value == (None if key else envelope.value)
    assert key or may_be_compressed(compressed)
    assert codec.encode_within(envelope, 10) is None


@seeded
@given(envelopes)
def test_compressed_envelope_is_readable_with_the_schema_and_zstd(envelope):
    envelope, schema = replace(envelope, value=b"compressible " * 5000), load_schema("envelope.avsc")
    compressed = Codec().encode_within(envelope, len(Codec().encode(envelope)) - 1)
    sealed = fastavro.schemaless_reader(BytesIO(compressed.removeprefix(SINGLE_OBJECT_HEADER)), schema)["sealed"]
    assert sealed["key_id"] == ""
    assert fastavro.schemaless_reader(BytesIO(zstd.decompress(sealed["data"])), schema) == to_avro(envelope)


def test_oversized_or_corrupt_compressed_body_is_rejected():
    envelope = Envelope(id="orders:0:0:tag", app="app", source=Source("orders", 0, 0, 0), error=NO_ERROR)
    too_large = replace(envelope, value=bytes(MAX_DECOMPRESSED_BYTES))
    assert Codec().encode_within(too_large, 1 << 20) is None
    frame = zstd.compress(write_body(envelope))
    for data, expected in [
        (zstd.compress(write_body(too_large)), "more than 67,108,864 bytes"),
        (frame[:-1], "one zstd frame"),
        (frame + frame, "one zstd frame"),
        (frame[:4] + b"\xff" * 20, "damaged"),
        (zstd.compress(write_body(replace(envelope, sealed=Sealed("", frame)))), "another sealed envelope"),
    ]:
        with pytest.raises(Undecodable, match=expected):
            Codec().decode(Codec().encode(replace(envelope, sealed=Sealed("", data))))


@seeded
@given(envelopes)
def test_index_is_valid_only_for_its_own_envelope(envelope):
    encoded = Codec().encode(envelope)
    index = build_index(envelope, encoded)
    headers = [("other", None), (INDEX_HEADER, encode_index(index))]
    assert read_index(headers, encoded) == index
    assert read_index(headers, encoded[:-1] + bytes([encoded[-1] ^ 1])) is None
