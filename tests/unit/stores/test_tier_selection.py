"""`select_tier` routes a retry through the tiers until it is due."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import seeded
from topology.stores.retry_store import select_tier
from topology.utils.durations import DAY_MS

timestamps = st.integers(0, 2**42)


@seeded
@given(st.sets(st.integers(10, 5000), min_size=1, max_size=5), st.integers(-100, 20_000), timestamps)
def test_routing_ends_at_due_time_and_never_exceeds_a_tier_delay(configured_delays_ms, wait_ms, now_ms):
    tier_delays_ms, due_at, expected_arrival_at = (
        (0, *sorted(configured_delays_ms)),
        now_ms + wait_ms,
        now_ms + max(wait_ms, 0),
    )
    while True:
        tier_delay_ms, leaves_at = select_tier(tier_delays_ms, due_at, now_ms)
        assert tier_delay_ms in tier_delays_ms
        assert leaves_at <= min(due_at, now_ms + tier_delay_ms)
        if leaves_at == due_at:
            break
        assert leaves_at > now_ms
        now_ms = leaves_at
    assert max(now_ms, leaves_at) == expected_arrival_at


@seeded
@given(st.sets(st.integers(1, DAY_MS), min_size=1), timestamps)
def test_configured_delay_is_routed_directly_to_its_tier(configured_delays_ms, now_ms):
    for delay_ms in configured_delays_ms:
        assert select_tier((0, *sorted(configured_delays_ms)), now_ms + delay_ms, now_ms) == (
            delay_ms,
            now_ms + delay_ms,
        )
