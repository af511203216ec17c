"""The retry policy: which failures are retried, and after which delay."""

from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import seeded
from topology.errors import Crashed, Fatal, HandlerTimeout, RetryAfter, Stale, Undecodable
from topology.policy.retry_policy import DeadLetterDecision, RetryDecision, RetryPolicy
from topology.utils.durations import DAY_MS, SECOND_MS

delays = st.lists(st.integers(0, DAY_MS), max_size=6).map(tuple)


policies = st.builds(RetryPolicy, delays, delays, fatal_types=st.just((KeyError,)))


timestamps = st.integers(0, 2**42)


attempts = st.integers(1, 15)


def simulate_failures(policy, error, now):
    """Return (delay, is_quick) of each retry, and the dead-letter reason, of a record that always raises `error`."""
    waits = []
    while isinstance(decision := policy.decide_outcome(len(waits) + 1, error, now), RetryDecision):
        waits.append((decision.due_at_ms - now, decision.is_quick))
        now = decision.due_at_ms
        assert len(waits) < 100
    return waits, decision.reason


@seeded
@given(policies, st.sampled_from([OSError(), HandlerTimeout(SECOND_MS)]), timestamps)
def test_failing_record_waits_each_delay_once_then_is_exhausted(policy, error, now):
    waits = [(delay, True) for delay in policy.quick_delays_ms] + [(delay, False) for delay in policy.retry_delays_ms]
    assert simulate_failures(policy, error, now) == (waits, "exhausted")


@seeded
@given(policies, timestamps)
def test_retry_after_a_crash_never_waits_in_memory(policy, now):
    assert simulate_failures(policy, Crashed(), now) == (
        [(delay, False) for delay in policy.quick_delays_ms + policy.retry_delays_ms],
        "crashed",
    )


@seeded
@given(policies, st.integers(0, 10 * DAY_MS), timestamps)
def test_retry_after_sets_the_delay_but_adds_no_attempt(policy, requested_ms, now):
    waits = [(min(requested_ms, DAY_MS), False)] * len(policy.quick_delays_ms + policy.retry_delays_ms)
    assert simulate_failures(policy, RetryAfter(timedelta(milliseconds=requested_ms)), now) == (waits, "exhausted")


@seeded
@given(delays, delays, delays, timestamps)
def test_first_matching_rule_sets_the_schedule(default_delays, subclass_delays, base_class_delays, now):
    policy = RetryPolicy(default_delays, rules=((ConnectionError, subclass_delays), (OSError, base_class_delays)))
    for error, schedule in (
        (BrokenPipeError(), subclass_delays),
        (PermissionError(), base_class_delays),
        (ValueError(), default_delays),
    ):
        assert simulate_failures(policy, error, now) == ([(delay, False) for delay in schedule], "exhausted")


@seeded
@given(policies, attempts, st.sampled_from([Fatal, KeyError]), st.lists(st.booleans(), max_size=8))
def test_fatal_error_is_fatal_through_causes_and_exception_groups(policy, attempt, error_type, wrappers):
    error = error_type()
    for is_group in wrappers:
        inner, error = error, ExceptionGroup("several", [OSError(), error]) if is_group else RuntimeError()
        error.__cause__ = None if is_group else inner
    assert policy.decide_outcome(attempt, error, 0) == DeadLetterDecision("fatal")


def test_fatal_error_in_implicit_context_is_retried():
    error = OSError()
    error.__context__ = Fatal()
    assert RetryPolicy((5,)).decide_outcome(1, error, 0) == RetryDecision(5)


@seeded
@given(policies, attempts)
def test_undecodable_and_stale_records_are_not_retried(policy, attempt):
    assert policy.decide_outcome(attempt, Undecodable(), 0) == DeadLetterDecision("undecodable")
    assert policy.decide_outcome(attempt, Stale(), 0) == DeadLetterDecision("stale")


@seeded
@given(st.integers(1, DAY_MS), st.integers(-DAY_MS, 2 * DAY_MS))
def test_record_past_max_age_is_stale_unless_replayed_or_without_timestamp(max_age, age):
    policy, now = RetryPolicy((), max_age_ms=max_age), 1000 * DAY_MS
    assert policy.is_stale(now - age, 0, now) == (age > max_age)
    assert not any(policy.is_stale(*case, now) for case in ((now - age, 1), (0, 0), (-1, 0)))
