"""Property tests of duration parsing and formatting."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.strategies import seeded
from topology.utils.durations import MAX_DURATION_MS, format_duration, parse_duration

UNIT_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}


@seeded
@given(st.dictionaries(st.sampled_from(list(UNIT_MS)), st.integers(0, 999), min_size=1), st.sampled_from(["", " "]))
def test_components_in_descending_unit_order_are_summed(amounts, separator):
    text = separator.join(f"{amounts[unit]}{separator}{unit}" for unit in UNIT_MS if unit in amounts)
    assert parse_duration(text) == sum(amount * UNIT_MS[unit] for unit, amount in amounts.items())


@seeded
@given(st.integers(0, MAX_DURATION_MS))
@example(MAX_DURATION_MS)
def test_formatted_duration_round_trips(duration_ms):
    assert parse_duration(format_duration(duration_ms)) == duration_ms


@settings(seeded, max_examples=400)
@given(st.text("0123456789.,-e mshdwM\u0663\u017f", max_size=12) | st.text())
@example("3651d")
def test_arbitrary_text_is_a_duration_in_range_or_is_quoted_in_the_error(text):
    try:
        duration_ms = parse_duration(text)
    except ValueError as error:
        assert repr(text)[:100] in str(error)
    else:
        assert 0 <= duration_ms <= MAX_DURATION_MS
