"""Outages, pauses, consumer group migration and an existing Faust app, on real Kafka."""

import json
import time
from collections import Counter

from confluent_kafka import Consumer, TopicPartition

from tests.support.service import ROOT

OUTAGE_HANDLER_SOURCE = """
    from tests.support.scripted import SERVICE_DIRECTORY

    async def handle(record):
        if (SERVICE_DIRECTORY / "down").exists():
            raise ConnectionError("the dependency is down")
"""


def test_breaker_limits_dead_letters_to_one_percent_during_outage(service):
    service.create_topic(partitions=2)
    service.write_config(
        code=OUTAGE_HANDLER_SOURCE, retry=["200ms", "400ms", "400ms"], breaker=True, breaker_probe="50ms"
    )
    service.start_worker()
    service.produce([b"x"] * 10, partition=lambda index: index % 2)
    service.wait_for_ledger(passed=10)

    (service.directory / "down").touch()
    record_count, deadline, has_breaker_opened = 10, time.monotonic() + 5, False
    while time.monotonic() < deadline:  # steady traffic
        service.produce([b"x"] * 4, partition=lambda index: index % 2)
        record_count += 4
        has_breaker_opened |= any(task.paused == "breaker" for task in service.status_view.get_tasks(service.topic))
        time.sleep(0.02)
    (service.directory / "down").unlink()

    def get_drained_ledger():
        ledger = service.status_view.get_ledger(service.topic)
        return ledger.passed + ledger.recovered + ledger.dead == record_count and ledger

    ledger = service.wait_until(get_drained_ledger, "the backlog to drain")
    assert has_breaker_opened and ledger.dead < record_count / 100 and ledger.balanced


def test_operator_pause_persists_after_rebalance(service):
    service.create_topic(partitions=2)
    service.write_config()
    first_worker = service.start_worker()
    service.produce([{}])
    service.wait_for_ledger(passed=1)
    assert service.run_command("pause").state == "done"
    service.wait_until(lambda: all(task.paused == "operator" for task in service.status_view.get_tasks(service.topic)))
    service.produce([{}] * 10, partition=lambda index: index % 2)

    second_worker = service.start_worker()
    first_worker.stop()
    worker = f":{second_worker.process.pid}"
    service.wait_until(
        lambda: all(task.worker.endswith(worker) for task in service.status_view.get_tasks(service.topic))
    )
    assert service.run_command("redrive", all=True).state == "done"  # a round trip through both tasks
    assert len(service.read_calls()) == 1

    service.run_command("resume")
    service.wait_for_ledger(passed=11)


def test_start_from_group_waits_until_it_is_empty_and_resumes_at_its_offset(service):
    service.create_topic()
    service.produce([{}] * 100)
    old_consumer = Consumer({**service.kafka, "group.id": f"old-{service.app}", "enable.auto.commit": False})
    old_consumer.subscribe([service.topic])
    service.wait_until(lambda: old_consumer.poll(0.05) or old_consumer.assignment(), "the old group's assignment")
    old_consumer.commit(offsets=[TopicPartition(service.topic, 0, 30)], asynchronous=False)

    service.write_config(start=f"group:old-{service.app}")
    worker = service.start_worker()
    service.wait_until(lambda: "waits until the group" in worker.log, "the worker to wait")
    old_consumer.commit(offsets=[TopicPartition(service.topic, 0, 60)], asynchronous=False)
    old_consumer.close()

    service.wait_for_ledger(passed=40)
    assert [call["offset"] for call in service.read_calls()] == list(range(60, 100))


def test_start_latest_applies_to_the_first_run_only(service):
    service.create_topic()
    service.produce([{}] * 5)
    service.write_config(start="latest")
    worker = service.start_worker()
    service.wait_until(lambda: service.status_view.get_tasks(service.topic), "the task to start")
    worker.stop()
    service.produce([{}])
    service.start_worker()
    service.wait_for_ledger(passed=1)
    assert [call["offset"] for call in service.read_calls()] == [5]


def test_existing_faust_agent_and_handler_both_continue_after_rebalance(service):
    visits, totals, receipts = (
        service.create_topic(f"{service.app}-{name}", 2) for name in ("visits", "totals", "receipts")
    )
    service.create_topic(partitions=2)
    env = {
        "SHOP_APP": service.app,
        "KAFKA_BOOTSTRAP": service.kafka["bootstrap.servers"],
        "PYTHONPATH": str(ROOT / "examples" / "existing_app"),
    }
    round_count, pages = 0, (b"page0", b"page1")

    def produce_round():
        nonlocal round_count
        for partition in (0, 1):
            service.produce([b""], topic=visits, partition=partition, key=pages[partition])
            service.produce([{"order": 2 * round_count + partition, "declines": round_count % 3}], partition=partition)
        round_count += 1

    def read_counts(page):
        return [json.loads(message.value()) for message in service.read_topic(totals) if message.key() == page]

    def is_rebalanced():
        produce_round()
        owners = {task.worker for task in service.status_view.get_tasks(service.topic)}
        members = service.admin.describe_consumer_groups([service.app])[service.app].result().members
        return len(owners) == len(members) == 2

    first_worker = service.start_worker(command=["faust", "-A", "shop"], env=env)
    produce_round()
    service.wait_until(lambda: all(map(read_counts, pages)), "the app's own agent")
    service.start_worker(command=["faust", "-A", "shop"], env=env)
    service.wait_until(is_rebalanced, "both groups to rebalance", timeout=90)
    produce_round()
    assert first_worker.stop(60) == 0
    previous_lengths = {page: len(read_counts(page)) for page in pages}

    # Faust's consumer can skip in-flight events at a rebalance, so its counts may be inexact.
    service.wait_until(
        lambda: produce_round() or all(read_counts(page)[previous_lengths[page] :] for page in pages),
        "the app's agent to resume",
        90,
    )
    assert all(read_counts(page)[previous_lengths[page]] > 1 for page in pages), "the app's own table was not restored"
    service.wait_until(lambda: len(service.read_topic(receipts)) >= 2 * round_count, "every receipt")
    assert Counter(json.loads(message.value())["order"] for message in service.read_topic(receipts)) == Counter(
        range(2 * round_count)
    )


def test_malformed_records_among_many_dead_letters_are_detected(service):
    """A task does not read back its own dead letters, but must still detect records from other producers."""
    service.create_topic()
    service.write_config()
    service.start_worker()
    service.produce([{"fatal": True}] * 100)
    service.wait_for_ledger(dead=100)
    for index in range(5):
        service.produce([{"fatal": True}] * 1000)
        service.produce([b"malformed"], topic=service.get_internal_topic("dlq"), key=f"malformed {index}")
    service.wait_for_ledger(dead=5105)
    assert Counter(envelope.reason for envelope in service.read_envelopes().values()) == {
        "fatal": 5100,
        "undecodable": 5,
    }

    service.mark_fixed()
    job = service.run_command("redrive", all=True, rate=0)
    assert (job.succeeded, sum(job.left_out.values())) == (5100, 5)
    assert service.wait_for_ledger(dead=5).balanced


def test_faust_app_without_agents_retries_and_creates_no_assignor_topic(service):
    (service.directory / "billing.py").write_text(f"""
from typing import TYPE_CHECKING

import faust
from topology import Topology

if TYPE_CHECKING:
    from topology import Record

app = faust.App("{service.app}", broker="kafka://{service.kafka["bootstrap.servers"]}")
dlq = Topology(app)

@dlq.handler("{service.topic}", retry=["50ms"])
async def charge(record: Record) -> None:
    if record.attempt == 1:
        raise ConnectionError
""")
    service.create_topic()
    service.produce([b"order"])
    worker = service.start_worker(command=["faust", "-A", "billing"])
    service.wait_for_ledger(recovered=1)
    assert worker.stop() == 0
    assert not [name for name in service.admin.list_topics(timeout=10).topics if f"{service.app}-__assignor" in name]
