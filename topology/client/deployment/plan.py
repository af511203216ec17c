"""The resources to provision for an app: every topic with its settings, and each role's ACLs."""

from collections.abc import Iterable

from msgspec import Struct

from topology.client.deployment.acls import Acl, Role, get_optional_acls, get_required_acls
from topology.config.app_config import Config
from topology.errors import UserError
from topology.kafka.admin import ClusterAdmin, TopicInfo
from topology.kafka.topics import plan_topics


class PlannedTopic(Struct):
    name: str
    role: str
    source: str | None
    partitions: int | None  # None if it depends on a source topic that could not be described
    replication: int | None
    settings: dict[str, str]


class DeploymentPlan(Struct):
    app: str
    topics: list[PlannedTopic]
    acls: dict[str, list[Acl]]
    optional_acls: dict[str, list[Acl]]
    notes: list[str]  # unknown or assumed values


def make_plan(config: Config, cluster: ClusterAdmin | None, roles: Iterable[Role]) -> DeploymentPlan:
    """Source topics that cannot be described get defaults, since the ACLs to describe them may not exist yet."""
    sources, notes = {}, []
    for topic in config.topics:
        source = _describe_source(cluster, topic)
        if isinstance(source, str):
            notes.append(
                f"{topic} {source}. Give its internal topics its partitions, replication and min.insync.replicas, "
                "and twice its max.message.bytes, for which Kafka's default is assumed here."
            )
            source = TopicInfo(topic, "", 0, 0, {})
        elif not source.settings:
            notes.append(f"The settings of {topic} may not be read, so Kafka's default max.message.bytes is assumed.")
        sources[topic] = source
    topics = [
        PlannedTopic(
            topic_plan.name,
            topic_plan.role,
            topic_plan.source,
            topic_plan.partitions or None,
            topic_plan.replication or None,
            topic_plan.settings,
        )
        for topic_plan in plan_topics(config, sources)
    ]
    required_acls = {role: get_required_acls(config, role) for role in roles}
    return DeploymentPlan(
        config.app,
        topics,
        dict(required_acls.items()),
        {role: get_optional_acls(config, role) for role in required_acls},
        notes,
    )


def _describe_source(cluster: ClusterAdmin | None, topic: str) -> TopicInfo | str:
    """Return the topic's metadata, or a phrase that says why it is unavailable."""
    if cluster is None:
        return "was not looked at"
    try:
        return cluster.describe_topics([topic]).get(topic) or "does not exist"
    except UserError:
        return "may not be described by this user"
