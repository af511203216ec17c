"""Parsing and formatting of timestamps and durations."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from topology.client.timestamps import format_time, format_time_span, parse_time
from topology.errors import UserError

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-05 12:00",
        " 2027-01-05  12:00:00 ",
        "2027-01-05T12:00:00+01:00",
        "2027-01-05 12:00 +0100",
        "2027-01-05t11:00z",
        "2027-01-05 11:00 UTC",
        "2027-01-05 11:00:00Z",
    ],
)
def test_parse_time_accepts_each_absolute_format(text):
    assert format_time(parse_time(text, BERLIN)) == "2027-01-05 11:00:00Z"


def test_parse_time_accepts_relative_time():
    assert abs(datetime.now(UTC) - timedelta(minutes=90) - parse_time("1h 30m ago")) < timedelta(seconds=5)


@pytest.mark.parametrize(
    "text", ["01/02/2027", "2h", "20270105", "", "2027-13-01", "2027-01-05 12:00 CET", "2027-10-31 02:30", "5 ago"]
)
def test_parse_time_rejects_invalid_or_ambiguous_text(text):
    with pytest.raises(UserError, match=r"is not a time|clocks change"):
        parse_time(text, BERLIN)


def test_out_of_range_timestamp_and_any_duration_are_formatted():
    assert format_time(2**62) == f"{2**62} ms"
    assert [format_time_span(duration_ms) for duration_ms in (-5, 250, 61_000, 7_205_000, 90_000_000)] == [
        "0ms",
        "250ms",
        "1m 1s",
        "2h",
        "1d 1h",
    ]
