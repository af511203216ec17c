"""dead_ttl and max_dead on real Kafka: neither drops a record, and each has its alert."""

from tests.support.topic_cases import wait_for_alert
from topology.formats.status import Alert

FATAL = {"fatal": True}


def wait_until_resolved(service, name):
    service.wait_until(lambda: not service.status_view.get(Alert, service.topic, name, "").firing, f"{name} to resolve")


def test_dead_ttl_alerts_then_archives_only_expired_dead_letters(service):
    service.create_topic(partitions=2)
    service.write_config(dead_ttl="8s")
    worker = service.start_worker()
    service.produce([FATAL] * 2, partition=lambda index: index)
    warning = wait_for_alert(service, "expiry_near")
    service.produce([FATAL])

    assert service.wait_for_ledger(dead=1, closed=2).balanced
    worker.stop()  # before the third dead letter expires
    archived = service.read_envelopes("archive").values()
    assert sorted((envelope.source.partition, envelope.source.offset) for envelope in archived) == [(0, 0), (1, 0)]
    for envelope in archived:
        assert envelope.value == b'{"fatal": true}'
        assert "dead_ttl" in envelope.closed.why
        assert warning.since < envelope.closed.at >= envelope.dead_at + 8000
    assert [envelope.source.offset for envelope in service.read_envelopes().values()] == [1]


def test_max_dead_pauses_every_partition_until_a_redrive_lowers_the_count(service):
    service.create_topic(partitions=2)
    service.write_config(max_dead=3)
    service.start_worker()
    service.produce([FATAL] * 3)
    wait_for_alert(service, "max_dead")
    service.wait_until(
        lambda: [task.paused for task in service.status_view.get_tasks(service.topic)] == ["max_dead"] * 2,
        "both to pause",
    )

    service.produce([{}] * 4, partition=lambda index: index % 2)
    assert service.run_command("redrive", all=True, dry_run=True).total == 3  # waits long enough to process them
    assert len(service.read_calls()) == 3

    service.mark_fixed()
    job = service.run_command("redrive", all=True)
    assert (job.state, job.succeeded, job.target) == ("done", 3, "private")
    assert service.wait_for_ledger(passed=4, recovered=3, dead=0, closed=0).balanced
    wait_until_resolved(service, "max_dead")
