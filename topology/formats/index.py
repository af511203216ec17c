"""The envelope fields that selections and counts need, stored in a Kafka header to avoid decoding the envelope."""

from zlib import crc32

import msgspec

from topology.formats.envelope import Envelope, Headers

INDEX_HEADER = "dlq.index"
ERASED_HEADER = "dlq.erased"  # on a tombstone or an erasure's archive entry: delete payload copies too


class Index(msgspec.Struct, array_like=True, gc=False):
    """A stored format: add fields at the end only, with defaults."""

    fingerprint: str
    error_type: str
    reason: str
    release: str
    last_failed_at: int
    dead_at: int = 0
    redrives: int = 0
    key_hint: int = 0
    closed: str = ""  # in the archive, the action that closed the entry
    repaired: bool = False
    checksum: int = 0  # of the envelope's bytes
    change_number: int = 0  # identifies a write, so that the task recognizes it when it consumes it
    sequence: int = 0  # the task's sequence number when it wrote the entry; a plan covers entries up to its own
    outdated_sequence: int = 0  # the task's sequence number when a later record of the key passed, else 0

    @property
    def is_outdated(self) -> bool:
        return self.outdated_sequence > 0


def compute_key_hint(key: bytes | None) -> int:
    """Return a 16-bit hash: it filters out nearly all other keys, and is too short to identify `key`."""
    return -1 if key is None else crc32(key) & 0xFFFF


def build_index(envelope: Envelope, encoded: bytes = b"") -> Index:
    return Index(
        envelope.error.fingerprint,
        envelope.error.type,
        envelope.reason or "",
        envelope.release,
        envelope.last_failed_at,
        envelope.dead_at or 0,
        envelope.redrives,
        compute_key_hint(envelope.key),
        envelope.closed.action if envelope.closed else "",
        envelope.repaired,
        crc32(encoded),
    )


encode_index = msgspec.msgpack.Encoder().encode
decode_index = msgspec.msgpack.Decoder(Index).decode


def read_index(headers: Headers | None, value: bytes | None) -> Index | None:
    """Return the index of a dead-letter or archive message, or None if it is missing or does not match `value`."""
    for name, raw in headers or ():
        if name == INDEX_HEADER and raw:
            try:
                index = decode_index(raw)
            except ValueError, RecursionError:
                return None
            return index if index.checksum == crc32(value or b"") else None
    return None
