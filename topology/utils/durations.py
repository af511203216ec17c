"""Parses and formats durations. Internally, durations and timestamps are integer milliseconds."""

import re
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise
from math import ceil

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
MAX_DURATION_MS = 3650 * DAY_MS

_UNIT_MS = {
    spelling: unit_ms
    for unit_ms, spellings in {
        1: "ms msec msecs millis millisecond milliseconds",
        SECOND_MS: "s sec secs second seconds",
        MINUTE_MS: "m min mins minute minutes",
        HOUR_MS: "h hr hrs hour hours",
        DAY_MS: "d day days",
        7 * DAY_MS: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_COMPONENT = re.compile(r"(\d{1,15}(?:\.\d{1,9})?|\.\d{1,9})\s*([a-z]+)(?:\s*,\s+|\s*)", re.IGNORECASE)
_SYNTAX_HINT = 'Write a number and a unit (ms, s, m, h, d), such as "500ms", "90s" or "1m30s".'


def parse_duration(value: object) -> int:
    """Return milliseconds, rounded up. A number needs a unit: Kafka implies milliseconds, and Python seconds."""
    if isinstance(value, timedelta):
        total_ms = ceil(value / timedelta(milliseconds=1))
    else:
        text = str(value).strip()
        if text == "0":
            return 0
        components = _COMPONENT.findall(text) if len(text) < 100 else []
        if not components or _COMPONENT.sub("", text) or any(unit.lower() not in _UNIT_MS for _, unit in components):
            raise ValueError(f"{value!r:.100} is not a duration. {_SYNTAX_HINT}")
        if any(unit == "M" for _, unit in components):
            raise ValueError(f"{value!r} could mean minutes or months. Write m for minutes, or count days.")
        if any(
            _UNIT_MS[unit.lower()] <= _UNIT_MS[next_unit.lower()] for (_, unit), (_, next_unit) in pairwise(components)
        ):
            raise ValueError(
                f'{value!r} is not one duration. Put the larger unit first, and several in a list: ["1s", "5m"].'
            )
        total_ms = ceil(sum(Decimal(number) * _UNIT_MS[unit.lower()] for number, unit in components))
    if not 0 <= total_ms <= MAX_DURATION_MS:
        raise ValueError(f"{value!r} is not between 0 and 10 years.")
    return total_ms


def format_duration(duration_ms: int) -> str:
    """Return the canonical form, in the largest unit that divides `duration_ms`. Tier topic names contain it."""
    for unit, unit_ms in (("d", DAY_MS), ("h", HOUR_MS), ("m", MINUTE_MS), ("s", SECOND_MS)):
        if duration_ms and duration_ms % unit_ms == 0:
            return f"{duration_ms // unit_ms}{unit}"
    return f"{duration_ms}ms" if duration_ms else "0s"
