from collections import deque
from types import SimpleNamespace

from topology.processing.key_locks import KeyLocks


def create_records(*keys):
    return [SimpleNamespace(key=key, index=index) for index, key in enumerate(keys)]


def create_queue():
    return SimpleNamespace(ready=deque())


def test_records_of_one_key_become_ready_one_at_a_time_in_order():
    locks, queue, records = KeyLocks(), create_queue(), create_records(b"a", b"a", b"a")
    locks.acquire(queue, records)
    for record, expected_waiting_count in zip(records, (2, 1, 0), strict=True):
        assert (list(queue.ready), locks.waiting_count) == ([record], expected_waiting_count)
        locks.release([queue.ready.popleft()])


def test_records_with_distinct_keys_or_no_key_are_all_ready():
    locks, queue, records = KeyLocks(), create_queue(), create_records(b"a", None, b"", None)
    locks.acquire(queue, records)
    locks.release(records)
    assert (list(queue.ready), locks.waiting_count) == (records, 0)


def test_waiting_record_becomes_ready_in_its_own_queue():
    locks, source, tier = KeyLocks(), create_queue(), create_queue()
    source_record, retry_record = create_records(b"a", b"a")
    locks.acquire(source, [source_record])
    locks.acquire(tier, [retry_record])
    assert not tier.ready

    locks.release([source.ready.popleft()])

    assert (list(source.ready), list(tier.ready)) == ([], [retry_record])


def test_released_key_can_be_locked_again():
    locks, queue, records = KeyLocks(), create_queue(), create_records(b"a", b"a")
    locks.acquire(queue, records[:1])
    locks.release(records[:1])
    locks.acquire(queue, records[1:])
    assert list(queue.ready) == records
