"""The configuration of an application, as parsed from `dlq.toml`."""

import base64
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from topology.config.parsing import (
    collect_errors,
    define_setting,
    parse_boolean,
    parse_choice,
    parse_list,
    parse_mapping,
    parse_optional,
    parse_settings,
    parse_table,
    parse_text,
    raise_if_errors,
)
from topology.config.redaction_settings import parse_redaction
from topology.config.topic_names import TopicNames, validate_topic_names
from topology.config.topic_settings import TopicSettings, parse_topic_name
from topology.errors import UserError
from topology.formats.encryption import Keyring
from topology.formats.redaction import Redaction
from topology.utils.text import format_suggestion

# The librdkafka properties that the delivery guarantees depend on, including their aliases.
RESERVED_KAFKA_PROPERTIES = frozenset(
    {
        "acks",
        "auto.commit.enable",
        "auto.offset.reset",
        "delivery.report.only.error",
        "delivery.timeout.ms",
        "enable.auto.commit",
        "enable.auto.offset.store",
        "enable.idempotence",
        "enable.partition.eof",
        "group.id",
        "isolation.level",
        "message.timeout.ms",
        "partition.assignment.strategy",
        "partitioner",
        "request.required.acks",
        "transaction.timeout.ms",
        "transactional.id",
    }
)
_TABLE_SETTINGS = ("alerts", "names", "quick", "retry", "rules")  # the per-topic settings that may be tables


def _format_property(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_format_property, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parse_kafka_properties(values: object) -> dict[str, str]:
    properties = parse_mapping(_format_property)(values)
    for name in properties:
        if name.removeprefix("topic.") in RESERVED_KAFKA_PROPERTIES:
            raise ValueError(f"{name} is set by faust-dlq, whose guarantees depend on it. Remove it.")
        if "-" in name or ("_" in name and name != "log_level"):
            raise ValueError(f"{name} is not a librdkafka property. Their names have dots, such as bootstrap.servers.")
    if re.search(r"(?i)\b(kafka|https?)://|;", properties.get("bootstrap.servers", "")):
        raise ValueError('bootstrap.servers is host:port, or a comma-separated list: "one:9092,two:9092".')
    if "sasl.username" in properties and "sasl" not in properties.get("security.protocol", "").lower():
        raise ValueError('sasl.username has no effect without "security.protocol" = "SASL_SSL" or "SASL_PLAINTEXT".')
    return properties


def _parse_release(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):  # TOML reads 1.10 as 1.1
        raise ValueError(f"expected text in quotes, got {value!r}.")
    return str(value)


def _parse_key_id(value: object) -> str:
    """The error message omits `value`, which may be the key itself."""
    if isinstance(value, bool) or not re.fullmatch(r"[A-Za-z0-9._-]{1,31}", name := str(value).strip()):
        raise ValueError("expected the name of a key in [encryption.keys], up to 31 letters and digits, and not a key.")
    return name


def _parse_key(value: object) -> bytes:
    try:
        key = base64.b64decode(parse_text(value), validate=True)
    except ValueError:
        key = b""
    if len(key) != 32:
        raise ValueError("a key is 32 bytes in base64. Make one with: openssl rand -base64 32")
    return key


def _parse_url(value: object) -> str:
    if not (url := parse_text(value)).startswith(("http://", "https://")):
        raise ValueError("expected a URL that starts with http:// or https://.")
    return url


@dataclass(frozen=True)
class Encryption:
    key: str | None = define_setting(
        None, parse_optional(_parse_key_id)
    )  # encrypts new data; if None, `keys` only decrypt
    keys: dict[str, bytes] = define_setting({}, parse_mapping(_parse_key), secret=True)


def _parse_encryption(values: object) -> Encryption:
    encryption = parse_settings(Encryption, values)
    if isinstance(values, Mapping) and "keys" in values and "key" not in values:
        raise ValueError('nothing would be encrypted. Add key = "NAME", or key = false to only decrypt old data.')
    return encryption


@dataclass(frozen=True)
class Webhook:
    url: str = define_setting("", _parse_url, secret=True)
    format: str = define_setting("json", parse_choice("json", "slack"))

    def __post_init__(self) -> None:
        if not self.url:
            raise ValueError("a webhook needs a url.")


@dataclass(frozen=True)
class Config:
    app: str = define_setting("", parse_topic_name)
    faust_group: str | None = define_setting(None, parse_text)  # the Faust app's own consumer group, if it is not `app`
    release: str = define_setting("", _parse_release)
    kafka: dict[str, str] = define_setting({}, _parse_kafka_properties, secret=True)
    oauth_callback: str | None = define_setting(None, parse_text)
    create_topics: bool = define_setting(True, parse_boolean)
    control_topic: str | None = define_setting(None, parse_topic_name)
    status_topic: str | None = define_setting(None, parse_topic_name)
    encryption: Encryption = define_setting(Encryption(), _parse_encryption)
    redact: Redaction = define_setting(Redaction(), parse_redaction)
    registry: dict[str, str] = define_setting({}, parse_mapping(_format_property), secret=True)
    frame_envelopes: bool = define_setting(False, parse_boolean)
    webhooks: tuple[Webhook, ...] = define_setting((), parse_list(parse_table(Webhook)))
    log_format: str = define_setting("text", parse_choice("text", "json"))
    tracing: bool = define_setting(False, parse_boolean)
    defaults: TopicSettings = field(default_factory=TopicSettings)
    topics: Mapping[str, TopicSettings] = field(default_factory=dict)
    directory: Path = Path()  # contains the configuration file; handlers are imported from it
    secrets: frozenset[str] = field(default=frozenset(), repr=False)

    @property
    def group_id(self) -> str:
        return f"{self.app}.dlq"

    @property
    def control_group_id(self) -> str:
        """The member of this group that is assigned the control topic's partition is the coordinator."""
        return f"{self.app}.dlq.control"

    @property
    def transaction_prefix(self) -> str:
        return f"{self.app}.dlq."

    @property
    def control_topic_name(self) -> str:
        return self.control_topic or f"{self.app}.dlq.control"

    @property
    def status_topic_name(self) -> str:
        return self.status_topic or f"{self.app}.dlq.status"

    @cached_property
    def keyring(self) -> Keyring:
        return Keyring(self.encryption.keys, self.encryption.key)

    def get_topic_settings(self, topic: str) -> TopicSettings:
        """Return `defaults` if `topic` is not in `topics`, as when only a decorator declares it."""
        return self.topics.get(topic, self.defaults)

    def get_topic_names(self, topic: str) -> TopicNames:
        return TopicNames.from_settings(self.app, topic, self.get_topic_settings(topic).names)

    def get_previous_group(self, topic: str) -> str | None:
        """Return the consumer group whose committed offsets `topic` starts from, or None for earliest and latest."""
        start = self.get_topic_settings(topic).start or f"group:{self.faust_group or self.app}"
        return start.removeprefix("group:") if start.startswith("group:") else None

    def require_topic(self, topic: str) -> None:
        if topic not in self.topics:
            raise UserError(f"{self.app} has no topic {topic!r}. {format_suggestion(topic, self.topics)}")

    def mask_secrets(self, message: str) -> str:
        """Mask `secrets` in `message`. A library's error message may quote its configuration."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            message = message.replace(secret, "[secret]")
        return message


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers take precedence. `alerts` is merged key by key; every other setting is replaced."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            is_alerts_table = key == "alerts" and isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = {**merged[key], **value} if is_alerts_table else value
    return merged


def _find_misplaced_settings(
    top_level: Mapping[str, Any], defaults: object, topic_tables: Mapping[str, Mapping[str, Any]]
) -> Iterator[str]:
    """Yield an error for each setting in the wrong table. In TOML a key belongs to the last [table] above it."""
    topic_fields, app_fields = TopicSettings.__dataclass_fields__, Config.__dataclass_fields__
    for key in top_level:
        if key in topic_fields:
            yield f"{key} is a per-topic setting. Put it under [defaults] or [topics.NAME]."
        if key in ("topic", "default"):
            yield f"{key} is not a setting. Did you mean '{key}s'?"
    qualified_tables = {f"topics.{name}": values for name, values in topic_tables.items()}
    for table_path, values in {**top_level, "defaults": defaults, **qualified_tables}.items():
        for key, value in values.items() if isinstance(values, Mapping) else ():
            if key in app_fields and not isinstance(value, Mapping):
                yield f"{key} is under [{table_path}]. Move it to the top of the file, above the first [table]."
    for name, topic_table in topic_tables.items():
        for key, value in topic_table.items() if "handler" not in topic_table else ():
            if isinstance(value, Mapping) and not (
                key in topic_fields or get_close_matches(key, _TABLE_SETTINGS, cutoff=0.85)
            ):
                yield f'A topic name with a dot needs quotes: write [topics."{name}.{key}"].'


def parse_config(document: Mapping[str, Any], declared: Mapping[str, Mapping[str, Any]] | None = None) -> Config:
    """`declared` has the decorators' settings. Precedence, highest first: [topics.NAME], `declared`, [defaults]."""
    top_level = dict(document)
    defaults, topic_tables = top_level.pop("defaults", {}), top_level.pop("topics", {})
    if not isinstance(topic_tables, Mapping) or not all(
        isinstance(topic_table, Mapping) for topic_table in topic_tables.values()
    ):
        raise UserError("topics needs one table per topic, such as [topics.orders].")
    raise_if_errors(errors := list(_find_misplaced_settings(top_level, defaults, topic_tables)))
    config, default_settings, topics = Config(), TopicSettings(), {}
    with collect_errors(errors):
        config = parse_settings(Config, top_level)
    if "app" not in top_level:
        errors.append('app is missing. Name the application at the top of the file: app = "billing"')
    with collect_errors(defaults_errors := list[str]()):
        default_settings = parse_settings(TopicSettings, defaults, "defaults")
    errors += defaults_errors
    declared = declared or {}
    for name in {**declared, **topic_tables}:
        try:
            if parse_topic_name(name) != name:
                raise ValueError(f"{name!r} has a space around it.")
        except ValueError as error:
            errors.append(f"topics: {error}")
        with collect_errors(errors):  # an error in [defaults] is reported once, not for each topic
            topic_table = merge_settings(
                {} if defaults_errors else defaults, declared.get(name, {}), topic_tables.get(name, {})
            )
            topics[name] = parse_settings(TopicSettings, topic_table, f"topics.{name}")
    raise_if_errors(errors)
    config = replace(config, defaults=default_settings, topics=topics)
    if config.frame_envelopes and not config.registry:
        raise UserError("frame_envelopes needs a [registry] table with its url.")
    internal_topics = [
        name for topic in topics for name in config.get_topic_names(topic).get_internal_topics(topics[topic].tiers)
    ]
    validate_topic_names([*topics, *internal_topics, config.control_topic_name, config.status_topic_name])
    return config
