from tests.support.task_components import get_offsets, get_record_id
from topology.formats.status import Ledger
from topology.record import Send


def create_sends(batch, *topics):
    pairs = zip(batch.records, topics, strict=True)
    return {record: [Send(topic, b"%d" % record.offset, None, [])] for record, topic in pairs}


def get_dead_letters(task):
    return [task.codec.decode(message.value()) for message in task.get_messages(task.topic_names.dlq)]


def test_batch_that_raises_is_bisected_until_only_the_failing_record_uses_an_attempt(create_task):
    task = create_task(batch=8, retry=[])
    task.append_records([None] * 8)
    batch_offsets = []

    while batch := task.take_batch():
        batch_offsets.append(offsets := get_offsets(batch))
        task.complete_batch(batch, batch_error=ValueError("failed") if 5 in offsets else None)
    task.commit()

    assert batch_offsets == [list(range(8)), [0, 1, 2, 3], [4, 5, 6, 7], [4, 5], [4], [5], [6, 7]]
    assert [(envelope.source.offset, envelope.attempts) for envelope in get_dead_letters(task)] == [(5, 1)]
    assert task.ledger == Ledger(passed=7, failed=1, dead=1, died=1)
    assert task.pipeline.crash_isolation.uncommitted_count == 0


def test_bisected_batch_stays_unfinished_and_requests_a_commit(create_task):
    task = create_task(batch=2)
    task.append_records([None] * 2)

    task.complete_batch(task.take_batch(), batch_error=ValueError("failed"))

    assert task.pipeline.source.get_progress().unfinished == {0, 1}
    assert (task.ledger, task.control.commit_requests) == (Ledger(), [False])


def test_records_that_were_not_called_run_next_in_order(create_task):
    task = create_task(batch=4)
    task.append_records([None] * 6)

    task.complete_batch(task.take_batch(), called_count=1)

    assert task.ledger.passed == task.pipeline.crash_isolation.uncommitted_count == 1
    assert task.run_batch() == [1, 2, 3, 4]


def test_record_with_a_rejected_send_fails_and_none_of_its_sends_is_written(create_task):
    task = create_task(retry=[])
    task.broker.get_rejection_reason = lambda send: "no such topic" if send.topic == "missing" else None
    task.append_records([None] * 2)
    sends = create_sends(batch := task.take_batch(), "invoices", "invoices")
    sends[batch.records[0]].append(Send("missing", b"", None, []))

    task.complete_batch(batch, sends=sends)
    task.commit()

    (error,) = (envelope.error for envelope in get_dead_letters(task))
    assert (error.type, error.message) == ("topology.SendRefused", "no such topic")
    assert task.broker.outputs == [b"1"]
    assert task.ledger == Ledger(passed=1, failed=1, dead=1, died=1)


def test_rejection_from_an_aborted_transaction_fails_one_attempt(create_task):
    task = create_task(quick=["1s"])
    task.broker.rejections[get_record_id(0)] = "too large"
    task.append_records([None])

    for expected_outputs in ([], [b"0"]):
        task.complete_batch(batch := task.take_batch(), sends=create_sends(batch, "invoices"))
        task.commit()
        assert task.broker.outputs == expected_outputs
        task.clock.time_ms += 1000


def test_later_success_in_the_same_batch_makes_a_dead_letter_outdated(create_task):
    task = create_task(retry=[], detect_outdated=True)
    task.append_records([b"a", b"a", b"b", b"b"])

    task.run_batch(failed_offsets=[0, 3])

    assert task.stores.tracked_keys.is_outdated(b"a", get_record_id(0))
    assert not task.stores.tracked_keys.is_outdated(b"b", get_record_id(3))
