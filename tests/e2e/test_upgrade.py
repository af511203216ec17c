"""A worker of the previous release leaves unfinished records on real Kafka, and the current code finishes them."""

import json
from collections import Counter

import pytest

from devtools.source_tree import ROOT
from tests.support.release import extract_release

PARTITION_COUNT = 2
# Records in each partition, by the state in which the released worker leaves them.
RECORD_COUNTS = {
    "passed": 2,
    "waiting": 2,
    "held": 3,
    "dead": 2,
    "archived": 2,
    "source_replay": 2,
    "private_replay": 2,
    "paused_job": 5,
    "unread": 2,
}
DEAD_LETTER_GROUPS = ("dead", "archived", "source_replay", "private_replay", "paused_job")
# The replay with this index keeps failing, which stops the job `paused_job` partway through each partition.
FAILING_REPLAY_INDEX = 2

HANDLER_SOURCE = """
import json
import os
import time
from pathlib import Path

import topology


def handle(record):
    order = json.loads(record.value)
    call = {**order, "id": record.id, "attempt": record.attempt, "redrives": record.redrives, "at": time.time()}
    call |= {"pid": os.getpid(), "source_directory": str(Path(topology.__file__).resolve().parents[1])}
    with open(f"calls-{os.getpid()}.log", "a") as log:
        print(json.dumps(call), file=log)
    record.send(f"{record.topic}-output", record.value, key=record.key, headers=record.headers)
    if not Path("fixed").exists():
        if order["is_fatal"] and not record.redrives:
            raise topology.Fatal("the order is invalid")
        if order["is_retried"]:
            raise ConnectionError("the gateway is unavailable")
"""


@pytest.fixture(scope="session")
def release_directory(bootstrap, tmp_path_factory):
    return extract_release(tmp_path_factory.mktemp("release"))


def count_records(*groups):
    return PARTITION_COUNT * sum(RECORD_COUNTS[group] for group in groups)


def produce_orders(service, groups):
    """Returns the key, value and headers of each record. Only the held records share a key, with a waiting one."""
    records = []
    for group in groups:
        for partition in range(PARTITION_COUNT):
            for index in range(RECORD_COUNTS[group]):
                name = f"{group}-{partition}-{index}"
                order = {"name": name, "group": group, "is_fatal": group in DEAD_LETTER_GROUPS}
                order["is_retried"] = group == "waiting" or (group, index) == ("paused_job", FAILING_REPLAY_INDEX)
                key = (f"waiting-{partition}-0" if group == "held" else name).encode()
                value, headers = json.dumps(order).encode(), [("trace", name.encode())]
                service.produce([value], partition=partition, key=key, headers=headers)
                records.append((key, value, headers))
    return records


def get_record_ids(service, group):
    return sorted({call["id"] for call in service.read_calls() if call["group"] == group})


def read_store_id(worker):
    """Returns the UUID that RocksDB assigns to a database when it creates it."""
    (path,) = worker.datadir.rglob("IDENTITY")
    return path.read_text()


def get_job_counts(job):
    return {name: getattr(job, name) for name in ("state", "total", "sent", "succeeded", "failed", "left_out")}


def create_job_counts(state, total, sent, succeeded):
    return {"state": state, "total": total, "sent": sent, "succeeded": succeeded, "failed": 0, "left_out": {}}


def wait_for_job_counts(service, job_id, expected):
    service.wait_until(
        lambda: (job := service.status_view.get_reply(job_id, -1)) and get_job_counts(job) == expected,
        f"job {job_id} to show {expected}",
    )


def wait_for_paused_tasks(service, excluded_workers=()):
    """Returns the workers of the tasks, once each task is running, paused and on none of `excluded_workers`."""

    def get_workers():
        tasks = service.status_view.get_tasks(service.topic)
        workers = [task.worker for task in tasks if task.running and task.paused == "operator"]
        return len(workers) == PARTITION_COUNT and set(workers).isdisjoint(excluded_workers) and workers

    return service.wait_until(get_workers, "every task to be paused", timeout=120)


def create_unfinished_state(service):
    """Leaves every group in the state that names it, and the topic paused. Returns the records and the tasks' workers.

    The pause keeps the replays in the source and in the private tier unread until the next worker resumes the topic.
    """
    records = produce_orders(service, [group for group in RECORD_COUNTS if group != "unread"])
    service.wait_for_ledger(
        timeout=120,
        passed=count_records("passed"),
        waiting=count_records("waiting"),
        held=count_records("held"),
        dead=count_records(*DEAD_LETTER_GROUPS),
    )
    service.run_command("archive", ids=get_record_ids(service, "archived"), why="obsolete")

    ids, succeeded = get_record_ids(service, "paused_job"), PARTITION_COUNT * FAILING_REPLAY_INDEX
    service.send_command("redrive", id="paused_job", ids=ids, target="source", rate=0, max_in_flight=PARTITION_COUNT)
    service.wait_until(
        lambda: (
            len({call["id"] for call in service.read_calls() if call["redrives"] and call["attempt"] > 1})
            == PARTITION_COUNT
        ),
        "a replay of each partition to be in the retry tier",
    )
    service.run_command("pause", job="paused_job")
    counts = create_job_counts("paused", len(ids), succeeded + PARTITION_COUNT, succeeded)
    wait_for_job_counts(service, "paused_job", counts)

    service.run_command("pause")
    workers = wait_for_paused_tasks(service)
    for target in ("source", "private"):
        ids = get_record_ids(service, job_id := f"{target}_replay")
        service.send_command("redrive", id=job_id, ids=ids, target=target, rate=0)
        wait_for_job_counts(service, job_id, create_job_counts("running", len(ids), len(ids), 0))
    service.wait_for_ledger(
        replaying=count_records("source_replay", "private_replay") + PARTITION_COUNT,
        dead=count_records(*DEAD_LETTER_GROUPS) - count_records("archived") - succeeded,
        closed=count_records("archived"),
    )
    return records + produce_orders(service, ["unread"]), workers


def finish_records(service, paused_job):
    """Resumes the topic and then `paused_job`, and re-drives the open and the archived dead letters."""
    service.run_command("resume")
    for job_id in ("source_replay", "private_replay"):
        total = count_records(job_id)
        assert get_job_counts(service.wait_for_job(job_id)) == create_job_counts("done", total, total, total)
    service.wait_for_ledger(passed=count_records("passed", "held", "unread"), waiting=0, held=0, replaying=0)

    # Its replays in flight finish, and it sends no more until it is resumed.
    total, sent = paused_job.total, paused_job.sent
    wait_for_job_counts(service, "paused_job", create_job_counts("paused", total, sent, sent))
    service.run_command("resume", job="paused_job")
    assert get_job_counts(service.wait_for_job("paused_job")) == create_job_counts("done", total, total, total)

    total = count_records("archived")
    assert get_job_counts(service.run_command("restore", all=True)) == create_job_counts("done", total, total, total)
    total += count_records("dead")
    job = service.run_command("redrive", all=True, target="source", rate=0)
    assert get_job_counts(job) == create_job_counts("done", total, total, total)


@pytest.mark.parametrize("keeps_disk", [True, False], ids=["old_disk", "empty_disk"])
def test_current_worker_finishes_the_records_of_a_released_worker_exactly_once(service, release_directory, keeps_disk):
    service.create_topic(partitions=PARTITION_COUNT)
    output_topic = service.create_topic(f"{service.topic}-output")
    service.write_config(code=HANDLER_SOURCE, order="key", retry=["3s"] * 100)
    old_worker = service.start_worker("old", env={"PYTHONPATH": str(release_directory)})
    records, old_worker_names = create_unfinished_state(service)
    if keeps_disk:
        assert old_worker.stop() == 0  # A clean stop flushes RocksDB, which has no write-ahead log.
    else:
        old_worker.kill()
    old_store_id = read_store_id(old_worker)
    old_ledger, old_calls = service.status_view.get_ledger(service.topic), service.read_calls()
    paused_job = service.status_view.get_reply("paused_job", -1)
    assert {call["source_directory"] for call in old_calls} == {str(release_directory.resolve())}
    assert len(service.read_topic(service.get_internal_topic("retry.0s"))) == count_records("private_replay")
    old_names = {json.loads(message.value())["name"] for message in service.read_topic(output_topic)}
    assert len(old_names) == count_records("passed") + paused_job.succeeded

    service.mark_fixed()
    new_worker = service.start_worker("old" if keeps_disk else "new")
    wait_for_paused_tasks(service, old_worker_names)
    assert (read_store_id(new_worker) == old_store_id) == keeps_disk
    assert service.status_view.get_ledger(service.topic) == old_ledger
    assert service.read_calls() == old_calls
    finish_records(service, paused_job)
    assert new_worker.stop() == 0

    failed_count = count_records("waiting", *DEAD_LETTER_GROUPS)
    service.wait_for_ledger(
        passed=len(records) - failed_count,
        failed=failed_count,
        recovered=failed_count,
        died=count_records(*DEAD_LETTER_GROUPS),
        **dict.fromkeys(("waiting", "dead", "closed", "superseded", "replaying", "held"), 0),
    )
    assert service.read_envelopes() == service.read_envelopes("archive") == {}
    assert {group.count for group in service.status_view.get_cause_summaries(service.topic)} == {0}

    outputs = [(message.key(), message.value(), message.headers()) for message in service.read_topic(output_topic)]
    assert sorted(outputs) == sorted(records)
    for key in {key for key, _, _ in records}:
        assert [record for record in outputs if record[0] == key] == [record for record in records if record[0] == key]

    new_calls = [call for call in service.read_calls() if call["pid"] == new_worker.process.pid]
    assert {call["source_directory"] for call in new_calls} == {str(ROOT.resolve())}
    expected_names = {json.loads(value)["name"] for _, value, _ in records} - old_names
    assert Counter(call["name"] for call in new_calls) == Counter(expected_names)
    last_old_calls = {call["name"]: call for call in old_calls}
    for call in new_calls:
        old_call = last_old_calls.get(call["name"], call)
        expected_attempt = old_call["attempt"] + 1 if call["is_retried"] else 1
        assert (call["id"], call["attempt"]) == (old_call["id"], expected_attempt)
        assert call["redrives"] == (1 if call["is_fatal"] else 0)
