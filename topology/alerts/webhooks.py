"""Posts alerts to one webhook, in order. Its URL is a secret, so the log identifies it by its number."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
from tenacity import AsyncRetrying, RetryCallState, retry_if_result, wait_exponential

from topology.alerts.alert_state import PAYLOAD_BUILDERS, RESOLVED_RETENTION_MS
from topology.config.app_config import Webhook
from topology.formats.status import Alert
from topology.tasks.context import Clock, Scheduler

log = logging.getLogger("topology.alert")

INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 1.0, 60.0
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_MAX_QUEUED_ALERTS = 1000
_BODY_REJECTED_STATUSES = (400, 413, 422)  # a retry would fail too, and block the next alert


class _Response(NamedTuple):
    status: int  # 0 if there was no response
    description: str

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


class WebhookSender:
    def __init__(
        self,
        app: str,
        webhook: Webhook,
        number: int,
        clock: Clock,
        scheduler: Scheduler,
        on_done: Callable[[Alert, int], None],
    ) -> None:
        """`number` counts the webhooks from 1. `on_done` is called for each alert that is delivered or given up."""
        self._app, self._webhook, self.number = app, webhook, number
        self._clock, self._scheduler, self._on_done = clock, scheduler, on_done
        self._queue: deque[Alert] = deque(maxlen=_MAX_QUEUED_ALERTS)
        self._sender: asyncio.Task[None] | None = None

    def send(self, alert: Alert) -> None:
        self._queue.append(alert)
        if self._sender is None or self._sender.done():
            self._sender = self._scheduler.spawn(self._drain_queue())

    async def finish_delivery(self, timeout_seconds: float) -> None:
        """Lets a request in progress end, since the next coordinator would otherwise repeat it."""
        self._queue.clear()
        if self._sender:
            await asyncio.wait([self._sender], timeout=timeout_seconds)
        self.stop()

    def stop(self) -> None:
        if self._sender:
            self._sender.cancel()

    async def _drain_queue(self) -> None:
        while self._queue:
            await self._deliver_alert(alert := self._queue.popleft())
            self._on_done(alert, self.number)

    async def _deliver_alert(self, alert: Alert) -> None:
        failure = f"Webhook {self.number} did not take the alert {alert.name} on {alert.topic}"

        def is_retryable(response: _Response) -> bool:
            is_expired = self._clock.now_ms() - alert.at > RESOLVED_RETENTION_MS
            return not (response.is_success or response.status in _BODY_REJECTED_STATUSES or is_expired)

        def log_retry(state: RetryCallState) -> None:
            description = state.outcome.result().description if state.outcome else ""
            log.warning("%s: %s. Trying again in %g s.", failure, description, state.upcoming_sleep)

        backoff = wait_exponential(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        post_with_retry = AsyncRetrying(retry=retry_if_result(is_retryable), wait=backoff, before_sleep=log_retry)
        response: _Response = await post_with_retry(self._post_alert, alert)
        if not response.is_success:
            log.error("%s: %s. Giving it up. Check the webhook's url and format.", failure, response.description)

    async def _post_alert(self, alert: Alert) -> _Response:
        body = PAYLOAD_BUILDERS[self._webhook.format](self._app, alert)
        try:
            # A redirect would turn the POST into a GET, whose success would be mistaken for a delivery.
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as session,
                session.post(self._webhook.url, json=body, allow_redirects=False) as response,
            ):
                return _Response(response.status, f"HTTP {response.status}")
        except Exception as error:  # its message may quote the URL
            return _Response(0, type(error).__name__)
