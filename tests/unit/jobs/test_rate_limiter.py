import pytest

from topology.jobs.rate_limiter import RateLimiter

START_MS = 1_800_000_000_000


@pytest.mark.parametrize(("initial_tokens", "expected_count"), [(0.5, 0), (1, 1)])
def test_first_refill_gives_only_the_initial_tokens(initial_tokens, expected_count):
    assert RateLimiter(initial_tokens).refill(100, START_MS) == expected_count


def test_idle_time_earns_at_most_one_token_and_a_quarter_second_of_the_rate():
    limiter = RateLimiter(0)
    limiter.refill(100, START_MS)
    assert limiter.refill(100, START_MS + 60_000) == 26


@pytest.mark.parametrize("records_per_second", [0.5, 3, 100, 5000])
def test_sender_that_waits_as_instructed_reaches_the_rate(records_per_second):
    limiter, now_ms, sent_count = RateLimiter(0), START_MS, 0
    while now_ms <= START_MS + 10_000:
        token_count = limiter.refill(records_per_second, now_ms)
        now_ms += limiter.get_wait_ms(records_per_second)
        limiter.consume(token_count)
        sent_count += token_count
    assert 10 * records_per_second - 1 <= sent_count <= 10 * records_per_second


@pytest.mark.parametrize(("records_per_second", "expected_ms"), [(1, 750), (10, 75), (1000, 20)])
def test_wait_is_the_time_until_the_next_token_and_at_least_20_ms(records_per_second, expected_ms):
    assert RateLimiter(0.25).get_wait_ms(records_per_second) == expected_ms
