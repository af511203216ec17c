"""Converts another system's records, or the envelopes of an export file, into import candidates."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress

from confluent_kafka import Message, murmur2
from msgspec.structs import replace

from topology.client.imports.writer import ImportCandidate, ImportWriter
from topology.client.session import Session
from topology.errors import Undecodable
from topology.formats.encryption import MissingKeyError
from topology.formats.envelope import Envelope, Header, parse_id
from topology.formats.error_info import mask_error_text
from topology.formats.external_headers import (
    DeadLetterConverter,
    ExternalDeadLetter,
    ImportRefusedError,
    OtherTopicError,
)
from topology.formats.headers import split_headers
from topology.kafka.admin import TopicInfo
from topology.kafka.clients import now_ms, read_headers
from topology.utils.durations import MINUTE_MS

_MIN_SEEK_DISTANCE = 2000  # in offsets; a smaller gap is read through instead of starting a new fetch
_MAX_LABEL_LENGTH = 400  # for strings that are stored in keys, index headers and the status topic


def convert_messages(
    writer: ImportWriter,
    external_topic: TopicInfo,
    header_mapping: Mapping[str, str],
    accepts_plain_records: bool,
    messages: list[Message],
) -> Iterator[ImportCandidate]:
    config, now = writer.session.config, now_ms()
    translator = DeadLetterConverter(
        config.app, writer.topic, writer.partition_count, murmur2, config.redact, header_mapping, accepts_plain_records
    )
    topic_identity = f"{external_topic.name} {external_topic.topic_id_hash}"
    without_payload: dict[int, dict[int, list[tuple[str, Envelope]]]] = {}  # by source partition and offset
    for message in messages:
        partition, offset = message.partition() or 0, message.offset() or 0
        location = f"{external_topic.name}[{partition}]@{offset}"
        try:
            headers = read_headers(message) or []
            dead_letter = ExternalDeadLetter(
                topic_identity, partition, offset, message.timestamp()[1], message.key(), message.value(), headers
            )
            envelope = translator.build_envelope(dead_letter, now)
        except (ImportRefusedError, OtherTopicError, Undecodable) as reason:
            yield location, reason
            continue
        if envelope.omitted and envelope.source.partition < writer.partition_count:
            source = envelope.source
            without_payload.setdefault(source.partition, {}).setdefault(source.offset, []).append((location, envelope))
        else:
            yield location, _mask_record_values(writer.session, envelope)
    for partition, envelopes_by_offset in without_payload.items():
        yield from _load_payloads(writer.session, translator, partition, envelopes_by_offset)


def _mask_record_values(session: Session, envelope: Envelope) -> Envelope:
    """Masks the values of the payload's redacted fields in the error text, as a worker does for a handler's error."""
    redaction, decoder = session.config.redact, session.display.decoder
    if not redaction.fields:
        return envelope
    value = (decoder and envelope.value and decoder(envelope.source.topic, envelope.value)) or envelope.value
    return mask_error_text(envelope, redaction.bind_envelope(replace(envelope, value=value)))


def _load_payloads(
    session: Session,
    translator: DeadLetterConverter,
    partition: int,
    envelopes_by_offset: dict[int, list[tuple[str, Envelope]]],
) -> Iterator[ImportCandidate]:
    """Read omitted payloads from the source topic.

    A share group's dead letter only references its record, and replaying its null value would delete data downstream.
    """
    for message in _read_offsets(session, (translator.topic, partition), sorted(envelopes_by_offset)):
        timestamp_ms = message.timestamp()[1]
        try:
            get_header_pairs, replay_marker = split_headers(read_headers(message) or [])
        except Undecodable as reason:
            for location, _ in envelopes_by_offset.pop(message.offset() or 0, ()):
                yield location, reason
            continue
        for location, envelope in envelopes_by_offset.pop(message.offset() or 0, ()):
            if timestamp_ms > envelope.last_failed_at + MINUTE_MS:
                yield location, ImportRefusedError("the source has a later record at that offset, so it was re-created")
                continue
            payload = {
                "key": message.key(),
                "value": message.value(),
                "headers": [Header(*pair) for pair in get_header_pairs],
            }
            full_envelope = replace(
                envelope, **payload, source=replace(envelope.source, timestamp=timestamp_ms), omitted=False
            )
            yield location, _mask_record_values(session, translator.apply_replay_header(full_envelope, replay_marker))
    for missing_envelopes in envelopes_by_offset.values():
        for location, _ in missing_envelopes:
            yield location, ImportRefusedError("the payload was not copied, and the source no longer has it")


def _read_offsets(session: Session, partition_id: tuple[str, int], offsets: list[int]) -> Iterator[Message]:
    """Yield the records at the ascending `offsets`, and any records in the short gaps between them."""
    start_offset, end_offset = (
        session.cluster.get_start_offsets([partition_id])[partition_id],
        session.cluster.get_end_offsets([partition_id], stable=True)[partition_id],
    )
    offset_ranges: list[list[int]] = []
    for offset in (offset for offset in offsets if start_offset <= offset < end_offset):
        if offset_ranges and offset - offset_ranges[-1][1] < _MIN_SEEK_DISTANCE:
            offset_ranges[-1][1] = offset + 1
        else:
            offset_ranges.append([offset, offset + 1])
    for range_start, range_end in offset_ranges:
        with closing(session.reader.read_batches({partition_id: range_start}, {partition_id: range_end})) as batches:
            yield from (message for batch in batches for message in batch)


def convert_exported_envelopes(
    writer: ImportWriter, numbered_envelopes: Iterable[tuple[int, Envelope]]
) -> Iterator[ImportCandidate]:
    for number, envelope in numbered_envelopes:
        try:
            yield f"envelope {number}", _mask_record_values(writer.session, _reopen_envelope(writer, envelope))
        except (ImportRefusedError, OtherTopicError, Undecodable) as reason:
            yield f"envelope {number}", reason


def _reopen_envelope(writer: ImportWriter, envelope: Envelope) -> Envelope:
    with suppress(MissingKeyError):  # without the key, import it encrypted; workers that have the key can decrypt it
        envelope = writer.session.codec.decrypt_envelope(envelope)
    source, error = envelope.source, envelope.error
    if source.topic != writer.topic:
        raise OtherTopicError(source.topic)
    if envelope.closed and envelope.closed.action in ("erase", "repair"):
        is_erased = envelope.closed.action == "erase"
        raise ImportRefusedError("the receipt of an erased entry" if is_erased else "the original of a repaired entry")
    try:
        id_matches_source = parse_id(envelope.id) == (source.topic, source.partition, source.offset)
    except ValueError:
        id_matches_source = False
    if not id_matches_source or "/" in envelope.id:
        raise ImportRefusedError("the id does not name the envelope's source")
    labels = envelope.id, error.type, error.fingerprint, error.where, envelope.release, envelope.reason or ""
    if max(map(len, labels)) > _MAX_LABEL_LENGTH:
        raise ImportRefusedError(
            f"the id, reason, release or a name in the error has over {_MAX_LABEL_LENGTH} characters"
        )
    # Clear `job`, which belongs to another app or run. Clamp the time: no command selects a future failure.
    failed_at = min(max(envelope.last_failed_at, 0), now_ms())
    return replace(envelope, app=writer.session.config.app, job=None, closed=None, last_failed_at=failed_at)
