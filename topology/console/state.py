"""Refreshes the Session in background threads. A page waits briefly, then renders the last data and its age."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from confluent_kafka import KafkaException

from topology.client.session import Session
from topology.client.status import Status, get_status
from topology.errors import UserError
from topology.kafka.clients import now_ms

type KafkaErrorFormatter = Callable[[KafkaException], str]

_REFRESH_WAIT_SECONDS = 0.08  # a request may wait twice, and has a latency target of 300 ms
_IDLE_REFRESH_INTERVAL_SECONDS = 10.0
_SLOW_REFRESH_MS = 3000  # a refresh that takes longer is reported
_MAX_CACHE_LAG_MS = 2000  # a list that is further behind is not shown
_MAX_UNREAD_OFFSETS = 50_000  # with more left to read, the loading page is shown


class Refresher:
    """Runs one blocking refresh at a time, shared by all concurrent requests."""

    def __init__(
        self, refresh_function: Callable[[], None], executor: Executor, format_kafka_error: KafkaErrorFormatter
    ) -> None:
        self.refreshed_at_ms = 0  # start time of the last successful refresh
        self.error_message: str | None = None
        self._refresh_function, self._executor, self._format_kafka_error = (
            refresh_function,
            executor,
            format_kafka_error,
        )
        self._started_at_ms = 0
        self._future: asyncio.Future[None] | None = None

    async def refresh(self, timeout_seconds: float | None = _REFRESH_WAIT_SECONDS) -> None:
        if self._future is None or self._future.done():
            self._started_at_ms = now_ms()
            self._future = asyncio.get_running_loop().run_in_executor(self._executor, self._run_refresh)
        await asyncio.wait([self._future], timeout=0 if self.warning else timeout_seconds)

    def _run_refresh(self) -> None:
        try:
            self._refresh_function()
        except UserError as error:
            self.error_message = str(error)
        except KafkaException as error:
            self.error_message = self._format_kafka_error(error)
        else:
            self.error_message, self.refreshed_at_ms = None, self._started_at_ms

    @property
    def is_running(self) -> bool:
        return self._future is not None and not self._future.done()

    @property
    def warning(self) -> str | None:
        is_slow = self.is_running and now_ms() - self._started_at_ms > _SLOW_REFRESH_MS
        return self.error_message or ("Kafka is slow to answer. Check that its brokers are up." if is_slow else None)


class ConsoleState:
    """The Session, its latest Status, and a Refresher for the status topic and for each topic's cache."""

    status: Status

    def __init__(self, session: Session, format_kafka_error: KafkaErrorFormatter) -> None:
        """Blocks until the status topic has been read once."""
        self.session, self.format_kafka_error = session, format_kafka_error
        self._is_closing = False
        # Dedicated executors, so that a long load or an unresponsive broker cannot starve page rendering.
        self._status_executor, self._cache_executor = ThreadPoolExecutor(1), ThreadPoolExecutor(4)
        self._cache_refreshers: dict[str, Refresher] = {}
        self.status_refresher = Refresher(self._refresh_status, self._status_executor, format_kafka_error)
        self._refresh_status()
        self.status_refresher.refreshed_at_ms = self.status.at

    def _refresh_status(self) -> None:
        self.session.refresh()
        self.status = get_status(self.session)

    def _sync_cache(self, topic: str) -> None:
        def abort_if_closing(*_: int) -> None:
            if self._is_closing:
                raise UserError("The console is stopping.")

        self.session.get_cache(topic).sync(abort_if_closing)

    def get_cache_refresher(self, topic: str) -> Refresher:
        if self.session.require_topic(topic) not in self._cache_refreshers:
            self._cache_refreshers[topic] = Refresher(
                partial(self._sync_cache, topic), self._cache_executor, self.format_kafka_error
            )
        return self._cache_refreshers[topic]

    async def get_load_progress(self, topic: str) -> tuple[int, int] | None:
        """Return (offsets read, total offsets), or None once the dead letters of `topic` can be listed."""
        await self.get_cache_refresher(topic).refresh()
        cache = self.session.get_cache(topic)
        read_count, total_count = cache.progress or (0, 0)
        is_ready = (
            cache.is_loaded
            and total_count - read_count < _MAX_UNREAD_OFFSETS
            and not self.is_behind(topic, _MAX_CACHE_LAG_MS)
        )
        return None if is_ready else (read_count, total_count)

    def is_behind(self, topic: str, tolerance_ms: int = 0) -> bool:
        """True if a refresh is running and `topic` changed more than `tolerance_ms` after the previous one."""
        topic_status, refresher = self.status.topics.get(topic), self.get_cache_refresher(topic)
        changed_at_ms = topic_status.updated_at if topic_status else None
        return (
            refresher.is_running
            and not refresher.warning
            and refresher.refreshed_at_ms + tolerance_ms < (changed_at_ms or 0)
        )

    async def refresh_periodically(self) -> None:
        """Keep the caches current, so that the first request after an idle period has little to read."""
        while True:
            await self.status_refresher.refresh(0)
            for topic in self.status.topics:
                await self.get_cache_refresher(topic).refresh(0)
            await asyncio.sleep(_IDLE_REFRESH_INTERVAL_SECONDS)

    def close(self) -> None:
        """Blocks until no thread uses the session."""
        self._is_closing = True
        self._cache_executor.shutdown(cancel_futures=True)
        self._status_executor.shutdown(cancel_futures=True)
