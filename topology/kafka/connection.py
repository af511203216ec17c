"""Connects to the configured cluster, and selects the admin class for it."""

import time

from confluent_kafka import KafkaError, KafkaException

from topology.errors import UserError
from topology.kafka.admin import REQUEST_TIMEOUT_SECONDS, ClusterAdmin
from topology.kafka.clients import ClientFactory
from topology.kafka.mock_cluster import MockClusterAdmin


def connect_to_cluster(clients: ClientFactory, timeout_seconds: float = REQUEST_TIMEOUT_SECONDS) -> ClusterAdmin:
    """Raise UserError if no broker responds within `timeout_seconds`, or at once if authentication or TLS fails."""
    admin = clients.create_admin_client()
    deadline = time.monotonic() + timeout_seconds
    while True:
        admin.poll(0)
        try:
            cluster_id = admin.list_topics(clients.config.status_topic_name, timeout=1).cluster_id
        except KafkaException as error:
            admin.poll(0)
            cause = clients.last_error or error.args[0]
            if cause.code() == KafkaError._AUTHENTICATION:
                credentials = "oauth_callback" if clients.config.oauth_callback else "sasl.username and sasl.password"
                remedy = f"Check {credentials}, and sasl.mechanism."
            elif cause.code() == KafkaError._SSL:
                remedy = "Check ssl.ca.location and the other ssl settings in [kafka]."
            elif time.monotonic() >= deadline:
                protocol = clients.config.kafka.get("security.protocol", "PLAINTEXT").upper()
                remedy = f"Check bootstrap.servers, and that Kafka is running and accepts security.protocol {protocol}."
            else:
                continue
            raise UserError(
                f"Cannot reach Kafka at {clients.bootstrap}: {clients.format_error(cause)}. {remedy}"
            ) from None
        return (MockClusterAdmin if MockClusterAdmin.is_mock_cluster_id(cluster_id) else ClusterAdmin)(clients, admin)
