"""Checks that a role can operate on the cluster. It reports all problems in one run and has no side effects."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from confluent_kafka import KafkaException
from msgspec import Struct

from topology.client.deployment.acl_check import check_acls
from topology.client.deployment.acls import Acl, Role, get_required_acls
from topology.config.app_config import Config
from topology.errors import UserError
from topology.kafka.admin import ClusterAdmin, TopicInfo
from topology.kafka.clients import ClientFactory
from topology.kafka.connection import connect_to_cluster
from topology.kafka.topics import (
    format_missing_offsets,
    format_missing_source,
    format_missing_topic,
    list_topic_errors,
    list_topic_warnings,
    plan_topics,
)

type Area = Literal["configuration", "handlers", "connection", "rights", "topics"]


class CheckFinding(Struct, omit_defaults=True):
    area: Area
    message: str
    acl: Acl | None = None


class CheckReport(Struct):
    role: Role
    checked: list[Area] = []
    problems: list[CheckFinding] = []
    notes: list[CheckFinding] = []  # informational; they do not fail the check

    @contextmanager
    def collect_problems(self, area: Area, clients: ClientFactory | None = None) -> Iterator[None]:
        """Record an error raised in the block as one problem per line, and suppress it so that the check continues."""
        if area not in self.checked:
            self.checked.append(area)
        try:
            yield
        except UserError as error:
            self.problems += [CheckFinding(area, line) for line in str(error).splitlines()]
        except KafkaException as error:
            if clients is None:
                raise
            self.problems.append(CheckFinding(area, f"Kafka does not answer: {clients.format_error(error)}."))


def check_cluster(config: Config, report: CheckReport) -> None:
    cluster = None
    with report.collect_problems("connection"):
        clients = ClientFactory(config)
        if report.role == "worker":  # validates the consumer group properties, which no other client uses
            clients.create_group_consumer(config.group_id).close()
        cluster = connect_to_cluster(clients)
    if cluster is None or cluster.is_mock:  # the mock cluster has no ACLs and auto-creates topics
        return
    with report.collect_problems("rights", clients):
        acl_result = check_acls(cluster, get_required_acls(config, report.role))
        report.problems += [CheckFinding("rights", f"Missing {acl}, {acl.why}.", acl) for acl in acl_result.missing]
        if resources := dict.fromkeys(acl.resource for acl in acl_result.untested):
            message = f"Kafka lists no rights on {', '.join(resources)}. Check again once the topics exist."
            report.notes.append(CheckFinding("rights", message))
    with report.collect_problems("topics", clients):
        _check_topics(cluster, config, report)


def _describe_visible_topics(cluster: ClusterAdmin, names: Iterable[str]) -> dict[str, TopicInfo | None]:
    """Map each name to its TopicInfo, or to None if it does not exist.

    A topic without Describe permission is omitted, because the ACL check reports it.
    """
    topic_infos = {}
    for name in names:
        with suppress(UserError):
            topic_infos[name] = cluster.describe_topics([name]).get(name)
    return topic_infos


def _check_topics(cluster: ClusterAdmin, config: Config, report: CheckReport) -> None:
    def add_findings(findings: list[CheckFinding], messages: Iterable[str]) -> None:
        findings += [CheckFinding("topics", message) for message in messages]

    source_infos = _describe_visible_topics(cluster, config.topics)
    add_findings(
        report.problems, (format_missing_source(topic) for topic, source in source_infos.items() if source is None)
    )
    sources = {topic: source_infos.get(topic) or TopicInfo(topic, "", 0, 0, {}) for topic in config.topics}
    plans = plan_topics(config, sources)
    internal_topic_infos, pending_topics = _describe_visible_topics(cluster, (plan.name for plan in plans)), []
    for plan in (plan for plan in plans if plan.name in internal_topic_infos):
        topic = internal_topic_infos[plan.name]
        if config.create_topics and (topic is None or topic.partition_count < plan.partitions):
            pending_topics.append(plan.name)
        elif topic is None:
            add_findings(report.problems, [format_missing_topic(plan)])
        if topic is not None:
            add_findings(report.problems, list_topic_errors(plan, topic, will_grow=config.create_topics))
            add_findings(report.notes, list_topic_warnings(plan, topic, source_infos.get(plan.source or "")))
    if pending_topics:
        add_findings(report.notes, [f"A worker will create or grow {', '.join(pending_topics)}."])
    if report.role == "worker":
        for source in filter(None, source_infos.values()):
            with suppress(UserError):  # a missing ACL, which the ACL check has reported
                add_findings(report.problems, _check_start_offsets(cluster, config, source))


def _check_start_offsets(cluster: ClusterAdmin, config: Config, source: TopicInfo) -> list[str]:
    topic, settings, old_group = (
        source.name,
        config.get_topic_settings(source.name),
        config.get_previous_group(source.name),
    )
    if not (old_group and settings.start and settings.handler is not None):
        return []
    partition_ids = [(topic, partition) for partition in range(source.partition_count)]
    if any(
        cluster.get_committed_offsets(group_id, partition_ids, stable=False)
        for group_id in (config.group_id, old_group)
    ):
        return []
    return [format_missing_offsets(topic, old_group)]
