"""Real Apache Kafka on loopback, for tests and benchmarks. `python -m devtools.broker` runs one broker."""

import argparse
import base64
import contextlib
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

from devtools import broker_settings, maven
from devtools.broker_settings import ADMIN
from devtools.certificates import write_certificates
from devtools.processes import ChildProcess, find_free_ports, wait_for

POM_PATH = Path(__file__).parent / "kafka" / "pom.xml"
_LISTENERS = ("CLIENT", "INTERNAL", "CONTROLLER")
_CLIENT_CONFIG = {"log_level": 0, "reconnect.backoff.max.ms": 200, "retry.backoff.max.ms": 200}


def is_available() -> bool:
    """Whether this machine can start a cluster."""
    return all(map(shutil.which, ("java", "mvn")))


class Cluster:
    """KRaft nodes, numbered from 1, with their data in a temporary directory.

    `port` is the first node's port for clients; `settings` are broker properties, which override the defaults.
    `secure` puts clients behind SASL_SSL (SCRAM-SHA-512 or unsigned OAUTHBEARER) and ACLs that deny by default.
    """

    directory: Path

    def __init__(
        self,
        node_count: int = 1,
        secure: bool = False,
        port: int | None = None,
        heap: str = "512m",
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.node_ids = list(range(1, node_count + 1))
        self.secure = secure
        self._heap = heap
        self._settings = dict(settings or {})
        unused_ports = iter(find_free_ports(node_count * len(_LISTENERS)))
        self._ports = {node: {name: next(unused_ports) for name in _LISTENERS} for node in self.node_ids}
        if port is not None:
            self._ports[1]["CLIENT"] = port
        self.bootstrap = ",".join(map(self._get_address, self.node_ids))
        self._passwords = {ADMIN: secrets.token_hex(16)}
        self._running: dict[int, ChildProcess] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Cluster:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Cluster:
        """Return once every node serves, and the group and transaction coordinators have loaded."""
        if _is_listening(port := self._ports[1]["CLIENT"]):
            raise RuntimeError(f"Port {port} is in use. Stop what listens there, or choose another port.")
        self._classpath = maven.resolve_classpath(POM_PATH)
        self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kafka-")))
        try:
            if self.secure:
                write_certificates(self.ca_file, self.directory / "broker.pem")
            cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda node: self._format_storage(node, cluster_id), self.node_ids))
            for node in self.node_ids:
                self._launch_node(node)
            for node in self.node_ids:
                self._wait_for_node(node)
            self._warm_coordinators()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        """Kill every node and delete the data."""
        for node in list(self._running):
            self.stop_node(node, kill=True)
        self._cleanup.close()

    def stop_node(self, node_id: int, kill: bool = False) -> None:
        """Shut a node down gracefully, or with SIGKILL if `kill` is true. It keeps its data and ports."""
        self._running.pop(node_id).stop(kill=kill)

    def start_node(self, node_id: int) -> None:
        """Start a stopped node. Return once it serves and is in sync, so that another may be stopped."""
        if node_id in self._running:
            raise RuntimeError(f"Node {node_id} is already running.")
        self._launch_node(node_id)
        if len(self._running) > len(self.node_ids) // 2:  # the controller quorum needs a majority
            for node in self._running:
                self._wait_for_node(node)

    def check_running(self) -> None:
        """Raise, quoting its log, if a node has exited unexpectedly."""
        for child in self._running.values():
            child.check_running()

    @property
    def ca_file(self) -> Path:
        return self.directory / "ca.pem"

    @property
    def admin_config(self) -> dict[str, Any]:
        """librdkafka properties of the superuser."""
        return self.client_config(ADMIN)

    def client_config(self, user: str) -> dict[str, Any]:
        """librdkafka properties of a user made by `add_user`."""
        if not self.secure:
            return {"bootstrap.servers": self.bootstrap}
        return {
            "bootstrap.servers": self.bootstrap,
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.ca_file),
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": user,
            "sasl.password": self._passwords[user],
        }

    def add_user(self, name: str) -> dict[str, Any]:
        """Create a SCRAM user with no ACLs. Return its `client_config` once every node accepts it."""
        password = self._passwords.setdefault(name, secrets.token_hex(16))
        scram = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        admin = AdminClient(self.admin_config)
        admin.alter_user_scram_credentials([UserScramCredentialUpsertion(name, scram, password.encode())])[
            name
        ].result()
        for node in self._running:
            self._wait_for_node(node, name)
        return self.client_config(name)

    def _get_address(self, node: int) -> str:
        return f"127.0.0.1:{self._ports[node]['CLIENT']}"

    def _get_properties_path(self, node: int) -> Path:
        return self.directory / f"node-{node}.properties"

    def _build_java_command(self, *arguments: str | Path) -> list[str | Path]:
        options = [f"-Xmx{self._heap}", "-Dlog4j2.level=WARN", "--enable-native-access=ALL-UNNAMED"]
        return ["java", *options, f"-Djava.io.tmpdir={self.directory}", "-cp", self._classpath, *arguments]

    def _format_storage(self, node: int, cluster_id: str) -> None:
        properties = {
            **broker_settings.SHORT_TIMEOUT_PROPERTIES,
            **broker_settings.create_replication_properties(len(self.node_ids)),
            **broker_settings.create_listener_properties(node, self._ports, secure=self.secure),
            **(broker_settings.create_security_properties(self.directory / "broker.pem") if self.secure else {}),
            "log.dirs": self.directory / f"node-{node}",
            **self._settings,
        }
        self._get_properties_path(node).write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        command = self._build_java_command("-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format")
        command += [f"--cluster-id={cluster_id}", "--config", self._get_properties_path(node)]
        if self.secure:
            command += ["--add-scram", f"SCRAM-SHA-512=[name={ADMIN},password={self._passwords[ADMIN]}]"]
        maven.run_build_command(command)

    def _launch_node(self, node: int) -> None:
        self._running[node] = ChildProcess(
            self._build_java_command("kafka.Kafka", self._get_properties_path(node)),
            self.directory / f"node-{node}.log",
        )

    def _wait_until(self, condition: Callable[[], bool], description: str) -> None:
        def is_satisfied() -> bool:
            self.check_running()
            try:
                return condition()
            except KafkaException:
                return False

        wait_for(is_satisfied, description)

    def _wait_for_node(self, node: int, user: str = ADMIN) -> None:
        def is_in_sync() -> bool:
            client = AdminClient(
                self.client_config(user) | _CLIENT_CONFIG | {"bootstrap.servers": self._get_address(node)}
            )
            cluster = client.list_topics(timeout=2)
            partitions = [partition for topic in cluster.topics.values() for partition in topic.partitions.values()]
            return cluster.brokers.keys() >= self._running.keys() and all(
                node in partition.isrs for partition in partitions if node in partition.replicas
            )

        self._wait_until(
            lambda: _is_listening(self._ports[node]["CLIENT"]) and is_in_sync(), f"node {node} to serve {user}"
        )

    def _warm_coordinators(self) -> None:
        """Kafka creates its internal topics on first use. These two names hash to their two partitions."""
        for name in ("warm-up-0", "warm-up-1"):
            with contextlib.closing(Consumer(self.admin_config | _CLIENT_CONFIG | {"group.id": name})) as consumer:
                self._wait_until(
                    lambda: bool(consumer.committed([TopicPartition("none", 0)], 5)), "the group coordinator"
                )
            Producer(self.admin_config | _CLIENT_CONFIG | {"transactional.id": name}).init_transactions(60)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m devtools.broker", description="Run one broker until Ctrl-C.")
    parser.add_argument("--port", type=int, default=9092)
    port = parser.parse_args().port
    if not is_available():
        sys.exit("The broker needs `java` and `mvn` on PATH. With Docker, use docker-compose.kafka.yml instead.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), Cluster(port=port) as cluster:
            print(f"Kafka is ready at {cluster.bootstrap}. Ctrl-C stops it and deletes its data.", flush=True)
            wait_for(cluster.check_running, "Ctrl-C", timeout=float("inf"), interval_seconds=1)
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
