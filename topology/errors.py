"""Exceptions that handlers raise, that the worker records as a failed attempt, and that are shown to the user.

Class names are stored in `error.type` and hashed into fingerprints.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from topology.utils.durations import DAY_MS, format_duration, parse_duration


class UserError(Exception):
    """An error that the user can correct. The message states the cause and the remedy; no traceback is shown."""


class Fatal(Exception):
    """Raise it when no retry can help: the record becomes a dead letter at once."""


class RetryAfter(Exception):
    """Raise it to set the delay before the next attempt. The delay is capped at one day.

    `delay` is seconds, a timedelta, a duration, a datetime, or the value of an HTTP Retry-After header.
    """

    def __init__(self, delay: float | str | timedelta | datetime, message: str = "") -> None:
        self.delay_ms = _parse_delay_ms(delay)
        super().__init__(message or f"retry after {self.delay_ms} ms")

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling. The default would pass `args`, which holds the message, as `delay`."""
        return type(self).__new__, (type(self), *self.args), vars(self)


def _parse_delay_ms(delay: float | str | timedelta | datetime) -> int:
    if isinstance(delay, str) and re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", delay.strip()):
        delay = float(delay)
    elif isinstance(delay, str):
        from email.utils import parsedate_to_datetime  # lazy: every `dlq` command imports this module

        with suppress(ValueError):
            date = parsedate_to_datetime(delay)
            delay = date.replace(tzinfo=date.tzinfo or UTC)
    if isinstance(delay, datetime):
        delay = delay.astimezone(UTC) - datetime.now(UTC)
    if isinstance(delay, timedelta):
        delay = delay.total_seconds()
    if isinstance(delay, int | float):
        delay = timedelta(seconds=max(0, min(delay, DAY_MS)))
    return min(parse_duration(delay), DAY_MS)


class Undecodable(Exception):
    """The record's bytes cannot be decoded, so a retry cannot succeed."""


class Crashed(Exception):
    """The worker process crashed while it processed this record in isolation."""


class Stale(Exception):
    """The record is older than the topic's max_age."""


class SendRefused(Exception):
    """Kafka rejects a record that the handler sent."""


class HandlerTimeout(BaseException):
    """The handler exceeded the topic's timeout. A BaseException, so that `except Exception` does not catch it."""

    def __init__(self, timeout_ms: int, detail: str = "") -> None:
        super().__init__(f"the handler did not return within {format_duration(timeout_ms)}{detail}")
