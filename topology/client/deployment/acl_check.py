"""Probes which operations the current principal is authorized for, with no side effects and without reading ACLs."""

import uuid
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic

from topology.client.deployment.acls import WILDCARD, Acl
from topology.kafka.admin import AUTHORIZATION_ERRORS, REQUEST_TIMEOUT_SECONDS, ClusterAdmin, get_error_code

_MAX_TRANSACTION_TIMEOUT_MS = 2**31 - 1


@dataclass
class AclCheckResult:
    missing: list[Acl] = field(default_factory=list)
    untested: list[Acl] = field(default_factory=list)  # Kafka reports authorized operations only for existing topics


def check_acls(cluster: ClusterAdmin, acls: list[Acl]) -> AclCheckResult:
    """Raises KafkaException if the brokers do not respond."""
    probe, result = _AclProbe(cluster), AclCheckResult()
    for acl in acls:
        grants = probe.probe_acl(acl)
        if False in grants:
            result.missing.append(acl)
        elif None in grants:
            result.untested.append(acl)
    return result


class _AclProbe:
    def __init__(self, cluster: ClusterAdmin) -> None:
        self._cluster, self._admin, self._config = cluster, cluster.admin, cluster.clients.config
        self._descriptions: dict[tuple[str, str], Any] = {}

    def probe_acl(self, acl: Acl) -> list[bool | None]:
        """Return whether `acl` is granted on each resource in use that it covers, or None where that is unknown."""
        if acl.resource_type == "TransactionalID":
            return [self._can_init_transactions(acl.resource_name)]
        if acl.resource_name == WILDCARD:
            return [self._cluster.can_describe_all_groups()]
        if acl.resource_type == "Group":
            return [self._probe_authorized_operations("Group", acl.resource_name, acl)]
        names = [acl.resource_name]
        if acl.pattern_type == "Prefixed":
            topic_tiers = [
                (self._config.get_topic_names(topic), settings.tiers) for topic, settings in self._config.topics.items()
            ]
            names = [
                topic_names.get_tier_topic(delay)
                for topic_names, tiers in topic_tiers
                for delay in tiers
                if f"{topic_names.retry}." in names
            ]
        return [self._probe_topic(name, acl) for name in names]

    def _probe_topic(self, name: str, acl: Acl) -> bool | None:
        if acl.operation == "DescribeConfigs":
            resource = ConfigResource(ResourceType.TOPIC, name)
            return self._is_authorized(
                self._admin.describe_configs([resource], request_timeout=REQUEST_TIMEOUT_SECONDS)[resource]
            )
        if acl.operation == "Create":  # Create on the cluster also grants it, but is not listed for the topic
            futures = self._admin.create_topics(
                [NewTopic(name, 1)], validate_only=True, request_timeout=REQUEST_TIMEOUT_SECONDS
            )
            return self._is_authorized(futures[name])
        return self._probe_authorized_operations("Topic", name, acl)

    def _probe_authorized_operations(self, resource_type: str, name: str, acl: Acl) -> bool | None:
        if (resource_type, name) not in self._descriptions:
            options: dict[str, Any] = {
                "include_authorized_operations": True,
                "request_timeout": REQUEST_TIMEOUT_SECONDS,
            }
            if resource_type == "Topic":
                future = self._admin.describe_topics(TopicCollection([name]), **options)[name]
            else:
                future = self._admin.describe_consumer_groups([name], **options)[name]
            self._descriptions[resource_type, name] = self._get_result_or_error_code(future)
        description = self._descriptions[resource_type, name]
        if (
            isinstance(description, int) and description in AUTHORIZATION_ERRORS
        ):  # every operation that is probed here implies Describe
            return False
        if isinstance(description, int) or not description.authorized_operations:
            return acl.operation == "Describe" or None
        return acl.operation.upper() in {operation.name for operation in description.authorized_operations}

    def _is_authorized(self, future: Future[Any]) -> bool:
        outcome = self._get_result_or_error_code(future)
        return not (isinstance(outcome, int) and outcome in AUTHORIZATION_ERRORS)

    def _get_result_or_error_code(self, future: Future[Any]) -> Any:
        """Return the result, or the broker's error code. A broker authorizes a request before it validates it."""
        try:
            return self._cluster.wait_for_result(future)
        except KafkaException as error:
            if get_error_code(error) < 0:  # negative codes are client-side errors
                raise
            return get_error_code(error)

    def _can_init_transactions(self, prefix: str) -> bool:
        """The random transactional id fences no worker, and the invalid timeout stops the broker from storing it."""
        producer = self._cluster.clients.create_producer(
            transactional_id=prefix + uuid.uuid4().hex, transaction_timeout_ms=_MAX_TRANSACTION_TIMEOUT_MS
        )
        try:
            producer.poll(0)
            producer.init_transactions(3 * REQUEST_TIMEOUT_SECONDS)
        except KafkaException as error:
            if get_error_code(error) in AUTHORIZATION_ERRORS:
                return False
            if get_error_code(error) != KafkaError.INVALID_TRANSACTION_TIMEOUT:
                raise
        return True
