"""Columns of dates or timestamps. Their features are a linear trend, the month, day, weekday and hour."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.base import Column, Converter, Hints, Where
from dpoly.columns.date_text import DAY, ORDERS, parse_times, possible_orders
from dpoly.columns.profile import Profile, are_levels
from dpoly.columns.text import decoded, matching
from dpoly.errors import DpolyError, Misjudged

PARTS = ("trend", "month", "day", "weekday", "hour")
CALENDAR_DAYS = 146_097  # Months, days and weekdays repeat after this many days, which are 400 years.
# Daylight saving time changes a zone's offset from UTC by up to this many seconds.
SUMMER_TIME = 3600
_HOW_TO_WRITE = (
    "Write dates as 2024-11-28, 2024-11-28 17:45 or 28.11.2024. For 01/02/2024, give --date-order."
)


@dataclass(frozen=True)
class Date(Column):
    """A column of dates or timestamps, stored as two values: the day since 1970, and the second within that day.

    Both are in the column's local time. That is defined by the time `zone`, or else by the UTC `offsets` (in
    seconds, most frequent first) that the training text had. A time from another zone is converted to this
    local time. A time without a zone is taken as written, and so is every time if the column has neither a
    zone nor offsets.

    `order` is "day", "month" or "year", whichever comes first in a date such as 01/02/2024.
    """

    kind = "date"

    order: str | None = None
    zone: str | None = None
    offsets: tuple[float, ...] = ()

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        texts, counts = profile.common(hints.markers)
        typed = any(map(is_date, profile.types))
        if profile.categorical or typed or not len(texts):
            return not profile.categorical and typed
        # This cheap pattern test rejects most columns that are not dates, including plain numbers, before the
        # slow parsing below.
        likely = matching(texts, r"\d[-/.]\d+[-/.]\d|\d\d\D+\d\d|\d{4}\D|\D\d{4}")
        if 2 * np.sum(likely & ~matching(texts, r"^[-+]?[\d,]*\.?\d*$")) <= len(texts):
            return False
        unread = np.isnan([parse_times(texts, order)[0] for order in ORDERS]).all(axis=0)
        return 2 * unread.sum() < len(texts) and not are_levels(counts, unread)

    @classmethod
    def conventions(cls, profile: Profile, hints: Hints) -> dict[str, str]:
        orders = possible_orders(profile.texts.arrays()[0])
        return {"date_order": orders[0]} if len(orders) == 1 else {}

    @classmethod
    def of(cls, name: str, profile: Profile, hints: Hints) -> Self:
        (texts, counts), zones = (
            profile.common(hints.markers),
            {getattr(kind, "tz", None) for kind in profile.types},
        )
        offsets = parse_times(texts, None)[1]
        seen, index = np.unique(offsets[known := np.isfinite(offsets)], return_inverse=True)
        offsets = tuple(seen[np.argsort(-np.bincount(index, counts[known]), kind="stable")].tolist())
        zone = min(filter(None, zones), default="UTC" if offsets == (0,) else None)
        return cls(name, zone=zone, offsets=() if zone else offsets).following(profile, hints)

    def following(self, profile: Profile, hints: Hints) -> Self:
        texts = profile.common(hints.markers)[0]
        orders = possible_orders(profile.texts.arrays()[0])
        proven = orders[0] if len(orders) == 1 else None
        order = hints.date_order or proven or hints.shown.get("date_order") or self.order
        if orders and order is None:
            raise Misjudged(
                f"The column {self.name!r} has dates such as {texts[0].as_py()!r}, which may begin with the day or "
                f"with the month. {_HOW_TO_WRITE}",
                self.name,
            )
        # `strptime` reads two-digit years as 1969 to 2068. Those from 2050 on are as likely to mean 1950 to
        # 1968, so they are refused.
        short = texts.filter(~matching(texts, r"^[^:]*\d{4}"))
        if (late := parse_times(short, order)[0] > 80 * 365.25 * DAY).any():
            raise DpolyError(
                f"The column {self.name!r} has dates such as {short[int(late.argmax())].as_py()!r}, whose century is "
                "not clear. Write their years with four digits."
            )
        return replace(super().following(profile, hints), order=order)

    @property
    def slots(self) -> int:
        return 2

    @property
    def width(self) -> int:
        return len(PARTS)

    def labels(self) -> list[str]:
        return [f"{self.name}.{part}" for part in PARTS]

    def read(self, array: pa.Array, where: Where) -> Any:
        if is_date((array := decoded(array)).type):
            times = array if pa.types.is_timestamp(array.type) else array.cast(pa.timestamp("ms"))
            clock = _seconds(pc.local_timestamp(times) if times.type.tz else times)
            seconds = self._by_own_clock(clock, np.round(clock - _seconds(times))) if times.type.tz else clock
        else:
            problem = f"is not a date. {_HOW_TO_WRITE}"
            seconds = self.parsed(
                array, lambda texts: self._by_own_clock(*parse_times(texts, self.order)), where, problem
            )
        days = np.floor(seconds / DAY)
        return np.column_stack([days, seconds - DAY * days])

    @staticmethod
    def values_of(trend: Any) -> Any:
        """Converts fractional days since 1970 to stored values (day, second of day), rounded to the millisecond."""
        return np.column_stack(np.divmod(np.round(trend * DAY, 3), DAY))

    def _by_own_clock(self, clock: Any, offsets: Any) -> Any:
        """Converts times to the column's local time, in seconds since 1970.

        `clock` has each time in the local time in which it was written, and `offsets` has its offset from UTC
        in seconds. A time whose offset is NaN (unknown) is returned unchanged.
        """
        if self.zone and np.isfinite(offsets).any():
            instants = pa.array(
                np.floor(np.nan_to_num(clock - offsets)).astype(np.int64), pa.timestamp("s", self.zone)
            )
            own = _seconds(pc.local_timestamp(instants)) - _seconds(instants)
            return np.where(np.isnan(offsets), clock, clock + (own - offsets))
        if not self.offsets:
            return clock
        foreign = (offsets < min(self.offsets) - SUMMER_TIME) | (offsets > max(self.offsets) + SUMMER_TIME)
        foreign |= (offsets == 0) & (0 not in self.offsets)
        return np.where(foreign, clock + (self.offsets[0] - offsets), clock)

    def to_arrow(self, values: Any) -> pa.Array:
        micros = np.round(1e6 * (values.astype(np.float64) @ [DAY, 1] - sum(self.offsets[:1])))
        times = pa.array(micros, from_pandas=True).cast(pa.int64(), safe=False).cast(pa.timestamp("us"))
        if self.zone:
            return pc.assume_timezone(times, self.zone, ambiguous="earliest", nonexistent="earliest")
        minutes = round(sum(self.offsets[:1]) / 60)
        zone = f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"
        return times.cast(pa.timestamp("us", zone)) if self.offsets else times

    def converter(self, wanted: Column) -> Converter:
        """A function that converts this column's values to those of the column `wanted`.

        If this column has several UTC offsets, each value is in its own row's local time, and the row's
        offset was not stored. The values are then passed on without a zone, so they are not shifted, unless
        `wanted` is in UTC.
        """
        mixed = len(self.offsets) > 1 and getattr(wanted, "zone", None) != "UTC"
        return Column.converter(replace(self, offsets=()) if mixed else self, wanted)

    def features(self, values: Any) -> Any:
        """Five features: days since 1970, month (1-12), day of the month (1-31), weekday (Monday is 0) and hour."""
        gaps, seconds = np.isnan(values[:, 0]), values[:, 1].astype(np.float64)
        days = np.where(gaps, 0, values[:, 0]).astype(np.int64)
        parts = np.column_stack([(DAY * days + seconds) / DAY, _calendar(days), seconds / 3600])
        parts[gaps] = np.nan
        return parts

    def onnx_input(self, graph: Any) -> str:
        """Declares a float64 input of seconds since 1970, in the column's local time."""
        return graph.input(self.name, np.float64, 1)

    def onnx_features(self, graph: Any, value: str) -> str:
        day, hour, zero = (graph.constant(number, np.float64) for number in (DAY, 3600, 0))
        trend = graph("Div", value, day)
        days = graph("Floor", graph("Where", graph("IsNaN", trend), zero, trend))
        hours = graph("Div", graph("Sub", value, graph("Mul", days, day)), hour)
        place = graph("Mod", graph.cast(graph("Squeeze", days, [1]), np.int64), CALENDAR_DAYS)
        parts = graph("Gather", _calendar(np.arange(CALENDAR_DAYS)).astype(np.uint8), place)
        # A missing date has a NaN trend. Adding 0 * trend makes its looked-up month, day and weekday NaN too.
        parts = graph("Add", graph.cast(parts, np.float64), graph("Mul", trend, zero))
        return graph.cast(graph.concat([trend, parts, hours]), graph.dtype)


def is_date(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def _seconds(times: pa.Array) -> Any:
    return times.to_numpy(zero_copy_only=False).astype("M8[us]").view("m8[us]") / np.timedelta64(1, "s")


def _calendar(days: Any) -> Any:
    """The month (from 1), day of the month (from 1) and weekday (Monday is 0) of each day since 1970."""
    months = days.astype("M8[D]").astype("M8[M]")
    first_days = months.astype("M8[D]").astype(np.int64)
    return np.column_stack([months.astype(np.int64) % 12 + 1, days - first_days + 1, (days + 3) % 7])
