"""The per-topic settings, which `dlq.toml` and the decorator share. Durations are milliseconds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, time
from typing import Any

from topology.config.parsing import (
    define_setting,
    parse_boolean,
    parse_choice,
    parse_integer,
    parse_list,
    parse_mapping,
    parse_number,
    parse_optional,
    parse_positive_duration,
    parse_settings,
    parse_table,
    parse_text,
)
from topology.utils.durations import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, parse_duration

MAX_RETRIES = 100
MAX_TIERS = 20
MAX_QUICK_DELAY_MS = 10 * SECOND_MS


def parse_topic_name(value: object) -> str:
    name = parse_text(value)
    if not re.fullmatch(r"[A-Za-z0-9._-]+", name) or name in (".", ".."):
        raise ValueError(f"{name!r} cannot name a Kafka topic: use letters, digits, '.', '_' and '-'.")
    return name


@dataclass(frozen=True)
class Backoff:
    first: int = define_setting(SECOND_MS, parse_positive_duration)
    factor: float = define_setting(2.0, parse_number(1, 1000))
    max: int = define_setting(HOUR_MS, parse_positive_duration)
    retries: int = define_setting(5, parse_integer(0, MAX_RETRIES))

    def get_delays_ms(self) -> tuple[int, ...]:
        return tuple(round(min(self.first * self.factor**retry_index, self.max)) for retry_index in range(self.retries))


def _parse_delays(value: object) -> tuple[int, ...]:
    if isinstance(value, int | float) or (isinstance(value, str) and "," in value):
        raise ValueError(
            f'{value!r} is not a list of delays. Write one delay per retry, such as ["1s", "30s"], or [] for none.'
        )
    delays_ms = (
        parse_settings(Backoff, value).get_delays_ms()
        if isinstance(value, Mapping)
        else parse_list(parse_duration)(value)
    )
    if len(delays_ms) > MAX_RETRIES:
        raise ValueError(f"{len(delays_ms)} retries are more than the limit of {MAX_RETRIES}.")
    return delays_ms


def _parse_quick_delays(value: object) -> tuple[int, ...]:
    delays_ms = _parse_delays(value)
    if any(delay_ms > MAX_QUICK_DELAY_MS for delay_ms in delays_ms):
        raise ValueError(f"a quick retry waits in memory, for at most 10s, got {value!r}. Put longer delays in retry.")
    return delays_ms


def _parse_reference(value: object) -> Any:
    """Accept an object or its import path. Only the worker imports paths, so the CLI needs no application code."""
    return parse_text(value) if isinstance(value, str | int | float | list | Mapping | date | time) else value


def _parse_start(value: object) -> str:
    start = parse_text(value)
    if start.lower() in ("earliest", "latest"):
        return start.lower()
    if not re.fullmatch(r"group:\s*\S.*", start):
        raise ValueError(f"{start!r} is not one of earliest, latest, group:NAME.")
    return "group:" + start.removeprefix("group:").strip()


@dataclass(frozen=True)
class AlertSettings:
    depth: int | None = define_setting(0, parse_optional(parse_integer(0, 10**12)))
    oldest: int | None = define_setting(DAY_MS, parse_optional(parse_positive_duration))
    dying: float | None = define_setting(0.10, parse_optional(parse_number(0, 1)))
    rise: float | None = define_setting(0.05, parse_optional(parse_number(0, 1)))
    new_cause: bool = define_setting(True, parse_boolean)
    window: int = define_setting(5 * MINUTE_MS, parse_positive_duration)


@dataclass(frozen=True)
class NameSettings:
    """Overrides for the names of the internal topics. A tier topic is named `{retry}.{delay}`."""

    prefix: str | None = define_setting(None, parse_topic_name)
    retry: str | None = define_setting(None, parse_topic_name)
    dlq: str | None = define_setting(None, parse_topic_name)
    archive: str | None = define_setting(None, parse_topic_name)
    state: str | None = define_setting(None, parse_topic_name)


@dataclass(frozen=True)
class TopicSettings:
    handler: Any = define_setting(None, _parse_reference)
    retry: tuple[int, ...] = define_setting((SECOND_MS, 30 * SECOND_MS, 5 * MINUTE_MS), _parse_delays)
    quick: tuple[int, ...] = define_setting((), _parse_quick_delays)
    rules: dict[Any, tuple[int, ...]] = define_setting({}, parse_mapping(_parse_delays))
    fatal: tuple[Any, ...] = define_setting((), parse_list(_parse_reference))
    timeout: int = define_setting(30 * SECOND_MS, parse_positive_duration)
    max_age: int | None = define_setting(None, parse_optional(parse_positive_duration))
    concurrency: int = define_setting(1, parse_integer(1, 4096))
    order: str = define_setting("none", parse_choice("none", "key"))
    on_dead: str = define_setting("release", parse_choice("release", "hold"))
    batch: int | None = define_setting(None, parse_optional(parse_integer(1, 10_000)))
    decode: Any = define_setting(None, parse_optional(_parse_reference))
    breaker: bool = define_setting(False, parse_boolean)
    breaker_records: int = define_setting(10, parse_integer(2, 1000))
    breaker_probe: int = define_setting(SECOND_MS, parse_positive_duration)
    breaker_max_pause: int = define_setting(3 * HOUR_MS, parse_positive_duration)
    start: str | None = define_setting(None, _parse_start)
    redrive_target: str | None = define_setting(None, parse_choice("source", "private"))
    detect_outdated: bool | None = define_setting(
        None, parse_boolean
    )  # None: on if order = "key" or the source is compacted
    max_redrives: int = define_setting(3, parse_integer(1, 1000))
    dead_ttl: int | None = define_setting(None, parse_optional(parse_positive_duration))
    max_dead: int | None = define_setting(None, parse_optional(parse_integer(1, 10**12)))
    archive_retention: int | None = define_setting(90 * DAY_MS, parse_optional(parse_positive_duration))
    alerts: AlertSettings = define_setting(AlertSettings(), parse_table(AlertSettings))
    names: NameSettings = define_setting(NameSettings(), parse_table(NameSettings))

    def __post_init__(self) -> None:
        if len(self.tiers) > MAX_TIERS + 1:
            raise ValueError(f"each distinct delay is a topic, and {len(self.tiers) - 1} are more than {MAX_TIERS}.")
        if self.on_dead == "hold" and self.order != "key":
            raise ValueError('on_dead = "hold" holds records by key, so it needs order = "key".')

    @property
    def tiers(self) -> tuple[int, ...]:
        """The distinct retry delays in milliseconds, ascending. The first is 0, the private tier."""
        return tuple(sorted({0, *self.retry}.union(*self.rules.values())))
