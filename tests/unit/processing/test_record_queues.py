from tests.support.task_components import create_envelope, get_offsets
from topology.formats.offsets import OffsetProgress


def test_source_position_stays_at_the_first_unfinished_record(create_task):
    task = create_task(concurrency=4)
    task.append_records([None] * 5)
    batches, positions = [task.take_batch() for _ in range(4)], []

    for offset in (2, 0, 3, 1):
        task.complete_batch(batches[offset])
        positions.append(task.pipeline.source.get_progress().position)

    assert positions == [0, 1, 1, 4]


def test_reopened_source_repeats_only_the_records_without_a_committed_outcome(create_task):
    task = create_task(concurrency=4)
    task.append_records([None] * 5)
    batches = [task.take_batch() for _ in range(4)]
    task.complete_batch(batches[1])
    task.complete_batch(batches[3], failed_offsets=[3])
    task.commit()
    task.complete_batch(batches[0])

    task.reopen()

    assert task.metadata.source_progress == OffsetProgress(5, frozenset({0, 2, 4}))
    assert [get_offsets(batch) for batch in iter(task.take_batch, None)] == [[0], [2], [4]]


def test_tier_progress_has_the_offsets_of_the_tier_topic(create_task):
    task = create_task(concurrency=4, retry=["1s"])
    for offset in (70, 80, 90):
        task.stores.retries.schedule_retry(create_envelope(offset, None, attempts=1), task.clock.time_ms, 0)
    task.commit()
    tier, batches = task.pipeline.tiers[1], list(iter(task.take_batch, None))

    task.complete_batch(batches[1])

    assert get_offsets(batches[1]) == [80]
    assert tier.get_progress() == OffsetProgress(3, frozenset({0, 2}))


def test_replay_in_progress_has_its_original_offset_but_holds_back_its_new_one(create_task):
    task = create_task()
    task.stores.replays.send_replay(create_envelope(70), "job", 5, 0, False, is_private=False)
    task.commit()

    assert get_offsets(task.take_batch()) == [70]
    assert task.pipeline.source.get_progress() == OffsetProgress(1, frozenset({0}))


def test_record_that_waits_for_a_quick_retry_is_unfinished(create_task):
    task = create_task(quick=["1s"])
    task.append_records([None] * 2)
    task.run_batch(failed_offsets=[0])
    assert task.pipeline.source.get_progress() == OffsetProgress(2, frozenset({0}))

    task.clock.time_ms += 1000
    assert task.run_batch() == [0]
    assert task.pipeline.source.get_progress() == OffsetProgress(2)
    assert not task.pipeline.source.deliveries
