"""The worker's guarantees under one fault at a time. `tests/chaos` combines faults."""

import os
import re
import time
from pathlib import Path

import pytest

from devtools import broker
from tests.chaos.disks import mount_small_disk
from tests.support.service import Service
from tests.support.topic_cases import (
    configure_topics,
    create_topic_settings,
    read_dead_letters,
    read_topic_calls,
    switch_topic,
)
from topology.formats.status import History
from topology.kafka.clients import now_ms


@pytest.fixture
def orders_service(service):
    switch_topic(service, "orders").create_topic()
    return service


def test_sigterm_waits_for_running_handler_and_repeats_no_call(orders_service):
    configure_topics(orders_service, {"orders": create_topic_settings()})
    orders_service.produce([{}] * 500 + [{"sleep": 2}] + [{"sleep": 0.001}] * 500)
    first_worker = orders_service.start_worker()
    orders_service.wait_until(lambda: read_topic_calls(orders_service, offset=500), "the slow call")
    assert first_worker.stop(timeout=10 + 2) == 0
    assert time.time() * 1000 >= read_topic_calls(orders_service, offset=500)[0]["at"] + 2000
    (closed_task,) = orders_service.wait_until(
        lambda: [task for task in orders_service.status_view.get_tasks(orders_service.topic) if not task.running]
    )
    assert closed_task.position > 500

    orders_service.start_worker()
    orders_service.wait_for_ledger(passed=1001, failed=0)
    assert [call["offset"] for call in read_topic_calls(orders_service)] == list(range(1001))


def test_only_crashing_records_are_dead_lettered_when_each_restart_has_empty_state(service):
    """Crash isolation takes three crashes, and then one more for each attempt of a crashing record."""
    crash_actions = {40: b"os._exit", 41: b"segfault", 44: b"oom kill"}
    switch_topic(service, "orders").create_topic()
    configure_topics(service, {"orders": create_topic_settings("run_action", retry=[])})
    service.produce(crash_actions.get(offset, b"fine") for offset in range(100))
    service.start_worker()

    def restart_worker_and_check_done():
        if not service.workers[-1].is_alive:
            service.start_worker()
        ledger = service.status_view.get_ledger(service.topic)
        return ledger.passed + ledger.dead == 100

    service.wait_until(restart_worker_and_check_done, "every record to have an outcome", timeout=150)
    assert [
        (envelope.source.offset, envelope.reason, envelope.error.type) for envelope in read_dead_letters(service)
    ] == [(offset, "crashed", "topology.Crashed") for offset in crash_actions]
    assert len(service.workers) - 1 <= 3 + len(crash_actions)


def test_record_that_also_crashes_in_retry_tier_is_dead_lettered_after_last_attempt(orders_service):
    configure_topics(orders_service, {"orders": create_topic_settings("run_action")})
    orders_service.produce([b"fine", b"os._exit", b"fine"])
    orders_service.start_worker("same-state")

    def restart_worker_and_count_dead():
        if not orders_service.workers[-1].is_alive:
            orders_service.start_worker("same-state")
        return orders_service.status_view.get_ledger(orders_service.topic).dead

    orders_service.wait_until(restart_worker_and_count_dead, "the dead letter", timeout=150)
    orders_service.wait_for_ledger(passed=2, failed=1, dead=1)
    assert [(envelope.reason, envelope.attempts) for envelope in read_dead_letters(orders_service)] == [("crashed", 2)]


def test_worker_reexecutes_when_too_many_handler_threads_are_stuck(orders_service):
    configure_topics(orders_service, {"orders": create_topic_settings("run_action_sync", retry=[], timeout="100ms")})
    orders_service.produce([b"block"] * 17 + [b"fine"])
    worker = orders_service.start_worker()
    orders_service.wait_for_ledger(dead=17, passed=1)
    assert worker.is_alive
    assert {envelope.error.type for envelope in read_dead_letters(orders_service)} == {"topology.HandlerTimeout"}
    assert len(re.findall("(?i)restart", worker.log)) == 1


def test_persistently_full_disk_stops_worker_without_record_loss(orders_service):
    configure_topics(orders_service, {"orders": create_topic_settings()})
    produced_count = 0

    def fill_disk_and_check_exit():
        nonlocal produced_count
        fill_disk(worker)
        # Large values, because RocksDB flushes only once every 16 MB.
        orders_service.produce({"fatal": True, "pad": os.urandom(20_000).hex()} for _ in range(50))
        produced_count += 50
        return not worker.is_alive

    with mount_small_disk(orders_service.directory / "small-disk-data") as fill_disk:
        worker = orders_service.start_worker("small-disk")
        orders_service.produce([{}])
        orders_service.wait_for_ledger(passed=1)
        orders_service.wait_until(fill_disk_and_check_exit, "the worker to exit")
    assert worker.process.returncode > 0
    assert "Traceback" not in worker.log
    assert str(worker.datadir) in worker.log[-1000:]

    orders_service.start_worker()
    orders_service.wait_for_ledger(dead=produced_count, failed=produced_count)
    assert len(orders_service.read_topic(orders_service.get_internal_topic("dlq"))) == produced_count


def read_rss_megabytes(worker):
    return int(Path(f"/proc/{worker.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


@pytest.mark.skipif(not broker.is_available(), reason="needs Java and Maven, to stop a dedicated broker")
def test_worker_survives_broker_outage_with_bounded_memory_and_log_output(tmp_path):
    """The outputs of the fetched records total 400 MB, so the worker must apply backpressure to the handler."""
    record_count, code = 4000, """
        import asyncio
        from tests.support.scripted import is_fixed, log_call

        async def handle(record):
            log_call(record)
            if not record.offset:
                await asyncio.sleep(0.1)  # ends the batch, so the output is committed before the outage
            while record.offset and not is_fixed():
                await asyncio.sleep(0.01)
            record.send(record.topic + "-out", bytes(100_000), key=str(record.offset))
    """  # fmt: skip
    with broker.Cluster() as cluster, Service({"bootstrap.servers": cluster.bootstrap}, tmp_path) as service:
        service.create_topic()
        output_topic = service.create_topic(f"{service.topic}-out")
        service.write_config(code=code)
        service.produce([b""] * record_count)
        worker = service.start_worker()
        service.wait_for_ledger(passed=1)
        # Killing the only broker during a commit can leave the transaction hanging: see docs/guarantees.md.
        service.wait_until(lambda: service.status_view.get(History, service.topic), "the coordinator's first commit")
        service.wait_until(
            lambda: (tasks := service.status_view.get_tasks(service.topic)) and now_ms() - tasks[0].at > 2000
        )
        rss_megabytes, log_offset = [read_rss_megabytes(worker)], len(worker.log)

        cluster.stop_node(1, kill=True)
        service.mark_fixed()
        for _ in range(24):  # longer than the session timeout and the transaction timeout
            time.sleep(0.5)
            rss_megabytes.append(read_rss_megabytes(worker))
        outage_log_lines = worker.log[log_offset:].splitlines()
        cluster.start_node(1)

        service.wait_for_ledger(passed=record_count, failed=0, timeout=120)
        assert max(rss_megabytes) - rss_megabytes[0] < 250
        assert any("Kafka" in line for line in outage_log_lines)
        assert len(outage_log_lines) <= 10, "\n".join(outage_log_lines)
        assert [int(message.key()) for message in service.read_topic(output_topic)] == list(range(record_count))
