"""Date parsing, and TIME arguments."""

from datetime import UTC, datetime, timedelta

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from mentionflow.cli.options import parse_time
from mentionflow.io.dates import is_ambiguous_date, parse_date

EXPECTED_TIME = datetime(2026, 5, 1, 9, 30, tzinfo=UTC)
EXPECTED_DAY = datetime(2026, 5, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    "value",
    [
        *("2026-05-01T09:30:00Z", "2026-05-01T11:30:00+02:00", "2026-05-01T04:30:00.000-0500", " 2026-05-01 09:30 "),
        *("2026-05-01 09:30:00 UTC", "2026-05-01 11:30:00 +0200", "2026-05-01 9:30:00", "20260501 9:30"),
        *("2026-05-01T09:30:00.000000000Z", "2026/05/01 09:30", "2026.05.01 09:30", "9:30 2026/5/1"),
        *("Fri May 01 09:30:00 +0000 2026", "Fri, 01 May 2026 09:30:00 GMT", "Fri, 1 May 2026 05:30:00 EDT"),
        *(1777627800, 1777627800.0, "1777627800", "1777627800.0", 1777627800000, 1777627800000000, 20260501093000),
        *("01.05.2026 09:30", "1. 5. 2026 09:30", "09:30 01.05.26", "Fri 1.5.2026 9:30", 46143.3958333),
        *("May 1, 2026 at 9:30am", "1 May 2026 11:30 CEST", "Fri May 01 2026 11:30:00 GMT+0200 (Central European)"),
    ],
)
def test_parse_date_reads_time_formats(value):
    assert parse_date(value) == parse_date(value, day_first=True) == parse_date(value, day_first=False) == EXPECTED_TIME


@pytest.mark.parametrize("value", ["2026-05-01", "20260501", 20260501, 46143, "1-May-26", "May 1st, 2026"])
def test_parse_date_reads_day_formats(value):
    assert parse_date(value) == EXPECTED_DAY


@pytest.mark.parametrize(
    "text",
    [
        *("01/05/2026 09:30", " 1/5/26 9:30 AM", "1-5-2026 09:30", "01-05-2026 09:30:00", "01 05 2026 09:30"),
        *("09:30 01/05/2026", "Fri 01/05/2026 09:30", "01/05/2026, 11:30 +0200", "01 / 05 / 2026 9:30"),
    ],
)
def test_parse_date_ambiguous_requires_field_order(text):
    assert is_ambiguous_date(text)
    assert parse_date(text) is None
    assert parse_date(text, day_first=True) == EXPECTED_TIME
    assert parse_date(text, day_first=False) == EXPECTED_TIME.replace(month=1, day=5)


def test_parse_date_two_digit_year_that_could_be_first_is_ambiguous():
    assert is_ambiguous_date("26-05-14")
    assert parse_date("14/05/26") is None
    assert parse_date("14/05/26", day_first=True) == EXPECTED_DAY.replace(day=14)


@pytest.mark.parametrize(("text", "day"), [("13/05/2026", 13), ("5/13/2026", 13), ("5/13/26", 13), ("05/5/2026", 5)])
def test_parse_date_single_valid_order_is_accepted(text, day):
    assert not is_ambiguous_date(text)
    assert parse_date(text) == EXPECTED_DAY.replace(day=day)


@given(
    st.dates(datetime(1980, 1, 1).date(), datetime(2060, 1, 1).date()),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%Y/%m/%d"]),
    st.sampled_from("/- "),
    st.sampled_from(["{}", "{} 00:00", "00:00 {}"]),
)
def test_parse_date_any_field_order_is_correct_or_none(date, pattern, separator, template):
    parsed = parse_date(template.format(date.strftime(pattern.replace("/", separator))))
    assert parsed is None or parsed.date() == date


@pytest.mark.parametrize(
    "value",
    [
        *("", "yesterday", "3h", "9:30", "May 1", "2026", "2026-13-45", "0001-01-01T00:00:00Z", "1970-01-01T00:00:00Z"),
        *("May 2026", "05/2026", "050126", "1 May 2026 09:30 XYZ"),
        *(0, -1, 2026, 10**400, 1e300, float("inf"), True, None, [], {"$date": 1}),
    ],
)
def test_parse_date_invalid_returns_none(value):
    assert parse_date(value) is None


@given(st.text("0123456789-+:./, TZAMPGayFri", max_size=30) | st.text(max_size=10) | st.integers() | st.floats())
def test_parse_date_never_raises(value):
    date = parse_date(value)
    assert date is None or date.tzinfo is UTC


def test_parse_time_reads_dates_and_ages():
    assert parse_time("2026-05-01T11:30+02:00") == EXPECTED_TIME
    assert parse_time("1970-01-01") == parse_time("99999999w") == datetime(1970, 1, 1, tzinfo=UTC)
    assert timedelta(days=7) <= -(parse_time("7d") - datetime.now(UTC)) < timedelta(days=7, minutes=5)


@pytest.mark.parametrize(("text", "message"), [("yesterday", "invalid time"), ("01/05/2026", "ambiguous date")])
def test_parse_time_invalid_raises(text, message):
    with pytest.raises(typer.BadParameter, match=message):
        parse_time(text)
