"""CLI commands on real Kafka, before any worker has run."""

import json
import signal
import subprocess

from topology.client.session import Session
from topology.config.loader import load_config
from topology.kafka.topics import ensure_topics


def test_commands_without_a_worker_report_it_and_stay_queued(service):
    topic = service.create_topic()
    service.write_config()
    assert "No worker has run this topic yet" in service.run_cli("status", "--check", expect=1).stdout
    assert service.run_cli("list", topic).stdout == "No dead letter matches.\n"
    assert "Start one" in service.run_cli("pause", topic, expect=1).stderr
    assert f"Did you mean '{topic}'" in service.run_cli("list", topic[1:], expect=1).stderr

    with Session(load_config(service.directory / "dlq.toml")) as session:
        ensure_topics(session.cluster, [topic])
    assert "selects nothing" in service.run_cli("redrive", topic, "--yes", expect=1).stderr
    assert "$.id" in service.run_cli("redrive", topic, "--all", "--id", "a b", expect=1).stderr
    assert (
        "has no cause" in service.run_cli("classify", topic, "--fingerprint", "f", "--category", "bug", expect=1).stderr
    )
    assert service.read_topic(service.control_topic) == []

    options = ["--before", "2027-01-05 12:00", "--yes", "--timeout", "1s", "--id", "early"]
    stderr = service.run_cli("redrive", topic, *options, env={"TZ": "Europe/Berlin"}, expect=3).stderr
    assert "--before is 2027-01-05 11:00:00Z" in stderr and "early is kept, and runs when one returns" in stderr
    (sent,) = service.read_topic(service.control_topic)
    assert json.loads(sent.value())["before"] == "2027-01-05T11:00:00Z"

    process = service.spawn("topology", "pause", topic, stderr=subprocess.PIPE, text=True)
    assert "waiting for a worker" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    stderr = process.communicate()[1]
    assert process.returncode == 130 and "goes on" in stderr and "Traceback" not in stderr
