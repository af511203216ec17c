"""The transitions of an alert between firing and resolved, and the formats in which webhooks receive it."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from html import escape
from typing import Any

from msgspec.structs import replace

from topology.alerts.rules import AlertCondition
from topology.formats.error_info import truncate_utf8
from topology.formats.redaction import Redaction
from topology.formats.status import Alert
from topology.utils.durations import DAY_MS, SECOND_MS

RESOLVED_RETENTION_MS = DAY_MS
_RESOLVE_DELAY_MS = 3 * SECOND_MS  # how long a condition must be absent before its alert resolves
_FLAP_WINDOW_COUNT = 3  # an alert that fires again within this many windows takes as long to resolve


class AlertStateMachine:
    """Converts the conditions of one topic into alerts that fire once and resolve once."""

    def __init__(self, topic: str, window_ms: int, redaction: Redaction) -> None:
        self._topic, self._flap_period_ms, self._redaction = topic, _FLAP_WINDOW_COUNT * window_ms, redaction
        # By alert key. It is not persisted: a coordinator failover can only delay a resolution.
        self._cleared_at: dict[str, int] = {}

    def compute_transitions(
        self, alerts: Collection[Alert], conditions: list[AlertCondition], now_ms: int
    ) -> Iterator[Alert]:
        """Yield the alerts that fire or resolve at `now_ms`."""
        unmatched = {(condition.name, condition.subject): condition for condition in conditions}
        resolved_at, cleared_at = {}, {}
        for alert in alerts:
            if not alert.firing:
                resolved_at[alert.name, alert.subject] = alert.at
            elif not unmatched.pop((alert.name, alert.subject), None):
                since = self._cleared_at.get(alert.key(), now_ms)
                if now_ms - since >= (self._flap_period_ms if alert.relapsed else _RESOLVE_DELAY_MS):
                    yield replace(alert, firing=False, at=now_ms, delivered=False, sent_to=[])
                else:
                    cleared_at[alert.key()] = since
        self._cleared_at = cleared_at
        for (name, subject), condition in unmatched.items():
            relapsed = (name, subject) in resolved_at and now_ms - resolved_at[name, subject] < self._flap_period_ms
            message = self._format_message(condition)
            yield Alert(
                topic=self._topic,
                name=name,
                subject=subject,
                message=message,
                since=now_ms,
                at=now_ms,
                relapsed=relapsed,
            )

    def update_messages(self, alerts: Collection[Alert], conditions: list[AlertCondition]) -> Iterator[Alert]:
        """Yield the firing alerts whose message has changed. They are not delivered again."""
        messages = {(condition.name, condition.subject): self._format_message(condition) for condition in conditions}
        for alert in alerts:
            if alert.firing and (message := messages.get((alert.name, alert.subject), alert.message)) != alert.message:
                yield replace(alert, message=message)

    def _format_message(self, condition: AlertCondition) -> str:
        """Return one printable line. The error type of an imported dead letter can contain any character."""
        masked = truncate_utf8(self._redaction.mask(condition.message), 1000)
        return "".join(character if character.isprintable() else " " for character in masked)


def get_state_name(alert: Alert) -> str:
    return "firing" if alert.firing else "resolved"


def format_summary(app: str, alert: Alert) -> str:
    message = alert.message if alert.firing else f"It was: {alert.message}"
    return f"[{get_state_name(alert).upper()}] {alert.name} on {alert.topic} ({app}). {message}"


def _format_timestamp(timestamp_ms: int) -> str:
    return datetime.fromtimestamp(timestamp_ms / 1000, UTC).isoformat(timespec="milliseconds")


def build_json_payload(app: str, alert: Alert) -> dict[str, Any]:
    return {
        "id": f"{app}/{alert.key()}@{alert.since}",
        "state": get_state_name(alert),
        "app": app,
        "topic": alert.topic,
        "name": alert.name,
        "subject": alert.subject,
        "message": alert.message,
        "since": _format_timestamp(alert.since),
        "at": _format_timestamp(alert.at),
    }


def build_slack_payload(app: str, alert: Alert) -> dict[str, Any]:
    """Slack interprets `<!channel>` and links even with `mrkdwn` off, unless &, < and > are escaped."""
    return {
        "text": escape(format_summary(app, alert), quote=False),
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
    }


PAYLOAD_BUILDERS = {"json": build_json_payload, "slack": build_slack_payload}
