"""`dlq import` on real Kafka."""

import base64
import json
import os
import subprocess

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from tests.support.service import Service
from tests.unit.formats.test_external_headers import build_spring_headers, build_text_headers
from topology.formats.codec import Codec
from topology.formats.encryption import Keyring

KEY = bytes(range(32))
ENCRYPTION_SETTINGS = {"encryption": {"key": "k", "keys": {"k": base64.b64encode(KEY).decode()}}}


def run_import(service, *arguments, expect=0):
    result = service.run_cli("import", service.topic, *arguments, "--json", expect=expect)
    return json.loads(result.stdout) | {"stderr": result.stderr}


def get_counts(report):
    return report["read"], report["imported"], report["offered"], report["already_there"]


def test_mixed_topic_is_counted_ingested_once_and_redriven_in_source_order(service):
    topic, external_topic = (
        service.create_topic(partitions=2),
        service.create_topic(f"old-{service.app}", max_message_bytes=5 << 20),
    )
    service.write_config(start="latest")
    service.produce([b'{"gone": 0}', b'{"kept": 1}'], key=b"shared", headers=[("a", b"1")])
    (deleted,) = service.admin.delete_records([TopicPartition(topic, 0, 1)]).values()
    deleted.result()
    dead_letters = [
        (b"{}", build_spring_headers(topic, 0, 900)),
        (b"{}", build_spring_headers(topic, 0, 30, prefix="kafka_")),
        (b"{}", build_text_headers("__connect.errors.", topic=topic, partition=1, offset=5)),
        (None, build_text_headers("__dlq.errors.", topic=topic, partition=0, offset=1)),
        (None, build_text_headers("__dlq.errors.", topic=topic, partition=0, offset=0)),
        (None, build_text_headers("__dlq.errors.", topic=topic, partition=0, offset=10**6)),
        (b"{}", build_spring_headers("payments")),
        (b"{}", build_spring_headers(topic, 2, 1)),
        (os.urandom(3 << 20), build_spring_headers(topic, 0, 2)),
        (b"{}", []),
    ]
    for value, headers in dead_letters:
        service.produce([value], topic=external_topic, headers=headers)

    dry_run_report = run_import(service, "--from", external_topic, "--dry-run", expect=1)
    assert service.get_internal_topic("dlq") not in service.admin.list_topics(timeout=10).topics
    assert (get_counts(dry_run_report), dry_run_report["other_topics"]) == ((10, 0, 4, 0), {"payments": 1})
    refused = {
        reason[:15]: [location.rpartition("@")[2] for location in refusal["examples"]]
        for reason, refusal in dry_run_report["refused"].items()
    }
    assert refused == {
        "the payload was": ["4", "5"],
        "from a partitio": ["7"],
        "too large for o": ["8"],
        "no known dead-l": ["9"],
    }
    result_without_worker = service.run_cli("import", topic, "--from", external_topic, expect=1)
    assert (
        "4 offered, 1 of other topics, 5 refused" in result_without_worker.stdout
        and "No worker is up" in result_without_worker.stderr
    )

    service.start_worker()
    service.wait_for_ledger(dead=4, failed=4)
    assert get_counts(run_import(service, "--from", external_topic, "--plain", expect=1)) == (10, 1, 0, 4)
    (shared,) = (envelope for envelope in service.read_envelopes().values() if envelope.worker == "share")
    assert (shared.key, shared.value, shared.get_header_pairs()) == (b"shared", b'{"kept": 1}', [("a", b"1")])

    assert service.run_command("redrive", all=True, rate=0).succeeded == 5
    assert [call["offset"] for call in service.read_calls() if call["partition"] == 0] == [1, 9, 30, 900]
    assert {name for message in service.read_topic(topic) for name, _ in message.headers()} == {"a", "dlq.replay"}
    # Successful replays leave no entry, so only the workers can recognize these ids.
    assert get_counts(run_import(service, "--from", external_topic, "--plain", expect=1)) == (10, 0, 0, 5)
    assert service.wait_for_ledger(dead=0, recovered=5, failed=5).balanced


def test_import_from_topic_and_export_file_is_encrypted_and_idempotent(service, tmp_path_factory):
    topic, external_topic = service.create_topic(), service.create_topic(f"old-{service.app}")
    service.write_config(top_level_settings=ENCRYPTION_SETTINGS | {"redact": {"fields": ["card"]}})
    service.start_worker()
    service.produce(
        [b"MARKER"] * 3, topic=external_topic, headers=build_text_headers("x-", why="MARKER card=4111", tries=4)
    )
    service.wait_until(lambda: service.status_view.get_tasks(topic))
    mapping = "--header", "message=x-why", "--header", "attempts=x-tries"
    assert get_counts(run_import(service, "--from", external_topic, *mapping)) == (3, 3, 0, 0)
    assert not any(
        b"MARKER" in (message.value() or b"") for message in service.read_topic(service.get_internal_topic("dlq"))
    )
    before = service.read_envelopes(codec=Codec(Keyring({"k": KEY})))
    assert {(envelope.value, envelope.attempts, envelope.error.message) for envelope in before.values()} == {
        (b"MARKER", 4, 'MARKER card="[redacted]"')
    }
    service.run_command("erase", ids=[erased := min(before)], why="asked")
    service.run_cli("export", topic, "-o", "open.avro")
    service.run_cli("export", topic, "--archived", "-o", "receipts.jsonl")
    assert get_counts(run_import(service, "--from", external_topic, *mapping)) == (3, 0, 0, 3)
    assert get_counts(run_import(service, "--file", "open.avro")) == (2, 0, 0, 2)
    assert list(run_import(service, "--file", "receipts.jsonl", expect=1)["refused"]) == [
        "the receipt of an erased entry"
    ]

    with Service(service.kafka, tmp_path_factory.mktemp("other")) as other:
        other.topic = topic
        other.write_config(top_level_settings=ENCRYPTION_SETTINGS)
        other.start_worker()
        (other.directory / "truncated.avro").write_bytes((service.directory / "open.avro").read_bytes()[:-20])
        assert "truncated" in other.run_cli("import", topic, "--file", "truncated.avro", expect=1).stderr
        other.wait_until(lambda: other.status_view.get_tasks(topic))
        assert get_counts(run_import(other, "--file", service.directory / "open.avro")) == (2, 2, 0, 0)
        after = other.read_envelopes(codec=Codec(Keyring({"k": KEY})))
        assert {
            name: (envelope.app, envelope.source, envelope.value, envelope.error) for name, envelope in after.items()
        } == {
            name: (other.app, envelope.source, envelope.value, envelope.error)
            for name, envelope in before.items()
            if name != erased
        }


def test_shared_topic_import_leaves_other_topics_and_masks_quoted_values(service):
    topic, external_topic = service.create_topic(), service.create_topic(f"old-{service.app}")
    service.write_config(start="latest", top_level_settings={"redact": {"fields": ["iban"]}})
    iban = "DE89370400440532013000"
    value, error = json.dumps({"iban": iban}).encode(), f"Key (iban)=({iban}) already exists"
    service.produce([value])
    dead_letters = [
        (value, build_text_headers("original_", topic="refunds", partition=0, offset=7)),
        (
            value,
            build_text_headers("original_", topic=topic, partition=0, offset=8) + build_text_headers("", error=error),
        ),
        (None, build_text_headers("__dlq.errors.", topic=topic, partition=0, offset=0, message=error)),
        (value, build_text_headers("dlq.", **{"original.topic": "payments"}, why=error)),
        (value, build_text_headers("dlq.", **{"original.topic": topic}, why=error, tenant="a")),
    ]
    for dead_letter_value, headers in dead_letters:
        service.produce([dead_letter_value], topic=external_topic, headers=headers)
    service.start_worker()
    service.wait_until(lambda: service.status_view.get_tasks(topic))

    report = run_import(
        service, "--from", external_topic, "--header", "topic=dlq.original.topic", "--header", "message=dlq.why"
    )
    assert (get_counts(report), report["other_topics"]) == ((5, 3, 0, 0), {"refunds": 1, "payments": 1})
    envelopes = service.read_envelopes().values()
    assert {(envelope.value, envelope.error.message) for envelope in envelopes} == {
        (value, "Key (iban)=([redacted]) already exists")
    }
    assert [pair for envelope in envelopes for pair in envelope.get_header_pairs()] == [("dlq.tenant", b"a")]


def test_follow_commits_offsets_and_stops_on_sigterm(service):
    topic, external_topic = service.create_topic(), service.create_topic(f"old-{service.app}")
    service.write_config(handler=None)
    service.start_worker()
    service.wait_until(lambda: service.status_view.get_tasks(topic))
    for source_offset, dead_count in ((0, 3), (1, 6)):
        service.produce([b"{}"] * 2, topic=external_topic, headers=build_spring_headers(topic, 0, source_offset))
        follower = service.spawn(
            "topology", "import", topic, "--from", external_topic, "--follow", "--json", stdout=subprocess.PIPE
        )
        service.wait_for_ledger(dead=dead_count - 1)
        service.produce([b"{}"], topic=external_topic, headers=build_spring_headers(topic, 0, source_offset))
        service.wait_for_ledger(dead=dead_count)
        follower.terminate()
        lines = follower.communicate(timeout=30)[0].splitlines()
        assert (follower.returncode, sum(json.loads(line)["read"] for line in lines)) == (0, 3)
    request = ConsumerGroupTopicPartitions(f"{service.app}.dlq.import.{topic}")
    (position,) = service.admin.list_consumer_group_offsets([request])[request.group_id].result().topic_partitions
    assert position.offset == 6

    # One group is the managed topic's own consumer. A second group would also receive every replay.
    for name, state in (("own", "done"), ("second", "rejected")):
        offsets = ConsumerGroupTopicPartitions(f"{name}-{service.app}", [TopicPartition(topic, 0, 0)])
        service.admin.alter_consumer_group_offsets([offsets])[offsets.group_id].result()
        assert service.run_command("redrive", all=True, limit=1).state == state
    assert service.run_command("redrive", all=True, target="source").succeeded == 5


def test_invalid_arguments_are_reported_without_traceback(service):
    topic = service.create_topic()
    service.write_config()
    for arguments, expected_text in [
        (["--from", f"none-{service.app}"], "does not exist"),
        (["--from", service.get_internal_topic("dlq")], "own"),
        (["--from", "old", "--header", "mesage=x"], "Did you mean 'message'?"),
        (["--file", "x.avro", "--follow"], "go with --from"),
    ]:
        result = service.run_cli("import", topic, *arguments, expect=None)
        assert result.returncode and expected_text in result.stderr and "Traceback" not in result.stderr
