import random

import pytest

from tests.support.task_components import START_MS, create_envelope
from topology.stores.retry_store import WAKE_HEADER


@pytest.fixture
def task(create_task):
    return create_task(retry=["1s", "30s"])


def get_waiting_counts(task):
    return [tier.waiting_count for tier in task.metadata.tiers.values()]


def schedule_retry(task, envelope, delay_ms=1000):
    return task.stores.retries.schedule_retry(envelope, START_MS + delay_ms, START_MS)


def test_scheduled_retry_has_a_tier_message_and_a_row_after_reopen(task):
    envelope = create_envelope(7, attempts=2, run=9)
    assert schedule_retry(task, envelope, 45_000)
    task.commit_and_reopen()

    (message,) = task.get_messages(task.topic_names.get_tier_topic(30_000))
    assert message.headers() == [(WAKE_HEADER, b"%d" % (START_MS + 30_000))]
    assert task.codec.decode(message.value()).due_at == START_MS + 45_000
    row = task.stores.retries.get_row(envelope.id)
    assert (row.run, row.attempts, row.delay_ms, row.is_replay) == (9, 2, 30_000, False)
    assert get_waiting_counts(task) == [0, 0, 1]


def test_uncommitted_retry_is_gone_after_reopen(task):
    schedule_retry(task, envelope := create_envelope(7))
    assert task.stores.retries.get_row(envelope.id)
    task.reopen()
    assert task.stores.retries.get_row(envelope.id) is None
    assert get_waiting_counts(task) == [0, 0, 0]


def test_oversize_retry_changes_nothing(task):
    envelope = create_envelope(7, value=random.Random(0).randbytes(3 << 20))
    assert not schedule_retry(task, envelope)
    task.commit()
    assert task.stores.retries.get_row(envelope.id) is None
    assert get_waiting_counts(task) == [0, 0, 0]
    assert task.get_messages(task.topic_names.get_tier_topic(1000)) == []


def test_record_is_counted_in_one_tier_until_it_is_removed(task):
    retries, envelope = task.stores.retries, create_envelope(7)
    schedule_retry(task, envelope, 31_000)

    assert retries.move_to_next_tier(envelope, retries.get_row(envelope.id), START_MS + 31_000, START_MS + 30_000)
    assert get_waiting_counts(task) == [0, 1, 0]

    retries.remove(envelope.id, retries.get_row(envelope.id))
    task.commit_and_reopen()
    assert get_waiting_counts(task) == [0, 0, 0]
    assert list(task.stores.retries.scan_rows(b"")) == []


def test_erasure_is_reported_once_and_only_for_the_erased_run(task):
    schedule_retry(task, envelope := create_envelope(7, run=9))
    task.stores.retries.erase(envelope.id)
    task.commit_and_reopen()

    retries = task.stores.retries
    assert (retries.get_row(envelope.id), get_waiting_counts(task)) == (None, [0, 0, 0])
    assert not retries.consume_erasure(create_envelope(7, run=10))
    assert retries.consume_erasure(envelope)
    assert not retries.consume_erasure(envelope)
