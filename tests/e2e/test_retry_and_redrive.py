"""Retries, dead letters and re-drive with 100,000 records on two workers, and after the loss of local state."""

import json
import random
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import pairwise

from tests.support.service import ROOT

RECORD_COUNT, PARTITION_COUNT, RECORDS_PER_SECOND = 100_000, 6, 200
RETRY_DELAYS_MS = (200, 400, 600)
# (handler script, sampling weight, expected attempt count, expected dead-letter reason)
SCENARIOS = [
    ({}, 940, 1, None),
    ({"fail": 1}, 25, 2, None),
    ({"fail": 2}, 15, 3, None),
    ({"fail": "always"}, 10, 4, "exhausted"),
    ({"fatal": True}, 10, 1, "fatal"),
]
STANDALONE_READER_SCRIPT = """
import io, json, sys
import fastavro
from confluent_kafka import Consumer, TopicPartition

bootstrap_servers, topic, schema_path, message_count = sys.argv[1:]
schema = fastavro.schema.load_schema(schema_path)
canonical_form = fastavro.schema.to_parsing_canonical_form(schema)
single_object_header = b"\\xc3\\x01" + bytes.fromhex(fastavro.schema.fingerprint(canonical_form, "CRC-64-AVRO"))
consumer = Consumer({"bootstrap.servers": bootstrap_servers, "group.id": "unused", "enable.auto.commit": False})
partitions = consumer.list_topics(topic).topics[topic].partitions
consumer.assign([TopicPartition(topic, partition, 0) for partition in partitions])
for message in consumer.consume(int(message_count), 30):
    assert message.value().startswith(single_object_header)
    print(json.dumps(fastavro.schemaless_reader(io.BytesIO(message.value()[10:]), schema), default=bytes.hex))
assert "topology" not in sys.modules
"""


def read_dead_letters_with_fastavro(service, message_count):
    arguments = [
        service.kafka["bootstrap.servers"],
        service.get_internal_topic("dlq"),
        ROOT / "schemas/envelope.avsc",
        str(message_count),
    ]
    output = subprocess.check_output(
        [sys.executable, "-c", STANDALONE_READER_SCRIPT, *arguments], cwd=service.directory
    )
    return [json.loads(line) for line in output.splitlines()]


def get_record_content(message):
    return message.key(), message.value(), [header for header in message.headers() if not header[0].startswith("dlq.")]


def test_100_000_records_are_retried_dead_lettered_and_redriven(service):
    service.create_topic(partitions=PARTITION_COUNT)
    service.write_config(retry=[f"{delay_ms}ms" for delay_ms in RETRY_DELAYS_MS])
    workers = [service.start_worker(), service.start_worker()]
    service.wait_until(
        lambda: len({task.worker for task in service.status_view.get_tasks(service.topic)}) == 2, "both workers"
    )
    sampled_scenarios = random.Random(2).choices(SCENARIOS, [scenario[1] for scenario in SCENARIOS], k=RECORD_COUNT)
    scenario_by_position = {
        (index % PARTITION_COUNT, index // PARTITION_COUNT): scenario
        for index, scenario in enumerate(sampled_scenarios)
    }
    values = ({**scenario[0], "number": index} for index, scenario in enumerate(sampled_scenarios))
    service.produce(values, partition=lambda index: index % PARTITION_COUNT, key=b"\x83", headers=[("trace", b"\xff")])
    expected_dead_letters = {
        position: (reason, attempt_count)
        for position, (_, _, attempt_count, reason) in scenario_by_position.items()
        if reason
    }
    passed_count = sum(not script for script, *_ in sampled_scenarios)
    service.wait_for_ledger(
        passed=passed_count,
        dead=len(expected_dead_letters),
        recovered=RECORD_COUNT - passed_count - len(expected_dead_letters),
        timeout=120,
    )

    # 1. Each record has the expected attempt count, and no retry runs before its delay.
    calls_by_position = defaultdict(list)
    for call in service.read_calls():
        calls_by_position[call["partition"], call["offset"]].append(call)
    for position, (_, _, attempt_count, _) in scenario_by_position.items():
        assert [call["attempt"] for call in calls_by_position[position]] == list(range(1, attempt_count + 1))
        for (call, retry), delay_ms in zip(pairwise(calls_by_position[position]), RETRY_DELAYS_MS, strict=False):
            assert retry["at"] - call["at"] >= delay_ms
    assert {record_calls[0]["pid"] for record_calls in calls_by_position.values()} == {
        worker.process.pid for worker in workers
    }
    assert len(service.read_topic(service.get_internal_topic("dlq"))) == len(expected_dead_letters)

    # 2. Any Avro library reads the dead letters.
    originals = {
        (message.partition(), message.offset()): get_record_content(message)
        for message in service.read_topic(service.topic)
    }
    dead_letters = {
        (envelope["source"]["partition"], envelope["source"]["offset"]): envelope
        for envelope in read_dead_letters_with_fastavro(service, len(expected_dead_letters))
    }
    assert {
        position: (envelope["reason"], envelope["attempts"]) for position, envelope in dead_letters.items()
    } == expected_dead_letters
    assert all(envelope["value"] == originals[position][1].hex() for position, envelope in dead_letters.items())

    # 3. A command from a plain producer replays them byte for byte, in source order, at RECORDS_PER_SECOND.
    service.mark_fixed()
    job = service.run_command("redrive", all=True, rate=RECORDS_PER_SECOND)
    assert (job.state, job.sent, job.succeeded) == ("done", len(expected_dead_letters), len(expected_dead_letters))
    replays = [
        message
        for message in service.read_topic(service.topic)
        if (message.partition(), message.offset()) not in originals
    ]
    sorted_replays = sorted(replays, key=lambda message: (message.partition(), message.offset()))
    assert [(message.partition(), get_record_content(message)) for message in sorted_replays] == [
        (position[0], originals[position]) for position in sorted(expected_dead_letters)
    ]
    timestamps_ms = sorted(message.timestamp()[1] for message in replays)
    assert (
        0.9 * RECORDS_PER_SECOND
        <= len(timestamps_ms) / (timestamps_ms[-1] - timestamps_ms[0]) * 1000
        <= 1.1 * RECORDS_PER_SECOND
    )
    assert service.wait_for_ledger(dead=0, waiting=0, recovered=RECORD_COUNT - passed_count).balanced
    assert not service.read_envelopes()


def test_worker_restores_attempts_and_dead_letters_after_losing_its_state_directory(service):
    service.create_topic(partitions=2)
    service.write_config(retry=["100ms", "4s"])
    service.produce([{"fatal": True}, {"fail": 2}, {"fail": "always"}] * 10, partition=lambda index: index % 2)
    first_worker = service.start_worker("same")
    service.wait_until(
        lambda: sum(task.tiers.get("4s", 0) for task in service.status_view.get_tasks(service.topic)) == 20,
        "20 records in the 4s tier",
    )
    first_worker.stop()
    envelopes_before = service.read_envelopes()
    assert len(envelopes_before) == 10
    shutil.rmtree(first_worker.datadir)

    second_worker = service.start_worker("same")
    service.wait_for_ledger(failed=30, recovered=10, dead=20)
    assert Counter((call["attempt"], call["pid"]) for call in service.read_calls()) == {
        (1, first_worker.process.pid): 30,
        (2, first_worker.process.pid): 20,
        (3, second_worker.process.pid): 20,
    }
    envelopes_after = service.read_envelopes()
    assert {record_id: envelopes_after.pop(record_id) for record_id in envelopes_before} == envelopes_before
    assert {tuple(attempt.attempt for attempt in envelope.history) for envelope in envelopes_after.values()} == {
        (1, 2, 3)
    }
    service.mark_fixed()
    assert service.run_command("redrive", all=True).succeeded == 20
