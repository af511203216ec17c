"""Creates every Kafka client, so that the [kafka] table applies to all of them."""

import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from cachetools import TTLCache
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer
from confluent_kafka.admin import AdminClient

from topology.config.app_config import Config
from topology.config.loader import import_reference
from topology.errors import Undecodable, UserError
from topology.formats.envelope import Headers

log = logging.getLogger("topology.kafka")

MAX_MESSAGE_BYTES = 1_000_000_000  # librdkafka's maximum, so that only each topic's max.message.bytes applies
UNREADABLE_HEADERS = "a header name is not UTF-8"
_DESTROY_TIMEOUT_SECONDS = 1.0
_WARNING_INTERVAL_SECONDS = 30.0
_MAX_WARNING_KEYS = 1024
_MEMBERSHIP_PROPERTY_PREFIXES = ("group.", "session.timeout.ms", "heartbeat.interval.ms", "max.poll.interval.ms")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def read_headers(message: Message) -> Headers | None:
    """Raise Undecodable if a header name is not UTF-8. Call it once a message: a call after that error crashes."""
    try:
        headers: Any = message.headers()
    except SystemError, UnicodeDecodeError:
        raise Undecodable(UNREADABLE_HEADERS) from None
    return headers  # type: ignore[no-any-return]


def read_headers_or_none(message: Message) -> Headers | None:
    """For internal topics, where unreadable headers mean the same as none: another producer wrote the message."""
    try:
        return read_headers(message)
    except Undecodable:
        return None


def dispose_client(client: object) -> None:
    """Drop the last reference to `client` on a background thread, since destroying a hung client can block."""
    references = [client]

    def release_when_unreferenced() -> None:
        while sys.getrefcount(references[0]) > 2:  # the list's and the argument's
            time.sleep(1)
        references.clear()

    threading.Thread(target=release_when_unreferenced, name="dlq-dispose", daemon=True).start()


def destroy_clients(clients: Iterable[AdminClient | Producer]) -> None:
    """For `atexit`: a native thread that refreshes an OAuth token after finalization crashes the process."""
    threads = [threading.Thread(target=client.__exit__, args=(None, None, None), daemon=True) for client in clients]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(_DESTROY_TIMEOUT_SECONDS)  # a client that is waiting for a broker can block


class ClientFactory:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.bootstrap = config.kafka.get("bootstrap.servers", "localhost:9092")
        self.last_error: KafkaError | None = None  # the latest connection error of any client
        # Topics that a zstd batch may be written to: internal ones, and those that the broker compresses itself.
        self.zstd_topics: set[str] = set()
        self.rejected_sizes: dict[str, int] = {}  # by internal topic: the smallest size rejected as too large
        self._recent_warnings = TTLCache[str, None](_MAX_WARNING_KEYS, _WARNING_INTERVAL_SECONDS, time.monotonic)
        self._warning_lock = threading.Lock()  # TTLCache is not thread-safe
        self._is_unreachable = False
        self._oauth_callback = import_reference(config.oauth_callback, config.directory, "oauth_callback")
        if self._oauth_callback:  # fail early: librdkafka waits 10 s for a token and does not report the cause
            self._fetch_token(config.kafka.get("sasl.oauthbearer.config"))

    def create_admin_client(self) -> AdminClient:
        return self._create_client(AdminClient, {}, {"allow.auto.create.topics": False})

    def create_producer(self, tuning: dict[str, Any] | None = None, **overrides: Any) -> Producer:
        """[kafka] overrides `tuning`, and `overrides` both. An underscore in a key of `overrides` means a dot."""
        defaults = {"compression.type": "gzip", "message.max.bytes": MAX_MESSAGE_BYTES, **(tuning or {})}
        return self._create_client(
            Producer, defaults, {"enable.idempotence": True, "partitioner": "murmur2_random", **overrides}
        )

    def create_consumer(self, tuning: dict[str, Any] | None = None, **overrides: Any) -> Consumer:
        """Create a consumer for manual assignment. It reads committed records, emits EOF events and joins no group."""
        # A higher fetch.wait.max.ms saves CPU when idle, but delays the first fetch of a newly assigned partition.
        defaults = {"fetch.queue.backoff.ms": 5, "fetch.wait.max.ms": 400, **(tuning or {})}
        reader_overrides = {
            "group.id": self.config.group_id,
            "enable.partition.eof": True,
            "auto.offset.reset": "earliest",
            **overrides,
        }
        return self._build_consumer(defaults, reader_overrides, is_member=False)

    def create_group_consumer(self, group: str) -> Consumer:
        """Create a consumer that joins `group` when it subscribes."""
        if self.config.kafka.get("group.protocol") == "consumer":
            return self._build_consumer({}, {"group.id": group}, is_member=True)
        # A cooperative rebalance takes two heartbeats. A crashed worker's partitions move after the session timeout.
        defaults = {"session.timeout.ms": 10_000, "heartbeat.interval.ms": 500}
        overrides = {"group.id": group, "partition.assignment.strategy": "cooperative-sticky"}
        return self._build_consumer(defaults, overrides, is_member=True)

    def _build_consumer(self, defaults: dict[str, Any], overrides: dict[str, Any], *, is_member: bool) -> Consumer:
        invariants = {
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "isolation.level": "read_committed",
        }
        return self._create_client(Consumer, defaults, invariants | overrides, is_member=is_member)

    def _create_client[C](
        self,
        client_class: Callable[[dict[str, Any]], C],
        defaults: dict[str, Any],
        overrides: dict[str, Any],
        is_member: bool = False,
    ) -> C:
        user_properties = {
            name: value
            for name, value in self.config.kafka.items()
            if is_member or not name.startswith(_MEMBERSHIP_PROPERTY_PREFIXES)
        }
        properties = {
            "bootstrap.servers": self.bootstrap,
            "client.id": self.config.group_id,
            "reconnect.backoff.max.ms": 2000,
            "socket.nagle.disable": True,
            "topic.metadata.refresh.interval.ms": 10_000,  # the longest delay in detecting a new partition
            # _on_error logs errors once for all clients. Other log lines go to a queue that is never read.
            **({} if "debug" in user_properties else {"log_level": 0, "log.queue": True}),
            **defaults,
            **user_properties,
            **{name.replace("_", "."): value for name, value in overrides.items()},
            "error_cb": self._on_error,
        }
        if self._oauth_callback:
            properties["oauth_cb"] = self._refresh_token
        try:
            return client_class(properties)
        except KafkaException as error:
            message = re.sub(r"^Failed to create [\w ]+: ", "", error.args[0].str())
            raise UserError(f"[kafka] is rejected by librdkafka: {self.config.mask_secrets(message)}") from None

    def _fetch_token(self, settings: str | None) -> tuple[Any, ...]:
        """Call oauth_callback. Raises UserError, whose message never contains the callback's return value."""
        callback_name = f"oauth_callback {self.config.oauth_callback}"
        try:
            token = self._oauth_callback(settings)
        except Exception as error:
            raise UserError(
                f"{callback_name} failed: {type(error).__name__}: {self.config.mask_secrets(str(error))}"
            ) from None
        match token:
            case (str(), int() | float() as expiry, *_) if expiry > time.time():
                return tuple(token)
        raise UserError(
            f"{callback_name} must return a token and its expiry in seconds since 1970, such as (token, time() + 3600)."
        )

    def _refresh_token(self, settings: str | None) -> tuple[Any, ...]:
        try:
            return self._fetch_token(settings)
        except UserError as error:
            self.log_throttled_warning(str(error))
            raise

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN or self.last_error is None:
            self.last_error = error
        if error.code() in (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION, KafkaError._SSL):
            self._is_unreachable |= self.log_throttled_warning(
                f"Cannot reach Kafka at {self.bootstrap}; waiting for it. {self.format_error(self.last_error)}",
                key="connection",
            )

    def mark_reachable(self) -> None:
        if self._is_unreachable:
            self._is_unreachable = False
            log.info("Kafka at %s is reachable again.", self.bootstrap)

    def format_error(self, error: KafkaError | KafkaException) -> str:
        """Return the message of `error`, with secrets masked."""
        cause = error.args[0] if isinstance(error, KafkaException) else error
        return self.config.mask_secrets(cause.str() if isinstance(cause, KafkaError) else str(cause))

    def log_throttled_warning(self, message: str, key: str | None = None) -> bool:
        """Log a transient error at most once in 30 s for each `key`, and return true if it was logged.

        The default `key` is the part of `message` before the first ": ", since the cause after it often varies.
        """
        key = key or message.partition(": ")[0]
        with self._warning_lock:
            if key in self._recent_warnings:
                return False
            self._recent_warnings[key] = None
        log.warning("%s", message)
        return True
