import pytest

from tests.support.task_components import SOURCE, START_MS, get_offsets
from topology.processing.partition_group import WorkBatch
from topology.processing.record_queues import MAX_BATCH_SIZE, MIN_BATCH_SIZE

MAX_WAITING_RECORDS = 4096


def test_due_retries_and_source_get_alternate_batches(create_task):
    task = create_task(batch=1, retry=["1s"])
    task.append_records([None] * 3)
    for offset in range(3):
        task.run_batch(failed_offsets=[offset])
    task.commit()
    task.append_records([None] * 5)
    task.clock.time_ms += 1000

    batches = list(iter(task.take_batch, None))

    assert [get_offsets(batch) for batch in batches] == [[0], [3], [1], [4], [2], [5], [6], [7]]
    assert [batch.has_follow_up for batch in batches] == [True, False] * 3 + [False] * 2


def test_retry_is_not_taken_before_its_due_time(create_task):
    task = create_task(retry=["1s"])
    task.append_records([None])
    task.run_batch(failed_offsets=[0])
    task.commit()

    task.clock.time_ms += 999
    assert task.take_batch() is None
    task.clock.time_ms += 1
    assert [record.attempt for record in task.take_batch().records] == [2]


@pytest.mark.parametrize(
    ("settings", "expected_size"),
    [({}, MIN_BATCH_SIZE), ({"batch": 10}, 10), ({"concurrency": 4}, 1), ({"concurrency": 4, "batch": 70}, 70)],
)
def test_batch_size_follows_the_settings(create_task, settings, expected_size):
    task = create_task(**settings)
    task.append_records([None] * 100)
    assert get_offsets(task.take_batch()) == list(range(expected_size))


def test_adaptive_batch_size_grows_at_most_fourfold_within_its_bounds(create_task):
    batch, sizes = WorkBatch(create_task().pipeline.source, []), []
    for records_per_slice in (10**6, 10**6, 10**6, 10**6, 500, 1):
        batch.adapt_batch_size(records_per_slice)
        sizes.append(batch.queue.batch_size)
    assert sizes == [256, 1024, MAX_BATCH_SIZE, MAX_BATCH_SIZE, 500, MIN_BATCH_SIZE]


def test_paused_source_runs_only_the_offsets_that_the_previous_owner_left_unfinished(create_task):
    task = create_task(batch=1, retry=[], max_dead=1)
    task.append_records([None] * 4)
    assert get_offsets(task.take_batch()) == [0]
    assert task.run_batch(failed_offsets=[1]) == [1]
    task.commit_and_reopen()

    assert task.pipeline.pause_state.get_reason() == "max_dead"
    assert task.run_batch() == [0]
    assert task.take_batch() is None


def test_record_waits_for_the_earlier_record_of_its_key(create_task):
    task = create_task(concurrency=4)
    task.append_records([b"a", b"a", b"b"])

    first_batch, second_batch = iter(task.take_batch, None)

    assert (get_offsets(first_batch), get_offsets(second_batch)) == ([0], [2])
    task.complete_batch(second_batch)
    assert task.take_batch() is None
    task.complete_batch(first_batch)
    assert task.run_batch() == [1]


def test_timer_is_set_for_the_earliest_quick_retry_or_tier(create_task):
    task = create_task(quick=["2s"], retry=["5s"])
    task.append_records([None])
    task.run_batch(failed_offsets=[0])
    task.clock.time_ms += 2000
    task.run_batch(failed_offsets=[0])
    task.commit()
    assert task.take_batch() is None

    task.append_records([None])
    task.run_batch(failed_offsets=[1])
    assert task.take_batch() is None

    assert task.control.timer_times_ms == [START_MS + 7000, START_MS + 4000]


def test_idle_task_sets_no_timer(create_task):
    task = create_task()
    assert task.take_batch() is None
    assert task.control.timer_times_ms == []


def test_source_is_not_pulled_while_too_many_records_wait_for_their_key(create_task):
    task = create_task(concurrency=2)
    task.append_records([b"a"] * (MAX_WAITING_RECORDS + 100) + [b"b"])

    first_batch, *other_batches = iter(task.take_batch, None)

    assert get_offsets(first_batch) == [0]
    assert not any(batch.records for batch in other_batches)
    assert MAX_WAITING_RECORDS < len(task.pipeline.source.in_progress) < MAX_WAITING_RECORDS + 100
    task.complete_batch(first_batch)
    assert task.run_batch() == [1]


def test_stale_record_becomes_a_dead_letter_without_entering_a_batch(create_task):
    task = create_task(max_age="1m")
    task.broker.append((SOURCE, 0), b"value", timestamp=START_MS - 60_001)
    task.append_records([None])

    assert task.run_batch() == [1]
    assert (task.ledger.dead, task.ledger.passed) == (1, 1)
