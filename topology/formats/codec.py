"""Serializes envelopes with Avro single-object or Schema Registry framing, encrypted if a key is active.

An envelope that exceeds a size limit is stored like an encrypted one: its whole body is in `sealed`, as a zstd frame.
"""

from compression import zstd

from fastavro.schema import fingerprint, to_parsing_canonical_form

from topology.errors import Undecodable
from topology.formats.avro import SCHEMA, read_body, write_body
from topology.formats.encryption import Keyring
from topology.formats.envelope import Envelope, Sealed

SINGLE_OBJECT_HEADER = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(SCHEMA), "CRC-64-AVRO"))
_REGISTRY_MAGIC = b"\0"
_REGISTRY_HEADER_BYTES = 5

MAX_DECOMPRESSED_BYTES = 64 << 20
_UNENCRYPTED_KEY_ID = ""  # marks a body that is only compressed; no configured key has this id
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # an Avro body starts with its format number instead
_ZSTD_LEVELS = 3, 9  # higher levels would block the event loop for seconds


class Codec:
    def __init__(self, keyring: Keyring | None = None, schema_id: int | None = None) -> None:
        """With a `schema_id`, envelopes are written with the Schema Registry's framing. Both framings are read."""
        self.keyring = keyring or Keyring()
        self._framing = SINGLE_OBJECT_HEADER if schema_id is None else _REGISTRY_MAGIC + schema_id.to_bytes(4)

    def encrypt_envelope(self, envelope: Envelope) -> Envelope:
        if self.keyring.active_key_id is None or envelope.sealed:
            return envelope
        return self._wrap_body(envelope, write_body(envelope))

    def _wrap_body(self, envelope: Envelope, body: bytes) -> Envelope:
        outer = envelope.without_error_text().without_payload()
        outer.sealed = (
            self.keyring.encrypt(body, envelope.id) if self.keyring.active_key_id else Sealed(_UNENCRYPTED_KEY_ID, body)
        )
        return outer

    def decrypt_envelope(self, envelope: Envelope) -> Envelope:
        if (sealed := envelope.sealed) is None:
            return envelope
        body = sealed.data if sealed.key_id == _UNENCRYPTED_KEY_ID else self.keyring.decrypt(sealed, envelope.id)
        inner = read_body(_decompress_body(body) if body.startswith(_ZSTD_MAGIC) else body)
        if inner.sealed:
            raise Undecodable("the sealed field of the envelope holds another sealed envelope")
        return inner

    def encode(self, envelope: Envelope) -> bytes:
        return write_body(self.encrypt_envelope(envelope) if self.keyring.active_key_id else envelope, self._framing)

    def encode_within(self, envelope: Envelope, max_size: int) -> bytes | None:
        """Encode in at most `max_size` bytes, compressing only if necessary. Return None if it does not fit."""
        if len(encoded := self.encode(envelope)) <= max_size:
            return encoded
        if envelope.sealed or len(body := write_body(envelope)) > MAX_DECOMPRESSED_BYTES:
            return None
        for level in _ZSTD_LEVELS:
            # Long-distance matching finds the repetitions that a source's producer with a large window found.
            options: dict[int, int] = {
                zstd.CompressionParameter.compression_level: level,
                zstd.CompressionParameter.enable_long_distance_matching: True,
            }
            outer = self._wrap_body(envelope, zstd.compress(body, options=options))
            if len(encoded := write_body(outer, self._framing)) <= max_size:
                return encoded
        return None

    def decode_without_key(self, data: bytes | None, *, leading_fields_only: bool = False) -> Envelope:
        """Decode `data` without decrypting its `sealed` field. Raises Undecodable.

        With `leading_fields_only`, a compressed envelope has no key, value or headers, like an encrypted one.
        """
        if data and data.startswith(SINGLE_OBJECT_HEADER):
            envelope = read_body(data[len(SINGLE_OBJECT_HEADER) :], leading_fields_only=leading_fields_only)
        elif data and data.startswith(_REGISTRY_MAGIC):
            envelope = read_body(data[_REGISTRY_HEADER_BYTES:], leading_fields_only=leading_fields_only)
        else:
            raise Undecodable("the bytes are not an envelope")
        return (
            self.decrypt_envelope(envelope)
            if envelope.sealed and envelope.sealed.key_id == _UNENCRYPTED_KEY_ID
            else envelope
        )

    def decode(self, data: bytes | None) -> Envelope:
        """Decode and decrypt `data`. Raises Undecodable or MissingKeyError."""
        return self.decrypt_envelope(self.decode_without_key(data))


def may_be_compressed(data: bytes) -> bool:
    """If False, an unencrypted envelope's payload and error text occur verbatim in `data`."""
    return _ZSTD_MAGIC in data


def _decompress_body(frame: bytes) -> bytes:
    """Raises Undecodable."""
    decompressor = zstd.ZstdDecompressor()
    try:
        body = decompressor.decompress(frame, MAX_DECOMPRESSED_BYTES + 1)
    except zstd.ZstdError as error:
        raise Undecodable(f"the compressed envelope is damaged ({error})") from None
    if len(body) > MAX_DECOMPRESSED_BYTES:
        raise Undecodable(f"the envelope decompresses to more than {MAX_DECOMPRESSED_BYTES:,} bytes")
    if not decompressor.eof or decompressor.unused_data:
        raise Undecodable("the compressed envelope is not exactly one zstd frame")
    return body
