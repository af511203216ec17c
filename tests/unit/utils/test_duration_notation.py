"""Parsing and formatting of durations."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import seeded
from topology.utils.durations import (
    DAY_MS,
    HOUR_MS,
    MAX_DURATION_MS,
    MINUTE_MS,
    SECOND_MS,
    format_duration,
    parse_duration,
)

UNITS = {"ms": 1, "s": SECOND_MS, "m": MINUTE_MS, "h": HOUR_MS, "d": DAY_MS}


@pytest.mark.parametrize(
    ("text", "expected_ms"),
    (
        {"90s": 90_000, "1m30s": 90_000, "2 h": 7_200_000, "500ms": 500, "1.5h": 5_400_000, ".5s": 500, "30S": 30_000}
        | {"1 hour, 30 minutes": 5_400_000, "2\N{NO-BREAK SPACE}h": 7_200_000, "1w": 604_800_000, "0": 0}
    ).items(),
)
def test_duration_in_common_notation_is_parsed(text, expected_ms):
    assert parse_duration(text) == expected_ms


@pytest.mark.parametrize("text", ["30", 30, "1,5s", "1M", "-1s", "1s 30s", "30s 5m", "PT30S", "01:30", "11 years", ""])
def test_ambiguous_duration_is_rejected(text):
    with pytest.raises(ValueError, match=r"duration|minutes or months"):
        parse_duration(text)


@seeded
@given(
    st.integers(0, MAX_DURATION_MS)
    | st.builds(int.__mul__, st.integers(0, 3650), st.sampled_from(list(UNITS.values())))
)
def test_formatted_duration_parses_to_the_same_value(duration_ms):
    assert (
        parse_duration(format_duration(duration_ms))
        == duration_ms
        == parse_duration(timedelta(milliseconds=duration_ms))
    )


@seeded
@given(st.dictionaries(st.sampled_from(list(UNITS)), st.integers(0, 500), min_size=1), st.booleans())
def test_duration_components_are_summed(counts, has_spaces):
    parts = [(counts[unit], unit) for unit in reversed(UNITS) if unit in counts]
    text = (" " * has_spaces).join(f"{count}{' ' * has_spaces}{unit}" for count, unit in parts)
    assert parse_duration(text) == sum(count * UNITS[unit] for count, unit in parts)


@seeded
@given(st.integers().filter(bool) | st.floats().filter(bool))
def test_nonzero_number_without_unit_is_rejected(number):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(number)
