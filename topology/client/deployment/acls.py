"""The minimal Kafka ACLs that each role needs."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from topology.client.imports.importer import get_follow_group_id
from topology.config.app_config import Config

type Role = Literal["worker", "operator", "reader"]

ROLES: tuple[Role, ...] = ("worker", "operator", "reader")
WILDCARD = "*"


class Acl(Struct, frozen=True):
    """One allow rule, in the terms of `kafka-acls.sh` and Terraform. Read, Write, Delete and Alter imply Describe."""

    resource_type: Literal["Topic", "Group", "TransactionalID"]
    resource_name: str
    pattern_type: Literal["Literal", "Prefixed"]
    operation: str
    why: str

    @property
    def resource(self) -> str:
        """The resource name, followed by `*` if it is a prefix."""
        return self.resource_name + WILDCARD * (self.pattern_type == "Prefixed")

    def __str__(self) -> str:
        return f"{self.operation} on {self.resource_type} {self.resource}"


def _build_topic_acls(name: str, operations: str, purpose: str, *, is_prefix: bool = False) -> list[Acl]:
    return [
        Acl("Topic", name, "Prefixed" if is_prefix else "Literal", operation, purpose)
        for operation in operations.split()
    ]


def _build_group_acl(name: str, operation: str, purpose: str) -> Acl:
    return Acl("Group", name, "Literal", operation, purpose)


def get_required_acls(config: Config, role: Role) -> list[Acl]:
    """No ACL in the result implies another, so each one can be reported as missing on its own."""
    if role == "worker":
        return list(_build_worker_acls(config))
    return [
        *_build_reader_acls(config),
        *(_build_topic_acls(config.control_topic_name, "Write", "to send commands") if role == "operator" else ()),
    ]


def _build_worker_acls(config: Config) -> Iterator[Acl]:
    def build_internal_topic_acls(
        name: str, operations: str, purpose: str, *, is_prefix: bool = False, is_expandable: bool = True
    ) -> Iterator[Acl]:
        yield from _build_topic_acls(name, operations, purpose, is_prefix=is_prefix)
        yield from _build_topic_acls(
            name, "DescribeConfigs", "to check its size limit and clean-up", is_prefix=is_prefix
        )
        if config.create_topics:
            yield from _build_topic_acls(
                name, "Create Alter" if is_expandable else "Create", "for create_topics = true", is_prefix=is_prefix
            )

    for topic, settings in config.topics.items():
        topic_names = config.get_topic_names(topic)
        yield from _build_topic_acls(topic, "Read", "to read it and commit its offsets")
        yield from _build_topic_acls(topic, "DescribeConfigs", "to see its size limit, and whether it is compacted")
        if settings.redrive_target != "private":
            yield from _build_topic_acls(topic, "Write", 'for re-drives, unless redrive_target = "private"')
        # Prefixed, because a tier that was removed from the settings must still be drained.
        yield from build_internal_topic_acls(f"{topic_names.retry}.", "Read Write", "for the tiers", is_prefix=True)
        yield from _build_topic_acls(f"{topic_names.retry}.", "Delete", "to trim handled records", is_prefix=True)
        yield from build_internal_topic_acls(topic_names.dlq, "Read Write", "for the dead letters")
        yield from build_internal_topic_acls(topic_names.archive, "Read Write", "for the archive")
        yield from build_internal_topic_acls(topic_names.state, "Read Write", "for the changelog")
    yield from build_internal_topic_acls(config.control_topic_name, "Read", "to take commands", is_expandable=False)
    yield from build_internal_topic_acls(
        config.status_topic_name, "Read Write", "for replies, jobs and counts", is_expandable=False
    )
    yield _build_group_acl(config.group_id, "Read", "to share the partitions")
    yield _build_group_acl(config.control_group_id, "Read", "to elect the coordinator")
    if any(settings.redrive_target is None for settings in config.topics.values()):
        yield _build_group_acl(WILDCARD, "Describe", "to see who else would get a replay, unless redrive_target is set")
    else:
        handled_topics = [topic for topic, settings in config.topics.items() if settings.handler is not None]
        for group in sorted({old_group for topic in handled_topics if (old_group := config.get_previous_group(topic))}):
            yield _build_group_acl(
                group, "Describe", 'to take over its offsets, unless start is "earliest" or "latest"'
            )
    yield Acl("TransactionalID", config.transaction_prefix, "Prefixed", "Write", "to commit")


def _build_reader_acls(config: Config) -> Iterator[Acl]:
    for topic in config.topics:
        topic_names = config.get_topic_names(topic)
        yield from _build_topic_acls(topic, "Describe", "to show its lag")
        yield from _build_topic_acls(f"{topic_names.retry}.", "Read", "to show a waiting record", is_prefix=True)
        yield from _build_topic_acls(topic_names.dlq, "Read", "to list and show dead letters")
        yield from _build_topic_acls(topic_names.archive, "Read", "to list and show the archive")
    yield from _build_topic_acls(config.status_topic_name, "Read", "for replies, jobs and counts")
    yield _build_group_acl(config.group_id, "Describe", "to see which workers are up")


def get_optional_acls(config: Config, role: Role) -> list[Acl]:
    """Return the ACLs of optional features. A name in angle brackets is a placeholder that `config` does not give."""
    if role == "worker":
        private_topics = [topic for topic, settings in config.topics.items() if settings.redrive_target == "private"]
        override_acls = [
            acl
            for topic in private_topics
            for acl in _build_topic_acls(topic, "Write", 'for a re-drive to the target "source"')
        ]
        return _build_topic_acls("<output>", "Write DescribeConfigs", "for each topic of record.send") + override_acls
    purpose = "for a payload too large for its envelope" + ", import and handback" * (role == "operator")
    acls = [acl for topic in config.topics for acl in _build_topic_acls(topic, "Read", purpose)]
    if role == "operator":
        for topic in config.topics:
            acls += _build_topic_acls(config.get_topic_names(topic).dlq, "Write DescribeConfigs", "for import")
            acls.append(_build_group_acl(get_follow_group_id(config.app, topic), "Read", "for import --follow"))
        acls += [
            *_build_topic_acls("<old dead letters>", "Read", "for import"),
            _build_group_acl("<next group>", "Read", "for handback"),
        ]
    return acls
