"""The names of the internal topics of a source topic."""

from collections.abc import Iterable
from dataclasses import dataclass

from topology.config.topic_settings import NameSettings
from topology.errors import UserError
from topology.utils.durations import format_duration

MAX_TOPIC_NAME_LENGTH = 249


@dataclass(frozen=True)
class TopicNames:
    """The names of a source topic and of its internal topics. `retry` is the prefix of the tier topics."""

    source: str
    retry: str
    dlq: str
    archive: str
    state: str

    @classmethod
    def from_settings(cls, app: str, source: str, names: NameSettings) -> TopicNames:
        prefix = names.prefix or f"{source}.{app}"
        return cls(
            source,
            names.retry or f"{prefix}.retry",
            names.dlq or f"{prefix}.dlq",
            names.archive or f"{prefix}.archive",
            names.state or f"{prefix}.state",
        )

    def get_tier_topic(self, delay_ms: int) -> str:
        return f"{self.retry}.{format_duration(delay_ms)}"

    def get_internal_topics(self, delays_ms: Iterable[int]) -> list[str]:
        return [*map(self.get_tier_topic, delays_ms), self.dlq, self.archive, self.state]


def validate_topic_names(names: Iterable[str]) -> None:
    """Raise UserError if a name is too long for Kafka, or collides with another: Kafka treats '.' and '_' as equal."""
    names_by_normalized: dict[str, str] = {}
    remedy = 'Choose another under the topic\'s names, such as names.prefix = "...".'
    for name in names:
        if len(name) > MAX_TOPIC_NAME_LENGTH:
            raise UserError(
                f"The topic name {name} has {len(name)} characters; Kafka allows {MAX_TOPIC_NAME_LENGTH}. {remedy}"
            )
        if (normalized := name.replace("_", ".")) in names_by_normalized:
            raise UserError(f"The topic names {names_by_normalized[normalized]} and {name} collide in Kafka. {remedy}")
        names_by_normalized[normalized] = name
