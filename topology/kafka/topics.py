"""Plans, creates and validates the internal topics of an app."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass

from confluent_kafka import KafkaError, KafkaException

from topology.config.app_config import Config
from topology.errors import UserError
from topology.formats.commands import MAX_COMMAND_BYTES
from topology.kafka.admin import DEFAULT_MAX_MESSAGE_BYTES, ClusterAdmin, TopicInfo
from topology.utils.durations import DAY_MS, HOUR_MS
from topology.utils.text import format_count

log = logging.getLogger("topology.kafka")

MAX_ENVELOPE_OVERHEAD_BYTES = 32 << 10  # the most that an envelope adds to a record
_CREATION_TIMEOUT_SECONDS = 120.0  # brokers list a new topic only after creating all its partitions


@dataclass(frozen=True)
class TopicPlan:
    name: str
    role: str  # tier, dlq, archive, state, control or status
    source: str | None
    partitions: int
    replication: int
    settings: dict[str, str]


def plan_topics(config: Config, sources: dict[str, TopicInfo]) -> list[TopicPlan]:
    """Plan the control and status topics, and each source's internal topics from its partitions and settings."""
    # Segments roll daily and are compacted within a week, which bounds how long an erased payload is retained.
    compact = {"cleanup.policy": "compact", "segment.ms": DAY_MS, "max.compaction.lag.ms": 7 * DAY_MS}
    plans = []

    def add_plan(name: str, role: str, source_info: TopicInfo | None, settings: dict[str, object]) -> None:
        templates = [source_info] if source_info else list(sources.values())
        template = max(templates, key=lambda template: template.replication_factor, default=None)
        max_message_bytes = (
            max(2 * source_info.max_message_bytes, source_info.max_message_bytes + MAX_ENVELOPE_OVERHEAD_BYTES)
            if source_info
            else MAX_COMMAND_BYTES + DEFAULT_MAX_MESSAGE_BYTES * 2
        )
        settings = {"max.message.bytes": min(max_message_bytes, 2**31 - 1), **settings}
        if template and "min.insync.replicas" in template.settings:
            settings["min.insync.replicas"] = template.settings["min.insync.replicas"]
        replication = template.replication_factor if template else -1
        setting_strings = {key: str(value) for key, value in settings.items()}
        plans.append(
            TopicPlan(
                name,
                role,
                source_info.name if source_info else None,
                source_info.partition_count if source_info else 1,
                replication,
                setting_strings,
            )
        )

    for topic, source in sources.items():
        topic_names, settings = config.get_topic_names(topic), config.get_topic_settings(topic)
        for delay_ms in settings.tiers:
            unlimited_retention = {
                "cleanup.policy": "delete",
                "retention.ms": -1,
                "retention.bytes": -1,
                "segment.ms": DAY_MS,
            }
            add_plan(topic_names.get_tier_topic(delay_ms), "tier", source, unlimited_retention)
        add_plan(topic_names.dlq, "dlq", source, compact)
        timed_retention = {"cleanup.policy": "compact,delete", "retention.ms": settings.archive_retention or -1}
        add_plan(topic_names.archive, "archive", source, compact | timed_retention | {"retention.bytes": -1})
        add_plan(topic_names.state, "state", source, compact | {"segment.ms": HOUR_MS, "segment.bytes": 64 << 20})
    control_settings = {
        "cleanup.policy": "delete",
        "retention.ms": 7 * DAY_MS,
        "message.timestamp.type": "LogAppendTime",
    }
    add_plan(config.control_topic_name, "control", None, control_settings | {"segment.ms": DAY_MS})
    # Every command reads the status topic from its start, so it is compacted early and often.
    frequent_compaction = {"segment.ms": HOUR_MS, "segment.bytes": 8 << 20, "min.cleanable.dirty.ratio": 0.1}
    # Its documents share transactions with envelopes. If the broker converts them to gzip, the producer can use zstd.
    add_plan(
        config.status_topic_name,
        "status",
        None,
        compact | frequent_compaction | {"delete.retention.ms": HOUR_MS, "compression.type": "gzip"},
    )
    return plans


def list_topic_errors(plan: TopicPlan, existing: TopicInfo, *, will_grow: bool = False) -> list[str]:
    """Return a message for each property of the `existing` topic that could lose records."""
    name, settings, errors = plan.name, existing.settings, []
    if existing.partition_count < plan.partitions and not will_grow:
        actual_count = format_count(existing.partition_count, "partition")
        errors.append(
            f"{name} has {actual_count}, {plan.source} has {plan.partitions}. Grow it, or set create_topics = true."
        )
    if not settings:
        return errors
    if plan.role == "control" and existing.partition_count != 1:
        errors.append(
            f"{name} has {existing.partition_count} partitions, and commands need a total order. Re-create it with 1."
        )
    policy, expected_policy = settings.get("cleanup.policy", "").replace(" ", ""), plan.settings["cleanup.policy"]
    if policy != expected_policy and not (plan.role == "archive" and existing.is_compacted):
        errors.append(f"{name} has cleanup.policy={policy}, which would lose records. Set it to {expected_policy}.")
    for key in ("retention.ms", "retention.bytes") if plan.role == "tier" else ():
        if settings.get(key, "-1") != "-1":
            errors.append(f"{name} has {key}={settings[key]}, which would delete waiting records. Set it to -1.")
    return errors


def list_topic_warnings(plan: TopicPlan, existing: TopicInfo, source: TopicInfo | None) -> list[str]:
    """Return warnings about settings of the `existing` topic that lose no record but truncate it or cost CPU time."""
    if (
        source
        and existing.settings
        and existing.max_message_bytes < source.max_message_bytes + MAX_ENVELOPE_OVERHEAD_BYTES
    ):
        return [
            f"{plan.name} takes {existing.max_message_bytes:,} bytes a record, "
            f"and {source.name} takes {source.max_message_bytes:,}. "
            "The largest records would lose their trace or payload. "
            f"Set max.message.bytes={plan.settings['max.message.bytes']}."
        ]
    if plan.role == "status" and existing.settings and existing.codec == "producer":
        return [
            f"{plan.name} has compression.type=producer, so by default workers compress all their writes with gzip, "
            "which takes more CPU time than zstd. Set compression.type=gzip on that topic."
        ]
    return []


def format_missing_source(topic: str) -> str:
    return f"The source topic {topic} does not exist. Create it, or correct its name: faust-dlq creates no source."


def format_missing_offsets(topic: str, group: str) -> str:
    return f"topics.{topic}.start names the group {group}, which has no offsets in {topic}. Check the name."


def format_missing_topic(plan: TopicPlan) -> str:
    return f"{plan.name} does not exist. Create it as `dlq plan` shows, or set create_topics = true."


def ensure_topics(cluster: ClusterAdmin, topics: Iterable[str], *, log_warnings: bool = False) -> dict[str, TopicInfo]:
    """Create missing topics and partitions, and describe the sources and their internal topics. Raises UserError."""
    config, topics = cluster.clients.config, list(topics)
    sources = cluster.describe_topics(topics)
    if missing_sources := [topic for topic in topics if topic not in sources]:
        raise UserError("\n".join(map(format_missing_source, missing_sources)))
    plans = plan_topics(config, sources)
    names = [plan.name for plan in plans]
    existing = cluster.describe_topics(names)

    def list_incomplete_plans() -> list[TopicPlan]:
        return [
            plan for plan in plans if plan.name not in existing or existing[plan.name].partition_count < plan.partitions
        ]

    if config.create_topics and list_incomplete_plans():
        _create_or_grow_topics(cluster, list_incomplete_plans(), existing)
        deadline = time.monotonic() + _CREATION_TIMEOUT_SECONDS
        while list_incomplete_plans():
            if time.monotonic() > deadline:
                raise KafkaException(
                    KafkaError(
                        KafkaError._TIMED_OUT,
                        f"timed out waiting for the metadata of {list_incomplete_plans()[0].name}",
                    )
                )
            existing = cluster.describe_topics(names)
            time.sleep(0.05)
    errors = []
    for plan in plans:
        if plan.name not in existing:
            errors.append(format_missing_topic(plan))
            continue
        errors += list_topic_errors(plan, existing[plan.name])
        if plan.source or existing[plan.name].codec != "producer":
            cluster.clients.zstd_topics.add(plan.name)
        else:
            cluster.clients.zstd_topics.discard(plan.name)
        for warning in (
            list_topic_warnings(plan, existing[plan.name], sources.get(plan.source or "")) if log_warnings else ()
        ):
            log.warning("%s", warning)
    if errors:
        raise UserError("\n".join(errors))
    return sources | existing


def _create_or_grow_topics(cluster: ClusterAdmin, plans: list[TopicPlan], existing: dict[str, TopicInfo]) -> None:
    pending = {}
    for plan in plans:
        if current := existing.get(plan.name):
            action = (
                f"grow {plan.name} from {current.partition_count} to the {plan.partitions} partitions of {plan.source}"
            )
            pending[action] = cluster.add_partitions(plan.name, plan.partitions)
        else:
            pending[f"create {plan.name}"] = cluster.create_topic(
                plan.name, plan.partitions, plan.replication, plan.settings
            )
    for action, future in pending.items():
        try:
            cluster.wait_for_topic_change(future, action)
        except KafkaException as error:
            if error.args[0].code() < 0 or error.args[0].retriable():  # a client or transient error
                raise
            raise UserError(f"Kafka refuses to {action}: {cluster.clients.format_error(error)}") from None
