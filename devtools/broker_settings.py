"""Broker properties for a local cluster."""

from pathlib import Path

ADMIN = "admin"

# Kafka's defaults wait seconds to minutes for a group to form, a member to expire or a transaction to time out.
SHORT_TIMEOUT_PROPERTIES: dict[str, object] = {
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.num.partitions": 2,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.session.timeout.ms": 6000,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 500,
    "group.consumer.assignment.interval.ms": 0,
    "group.consumer.assignor.offload.enable": "false",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
    "log.cleaner.backoff.ms": 1000,
    "log.cleaner.dedupe.buffer.size": 16 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "log.segment.delete.delay.ms": 1000,
}


def create_replication_properties(node_count: int) -> dict[str, object]:
    """A replication factor of up to 3, with min.insync.replicas that tolerates one stopped node."""
    replication_factor = min(node_count, 3)
    min_isr = max(replication_factor - 1, 1)
    return {
        "default.replication.factor": replication_factor,
        "offsets.topic.replication.factor": replication_factor,
        "transaction.state.log.replication.factor": replication_factor,
        "min.insync.replicas": min_isr,
        "transaction.state.log.min.isr": min_isr,
    }


def create_listener_properties(node_id: int, ports: dict[int, dict[str, int]], *, secure: bool) -> dict[str, object]:
    """A combined broker and controller. `ports` maps each node to the port of each of its listeners."""
    addresses = ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports[node_id].items())
    protocol = "SASL_SSL" if secure else "PLAINTEXT"
    return {
        "node.id": node_id,
        "process.roles": "broker,controller",
        "controller.quorum.voters": ",".join(
            f"{node}@127.0.0.1:{node_ports['CONTROLLER']}" for node, node_ports in ports.items()
        ),
        "controller.listener.names": "CONTROLLER",
        "inter.broker.listener.name": "INTERNAL",
        "listeners": addresses,
        "advertised.listeners": addresses,
        "listener.security.protocol.map": f"CLIENT:{protocol},INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
    }


def create_security_properties(keystore: Path) -> dict[str, object]:
    """TLS, SASL and deny-by-default ACLs for clients. Nodes talk to each other in plain text, as ANONYMOUS."""
    modules = "org.apache.kafka.common.security"
    return {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "false",
        "super.users": f"User:{ADMIN};User:ANONYMOUS",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keystore,
        "sasl.enabled.mechanisms": "SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.client.scram-sha-512.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
        # With no callback handler named, Kafka validates unsigned JWTs and takes the user from `sub`.
        "listener.name.client.oauthbearer.sasl.jaas.config": (
            f'{modules}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
        ),
    }
