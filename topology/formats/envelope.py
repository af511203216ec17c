"""The types of `schemas/envelope.avsc`. The schema documents each field."""

import re
from hashlib import sha256
from typing import Annotated

from msgspec import Meta, Struct, msgpack
from msgspec.structs import replace

type Headers = list[tuple[str, bytes | None]]

Count = Annotated[int, Meta(ge=0, lt=2**30)]  # checked on decoding, so that a decoded value can be re-encoded
_ID_PATTERN = re.compile(r"([^:]{1,249}):([0-9]{1,18}):([0-9]{1,18}):[^:]{1,64}")
MAX_HISTORY_LENGTH = 16
ORIGINAL_KEY_SUFFIX = "/original"  # archive key suffix of a dead letter as it was before its first repair
IMPORT_KEY_PREFIX = "import/"  # key prefix of an envelope that an import writes to a dead-letter topic


class Source(Struct, gc=False):
    topic: str
    partition: Count
    offset: int
    timestamp: int


class Header(Struct, gc=False):
    name: str
    value: bytes | None


class Error(Struct, frozen=True, gc=False):
    type: str = ""
    message: str = ""
    trace: str = ""
    cause: str | None = None
    fingerprint: str = ""
    where: str = ""


NO_ERROR = Error()  # of a record that has not failed yet


class Attempt(Struct, gc=False):
    attempt: Count
    redrives: Count
    at: int
    topic: str
    worker: str
    type: str
    message: str


class Closed(Struct, gc=False):
    action: str
    by: str
    at: int
    why: str
    command: str


class Sealed(Struct, gc=False):
    key_id: str
    data: bytes


class Envelope(Struct, kw_only=True, gc=False):
    format: int = 1
    id: str
    app: str
    source: Source
    key: bytes | None = None
    value: bytes | None = None
    headers: list[Header] = []
    attempts: Count = 0
    redrives: Count = 0
    first_failed_at: int = 0
    last_failed_at: int = 0
    due_at: int | None = None
    dead_at: int | None = None
    reason: str | None = None
    error: Error
    history: list[Attempt] = []
    worker: str = ""
    release: str = ""
    run: int = 0
    job: str | None = None
    repaired: bool = False
    omitted: bool = False
    closed: Closed | None = None
    sealed: Sealed | None = None

    def get_header_pairs(self) -> Headers:
        return [(header.name, header.value) for header in self.headers]

    def get_payload_digest(self) -> str:
        return sha256(msgpack.encode((self.key, self.value, self.get_header_pairs()))).hexdigest()[:32]

    def without_error_text(self) -> Envelope:
        """Return a copy without error messages and traces, which may quote the payload."""
        return replace(
            self,
            error=replace(self.error, message="", trace="", cause=None),
            history=[replace(attempt, message="") for attempt in self.history],
        )

    def without_payload(self) -> Envelope:
        return replace(self, key=None, value=None, headers=[])


def make_id(topic: str, partition: int, offset: int, topic_id_hash: str) -> str:
    """`topic_id_hash` derives from the topic's UUID, so that a re-created topic reuses no record id."""
    return f"{topic}:{partition}:{offset}:{topic_id_hash}"


def parse_id(record_id: str) -> tuple[str, int, int]:
    """Return the topic, partition and offset. Raises ValueError if `record_id` is malformed."""
    if not (match := _ID_PATTERN.fullmatch(record_id)):
        raise ValueError(f"{record_id!r:.100} is not a record id, which looks like orders:3:1042:9f86d081")
    return match[1], int(match[2]), int(match[3])
