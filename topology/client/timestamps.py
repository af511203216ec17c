"""Parses and formats timestamps and durations for users."""

import re
from datetime import UTC, datetime, timedelta, tzinfo

from topology.errors import UserError
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, parse_duration

_EPOCH = datetime.fromtimestamp(0, UTC)
_FORMAT_HINT = "Write it like 2027-01-05 12:00 ({}), 2027-01-05T12:00:00+01:00, or 2h ago."


def parse_time(text: str, zone: tzinfo | None = None) -> datetime:
    """Parse `text` to a UTC datetime. A time without an offset is in `zone`, or in local time if `zone` is None."""
    normalized_text = " ".join(text.split())
    try:
        if normalized_text.lower() == "now":
            return datetime.now(UTC)
        if normalized_text.lower().endswith("ago"):
            return datetime.now(UTC) - timedelta(milliseconds=parse_duration(normalized_text[:-3]))
        if not re.match(r"\d{4}-\d\d-\d\d", normalized_text):  # 01/02/2027 is ambiguous, and 20270105 may be a number
            raise ValueError
        instant = datetime.fromisoformat(
            re.sub(r" ?(UTC|GMT|Z)$| (?=[+-]\d)", _normalize_zone_suffix, normalized_text.upper())
        )
        utc_candidates = {instant.replace(tzinfo=instant.tzinfo or zone, fold=fold).astimezone(UTC) for fold in (0, 1)}
    except ValueError, OverflowError:
        raise UserError(f"{text!r:.100} is not a time. {_FORMAT_HINT.format(zone or 'local time')}") from None
    if len(utc_candidates) > 1:
        raise UserError(
            f"The clocks change at {normalized_text}, so it is not one instant. Add its offset, such as +01:00."
        )
    return utc_candidates.pop()


def _normalize_zone_suffix(match: re.Match[str]) -> str:
    return "Z" if match[1] else ""


def format_time(instant: int | datetime | None) -> str:
    """Format `instant` in UTC, as `parse_time` accepts it. An int is milliseconds since the epoch."""
    if instant is None:
        return "-"
    try:
        utc_time = (
            instant.astimezone(UTC) if isinstance(instant, datetime) else _EPOCH + timedelta(milliseconds=instant)
        )
    except OverflowError:  # a producer can set any integer as a record's timestamp
        return f"{instant} ms"
    return utc_time.isoformat(" ", "seconds").replace("+00:00", "Z")


def format_time_span(duration_ms: float) -> str:
    """Format `duration_ms` truncated to its two largest units, such as 2h 5m."""
    remaining_ms, parts = max(0, int(duration_ms)), list[str]()
    for unit, unit_ms in (("d", DAY_MS), ("h", HOUR_MS), ("m", MINUTE_MS), ("s", SECOND_MS)):
        count, remaining_ms = divmod(remaining_ms, unit_ms)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip() or f"{remaining_ms}ms"
