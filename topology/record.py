"""`Record`, which a handler receives, and the state that one attempt accumulates on it."""

import sys
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from itertools import repeat
from types import TracebackType
from typing import Any, NamedTuple, Protocol

from confluent_kafka import Message
from msgspec import Struct

from topology.formats.envelope import NO_ERROR, Envelope, Header, Headers, Source, make_id


class SourcePartition(Struct, frozen=True, gc=False):
    topic: str
    partition: int
    topic_id_hash: str  # the last part of each record id


class Send(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None
    headers: Headers


class AttemptState(Struct, gc=False):
    """What the current attempt did besides returning. The invocation moves it into a `BatchResult`."""

    sends: list[Send] | None = None
    error: BaseException | None = None
    failed_at_ms: int = 0  # 0 if `Record.fail` set the error


class Invocation(Protocol):
    """The handler call in progress."""

    current_item: Any  # a Record, or for a batch handler a list of them

    def is_handling(self, record: Record) -> bool: ...


CURRENT_INVOCATION: ContextVar[Invocation | None] = ContextVar("invocation", default=None)
_NOT_DECODED: Any = object()


def convert_to_bytes(value: object, parameter: str) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    raise TypeError(f"{parameter} must be bytes, str or None, not {type(value).__name__}")


def create_send(topic: str, value: object, key: object, headers: Mapping[str, Any] | Sequence[tuple[str, Any]]) -> Send:
    """Validates the arguments in the handler, since an invalid one would abort the transaction of every task."""
    if not isinstance(topic, str):
        raise TypeError(f"topic must be a name, not {type(topic).__name__}")
    pairs: Headers = []
    for name, header_value in (headers.items() if isinstance(headers, Mapping) else headers) if headers else ():
        if b"\0" in str.encode(name):  # encoding also refuses a lone surrogate, which would crash the producer
            raise ValueError(f"a header name cannot hold a NUL, got {name!r}")
        pairs.append((name, convert_to_bytes(header_value, "a header value")))
    return Send(topic, convert_to_bytes(value, "value"), convert_to_bytes(key, "key"), pairs)


class Record(Struct, gc=False, eq=False):
    """A source record. Its identity and bytes are the same on every attempt and after every re-drive."""

    value: bytes | None
    _headers: Headers | None
    _message: Any  # the confluent_kafka.Message, if it was just read from the source topic
    _source: SourcePartition
    _envelope: Envelope | None = None  # gives the identity of a retry, a replay or a held record
    attempt: int = 1  # from 1 again after a re-drive
    _attempt_state: AttemptState | None = None  # most attempts just return, and allocate none
    _data: Any = _NOT_DECODED

    @property
    def id(self) -> str:
        """An idempotency key."""
        if envelope := self._envelope:
            return envelope.id
        source = self._source
        return make_id(source.topic, source.partition, self._message.offset(), source.topic_id_hash)

    @property
    def topic(self) -> str:
        return self._source.topic

    @property
    def partition(self) -> int:
        return self._source.partition

    @property
    def offset(self) -> int:
        offset: int = envelope.source.offset if (envelope := self._envelope) else self._message.offset()
        return offset

    @property
    def timestamp(self) -> int:
        """Milliseconds since 1970, as the source has it."""
        timestamp: int = envelope.source.timestamp if (envelope := self._envelope) else self._message.timestamp()[1]
        return timestamp

    @property
    def key(self) -> bytes | None:
        return envelope.key if (envelope := self._envelope) else self._message.key()

    @property
    def original_value(self) -> bytes | None:
        """The value as it was read, even after the handler has assigned to `value`."""
        return self._envelope.value if self._message is None and self._envelope else self._message.value()

    @property
    def headers(self) -> Sequence[tuple[str, bytes | None]]:
        return list(self._headers or ())  # a copy, so that a handler's changes do not reach the envelope

    @property
    def redrives(self) -> int:
        return envelope.redrives if (envelope := self._envelope) else 0

    @property
    def repaired(self) -> bool:
        return envelope.repaired if (envelope := self._envelope) else False

    @property
    def data(self) -> Any:
        """The value, as the topic's `decode` setting reads it. None for a null value."""
        if self._data is _NOT_DECODED:
            raise AttributeError(f'record.data needs a decode setting for {self.topic}, such as decode = "json"')
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        self._data = data

    def send(
        self,
        topic: str,
        value: bytes | str | None,
        *,
        key: bytes | str | None = None,
        headers: Mapping[str, bytes | str | None] | Sequence[tuple[str, bytes | str | None]] = (),
    ) -> None:
        """Publishes a record if this attempt succeeds, exactly once."""
        send = create_send(topic, value, key, headers)
        state = self._require_attempt_state("send")
        if state.sends is None:
            state.sends = []
        state.sends.append(send)

    def fail(self, error: BaseException) -> None:
        """Fails this record's attempt as raising `error` would. For batch handlers, whose other records pass."""
        if not isinstance(error, BaseException):
            raise TypeError(f"record.fail takes an exception, not {type(error).__name__}")
        self._require_attempt_state("fail").error = error
        if error.__traceback__ is None:  # never raised, so the calling line is what identifies its cause
            caller = sys._getframe(1)
            error.__traceback__ = TracebackType(None, caller, caller.f_lasti, caller.f_lineno)

    def _require_attempt_state(self, method_name: str) -> AttemptState:
        if (invocation := CURRENT_INVOCATION.get()) and not invocation.is_handling(self):
            raise RuntimeError(f"record.{method_name} was called after the attempt on {self.id} had ended")
        return ensure_attempt_state(self)

    def __repr__(self) -> str:
        return f"Record({self.id}, attempt {self.attempt})"


def create_record(envelope: Envelope, source: SourcePartition) -> Record:
    """The record for the next attempt of `envelope`."""
    return Record(envelope.value, envelope.get_header_pairs(), None, source, envelope, envelope.attempts + 1)


def create_source_records(messages: list[Message], headers: list[Any], source: SourcePartition) -> list[Record]:
    """`headers` has the headers of each message, or None. This is the hot path, so it is one loop in C."""
    return list(map(Record, map(Message.value, messages), headers, messages, repeat(source)))


def create_source_record(
    message: Message, headers: Headers | None, source: SourcePartition, partial_envelope: Envelope | None = None
) -> Record:
    """For a replay, `partial_envelope` gives the id, offset and timestamp of the original record."""
    return Record(message.value(), headers, message, source, partial_envelope)


def create_envelope(record: Record, app: str, run: int) -> Envelope:
    """The envelope of a source record that is not a replay, before its first failure."""
    message, source = record._message, record._source
    offset = message.offset()
    return Envelope(
        id=make_id(source.topic, source.partition, offset, source.topic_id_hash),
        app=app,
        source=Source(source.topic, source.partition, offset, message.timestamp()[1]),
        key=message.key(),
        value=message.value(),  # a handler can assign to `record.value`
        headers=[Header(*pair) for pair in record._headers or ()],
        error=NO_ERROR,
        run=run,
    )


def get_attempt_state(record: Record) -> AttemptState | None:
    """For middleware, which runs before the invocation has collected the state."""
    return record._attempt_state


def ensure_attempt_state(record: Record) -> AttemptState:
    if record._attempt_state is None:
        record._attempt_state = AttemptState()
    return record._attempt_state


def take_attempt_states(records: list[Record]) -> list[tuple[Record, AttemptState]]:
    """Detaches the states. A traceback refers to its record, and the garbage collector does not track records."""
    states = [(record, record._attempt_state) for record in records if record._attempt_state is not None]
    for record, _ in states:
        record._attempt_state = None
    return states
