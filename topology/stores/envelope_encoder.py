"""Encodes envelopes within the size limits of a task's internal topics, and checks those that it reads."""

from msgspec.structs import replace

from topology.errors import Undecodable
from topology.formats.codec import Codec
from topology.formats.envelope import Envelope, parse_id
from topology.formats.error_info import truncate_utf8
from topology.kafka.admin import TopicInfo
from topology.kafka.record_collector import get_max_value_bytes
from topology.tasks.context import TaskContext
from topology.tasks.task_warnings import TaskWarnings

_MESSAGE_OVERHEAD_BYTES = 1536  # that a key, an index header and Kafka's own fields may add


class EnvelopeEncoder:
    def __init__(self, codec: Codec, topics: dict[str, TopicInfo], warnings: TaskWarnings) -> None:
        self._codec, self._warnings = codec, warnings
        self._max_sizes = {
            name: get_max_value_bytes(topic.max_message_bytes, _MESSAGE_OVERHEAD_BYTES)
            for name, topic in topics.items()
        }

    def encode(self, topic: str, envelope: Envelope) -> bytes | None:
        """Compresses the envelope if it must, and then drops its trace and history. None if it still does not fit."""
        codec, max_size = self._codec, self._max_sizes[topic]
        return codec.encode_within(envelope, max_size) or codec.encode_within(_drop_diagnostics(envelope), max_size)

    def encode_or_omit_payload(self, topic: str, envelope: Envelope) -> bytes:
        """As `encode`, but an envelope that does not fit keeps only its source offset, with a warning."""
        if encoded := self.encode(topic, envelope):
            return encoded
        self._warnings.report(
            "oversize",
            f"{envelope.id} is too large for {topic}, which holds only its source offset. "
            "Raise max.message.bytes there, and save the record before the source expires it.",
        )
        return self._codec.encode(replace(_drop_diagnostics(envelope).without_payload(), omitted=True))


def _drop_diagnostics(envelope: Envelope) -> Envelope:
    error = replace(envelope.error, message=truncate_utf8(envelope.error.message, 100), trace="", cause=None)
    return replace(envelope, error=error, history=[])


def check_envelope_source(envelope: Envelope, context: TaskContext) -> None:
    """Raises Undecodable for a well-formed envelope that does not belong to this task."""
    try:
        parse_id(envelope.id)
    except ValueError as error:
        raise Undecodable(str(error)) from None
    if (envelope.source.topic, envelope.source.partition) != (context.topic_names.source, context.partition):
        raise Undecodable(f"the envelope is of {envelope.source.topic:.250}[{envelope.source.partition}]")
