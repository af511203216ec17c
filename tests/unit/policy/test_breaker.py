"""When the circuit breaker opens, probes and closes."""

import pytest

from topology.policy.breaker import BreakerStateMachine

MIN_FAILED_RECORDS = 10
PROBE_INTERVAL_MS = 1000


def create_breaker(max_open_ms=10**9) -> BreakerStateMachine:
    return BreakerStateMachine(MIN_FAILED_RECORDS, PROBE_INTERVAL_MS, max_open_ms)


def fail_records(breaker: BreakerStateMachine, record_count, now=0):
    for index in range(record_count):
        breaker.record_failure(f"orders:0:{index}", now)


def test_breaker_opens_at_min_failed_records():
    breaker = create_breaker()
    fail_records(breaker, MIN_FAILED_RECORDS - 1)
    assert not breaker.is_open
    assert breaker.start_probe(PROBE_INTERVAL_MS) == 0
    breaker.record_failure("orders:1:0", 0)
    assert breaker.is_open


def test_repeated_failures_of_the_same_records_do_not_open_breaker():
    breaker = create_breaker()
    for _ in range(10):
        fail_records(breaker, MIN_FAILED_RECORDS - 1)
    assert not breaker.is_open


@pytest.mark.parametrize(("failure_count", "is_open"), [(26, False), (27, True)])
def test_breaker_opens_when_90_percent_of_the_last_30_attempts_fail(failure_count, is_open):
    breaker = create_breaker()
    breaker.record_successes(1000, 0)
    fail_records(breaker, failure_count)
    assert breaker.is_open == is_open


def test_probe_size_and_interval_double_up_to_their_limits():
    breaker, now, probes = create_breaker(), 0, []
    fail_records(breaker, MIN_FAILED_RECORDS)
    for _ in range(8):
        interval_ms, now = breaker.next_wakeup_at_ms - now, breaker.next_wakeup_at_ms
        assert breaker.start_probe(now - 1) == 0
        probes.append((interval_ms, breaker.start_probe(now)))
    assert probes == [(factor * PROBE_INTERVAL_MS, factor) for factor in (1, 2, 4, 8, 16, 32, 32, 32)]


def test_success_closes_breaker_and_failures_of_deferred_records_are_ignored():
    breaker, deferred_count = create_breaker(), 50
    fail_records(breaker, MIN_FAILED_RECORDS)
    breaker.record_successes(1, deferred_count)
    fail_records(breaker, deferred_count + MIN_FAILED_RECORDS - 1)
    assert not breaker.is_open
    breaker.record_failure("orders:1:0", 0)
    assert breaker.is_open


def test_breaker_closes_after_max_open_ms_and_reopens_only_after_a_success():
    breaker = create_breaker(max_open_ms=500)
    fail_records(breaker, MIN_FAILED_RECORDS, now=100)
    assert breaker.next_wakeup_at_ms == 600
    assert (breaker.start_probe(599), breaker.is_open) == (0, True)
    assert (breaker.start_probe(600), breaker.is_open) == (0, False)
    fail_records(breaker, 100, now=600)
    assert not breaker.is_open
    breaker.record_successes(1, 0)
    fail_records(breaker, MIN_FAILED_RECORDS, now=600)
    assert breaker.is_open
