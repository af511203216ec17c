"""An entry that a job has selected, and the exceptions with which an action declines one."""

from msgspec import Struct

from topology.errors import Undecodable
from topology.formats.codec import Codec
from topology.formats.encryption import MissingKeyError
from topology.formats.envelope import Envelope
from topology.state.envelope_store import EnvelopeEntry

# The first byte of a stored cursor. Held records come first, since closing any other entry can release them.
HELD, WAITING, DEAD, ARCHIVED = b".", b"/", b"0", b"1"


class SelectedEntry(Struct, gc=False):
    store: bytes  # HELD, WAITING, DEAD or ARCHIVED
    position: bytes  # in that store
    key: str  # the record's id, followed by ORIGINAL for the original of a repaired one
    entry: EnvelopeEntry
    skip_reason: str | None = None


class EntrySkippedError(Exception):
    """The entry stays as it is. The message completes "Left out: 3 ...", and is a key in stored documents."""


class EntryDeferredError(Exception):
    """The job must try this entry again once a replay has ended."""


def decode_entry(codec: Codec, entry: EnvelopeEntry) -> Envelope:
    """Raises EntrySkippedError."""
    try:
        return codec.decode(entry.envelope)
    except MissingKeyError:
        raise EntrySkippedError("encrypted with a key that the worker does not have") from None
    except Undecodable:
        raise EntrySkippedError("unreadable") from None
