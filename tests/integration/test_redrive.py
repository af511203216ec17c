"""Re-drives with custom partitioning, concurrent jobs, retention and worker crashes."""

import json

import pytest

from tests.support.topic_cases import (
    configure_topics,
    create_topic_settings,
    delete_source_records,
    read_dead_letters,
    read_topic_calls,
    start_shared_worker,
    switch_topic,
)
from topology.formats.envelope import parse_id
from topology.formats.status import Job

FATAL = {"fatal": True}
TOPIC_SETTINGS = {
    **dict.fromkeys(("partitioned", "twice"), create_topic_settings()),
    "order": create_topic_settings(retry=["100ms", "200ms", "300ms"]),
    "capped": create_topic_settings(max_redrives=1),
}


@pytest.fixture(scope="module")
def select_topic(bootstrap, tmp_path_factory):
    topic_creators, kafka = (
        {"partitioned": lambda service: service.create_topic(partitions=3)},
        {"session.timeout.ms": 6000},
    )
    with start_shared_worker(
        bootstrap, tmp_path_factory.mktemp("redrive"), TOPIC_SETTINGS, topic_creators, kafka
    ) as select:
        yield select


def get_replayed_offsets(service):
    return [call["offset"] for call in read_topic_calls(service, redrives=1)]


def test_replay_goes_to_its_original_partition_regardless_of_key_hash(select_topic):
    service = select_topic("partitioned")
    service.produce([FATAL] * 3, key=b"one key", partition=lambda index: index)
    service.wait_for_ledger(dead=3)
    assert service.run_command("redrive", all=True).succeeded == 3
    assert sorted(message.partition() for message in service.read_topic(service.topic)) == [0, 0, 1, 1, 2, 2]


def test_replays_are_ordered_by_source_offset_not_by_dead_at(select_topic):
    service = select_topic("order")
    service.produce({3: {"fail": 4}, 9: FATAL}.get(offset, {}) for offset in range(10))
    service.wait_for_ledger(dead=2)
    lower_offset, higher_offset = read_dead_letters(service)
    assert higher_offset.dead_at < lower_offset.dead_at
    service.run_command("redrive", all=True)
    assert get_replayed_offsets(service) == [3, 9]


def test_concurrent_jobs_replay_each_entry_once(select_topic):
    service = select_topic("twice")
    service.produce([FATAL] * 100)
    service.wait_for_ledger(dead=100)
    jobs = [
        service.wait_for_job(job) for job in [service.send_command("redrive", all=True, rate=100) for _ in range(2)]
    ]
    assert [job.state for job in jobs] == ["done", "done"]
    assert sum(job.sent for job in jobs) == 100
    assert sorted(get_replayed_offsets(service)) == list(range(100))
    service.wait_for_ledger(dead=0, recovered=100)


def test_job_without_eligible_entries_is_done_and_reports_the_reason(select_topic):
    service = select_topic("capped")
    service.produce([{"fatal": True, "runs": 9}] * 2)
    service.wait_for_ledger(dead=2)
    unmatched = service.run_command("redrive", error_type="KeyError")
    assert (unmatched.state, unmatched.sent, bool(unmatched.message)) == ("done", 0, True)

    assert service.run_command("redrive", all=True, abort_above=1).failed == 2
    capped = service.run_command("redrive", all=True)
    assert (capped.state, capped.sent, list(capped.left_out.values())) == ("done", 0, [2])
    assert [envelope.redrives for envelope in read_dead_letters(service)] == [1, 1]


def test_timestamp_without_time_zone_is_rejected(select_topic):
    job = select_topic("capped").run_command("redrive", before="2027-01-05 12:00:00")
    assert job.state == "rejected"
    assert "zone" in job.message


def test_replay_deleted_by_retention_leaves_its_dead_letter_open(service):
    switch_topic(service, "orders").create_topic()
    configure_topics(service, {"orders": create_topic_settings()})
    service.produce([FATAL])
    first_worker = service.start_worker()
    service.wait_for_ledger(dead=1)
    service.run_command("pause")
    job = service.send_command("redrive", all=True)
    service.wait_for_ledger(replaying=1)
    first_worker.stop()
    delete_source_records(service)
    service.start_worker()
    service.run_command("resume")

    assert service.wait_for_job(job).succeeded == 0
    service.wait_for_ledger(dead=1, replaying=0)
    assert service.run_command("redrive", all=True).succeeded == 1
    service.wait_for_ledger(dead=0, recovered=1)


def test_job_sent_without_workers_runs_later_and_survives_a_worker_kill(service):
    switch_topic(service, "orders").create_topic()
    configure_topics(service, {"orders": create_topic_settings()})
    service.produce([FATAL] * 300)
    first_worker = service.start_worker()
    service.wait_for_ledger(dead=300)
    first_worker.stop()

    job, second_worker = service.send_command("redrive", all=True, rate=100), service.start_worker()
    service.wait_until(
        lambda: (reply := service.status_view.get(Job, job)) and reply.sent > 50, "the job to send more than 50 replays"
    )
    second_worker.kill()
    assert len(get_replayed_offsets(service)) < 300
    service.start_worker()

    finished_job = service.wait_for_job(job)
    assert (finished_job.state, finished_job.sent, finished_job.succeeded) == ("done", 300, 300)
    replay_headers = [dict(message.headers())["dlq.replay"] for message in service.read_topic(service.topic)[300:]]
    assert [parse_id(json.loads(header)["id"])[2] for header in replay_headers] == list(range(300))
    service.wait_for_ledger(dead=0, recovered=300)
