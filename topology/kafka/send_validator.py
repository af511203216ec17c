"""Validates handler outputs before they enter a transaction, which one rejected record would abort for all tasks."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from confluent_kafka import KafkaException

from topology.config.topic_names import MAX_TOPIC_NAME_LENGTH
from topology.config.topic_settings import parse_topic_name
from topology.errors import UserError
from topology.kafka.admin import REQUEST_TIMEOUT_SECONDS, ClusterAdmin, TopicInfo
from topology.kafka.clients import dispose_client
from topology.kafka.compression import SizeCheckResult, check_record_size
from topology.kafka.record_collector import estimate_wire_bytes
from topology.record import Send

_METADATA_TTL_SECONDS, _ERROR_TTL_SECONDS = 300.0, 1.0


class OutputValidator:
    def __init__(self, cluster: ClusterAdmin, on_size_limit: Callable[[int], None]) -> None:
        self._cluster, self._on_size_limit = cluster, on_size_limit
        self._load_lock = threading.Lock()  # concurrent handlers often request the same new topic
        # By topic: its metadata or an error message, and the monotonic time at which the entry expires.
        self._metadata: dict[str, tuple[TopicInfo | str, float]] = {}

    def list_uncached_topics(self, topics: Iterable[str]) -> list[str]:
        now = time.monotonic()
        return [topic for topic in topics if topic not in self._metadata or self._metadata[topic][1] < now]

    def load_topic_metadata(self, topics: Iterable[str]) -> None:
        """Load missing or expired metadata. Blocks, and raises KafkaException while the broker is unreachable."""
        with self._load_lock:
            for topic in self.list_uncached_topics(topics):
                metadata = self._fetch_metadata(topic)
                if isinstance(metadata, TopicInfo):
                    self._on_size_limit(metadata.max_message_bytes)
                self._metadata[topic] = (
                    metadata,
                    time.monotonic() + (_ERROR_TTL_SECONDS if isinstance(metadata, str) else _METADATA_TTL_SECONDS),
                )

    def invalidate_metadata(self, topic: str) -> None:
        if topic in self._metadata:
            self._metadata[topic] = self._metadata[topic][0], 0

    def get_rejection_reason(self, send: Send) -> str | None:
        """Return why Kafka would reject `send`, or None. The metadata of its topic must have been loaded."""
        metadata = self._metadata[send.topic][0]
        if isinstance(metadata, str):
            return metadata
        if send.key is None and metadata.is_compacted:
            return f"{send.topic} is compacted, so its records need a key"
        if (size_bytes := estimate_wire_bytes(send.key, send.value, send.headers)) <= metadata.max_message_bytes:
            return None
        kafka = self._cluster.clients.config.kafka
        if check_record_size(kafka, metadata, send.key, send.value, send.headers) is SizeCheckResult.TOO_LARGE:
            return (
                f"the record has about {size_bytes:,} bytes, "
                f"and {send.topic} allows {metadata.max_message_bytes:,} after compression"
            )
        return None

    def _fetch_metadata(self, topic: str) -> TopicInfo | str:
        try:
            if parse_topic_name(topic) != topic or len(topic) > MAX_TOPIC_NAME_LENGTH:
                raise ValueError(f"{topic!r:.300} cannot name a Kafka topic")
            metadata = self._cluster.describe_topics([topic]).get(topic)
            if metadata is None:
                dispose_client(producer := self._cluster.clients.create_producer())
                with suppress(KafkaException):  # a producer's metadata request auto-creates the topic, if enabled
                    producer.list_topics(topic, REQUEST_TIMEOUT_SECONDS)
                metadata = self._cluster.describe_topics([topic]).get(topic)
        except (ValueError, UserError) as error:
            return str(error)
        if metadata is None:
            return f"the topic {topic} does not exist"
        return metadata if metadata.is_writable else f"not allowed to write to {topic}"
