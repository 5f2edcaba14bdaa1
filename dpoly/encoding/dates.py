"""Dates and times, as a trend and calendar parts. A time counts as its own clock shows it, whatever its zone."""

import re
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats

DAY = 86_400
_TIME = r"(?:[T ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?)?$"
_FORMS = (
    r"^(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)" + _TIME,
    r"^(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})" + _TIME,
)
_EITHER_ORDER = re.compile(r"\d\d?([-/.])\d\d?\1(\d\d|\d{4})([ T].*)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MONTH_BY_NAME = re.compile(rf"(\d\d?[- .]+{_MONTH}|{_MONTH} \d\d?)[-, ]+\d{{2,4}}( .*)?", re.IGNORECASE)
HOW_TO_WRITE = "Write dates as 2024-11-28, 2024-11-28 17:45 or 28.11.2024."


def looks_like_date(text: str) -> bool:
    return any(re.match(form, text) for form in _FORMS)


def is_ambiguous_date(text: str) -> bool:
    """Whether the text is a date such as 01/02/2024, which may begin with the day or with the month."""
    return _EITHER_ORDER.fullmatch(text) is not None and not looks_like_date(text)


def refuse_unread_dates(name: str, values: Collection[str]) -> None:
    """Dates in a form that is not read would otherwise pass for categories."""
    tests: dict[str, Callable[[str], object]] = {
        "may begin with the day or with the month": is_ambiguous_date,
        "has a month's name": _MONTH_BY_NAME.fullmatch,
    }
    for problem, test in tests.items():
        if 2 * len(found := list(filter(test, values))) > len(values):
            raise DpolyError(
                f"The column {name!r} has dates such as {min(found)!r}, which {problem}. {HOW_TO_WRITE}"
            )


def typed_seconds(values: pa.Array) -> Floats:
    """The seconds since 1970 of Arrow dates or timestamps, with NaN for a null."""
    values = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("ms"))
    values = pc.local_timestamp(values) if values.type.tz else values
    return values.to_numpy(zero_copy_only=False).astype("M8[us]").view("m8[us]") / np.timedelta64(1, "s")


def parsed_seconds(texts: pa.Array) -> Floats:
    """The seconds since 1970 of each text, or NaN where it is no date."""
    seconds = np.full(len(texts), np.nan)
    for form in _FORMS:
        found = pc.extract_regex(texts.cast(pa.string()), form)
        matched, found = found.is_valid().to_numpy(zero_copy_only=False), found.drop_null()
        year, month, day, hour, minute, second = (
            pc.binary_join_element_wise("0", found.field(name), "").cast(pa.float64()).to_numpy()
            for name in ("year", "month", "day", "hour", "minute", "second")
        )
        months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("M8[M]")
        days = months.astype("M8[D]") + (day - 1).astype(np.int64)
        real = (
            (days.astype("M8[M]") == months)
            & (month >= 1)
            & (month <= 12)
            & (hour < 24)
            & (minute < 60)
            & (second < 61)
        )
        seconds[matched] = np.where(
            real, DAY * days.astype(np.int64) + 3600 * hour + 60 * minute + second, np.nan
        )
    return seconds


def date_parts(seconds: Floats) -> Floats:
    """(rows, 5): days since 1970; the month and its day, from 1; the weekday, from 0 for Monday; the hour."""
    gaps = np.isnan(seconds)
    days = np.floor(np.where(gaps, 0, seconds) / DAY).astype(np.int64)
    months = days.astype("M8[D]").astype("M8[M]")
    day = days - months.astype("M8[D]").astype(np.int64) + 1
    hour = (seconds - DAY * days) / 3600
    parts = np.column_stack([seconds / DAY, months.astype(np.int64) % 12 + 1, day, (days + 3) % 7, hour])
    parts[gaps] = np.nan
    return parts
