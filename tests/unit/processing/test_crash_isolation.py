from types import SimpleNamespace

import pytest

from tests.support.task_components import FakeTaskControl, get_offsets, get_record_id
from topology.processing.crash_isolation import ISOLATED_LIMIT, NORMAL_LIMIT, CrashIsolation, select_limit
from topology.state.rows import TaskMetadata

OTHER_PROCESS_TOKEN = -1


def start_isolation(metadata, *, is_drained=False):
    queue = SimpleNamespace(is_drained=lambda _: is_drained)
    isolation = CrashIsolation(FakeTaskControl(), metadata, [queue])
    isolation.start()
    return isolation, queue


def restart_after_crash(task, stored_limit, isolated_record_id=None):
    metadata = task.metadata
    metadata.process_token, metadata.max_uncommitted_records = OTHER_PROCESS_TOKEN, stored_limit
    metadata.isolated_record_id = isolated_record_id
    task.commit_and_reopen()


@pytest.mark.parametrize(
    ("stored_limit", "is_explained", "expected"),
    [
        (None, False, (NORMAL_LIMIT, 0)),
        (NORMAL_LIMIT, True, (NORMAL_LIMIT, 0)),
        (NORMAL_LIMIT, False, (256, NORMAL_LIMIT)),
        (256, False, (16, 256)),
        (16, False, (ISOLATED_LIMIT, 16)),
        (ISOLATED_LIMIT, True, (ISOLATED_LIMIT, 16)),
        (ISOLATED_LIMIT, False, (256, NORMAL_LIMIT)),
    ],
)
def test_limit_and_suspect_count_follow_from_the_stored_limit(stored_limit, is_explained, expected):
    assert select_limit(stored_limit, is_explained) == expected


def test_restart_within_one_process_is_not_a_crash():
    isolation, _ = start_isolation(metadata := TaskMetadata())
    isolation.set_isolated_record("id")

    isolation, _ = start_isolation(metadata)

    assert (isolation.limit, metadata.crashed_record_ids, metadata.isolated_record_id) == (NORMAL_LIMIT, [], None)


def test_start_in_another_process_after_a_clean_close_keeps_the_normal_limit():
    start_isolation(metadata := TaskMetadata())[0].record_clean_close()
    metadata.process_token = OTHER_PROCESS_TOKEN
    assert start_isolation(metadata)[0].limit == NORMAL_LIMIT


def test_no_record_may_run_until_the_limit_is_committed():
    isolation, _ = start_isolation(TaskMetadata())
    isolation.prepare_commit()
    assert isolation.uncommitted_count >= isolation.limit
    isolation.post_commit()
    assert isolation.uncommitted_count == 0


def test_limit_is_reset_only_after_the_last_suspect():
    isolation, queue = start_isolation(metadata := TaskMetadata(max_uncommitted_records=256))
    queue.suspect_count = 1
    isolation.reset_limit_if_past_suspects(0)
    assert isolation.limit == metadata.max_uncommitted_records == 16
    queue.suspect_count = 0
    isolation.reset_limit_if_past_suspects(0)
    assert isolation.limit == metadata.max_uncommitted_records == NORMAL_LIMIT


@pytest.mark.parametrize(("is_drained", "expected_ids"), [(False, ["id"]), (True, [])])
def test_crashed_record_id_is_kept_until_the_queues_are_drained(is_drained, expected_ids):
    metadata = TaskMetadata(max_uncommitted_records=ISOLATED_LIMIT, isolated_record_id="id")
    start_isolation(metadata, is_drained=is_drained)[0].forget_missing_records(0)
    assert metadata.crashed_record_ids == expected_ids


def test_task_at_its_limit_requests_an_urgent_commit_and_waits_for_it(create_task):
    task = create_task()
    task.append_records([None] * 20)
    restart_after_crash(task, 256)

    assert task.run_batch() == list(range(16))
    assert task.control.commit_requests == [True]
    assert task.take_batch() is None
    task.commit()
    assert task.run_batch() == [16, 17, 18, 19]


def test_crashed_record_fails_without_a_call_and_its_retry_runs_alone(create_task):
    task = create_task(retry=["1s"])
    task.append_records([None])
    restart_after_crash(task, ISOLATED_LIMIT, get_record_id(0))

    assert task.take_batch().records == []
    assert (task.ledger.waiting, task.metadata.crashed_record_ids) == (1, [])
    task.commit()
    assert task.take_batch() is None
    assert task.pipeline.crash_isolation.limit == NORMAL_LIMIT

    task.clock.time_ms += 1000
    batch = task.take_batch()
    assert (get_offsets(batch), batch.is_isolated) == ([0], True)
