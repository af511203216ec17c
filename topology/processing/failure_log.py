"""Logs one failure for each cause and interval, so that an outage does not flood the log."""

import logging

from cachetools import LRUCache

from topology.formats.envelope import Envelope
from topology.formats.error_info import truncate_utf8

log = logging.getLogger("topology.task")

_INTERVAL_MS = 10_000
_MAX_CAUSES = 1000


class FailureLog:
    """The tasks of one topic share it."""

    def __init__(self, *, hides_messages: bool) -> None:
        """With encryption on, `hides_messages` keeps error messages out of the log, since they may quote a payload."""
        self._hides_messages = hides_messages
        self._logged_at_ms = LRUCache[str, int](_MAX_CAUSES)  # by fingerprint
        self._latest_fingerprint, self._latest_logged_at_ms = "", 0  # spares most failures the slower cache lookup

    def log_failure(self, envelope: Envelope, *, is_dead: bool) -> None:
        error, failed_at_ms = envelope.error, envelope.last_failed_at
        if error.fingerprint != self._latest_fingerprint:
            self._latest_fingerprint = error.fingerprint
            self._latest_logged_at_ms = self._logged_at_ms.get(error.fingerprint, 0)
        if failed_at_ms - self._latest_logged_at_ms < _INTERVAL_MS:
            return
        self._logged_at_ms[error.fingerprint] = self._latest_logged_at_ms = failed_at_ms
        message = "" if self._hides_messages else f" {truncate_utf8(error.message, 200)!r}"
        log.warning(
            "%s failed attempt %d and %s: %s%s (cause %s, logged once in 10 s)",
            *(envelope.id, envelope.attempts, "is dead" if is_dead else "will be retried"),
            *(error.type, message, error.fingerprint),
            extra={"record_id": envelope.id},
        )
