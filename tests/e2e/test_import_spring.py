"""Import and re-drive for a topic that has no handler and a real Spring Kafka `@RetryableTopic` consumer."""

import json
import subprocess

import pytest

from benchmarks import spring
from benchmarks.orders import create_order
from devtools import broker
from topology.formats.envelope import Source

pytestmark = pytest.mark.skipif(not broker.is_available(), reason="needs Java and Maven")

RECORD_COUNT = 120


def test_spring_dead_letters_are_imported_grouped_and_redriven_to_the_source_topic(service, bootstrap):
    topic, group = service.create_topic(partitions=2), f"spring-{service.app}"
    spring_dlq_topic, handled_log = spring.get_dead_letter_topic(topic), service.directory / "handled.jsonl"
    service.write_config(handler=None)
    service.start_worker()
    # The first 20 records are dead-lettered only after their retries, so the dead letters are not in source order.
    for index in range(RECORD_COUNT):
        value = create_order(index, is_invalid=index >= 20, failure_count=9)
        service.produce([value], partition=index % 2, key=b"%d" % index, headers=[("tenant", b"a")])
    sources = {int(message.key()): message for message in service.read_topic(topic)}
    consumer_options = {
        "log_path": service.directory / "spring.log",
        "group": group,
        "partitions": 2,
        "handled_log": handled_log,
    }

    with spring.start(bootstrap, topic, **consumer_options) as failing_consumer:
        service.wait_until(
            lambda: len(service.read_topic(spring_dlq_topic)) == RECORD_COUNT, "Spring's dead letters", 120
        )
        dead_letter_keys = [
            int(message.key()) for message in service.read_topic(spring_dlq_topic) if message.partition() == 0
        ]
        assert dead_letter_keys != sorted(dead_letter_keys)
        import_counts = json.loads(service.run_cli("import", topic, "--from", spring_dlq_topic, "--json").stdout)
        assert (import_counts["read"], import_counts["imported"]) == (RECORD_COUNT, RECORD_COUNT)
        for envelope in service.read_envelopes().values():
            source = sources[index := int(envelope.key)]
            assert envelope.source == Source(topic, source.partition(), source.offset(), source.timestamp()[1])
            assert (envelope.value, envelope.get_header_pairs()) == (source.value(), [("tenant", b"a")])
            assert f"Caused by: {envelope.error.type}: {envelope.error.message}\n" in envelope.error.trace
            assert (envelope.attempts, envelope.worker) == (3 if index < 20 else 1, f"spring:{group}")
        service.wait_for_ledger(dead=RECORD_COUNT)
        assert [
            (cause.error_type, cause.where, cause.count) for cause in service.status_view.get_cause_summaries(topic)
        ] == [
            ("faustdlq.Orders$Invalid", "faustdlq.Orders.validateOrder", 100),
            ("faustdlq.Orders$Unavailable", "faustdlq.Orders.validateOrder", 20),
        ]

        follower = service.spawn(
            "topology", "import", topic, "--from", spring_dlq_topic, "--follow", stdout=subprocess.PIPE
        )
        assert b"already there" in follower.stdout.readline()
        assert "no handler" in service.run_command("redrive", all=True, target="private").message
        job = service.run_command("redrive", all=True, rate=10)
        assert job.state == "aborted" and 0 < job.failed <= job.sent < RECORD_COUNT / 2
        service.wait_for_ledger(dead=RECORD_COUNT, closed=job.sent)
        failed_replays = [envelope for envelope in service.read_envelopes().values() if envelope.job]
        assert [(envelope.job, envelope.redrives) for envelope in failed_replays] == [(job.id, 1)] * job.sent
        assert len(service.status_view.get_cause_summaries(topic)) == 2
        failing_consumer.stop()

    with spring.start(bootstrap, topic, **consumer_options, fixed=True):
        final_job = json.loads(
            service.run_cli("redrive", topic, "--all", "--yes", "--wait", "--rate", "0", "--json").stdout
        )
        assert (final_job["state"], final_job["sent"], final_job["failed"]) == ("done", RECORD_COUNT, 0)
        service.wait_until(
            lambda: handled_log.exists() and handled_log.read_text().count("\n") >= RECORD_COUNT,
            "Spring to handle them",
        )
    calls = [json.loads(line) for line in handled_log.read_text().splitlines()]
    for partition in 0, 1:
        assert [int(call["key"]) for call in calls if call["partition"] == partition] == [
            *range(partition, RECORD_COUNT, 2)
        ]
    assert {(call["topic"], call["attempt"], *call["headers"]) for call in calls} == {
        (topic, 1, "tenant", "dlq.replay")
    }
    assert service.wait_for_ledger(dead=0, closed=RECORD_COUNT + job.sent).balanced
    assert [envelope.closed.action for envelope in service.read_envelopes("archive").values()] == ["redrive"] * (
        RECORD_COUNT + job.sent
    )
