"""Date parsing for the formats that feeds and spreadsheets use. A date without a time zone is in UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_MAX_YEAR = 2199
_MAX_TEXT_LENGTH = 64

_NUMBER_PATTERN = re.compile(r"\d+(\.\d+)?")
_TWITTER_PATTERN = re.compile(r"\w{3} (\w{3}) (\d\d) ([\d:]{8}) ([+-]\d{4}) (\d{4})")
_MONTH_NAMES = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_MONTH_NUMBERS = {name: f"{month:02}" for month, name in enumerate(_MONTH_NAMES, 1)}
_MONTH_NAME_PATTERN = re.compile("|".join(_MONTH_NUMBERS), re.IGNORECASE)
_YEAR_FIRST_PATTERN = re.compile(r"(?<![\d:+])\d{4} ?[/.-] ?\d\d? ?[/.-] ?\d|^\d{4} \d\d? \d|(?<!\d)\d{8}(?!\d)")
_DOTTED_PATTERN = re.compile(r"(?<![\d:.])\d\d?\. ?\d\d?\. ?\d\d")
# dateutil follows POSIX, where GMT+2 is west of Greenwich. In JavaScript's output and in common use it is east.
_NAMED_OFFSET_PATTERN = re.compile(r"(?:GMT|UTC)([+-][\d:]+)(?: \(.*\))?")
_ZONE_OFFSET_HOURS = {"UTC": 0, "UT": 0, "GMT": 0, "Z": 0, "CET": 1, "CEST": 2}
_ZONE_OFFSET_HOURS |= {"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
# dateutil fills missing fields from a default. Two defaults that differ in every date field expose an incomplete date.
_DEFAULTS = (datetime(4, 1, 1), datetime(8, 3, 2))


def parse_date(value: object, day_first: bool | None = None, *, min_year: int = 1971) -> datetime | None:
    """Parse a date, with or without a time of day.

    Args:
        value: A string, a Unix time in seconds to nanoseconds, or a spreadsheet's serial day number.
        day_first: The field order of an ambiguous date such as 01/05/2026, or None if it is unknown.
        min_year: The earliest valid year. Feeds write the year 1 or 1970 for an unknown date.

    Returns:
        The time in UTC, or None if `value` is not a complete date, is out of range, or is ambiguous while `day_first`
        is None.
    """
    try:
        if isinstance(value, str) and len(value) <= _MAX_TEXT_LENGTH:
            date = _parse_text(value.strip(), day_first)
        elif isinstance(value, (int, float)):
            date = _parse_number(value)
        else:
            return None
        date = date.astimezone(UTC) if date.tzinfo else date.replace(tzinfo=UTC)
    except ValueError, ArithmeticError, LookupError:
        return None
    return date if min_year <= date.year <= _MAX_YEAR else None


def is_ambiguous_date(text: str) -> bool:
    """Return whether `text` is a valid date only once its field order is given, as 01/05/2026 and 14/05/26 are."""
    return parse_date(text) is None and any(parse_date(text, day_first) for day_first in (True, False))


def format_date(date: datetime) -> str:
    """Format a time in UTC as ISO 8601, with milliseconds if it has a fraction of a second."""
    return date.isoformat(timespec="milliseconds" if date.microsecond else "seconds")[:-6] + "Z"


def from_milliseconds(milliseconds: float) -> datetime:
    """Convert a Unix time in milliseconds to a time in UTC."""
    return _UNIX_EPOCH + timedelta(milliseconds=milliseconds)


def _parse_number(number: float) -> datetime:
    """Infer the unit from the magnitude."""
    if number < 1e5:
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    if number < 1e8:
        return datetime.fromisoformat(str(number))  # 20260501
    if 1e13 < number < 1e14:
        return datetime.strptime(str(number), "%Y%m%d%H%M%S")
    units_per_second = next((units for units in (1, 1e3, 1e6) if number < 1e11 * units), 1e9)
    return from_milliseconds(round(number * 1000 / units_per_second))


def _parse_text(text: str, day_first: bool | None) -> datetime:
    if match := _NUMBER_PATTERN.fullmatch(text):
        if text.startswith("0"):
            raise ValueError("a number with a leading zero, such as 050126, is a date of unknown field order")
        return _parse_number(float(text) if match[1] else int(text))
    if match := _TWITTER_PATTERN.fullmatch(text):
        month, day, clock_time, offset, year = match.groups()
        text = f"{year}-{_MONTH_NUMBERS[month]}-{day}T{clock_time}{offset}"
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return _parse_free_form(text, day_first)


@lru_cache(10_000)
def _parse_free_form(text: str, day_first: bool | None) -> datetime:
    """Parse `text` in every field order that its format allows, and raise `ValueError` unless the results agree."""
    from dateutil import parser  # Imported late: every command loads this module, and few inputs get here.

    text = _NAMED_OFFSET_PATTERN.sub(r"\1", text)
    if _YEAR_FIRST_PATTERN.search(text) or _MONTH_NAME_PATTERN.search(text):
        orders: list[dict[str, Any]] = [{}, {}]
    elif _DOTTED_PATTERN.search(text):
        orders = [{"dayfirst": True}] * 2
    elif day_first is not None:
        orders = [{"dayfirst": day_first}] * 2
    else:
        orders = [{"dayfirst": False}, {"dayfirst": True}, {"yearfirst": True}]
    dates: list[datetime] = []
    for index, order in enumerate(orders):
        with suppress(parser.ParserError):
            dates.append(parser.parse(text, default=_DEFAULTS[index % 2], tzinfos=_get_offset_seconds, **order))
    if len(set(dates)) != 1:
        raise ValueError("the date is invalid, incomplete or ambiguous")
    return dates[0]


def _get_offset_seconds(zone_name: str | None, offset_seconds: int | None) -> int:
    return _ZONE_OFFSET_HOURS[zone_name or "UTC"] * 3600 if offset_seconds is None else offset_seconds
