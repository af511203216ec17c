"""`detect_outdated` on Kafka: after the loss of local state, and after the setting is enabled."""

import json

import pytest

from topology.policy.job_progress import REASON_OUTDATED


@pytest.mark.parametrize(
    ("topic_settings", "settings"),
    [({}, {"order": "key"}), ({"cleanup_policy": "compact"}, {})],
    ids=["key", "compacted"],
)
def test_detection_survives_an_empty_disk(service, topic_settings, settings):
    service.create_topic(**topic_settings)
    output_topic = service.create_topic(f"{service.topic}-out")
    service.write_config(**settings)

    def produce_update(key, iban, **script):
        service.produce([{"iban": iban, "out": output_topic, **script}], key=key)

    for key in ("before", "after", "never", "archived"):
        produce_update(key, "OLD", fatal=True)
    produce_update("before", "NEW")
    worker = service.start_worker()
    service.wait_for_ledger(dead=4, passed=1)
    service.run_command("archive", key="archived", why="test")
    worker.kill()
    service.mark_fixed()
    produce_update("after", "NEW")
    produce_update("archived", "NEW")
    service.start_worker()
    service.wait_for_ledger(passed=3)
    service.run_command("restore", all=True)
    job = service.run_command("redrive", all=True, target="private")
    assert (job.succeeded, job.left_out) == (1, {REASON_OUTDATED: 3})
    latest_iban_by_key = {
        message.key(): json.loads(message.value())["iban"] for message in service.read_topic(output_topic)
    }
    assert latest_iban_by_key == {b"before": "NEW", b"after": "NEW", b"archived": "NEW", b"never": "OLD"}


def test_dead_letters_from_before_detection_was_enabled_are_checked(service):
    service.create_topic()
    service.write_config()
    service.produce([{"fatal": True}, {}], key="a")
    service.produce([{"fatal": True}], key="b")
    worker = service.start_worker()
    service.wait_for_ledger(dead=2, passed=1)
    worker.stop()
    service.mark_fixed()
    service.write_config(order="key")
    service.start_worker()
    job = service.run_command("redrive", all=True)
    assert (job.succeeded, job.left_out) == (1, {REASON_OUTDATED: 1})
