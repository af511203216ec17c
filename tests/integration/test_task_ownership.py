"""Task ownership across rebalances, restarts, deploys and changes to source topics."""

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewPartitions

from tests.support.service import Service
from tests.support.topic_cases import (
    configure_topics,
    create_topic_settings,
    delete_source_records,
    read_dead_letters,
    read_topic_calls,
    switch_topic,
    wait_for_alert,
)

FATAL_SCRIPT = {"fatal": True}


def get_member_ids(service):
    group_id = f"{service.app}.dlq"
    return {
        member.member_id for member in service.admin.describe_consumer_groups([group_id])[group_id].result().members
    }


def get_task_owners(service):
    return {task.worker for task in service.status_view.get_tasks(service.topic) if task.running}


def measure_retry_delays_ms(service):
    """Returns the time between the two handler calls of each record. Raises ValueError on any other call count."""
    record_ids = {call["id"] for call in read_topic_calls(service)}
    call_pairs = (read_topic_calls(service, id=record_id) for record_id in record_ids)
    return [retry["at"] - initial["at"] for initial, retry in call_pairs]


def test_retry_delay_and_pause_survive_poll_interval_and_rebalances(service):
    switch_topic(service, "paused").create_topic()
    switch_topic(service, "orders").create_topic(partitions=5)
    configure_topics(
        service,
        {"orders": create_topic_settings(retry=["10s"]), "paused": create_topic_settings()},
        {"max.poll.interval.ms": 3000},
    )
    service.produce([{"fail": 1}] * 5, partition=lambda index: index)
    first_worker = service.start_worker()
    service.wait_for_ledger(waiting=5)
    switch_topic(service, "paused").run_command("pause")
    service.wait_until(
        lambda: [task.paused for task in service.status_view.get_tasks(service.topic)] == ["operator"], "the pause"
    )
    service.produce([{}])

    initial_member_ids, second_worker = get_member_ids(switch_topic(service, "orders")), service.start_worker()
    service.wait_until(lambda: len(get_task_owners(service)) == 2, "the rebalance")
    second_worker.stop()
    service.wait_for_ledger(recovered=5)
    assert all(10_000 <= delay_ms < 13_000 for delay_ms in measure_retry_delays_ms(service))
    # A consumer that exceeded max.poll.interval.ms would have rejoined with a new member id.
    assert get_member_ids(service) == initial_member_ids

    first_worker.stop()
    service.start_worker()
    service.produce([{}])
    service.wait_for_ledger(passed=1)
    switch_topic(service, "paused").wait_until(lambda: get_task_owners(service), "the paused partition's new owner")
    assert not read_topic_calls(service)
    service.run_command("resume")
    service.wait_for_ledger(passed=1)


def test_failing_last_record_is_dead_lettered_once_after_crash_and_again_after_offset_reset(service):
    switch_topic(service, "orders").create_topic()
    configure_topics(service, {"orders": create_topic_settings()})
    service.produce([FATAL_SCRIPT])
    first_worker = service.start_worker("same-state")
    service.wait_for_ledger(dead=1)
    first_worker.kill()

    second_worker = service.start_worker("same-state")
    service.produce([{}])
    service.wait_for_ledger(passed=1)
    assert len(service.read_topic(service.get_internal_topic("dlq"))) == 1
    assert len(read_topic_calls(service, offset=0)) == 1
    second_worker.stop()

    (original,) = read_dead_letters(service)
    offset_reset = ConsumerGroupTopicPartitions(f"{service.app}.dlq", [TopicPartition(service.topic, 0, 0)])
    service.admin.alter_consumer_group_offsets([offset_reset])[offset_reset.group_id].result()
    service.start_worker("same-state")
    assert service.wait_for_ledger(passed=2, dead=1, superseded=1).balanced
    assert [(envelope.id, envelope.value) for envelope in read_dead_letters(service)] == [(original.id, original.value)]


def test_full_producer_queue_applies_backpressure_and_preserves_order(service):
    switch_topic(service, "orders").create_topic()
    output_topic = service.create_topic(f"out-{service.app}")
    configure_topics(service, {"orders": create_topic_settings()}, {"queue.buffering.max.messages": 20})
    service.produce({"send": [[output_topic, 0, str(index)]]} for index in range(2000))
    service.start_worker()
    service.wait_for_ledger(passed=2000)
    assert [int(message.key()) for message in service.read_topic(output_topic)] == list(range(2000))
    assert len(read_topic_calls(service)) == 2000


def test_rolling_deploy_drains_retired_tier_and_starts_added_topic(service):
    for case in ("added", "orders"):
        switch_topic(service, case).create_topic(partitions=2)
    configure_topics(service, {"orders": create_topic_settings(retry=["8s"])})
    service.produce([{"fail": 1}] * 2, partition=lambda index: index)
    old_worker = service.start_worker()
    service.wait_for_ledger(waiting=2)

    configure_topics(service, {"orders": create_topic_settings(retry=["100ms"]), "added": create_topic_settings()})
    service.start_worker()
    switch_topic(service, "added").produce([{}] * 2, partition=lambda index: index)
    service.wait_for_ledger(passed=2)
    old_worker.stop()
    switch_topic(service, "orders").wait_for_ledger(recovered=2)
    assert all(8000 <= delay_ms < 11_000 for delay_ms in measure_retry_delays_ms(service))
    assert [(task.retired, task.tiers.get("8s", 0)) for task in service.status_view.get_tasks(service.topic)] == [
        (["8s"], 0)
    ] * 2


def test_worker_continues_after_source_is_expanded_recreated_or_truncated(service):
    cases = ("expanded", "recreated", "truncated")
    for case in cases:
        switch_topic(service, case).create_topic()
        service.produce([FATAL_SCRIPT])
    configure_topics(service, dict.fromkeys(cases, create_topic_settings()))
    first_worker = service.start_worker()
    for case in cases:
        switch_topic(service, case).wait_for_ledger(dead=1)
    first_worker.stop()

    service.produce([{}] * 5)
    delete_source_records(service)
    service.produce([{}])
    worker = service.start_worker()
    service.wait_for_ledger(passed=1)
    assert service.status_view.get_tasks(service.topic)[0].notices["lost_range"].message in worker.log
    assert wait_for_alert(service, "lost_range").firing

    expanded_topic, recreated_topic = f"expanded-{service.app}", f"recreated-{service.app}"
    service.admin.create_partitions([NewPartitions(expanded_topic, 2)])[expanded_topic].result()
    service.admin.delete_topics([recreated_topic])[recreated_topic].result()
    service.create_topic(recreated_topic)
    with Service(service.kafka, service.directory) as upstream:  # a producer without stale topic metadata
        upstream.produce([{"fail": 9}], topic=expanded_topic, partition=1)
        upstream.produce([{"fatal": True, "new": True}], topic=recreated_topic)
        switch_topic(service, "recreated").wait_for_ledger(dead=2)
        upstream.produce([{}], topic=recreated_topic)

    switch_topic(service, "expanded").wait_for_ledger(dead=2)
    assert [(envelope.source.partition, envelope.attempts) for envelope in read_dead_letters(service)] == [
        (0, 1),
        (1, 2),
    ]
    switch_topic(service, "recreated").wait_for_ledger(dead=2, passed=1)
    assert sorted((envelope.source.offset, b"new" in envelope.value) for envelope in read_dead_letters(service)) == [
        (0, 0),
        (0, 1),
    ]
    assert service.run_command("redrive", all=True).succeeded == 2


def test_two_apps_on_one_source_keep_separate_dead_letters_and_replays(service, tmp_path_factory):
    service.create_topic()
    with Service(service.kafka, tmp_path_factory.mktemp("other")) as other_service:
        other_service.topic = service.topic
        service.produce([FATAL_SCRIPT])
        for app in (service, other_service):
            app.write_config(**create_topic_settings())
            app.start_worker()
        for app in (service, other_service):
            app.wait_for_ledger(dead=1)

        rejected_job = service.run_command("redrive", all=True)
        assert rejected_job.state == "rejected"
        assert f"{other_service.app}.dlq" in rejected_job.message
        assert service.run_command("redrive", all=True, target="source").succeeded == 1
        service.produce([{}])
        service.wait_for_ledger(passed=1, dead=0)
        other_service.wait_for_ledger(passed=1, dead=1)
        assert len(read_topic_calls(other_service)) == 2


def test_revoked_task_does_not_commit_after_store_error(service):
    code = """
        import asyncio
        from tests.support.scripted import is_fixed, log_call
        from topology.processing.outcome_processor import OutcomeProcessor
        from topology.processing.record_pipeline import RecordPipeline
        from topology.state.rocksdb import StoreError

        original_process, original_drain = OutcomeProcessor.process_successes, RecordPipeline.drain
        drain_started = asyncio.Event()
        RecordPipeline.drain = lambda self: drain_started.set() or original_drain(self)

        def fail_after_outputs(self, *arguments):
            original_process(self, *arguments)
            raise StoreError("the disk failed")

        async def handle(record):
            log_call(record)
            record.send(record.topic + "-out", record.value)
            if not is_fixed():
                await drain_started.wait()  # until the revocation has begun
                OutcomeProcessor.process_successes = fail_after_outputs
    """
    service.create_topic()
    output_topic = service.create_topic(f"{service.topic}-out")
    service.write_config(code=code)
    service.produce([b"order"])
    first_worker = service.start_worker()
    service.wait_until(service.read_calls, "the handler")
    first_worker.stop()
    assert "the disk failed" in first_worker.log

    service.mark_fixed()
    service.start_worker()
    service.wait_until(
        lambda: len(service.read_calls()) == 2 and service.status_view.get_ledger(service.topic).passed,
        "the second call",
    )
    service.produce([b"last"])
    service.wait_until(
        lambda: b"last" in [message.value() for message in service.read_topic(output_topic)], "the last output"
    )
    assert [message.value() for message in service.read_topic(output_topic)] == [b"order", b"last"]
