"""Imports another system's dead letters or an export file.

The client writes each envelope to the dead-letter topic as an offer, and the partition's task ingests it.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path

from confluent_kafka import Consumer, KafkaException, Message, TopicPartition

from topology.client.cache import ProgressCallback
from topology.client.export import read_export
from topology.client.imports.sources import convert_exported_envelopes, convert_messages
from topology.client.imports.writer import ImportCounts, ImportWriter
from topology.client.session import Session
from topology.errors import UserError
from topology.kafka.admin import AUTHORIZATION_ERRORS, REQUEST_TIMEOUT_SECONDS, TopicInfo
from topology.kafka.range_reader import RangeReader

_FILE_BATCH_SIZE = 200  # envelopes, each of which may be a megabyte
_FOLLOW_BATCH_SIZE = 2000
# librdkafka's byte limit on its queue excludes headers, which hold stack traces that compress about 100:1.
_CONSUMER_CONFIG = {"queued.min.messages": 4000, "max.partition.fetch.bytes": 32 << 10, "fetch.max.bytes": 1 << 20}


@dataclass(frozen=True)
class ImportSource:
    """The other system's dead-letter topic, and how to interpret its headers."""

    topic: str
    header_mapping: Mapping[str, str] = field(default_factory=dict)
    accepts_plain_records: bool = False


def get_follow_group_id(app: str, topic: str) -> str:
    return f"{app}.dlq.import.{topic}"


def _describe_import_source(writer: ImportWriter, import_source: ImportSource) -> TopicInfo:
    session = writer.session
    config = session.config
    if import_source.topic in (
        writer.topic,
        *config.get_topic_names(writer.topic).get_internal_topics(config.get_topic_settings(writer.topic).tiers),
    ):
        raise UserError(
            f"{import_source.topic} is {config.app}'s own. Name the other system's dead-letter topic with --from."
        )
    if not (topic_info := session.cluster.describe_topics([import_source.topic]).get(import_source.topic)):
        raise UserError(f"The topic {import_source.topic} does not exist. Name the other system's dead-letter topic.")
    return topic_info


def import_topic(
    writer: ImportWriter, import_source: ImportSource, on_progress: ProgressCallback | None = None
) -> ImportCounts:
    """Offer every record up to the current end offsets of `import_source.topic`."""
    session, external_topic, counts = writer.session, _describe_import_source(writer, import_source), ImportCounts()
    writer.prepare_import()
    partition_ids = [(external_topic.name, partition) for partition in range(external_topic.partition_count)]
    positions, end_offsets = (
        session.cluster.get_start_offsets(partition_ids),
        session.cluster.get_end_offsets(partition_ids, stable=True),
    )
    start_offset_sum = sum(positions.values())
    with (
        closing(RangeReader(session.clients, _CONSUMER_CONFIG)) as reader,
        closing(reader.read_batches(positions, end_offsets)) as batches,
    ):
        for batch in batches:
            writer.write_offers(
                convert_messages(
                    writer, external_topic, import_source.header_mapping, import_source.accepts_plain_records, batch
                ),
                counts,
            )
            if on_progress:
                on_progress(sum(positions.values()) - start_offset_sum, sum(end_offsets.values()) - start_offset_sum)
    writer.flush()
    return counts


def import_file(writer: ImportWriter, path: Path) -> ImportCounts:
    """Validate the entire file first, so that a corrupt file raises UserError before anything is offered."""
    counts = ImportCounts()
    for _ in read_export(path):
        pass
    writer.prepare_import()
    for batch in batched(enumerate(read_export(path), 1), _FILE_BATCH_SIZE, strict=False):
        writer.write_offers(convert_exported_envelopes(writer, batch), counts)
    writer.flush()
    return counts


def follow_topic(
    writer: ImportWriter, import_source: ImportSource, stop_event: threading.Event
) -> Iterator[ImportCounts]:
    """Offer new records until `stop_event` is set. Yields counts, possibly zero, several times a second."""
    session, group_id = writer.session, get_follow_group_id(writer.session.config.app, writer.topic)
    _describe_import_source(writer, import_source)
    writer.prepare_import()
    consumer_config = _CONSUMER_CONFIG | {"session.timeout.ms": 10_000}
    with closing(
        session.clients.create_consumer(consumer_config, group_id=group_id, enable_partition_eof=False)
    ) as consumer:
        consumer.subscribe([import_source.topic])
        while not stop_event.is_set():
            counts = ImportCounts()
            if batch := _poll_messages(session, consumer, import_source.topic, group_id):
                if not (
                    batch_counts := _retry_until_stopped(
                        session, stop_event, partial(_write_batch, writer, import_source, batch, stop_event)
                    )
                ):
                    return  # the offsets are not committed, so the next run offers this batch again
                counts = batch_counts
                _commit_offsets(consumer, batch)
            yield counts


def _poll_messages(session: Session, consumer: Consumer, topic: str, group_id: str) -> list[Message]:
    messages = []
    for message in consumer.consume(_FOLLOW_BATCH_SIZE, 0.1):
        if (error := message.error()) is None:
            messages.append(message)
        elif error.code() in AUTHORIZATION_ERRORS:
            raise UserError(f"Not allowed to read {topic} as group {group_id}. Grant Read on both.")
        elif error.fatal():
            raise KafkaException(error)
        else:
            session.clients.log_throttled_warning(f"Waiting for {topic}: {session.clients.format_error(error)}")
    return messages


def _write_batch(
    writer: ImportWriter, import_source: ImportSource, batch: list[Message], stop_event: threading.Event
) -> ImportCounts | None:
    """Reloads topic metadata for each batch, since topics may be expanded or re-created. Returns None if stopped."""
    counts = ImportCounts()
    writer.load_topic_metadata()
    writer.write_offers(
        convert_messages(
            writer,
            _describe_import_source(writer, import_source),
            import_source.header_mapping,
            import_source.accepts_plain_records,
            batch,
        ),
        counts,
    )
    while not writer.flush(REQUEST_TIMEOUT_SECONDS / 2):
        if stop_event.is_set():
            return None
    return counts


def _retry_until_stopped(
    session: Session, stop_event: threading.Event, operation: Callable[[], ImportCounts | None]
) -> ImportCounts | None:
    while True:
        try:
            return operation()
        except KafkaException as error:
            if error.args[0].fatal():
                raise
            session.clients.log_throttled_warning(f"Waiting for Kafka: {session.clients.format_error(error)}")
            if stop_event.wait(1):
                return None


def _commit_offsets(consumer: Consumer, batch: list[Message]) -> None:
    """Commit asynchronously. A failed commit only causes duplicate offers, and closing the consumer waits for it."""
    next_offsets = {message.partition() or 0: (message.offset() or 0) + 1 for message in batch}
    consumer.commit(offsets=[TopicPartition(batch[0].topic() or "", *pair) for pair in next_offsets.items()])
