"""What an invoker returns. Nothing is allocated for a record that passes without sends."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from msgspec import Struct

from topology.record import Record, Send

NO_SENDS: Mapping[Record, list[Send]] = MappingProxyType({})


class Failure(Struct):
    record: Record
    error: BaseException
    failed_at_ms: int


class BatchResult(Struct):
    """The handler was called with the first `called_count` records of a batch. All but `failures` have passed."""

    called_count: int
    failures: Sequence[Failure] = ()  # in the order of the batch
    sends: Mapping[Record, list[Send]] = NO_SENDS  # of the records that passed
    batch_error: BaseException | None = None  # raised by a batch handler, so the failing record is unknown
