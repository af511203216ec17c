import random

import pytest
from msgspec.structs import replace

from tests.support.task_components import SOURCE, create_envelope, get_record_id
from topology.formats.headers import split_headers
from topology.formats.status import JobPartitionProgress, Plan
from topology.policy.job_progress import REASON_ERASED

RECORD_ID, RUN_TOKEN = get_record_id(7), 5


@pytest.fixture
def task(create_task):
    task = create_task()
    task.stores.job_checkpoints.create(JobPartitionProgress("job", 0, Plan()))
    return task


def send_replay(task, *, is_private=False, **fields):
    return task.stores.replays.send_replay(
        create_envelope(7, **fields), "job", RUN_TOKEN, cohort=0, skips_outdated=False, is_private=is_private
    )


def read_replay_header(task):
    (message,) = task.get_messages(SOURCE)
    return split_headers(message.headers())[1]


def get_replay_counts(task):
    return task.ledger.replaying, task.metadata.unconsumed_replay_count


def test_replay_in_the_source_is_recognized_once_after_reopen(task):
    assert send_replay(task, redrives=1)
    task.commit_and_reopen()
    replays, replay_header = task.stores.replays, read_replay_header(task)

    assert replays.recognize_replay(replace(replay_header, run=RUN_TOKEN + 1), b"key") is None
    partial_envelope = replays.recognize_replay(replay_header, b"key")
    assert (partial_envelope.id, partial_envelope.source.offset, partial_envelope.redrives, partial_envelope.job) == (
        RECORD_ID,
        7,
        2,
        "job",
    )
    assert replays.recognize_replay(replay_header, b"key") is None
    assert get_replay_counts(task) == (1, 1)


def test_consumed_replay_stays_in_flight_and_is_not_recognized_after_reopen(task):
    send_replay(task)
    task.commit()
    task.stores.replays.recognize_replay(read_replay_header(task), b"key")
    task.stores.replays.mark_consumed(RECORD_ID)
    task.stores.replays.mark_erased(RECORD_ID)
    task.commit_and_reopen()

    assert task.stores.replays.recognize_replay(read_replay_header(task), b"key") is None
    assert task.stores.replays.get_row(RECORD_ID).is_erased
    assert get_replay_counts(task) == (1, 0)


def test_private_replay_starts_a_new_run_in_the_first_tier(task):
    assert send_replay(task, is_private=True, attempts=4)
    task.commit_and_reopen()

    row = task.stores.retries.get_row(RECORD_ID)
    assert (row.run, row.attempts, row.delay_ms, row.is_replay) == (RUN_TOKEN, 0, 0, True)
    assert (task.get_messages(SOURCE), get_replay_counts(task)) == ([], (1, 0))


@pytest.mark.parametrize("is_private", [False, True])
def test_oversize_replay_is_not_sent(task, is_private):
    assert not send_replay(task, is_private=is_private, value=random.Random(0).randbytes(3 << 20))
    assert (task.stores.replays.get_row(RECORD_ID), get_replay_counts(task)) == (None, (0, 0))


@pytest.mark.parametrize(
    ("outcome", "expected"), [("succeeded", (1, 0, {})), ("failed", (0, 1, {})), ("erased", (0, 0, {REASON_ERASED: 1}))]
)
def test_ended_replay_is_deleted_and_counted_by_its_job(task, outcome, expected):
    send_replay(task)
    task.commit_and_reopen()
    task.stores.replays.end_replay(RECORD_ID, task.stores.replays.get_row(RECORD_ID), outcome)
    task.commit_and_reopen()

    progress = task.stores.job_checkpoints.checkpoints["job"].progress
    assert (progress.succeeded, progress.failed, progress.withdrawn) == expected
    assert (task.stores.replays.get_row(RECORD_ID), get_replay_counts(task)) == (None, (0, 0))


def test_replay_is_lost_only_when_the_source_position_has_passed_its_committed_write(task):
    replays = task.stores.replays
    send_replay(task)
    assert replays.fail_lost_replays(1) == []
    task.commit()
    assert replays.fail_lost_replays(0) == []

    assert replays.fail_lost_replays(1) == [RECORD_ID]
    assert get_replay_counts(task) == (0, 0)
