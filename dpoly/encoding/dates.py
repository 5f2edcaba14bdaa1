"""Dates and times, as a trend and calendar parts. A time counts as its own clock shows it, whatever its zone."""

import re
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats

DAY = 86_400
_TIME = (
    r"(?:[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[AP]M)?"
    r"(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?)?$"
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_FORMS = (
    r"(?i)^(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)" + _TIME,
    r"(?i)^(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})" + _TIME,
    rf"(?i)^(?P<day>\d\d?)[- .]+{_MONTH}[-, ]+(?P<year>\d{{4}}){_TIME}",
    rf"(?i)^{_MONTH} (?P<day>\d\d?)[, ]+(?P<year>\d{{4}}){_TIME}",
)
# A date such as 01/02/2024 is read only once it is known which part comes first.
_FORM_BY_ORDER = {
    first: rf"(?i)^(?P<{first}>\d\d?)[-/](?P<{second}>\d\d?)[-/](?P<year>\d{{4}}){_TIME}"
    for first, second in (("day", "month"), ("month", "day"))
}
_SHORT_YEAR = re.compile(rf"(\d\d?[-/.]\d\d?[-/.]|\d\d?[- .]+{_MONTH}[-, ]+)\d\d([ T].*)?", re.IGNORECASE)
HOW_TO_WRITE = "Write dates as 2024-11-28, 2024-11-28 17:45 or 28.11.2024. For 01/02/2024, give --date-order."


def looks_like_date(text: str, order: str | None = None) -> bool:
    return any(re.match(form, text) for form in _forms(order))


def _forms(order: str | None) -> tuple[str, ...]:
    return (*_FORMS, _FORM_BY_ORDER[order]) if order else _FORMS


def possible_orders(values: Collection[str]) -> set[str]:
    """The parts, of "day" and "month", that may come first in these values. A month is at most 12."""
    return {
        order
        for order, form in _FORM_BY_ORDER.items()
        if all(int(found["month"]) <= 12 for value in values if (found := re.match(form, value)))
    }


def only_order(orders: set[str]) -> str | None:
    return next(iter(orders)) if len(orders) == 1 else None


def refuse_unread_dates(name: str, values: Collection[str]) -> None:
    """Dates in a form that is not read would otherwise pass for categories."""
    tests: dict[str, Callable[[str], object]] = {
        "may begin with the day or with the month": re.compile(_FORM_BY_ORDER["day"]).match,
        "has no century": _SHORT_YEAR.fullmatch,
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


def parsed_seconds(texts: pa.Array, order: str | None = None) -> Floats:
    """The seconds since 1970 of each text, or NaN where it is no date."""
    seconds = np.full(len(texts), np.nan)
    for form in _forms(order):
        if not np.isnan(seconds).any():
            break
        found = pc.extract_regex(texts.cast(pa.string()), form)
        matched, found = found.is_valid().to_numpy(zero_copy_only=False), found.drop_null()
        year, month, day, hour, minute, second = (
            _numbers(found.field(name)) for name in ("year", "month", "day", "hour", "minute", "second")
        )
        half = (
            pc.index_in(pc.utf8_lower(found.field("half")), pa.array(["am", "pm"])).fill_null(-1).to_numpy()
        )
        hour = np.where((half < 0) | (hour > 12), hour, hour % 12 + 12 * half)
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


def _numbers(texts: pa.Array) -> Floats:
    """An empty text is 0, and a month's name is its number."""
    by_name = pc.add(pc.index_in(pc.utf8_lower(texts), pa.array(_MONTHS)), 1).cast(pa.string())
    return pc.binary_join_element_wise("0", pc.coalesce(by_name, texts), "").cast(pa.float64()).to_numpy()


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
