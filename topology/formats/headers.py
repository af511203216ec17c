"""The headers that mark a record in a source topic as a replay."""

from zlib import crc32

import msgspec

from topology.formats.envelope import Headers
from topology.formats.index import ERASED_HEADER, INDEX_HEADER

HEADER_PREFIX = "dlq."  # of every name in RESERVED_HEADERS; other systems use it too
REPLAY_HEADER = "dlq.replay"
RESERVED_HEADERS = frozenset({REPLAY_HEADER, INDEX_HEADER, ERASED_HEADER, "dlq.wake"})


class ReplayHeader(msgspec.Struct, gc=False):
    id: str
    app: str
    topic: str
    partition: int
    run: int
    redrives: int
    job: str
    checksum: int

    def encode(self) -> tuple[str, bytes]:
        return REPLAY_HEADER, _encode_replay_header(self)

    def matches_record(self, topic: str, partition: int, value: bytes | None) -> bool:
        """Whether the header was created for this record. Services copy headers to the records that they produce."""
        return self.topic == topic and self.partition == partition and self.checksum == compute_checksum(value)


_encode_replay_header = msgspec.json.Encoder().encode
_decode_replay_header = msgspec.json.Decoder(ReplayHeader).decode


def compute_checksum(value: bytes | None) -> int:
    return crc32(value or b"")


def split_headers(headers: Headers) -> tuple[Headers, ReplayHeader | None]:
    """Return the headers that are not reserved, and the replay header if there is a valid one."""
    user_headers, encoded_header = [], None
    for header in headers:
        if header[0] not in RESERVED_HEADERS:
            user_headers.append(header)
        elif header[0] == REPLAY_HEADER:
            encoded_header = header[1]
    try:
        return user_headers, _decode_replay_header(encoded_header) if encoded_header else None
    except ValueError, RecursionError:
        return user_headers, None
