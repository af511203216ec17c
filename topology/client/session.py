"""A client's connection to an app's Kafka cluster, with its status view and dead-letter caches."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from confluent_kafka import KafkaError, Producer

from topology.client.cache import DeadLetterCache, ProgressCallback
from topology.client.display import EnvelopeDisplay
from topology.config.app_config import Config
from topology.errors import UserError
from topology.formats.codec import Codec
from topology.formats.envelope import parse_id
from topology.formats.status import TaskStatus
from topology.formats.status_view import StatusView
from topology.kafka.admin import AUTHORIZATION_ERRORS, REQUEST_TIMEOUT_SECONDS, PartitionId
from topology.kafka.clients import ClientFactory
from topology.kafka.connection import connect_to_cluster
from topology.kafka.range_reader import RangeReader
from topology.utils.text import format_suggestion

# The status topic retains tombstones for an hour, so an older view may have missed some and is rebuilt.
_STATUS_VIEW_MAX_AGE_SECONDS = 1800.0


class UnacknowledgedError(UserError):
    """Kafka did not acknowledge a message, and may have stored it or still store it."""


class Session:
    """Thread-safe. The constructor connects, and raises UserError if Kafka is unreachable."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.clients = ClientFactory(config)
        self.cluster = connect_to_cluster(self.clients)
        self.codec = Codec(config.keyring)
        self.display = EnvelopeDisplay(config)
        self.reader = RangeReader(self.clients)  # for lookups; the status view and each cache have their own reader
        self.status_topic_exists = False
        self._status_view, self._status_view_lock = StatusView(), threading.RLock()
        self._status_reader, self._status_refresh_lock = RangeReader(self.clients), threading.Lock()
        self._status_offset, self._status_read_time = 0, 0.0
        self._lock = threading.Lock()
        self._caches: dict[str, DeadLetterCache] = {}
        self._producer: Producer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Call only after all other threads have stopped using the session."""
        self.reader.close()
        self._status_reader.close()
        for cache in self._caches.values():
            cache.close()

    def refresh(self, *topics: str, on_progress: ProgressCallback | None = None) -> None:
        """Read new records from the status topic, and from the dead-letter topic and archive of each of `topics`."""
        with self._status_refresh_lock:
            self._refresh_status_view()
        for topic in topics:
            self.get_cache(topic).sync(on_progress)

    def _refresh_status_view(self) -> None:
        self.status_topic_exists = self.status_topic_exists or bool(
            self.cluster.describe_topics([self.config.status_topic_name])
        )
        if not self.status_topic_exists:
            return
        partition_id, now = (self.config.status_topic_name, 0), time.time()
        end_offsets = self.cluster.get_end_offsets([partition_id], stable=True)
        must_rebuild = (
            now - self._status_read_time > _STATUS_VIEW_MAX_AGE_SECONDS
            or end_offsets[partition_id] < self._status_offset
        )
        positions = {partition_id: 0 if must_rebuild else self._status_offset}
        # Keep the latest message per key while reading, to bound memory and the time for which the lock is held.
        latest_by_key = {
            message.key(): message
            for batch in self._status_reader.read_batches(positions, end_offsets)
            for message in batch
        }
        with self._status_view_lock:
            if must_rebuild:
                self._status_view = StatusView()
            self._status_view.apply_messages(latest_by_key.values())
        self._status_offset, self._status_read_time = positions[partition_id], now

    @contextmanager
    def lock_status_view(self) -> Iterator[StatusView]:
        """Yield the status view as of the last refresh. The block holds its lock, so it must not do slow work."""
        with self._status_view_lock:
            yield self._status_view

    def list_topics(self) -> list[str]:
        """Return the source topics from the configuration file and those that workers report from decorators."""
        with self.lock_status_view() as status_view:
            return sorted({*self.config.topics, *status_view.get_topics()})

    def require_topic(self, topic: str) -> str:
        if topic not in (known_topics := self.list_topics()):
            raise UserError(f"{self.config.app} has no topic {topic!r}. {format_suggestion(topic, known_topics)}")
        return topic

    def get_candidate_topics(self, record_id: str) -> list[str]:
        """Return the source topics that may own `record_id`. A malformed or imported record's id can name another."""
        try:
            id_topic = parse_id(record_id)[0]
        except ValueError as error:
            raise UserError(f"{error}.") from None
        known_topics = self.list_topics()
        return [id_topic] if id_topic in known_topics else known_topics

    def get_cache(self, topic: str) -> DeadLetterCache:
        """Return the cache of `topic`, as of the last refresh that included it."""
        self.require_topic(topic)
        with self._lock:
            if topic not in self._caches:
                self._caches[topic] = DeadLetterCache(self.cluster, self.config.get_topic_names(topic))
            return self._caches[topic]

    def get_assigned_partitions(self) -> frozenset[PartitionId] | None:
        """Return the source partitions that are assigned to live workers, or None during a rebalance."""
        if self.cluster.is_mock:  # the mock cluster cannot describe a consumer group
            with self.lock_status_view() as status_view:
                return frozenset(
                    (task.topic, task.partition) for task in status_view.get_all(TaskStatus) if task.running
                )
        group = self.cluster.describe_group(self.config.group_id)
        return group.assigned_partitions if group.is_stable else None

    def is_worker_up(self) -> bool:
        return self.get_assigned_partitions() != frozenset()

    def write_control_message(self, data: bytes, timeout_seconds: float | None = None) -> int:
        """Return the message's offset. After any error but UnacknowledgedError, the message was not stored."""
        control_topic = self.config.control_topic_name
        with self._lock:
            if self._producer is None:
                # Producing to a missing topic could auto-create it with the wrong settings.
                if not self.cluster.describe_topics([control_topic]):
                    raise UserError(
                        f"{control_topic} does not exist, so no worker of {self.config.app} has run. Start one."
                    )
                self._producer = self.clients.create_producer(
                    {"linger.ms": 0}, message_timeout_ms=int(3000 * REQUEST_TIMEOUT_SECONDS)
                )
            producer = self._producer
        delivery_reports: list[tuple[KafkaError | None, int]] = []
        producer.produce(
            control_topic,
            data,
            partition=0,
            on_delivery=lambda error, message: delivery_reports.append((error, message.offset() or 0)),
        )
        started_at = time.monotonic()
        while not delivery_reports:
            if timeout_seconds is not None and time.monotonic() - started_at > timeout_seconds:
                raise UnacknowledgedError(f"no acknowledgement within {timeout_seconds:g} s")
            producer.poll(0.05)
        error, offset = delivery_reports[0]
        if error and error.code() in AUTHORIZATION_ERRORS:
            raise UserError(
                f"Not allowed to write to {control_topic}. `dlq plan` lists the ACLs that an operator needs."
            )
        if error and error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            raise UserError(f"The command has {len(data):,} bytes, which is over max.message.bytes of {control_topic}.")
        if error:  # the report covers only the last attempt, and an earlier attempt may have been stored
            raise UnacknowledgedError(self.clients.format_error(error))
        return offset
