"""Parses dates, timestamps and periods (such as 2024Q4) from text. `strptime` runs once for each distinct date."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.text import floats, matching, replaced
from dpoly.columns.time_of_day import CLOCK, clock_seconds

DAY = 86_400
# The possible date orders, each named after the part that comes first in a date such as 01/02/03.
ORDERS = ("day", "month", "year")
_ZONE = r"(?P<zone>Z|UTC|GMT|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
_PARTS = rf"^(?P<date>.*?)(?:[T ,:]+{CLOCK} ?{_ZONE})?$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Maps a pattern of an unambiguous date to the `strptime` format of its parts, after they have been joined
# with spaces. A month without a day is read as its first day.
_FORMATS = {
    r"\d{4}([-/.])\d\d?\1\d\d?": "%Y %m %d",
    rf"\d\d?[-/ .]*{_MONTH}[-/ .,]*\d{{4}}": "%d %b %Y",
    rf"\d\d?[-/ .]*{_MONTH}[-/ .,]*\d\d": "%d %b %y",
    rf"{_MONTH}[- .]+\d\d?[-, ]+\d{{4}}": "%b %d %Y",
    rf"\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?": "%Y %b %d",
    r"(19|20)\d\d[-/m]\d\d": "%Y %m",
    r"\d\d/(19|20)\d\d": "%m %Y",
    rf"{_MONTH}[-/ .]*\d{{4}}": "%b %Y",
    rf"\d{{4}}[-/ ]{_MONTH}": "%Y %b",
}
# Maps a pattern of an ambiguous date to its `strptime` format for each date order. The key "" is the default,
# so dates with dots (28.11.2024) have the day first unless another order is known.
_BY_ORDER = {
    r"\d\d?\.\d\d?\.\d{4}": {"": "%d %m %Y", "month": "%m %d %Y"},
    r"\d\d\.\d\d\.\d\d": {"": "%d %m %y", "month": "%m %d %y", "year": "%y %m %d"},
    r"\d\d?([-/])\d\d?\1\d{4}": {"day": "%d %m %Y", "month": "%m %d %Y"},
    r"\d\d?([-/])\d\d?\1\d\d": {"day": "%d %m %y", "month": "%m %d %y", "year": "%y %m %d"},
}


def parse_times(texts: pa.Array, order: str | None) -> tuple[Any, Any]:
    """Parses each text, and returns two arrays: the local time as seconds since 1970, and the UTC offset in seconds.

    The time is NaN if the text cannot be parsed, and the offset is NaN if the text gives none.
    """
    found = pc.extract_regex(texts, _PARTS)
    dates = pc.struct_field(found, "date").fill_null("").dictionary_encode()
    days = np.array([parse_day(date, order) for date in dates.dictionary.to_pylist()])[
        dates.indices.to_numpy()
    ]
    within = clock_seconds(found)
    hours, minutes = (
        floats(replaced(pc.struct_field(found, name), ("^$", "0"))) for name in ("hours", "minutes")
    )
    offsets = np.where(matching(pc.struct_field(found, "sign"), "-"), -60, 60) * (60 * hours + minutes)
    has_zone = matching(pc.struct_field(found, "zone"), ".")
    return np.where(within <= DAY, DAY * days + within, np.nan), np.where(has_zone, offsets, np.nan)


@lru_cache(maxsize=2**17)
def parse_day(text: str, order: str | None) -> float:
    """Parses a date as days since 1970, or returns NaN. `order` resolves ambiguous dates such as 01/02/2024."""
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+|(?<=\d)(st|nd|rd|th)\b", "", text.lower())
    # pandas writes a weekly period as "first day/last day". Only the first day is kept.
    text = re.sub(r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1", text)
    if quarter := re.fullmatch(r"(\d{4})[- ]?q([1-4])", re.sub(r"^(q\d)[- /]?(\d{4})$", r"\2\1", text)):
        text = f"{quarter[1]}-{3 * int(quarter[2]) - 2}-1"
    formats = _FORMATS | {
        shape: forms.get(order or "", forms.get("", "")) for shape, forms in _BY_ORDER.items()
    }
    form = next((form for shape, form in formats.items() if re.fullmatch(shape, text)), "")
    parts = [part[:3] if part.isalpha() else part for part in re.findall(r"\d+|[a-z]{3,}", text)]
    if re.fullmatch(r"\d{4}-?w\d\d", text):
        form, parts = "%G %V %u", [*parts, "1"]
    with suppress(ValueError):
        return (datetime.strptime(" ".join(parts), form) - datetime(1970, 1, 1)).days if form else np.nan
    return np.nan


def possible_orders(texts: pa.Array) -> list[str]:
    """The date orders that parse the largest number of the ambiguous dates, such as 01/02/03, among the texts.

    "year" is returned, alone, only if it gives the dates a shorter time span than every other such order.
    """
    texts = texts.filter(matching(texts, r"^(\pL+[., ]+)?\d\d?[-/]\d\d?[-/]\d"))
    read = {order: parse_times(texts, order)[0] for order in ORDERS} if len(texts) else {}
    counts = {order: int(np.isfinite(seconds).sum()) for order, seconds in read.items()}
    spans = {
        o: np.nanmax(read[o]) - np.nanmin(read[o]) for o in counts if counts[o] == max(counts.values()) > 0
    }
    if "year" in spans and all(spans["year"] < span for order, span in spans.items() if order != "year"):
        return ["year"]
    return [order for order in spans if order != "year"]
