"""On Kafka, an erase survives the loss of local state, and compaction removes its payloads from idle topics."""

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType


def test_erased_waiting_and_held_records_never_run_after_a_kill_with_an_empty_disk(service):
    service.create_topic()
    service.write_config(order="key", retry=["1h"], rules={"ConnectionError": ["6s"]})
    worker = service.start_worker()
    service.produce([{}], key="first")
    service.wait_for_ledger(passed=1)
    service.run_command("pause")
    service.produce([{"fail": 1, "name": "secret"}, {"name": "secret"}], key="K")
    service.produce([{"fail": 1}], key="other")
    service.run_command("resume")
    service.wait_for_ledger(waiting=2, held=1)
    service.run_command("pause")
    assert (
        "2 of 2 acted on" in service.run_cli("erase", service.topic, "--key", "K", "--why", "request", "--yes").stdout
    )
    receipts = service.read_envelopes("archive")
    assert [receipt.closed.action for receipt in receipts.values()] == ["erase"] * 2
    assert all("secret" not in service.run_cli("show", record_id).stdout for record_id in receipts)
    worker.kill()
    service.start_worker()
    service.run_command("resume")
    assert service.wait_for_ledger(recovered=1, waiting=0, held=0, closed=2).balanced
    assert [(call["offset"], call["attempt"]) for call in service.read_calls()] == [(0, 1), (1, 1), (3, 1), (3, 2)]


def test_erased_payload_is_compacted_away_on_idle_topics(service):
    service.create_topic()
    service.write_config(order="key", on_dead="hold")
    worker = service.start_worker()
    service.wait_until(lambda: service.status_view.get_tasks(service.topic), "the topics to be created")
    worker.stop()
    topics = [*map(service.get_internal_topic, ("dlq", "archive", "state")), service.status_topic]
    # The erase must finish within segment.ms. Otherwise its own writes roll the segment, and idleness is not tested.
    settings = {"segment.ms": "15000", "max.compaction.lag.ms": "15000"}
    config_entries = [
        ConfigEntry(*setting, incremental_operation=AlterConfigOpType.SET) for setting in settings.items()
    ]
    resources = [ConfigResource(ResourceType.TOPIC, topic, incremental_configs=config_entries) for topic in topics]
    for future in service.admin.incremental_alter_configs(resources).values():
        future.result()
    service.start_worker()
    service.produce([{"fatal": True, "name": "customer-17"}] * 3, key="customer-17")
    service.wait_for_ledger(dead=1, held=2)
    service.run_command("archive", limit=1, why="test")
    service.wait_for_ledger(dead=1, held=1)

    def find_topics_with_payload():
        return {
            topic
            for topic in topics
            if any(b"customer-17" in (message.value() or b"") for message in service.read_topic(topic))
        }

    assert service.run_command("erase", key="customer-17", why="request").succeeded == 3
    assert find_topics_with_payload() >= {service.get_internal_topic("dlq"), service.status_topic}
    service.wait_until(lambda: not find_topics_with_payload(), "compaction to remove every copy", timeout=90)
    assert service.status_view.get_ledger(service.topic).dead == 0
