"""Converts dead letters that other systems wrote to envelopes, using their headers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from hashlib import blake2b

from msgspec import Struct

from topology.formats.envelope import Envelope, Header, Headers, Source, make_id, parse_id
from topology.formats.external_errors import UNKNOWN_TYPE, describe_external_error
from topology.formats.headers import ReplayHeader, split_headers
from topology.formats.redaction import Redaction

MAPPABLE_FIELDS = (
    "topic",
    "partition",
    "offset",
    "timestamp",
    "type",
    "message",
    "trace",
    "attempts",
)  # mappable by the user
_MAX_POSITION = 10**18 - 1  # the largest partition or offset in a record id
_MAX_ATTEMPTS = 1_000_000


class ImportRefusedError(Exception):
    """The record cannot be imported. The message completes "3 refused: ...", and quotes no payload."""


class OtherTopicError(Exception):
    """The record is a dead letter of another source topic. The message is that topic's name."""


@dataclass(frozen=True)
class HeaderFormat:
    """The headers that one system writes on its dead letters."""

    name: str
    headers: Mapping[str, str]  # header name by field
    prefixes: tuple[str, ...] = ()  # of further headers to strip, besides those in `headers`
    has_binary_numbers: bool = False  # numbers are big-endian instead of decimal
    first_occurrence_pattern: str | None = None  # for header names with this substring, the first value wins
    has_source_timestamp: bool = False  # the record has the source's timestamp instead of the failure's


def _build_header_names(prefix: str, **suffixes: str) -> dict[str, str]:
    return {field: prefix + suffix for field, suffix in suffixes.items()}


_POSITION_SUFFIXES = {"topic": "topic", "partition": "partition", "offset": "offset"}
_SPRING_ERROR_SUFFIXES = {"type": "fqcn", "message": "message", "trace": "stacktrace"}
_SPRING_PREFIXES = (
    *("kafka_dlt-", "kafka_original-", "kafka_exception-", "kafka_key-exception-", "kafka_deliveryAttempt"),
    *("retry_topic-", "springDeserializerException"),
)


def _build_spring_format(prefix: str) -> HeaderFormat:
    headers = {
        **_build_header_names(
            prefix + "original-", **_POSITION_SUFFIXES, timestamp="timestamp", group="consumer-group"
        ),
        **_build_header_names(prefix + "exception-", **_SPRING_ERROR_SUFFIXES, cause="cause-fqcn"),
        **_build_header_names(
            prefix + "key-exception-", **{f"key_{field}": suffix for field, suffix in _SPRING_ERROR_SUFFIXES.items()}
        ),
        **_build_header_names("retry_topic-", next_attempt="attempts", first_timestamp="original-timestamp"),
        "plain_group": "kafka_dlt-original-consumer-group",  # which @RetryableTopic writes too, in Spring Kafka 4
    }
    return HeaderFormat(
        "spring", headers, _SPRING_PREFIXES, has_binary_numbers=True, first_occurrence_pattern="original-"
    )


def _build_apache_format(
    name: str, prefix: str, *, has_source_timestamp: bool = False, **suffixes: str
) -> HeaderFormat:
    return HeaderFormat(
        name,
        _build_header_names(prefix, **_POSITION_SUFFIXES, **suffixes),
        (prefix,),
        has_source_timestamp=has_source_timestamp,
    )


def _build_karafka_format(prefix: str) -> HeaderFormat:
    headers = _build_header_names(prefix, **_POSITION_SUFFIXES, group="consumer_group", attempts="attempts")
    return HeaderFormat("karafka", headers | {"message": "error"}, (f"{prefix}trace_id",))


_CONNECT_ERROR_SUFFIXES = _build_header_names("exception.", type="class.name", message="message", trace="stacktrace")
_SMALLRYE_ERROR_SUFFIXES = {
    "type": "exception-class-name",
    "message": "reason",
    "cause": "cause-class-name",
    "cause_message": "cause",
}
# Applications use these header names too, so a record needs the topic, the partition and the offset to match.
_GENERIC_FORMATS = (
    _build_karafka_format("original_"),
    _build_karafka_format("source_"),  # since Karafka 2.5
    HeaderFormat(
        "spring-cloud-stream",
        _build_header_names("x-original-", **_POSITION_SUFFIXES, timestamp="timestamp")
        | _build_header_names("x-exception-", **_SPRING_ERROR_SUFFIXES),
        ("x-original-timestamp-type",),
        has_binary_numbers=True,
    ),
    # SmallRye writes its headers before those that it copies from the record.
    HeaderFormat(
        "smallrye",
        _build_header_names("dead-letter-", **_POSITION_SUFFIXES, **_SMALLRYE_ERROR_SUFFIXES),
        first_occurrence_pattern="dead-letter-",
    ),
)
_SPECIFIC_FORMATS = (
    _build_spring_format("kafka_"),
    _build_spring_format("kafka_dlt-"),
    _build_apache_format("connect", "__connect.errors.", has_source_timestamp=True, **_CONNECT_ERROR_SUFFIXES),
    _build_apache_format(
        "streams",
        "__streams.errors.",
        has_source_timestamp=True,
        type="exception",
        message="message",
        trace="stacktrace",
    ),
    _build_apache_format("share", "__dlq.errors.", message="message", group="group", attempts="delivery.count"),
    HeaderFormat("arroyo", _build_header_names("original_", partition="partition", offset="offset")),
)
HEADER_FORMATS = _GENERIC_FORMATS + _SPECIFIC_FORMATS
_GENERIC_BY_OFFSET_HEADER = {header_format.headers["offset"]: header_format for header_format in _GENERIC_FORMATS}
_SPECIFIC_BY_OFFSET_HEADER = {header_format.headers["offset"]: header_format for header_format in _SPECIFIC_FORMATS}
_TOPIC_HEADERS = ("original_topic", "source_topic", "x-original-topic")  # for a format that has no topic header
_CUSTOM_FORMAT = HeaderFormat("home-made", {"message": "error", "attempts": "retry"})
_PLAIN_FORMAT = HeaderFormat("plain", {})


class ExternalDeadLetter(Struct, gc=False):
    """A record of the other system's dead-letter topic."""

    topic_identity: str  # stable across reads, and unique to the topic
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class _HeaderReader:
    """Reads one record's headers by the field names of its HeaderFormat."""

    def __init__(self, header_format: HeaderFormat, headers: Headers) -> None:
        self._header_format = header_format
        self._values: dict[str | None, bytes | None] = dict(headers)
        if header_format.first_occurrence_pattern:
            self._values.update(
                header for header in reversed(headers) if header_format.first_occurrence_pattern in header[0]
            )

    def read_text(self, *fields: str) -> str:
        """Return the first non-empty value among `fields`."""
        for field in fields:
            if raw := self._values.get(self._header_format.headers.get(field)):
                return raw.decode(errors="backslashreplace")
        return ""

    def read_integer(self, field: str) -> int | None:
        """Return None if the header is missing or is not an integer."""
        if not (raw := self._values.get(self._header_format.headers.get(field))):
            return None
        # Applications write decimal text under Spring's names. No real int32 or int64 consists of ASCII digits.
        if self._header_format.has_binary_numbers and not (
            field in ("partition", "offset", "timestamp") and raw.isdigit()
        ):
            return int.from_bytes(raw, signed=True) if len(raw) <= 8 else None
        return int(raw) if len(raw := raw.strip()) <= 18 and raw.removeprefix(b"-").isdigit() else None

    def read_trace(self) -> str:
        """SmallRye sends no trace, so its error and cause are formatted as Java's trace would have them."""
        if not (cause_message := self.read_text("cause_message")):
            return self.read_text("trace", "key_trace")
        error_type, cause_type = self.read_text("type") or UNKNOWN_TYPE, self.read_text("cause") or UNKNOWN_TYPE
        return f"{error_type}: {self.read_text('message')}\nCaused by: {cause_type}: {cause_message}\n"

    def read_position(self, field: str) -> int | None:
        """Return the source partition or offset, or None if the format has no header for `field`."""
        if (name := self._header_format.headers.get(field)) is None:
            return None
        if (number := self.read_integer(field)) is None or number > _MAX_POSITION:
            raise ImportRefusedError(f"header {name} is missing or is not a number")
        if number < 0:
            raise ImportRefusedError(f"header {name} is negative, so no source record failed")
        return number


@dataclass(frozen=True)
class DeadLetterConverter:
    app: str
    topic: str
    partition_count: int
    partitioner: Callable[[bytes, int], int]  # (key, partition count) -> partition, if no header has one
    redaction: Redaction
    header_mapping: Mapping[str, str]  # the user's header name for each of MAPPABLE_FIELDS
    accepts_plain_records: bool = False  # also import records that have no known header

    def build_envelope(self, record: ExternalDeadLetter, now_ms: int) -> Envelope:
        """Raises ImportRefusedError or OtherTopicError. `omitted` is set if the payload is only in the source."""
        headers, replay_header = split_headers(record.headers)
        header_format = _add_topic_header(self._detect_header_format(headers), headers)
        fields = _HeaderReader(header_format, headers)
        if (topic := fields.read_text("topic")) and topic != self.topic:
            raise OtherTopicError(topic)
        if not topic and "topic" in header_format.headers and header_format.name != "streams":
            raise ImportRefusedError(f"header {header_format.headers['topic']} is missing")
        source = self._build_source(header_format, fields, record)
        # No command would select an entry with a future failure time.
        failed_at = (
            now_ms if header_format.has_source_timestamp or not 0 < record.timestamp <= now_ms else record.timestamp
        )
        attempts = fields.read_integer("attempts") or (fields.read_integer("next_attempt") or 0) - 1
        group = fields.read_text("group", "plain_group")[:200]
        format_header_names = header_format.headers.values()
        envelope = Envelope(
            id=make_id(self.topic, source.partition, source.offset, _compute_id_suffix(record)),
            app=self.app,
            source=source,
            key=record.key,
            value=record.value,
            headers=[
                Header(*header)
                for header in headers
                if not (header[0].startswith(header_format.prefixes) or header[0] in format_header_names)
            ],
            attempts=min(max(attempts, 1), _MAX_ATTEMPTS),
            first_failed_at=failed_at,
            last_failed_at=failed_at,
            reason="imported",
            error=describe_external_error(
                fields.read_text("cause", "type", "key_type"),
                fields.read_text("cause_message", "message", "key_message"),
                fields.read_trace(),
                self.redaction,
            ),
            worker=f"{header_format.name}:{group}" if group else header_format.name,
            omitted=header_format.name == "share" and record.key is None and record.value is None,
        )
        return self.apply_replay_header(envelope, replay_header)

    def apply_replay_header(self, envelope: Envelope, replay_header: ReplayHeader | None) -> Envelope:
        """Attribute a failed replay to its job, and restore the original offset, which determines its order."""
        source = envelope.source
        if not (
            replay_header
            and replay_header.app == self.app
            and replay_header.matches_record(source.topic, source.partition, envelope.value)
        ):
            return envelope
        try:
            offset = parse_id(replay_header.id)[2]
        except ValueError:
            return envelope
        envelope.id = make_id(source.topic, source.partition, offset, envelope.id.rpartition(":")[2])
        envelope.source = Source(source.topic, source.partition, offset, -1)  # the headers have the replay's time
        envelope.job, envelope.redrives = replay_header.job[:200], min(max(replay_header.redrives, 1), _MAX_ATTEMPTS)
        return envelope

    def _detect_header_format(self, headers: Headers) -> HeaderFormat:
        """Services forward headers, so a record may have several formats. The one written last applies."""
        if self.header_mapping and any(name in self.header_mapping.values() for name, _ in headers):
            return HeaderFormat(_CUSTOM_FORMAT.name, self.header_mapping)
        names = {name for name, _ in headers}
        for name, _ in reversed(headers):
            if (header_format := _GENERIC_BY_OFFSET_HEADER.get(name)) and names >= {
                header_format.headers[field] for field in _POSITION_SUFFIXES
            }:
                return header_format
            if header_format := _SPECIFIC_BY_OFFSET_HEADER.get(name):
                return header_format
        if not self.header_mapping and _CUSTOM_FORMAT.headers["message"] in names:
            return _CUSTOM_FORMAT
        if self.accepts_plain_records:
            return _PLAIN_FORMAT
        raise ImportRefusedError(
            "no known dead-letter headers (map yours with --header, or take them as they are with --plain)"
        )

    def _build_source(self, header_format: HeaderFormat, fields: _HeaderReader, record: ExternalDeadLetter) -> Source:
        partition, offset = fields.read_position("partition"), fields.read_position("offset")
        if header_format.name == "arroyo" and partition == offset and (partition or 0) >= self.partition_count:
            partition = None  # Arroyo's Rust producer writes the offset in both headers
        if partition is None:
            keyless_partition = record.partition % self.partition_count
            partition = keyless_partition if record.key is None else self.partitioner(record.key, self.partition_count)
        timestamps = fields.read_integer("timestamp"), fields.read_integer("first_timestamp")
        timestamp = next((candidate for candidate in timestamps if candidate is not None), None)
        if timestamp is None:
            timestamp = record.timestamp if header_format.has_source_timestamp else -1
        return Source(self.topic, partition, record.offset if offset is None else offset, timestamp)


def _add_topic_header(header_format: HeaderFormat, headers: Headers) -> HeaderFormat:
    """Add a topic header to a format without one, so that a record is not imported into the wrong topic."""
    if "topic" not in header_format.headers:
        for name, value in reversed(headers):
            if value and name in _TOPIC_HEADERS:
                return replace(header_format, headers={**header_format.headers, "topic": name})
    return header_format


def _compute_id_suffix(record: ExternalDeadLetter) -> str:
    """Hash the position of `record` itself: one source offset can fail twice, or in two consumer groups."""
    return blake2b(f"{record.topic_identity} {record.partition} {record.offset}".encode(), digest_size=4).hexdigest()
