"""A column of dates or times, whose features are a trend and the parts of the calendar."""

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
SUMMER_TIME = 3600  # The offsets of one zone differ by up to this many seconds.
_HOW_TO_WRITE = (
    "Write dates as 2024-11-28, 2024-11-28 17:45 or 28.11.2024. For 01/02/2024, give --date-order."
)


@dataclass(frozen=True)
class Date(Column):
    """Its two values are the day since 1970 and the second within that day, by the column's clock.

    That clock is the one of the time `zone`, or of the `offsets` from UTC that its text had, the most frequent first.
    A time in another zone is converted to it. A time without a zone counts as it is written, and so does every time
    in a column that had no zone. `order` tells what comes first in a date such as 01/02/2024.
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
        # Most other text fails this quick test, which a plain number fails too.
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
        # Years of two digits count from 1969 to 2068, and the last twenty of those are as likely to be in the past.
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
        """The values of the times that lie so many days after 1970, to the millisecond."""
        return np.column_stack(np.divmod(np.round(trend * DAY, 3), DAY))

    def _by_own_clock(self, clock: Any, offsets: Any) -> Any:
        """Times by the column's clock, from those by their own, which is `offsets` ahead of UTC where that is known."""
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
        """Text with several offsets has kept each row's own clock, which holds for a column with such offsets too."""
        mixed = len(self.offsets) > 1 and getattr(wanted, "zone", None) != "UTC"
        return Column.converter(replace(self, offsets=()) if mixed else self, wanted)

    def features(self, values: Any) -> Any:
        """The days since 1970; the month and its day, from 1; the weekday, from 0 for Monday; and the hour."""
        gaps, seconds = np.isnan(values[:, 0]), values[:, 1].astype(np.float64)
        days = np.where(gaps, 0, values[:, 0]).astype(np.int64)
        parts = np.column_stack([(DAY * days + seconds) / DAY, _calendar(days), seconds / 3600])
        parts[gaps] = np.nan
        return parts

    def onnx_input(self, graph: Any) -> str:
        """It takes the seconds since 1970 by the column's clock."""
        return graph.input(self.name, np.float64, 1)

    def onnx_features(self, graph: Any, value: str) -> str:
        day, hour, zero = (graph.constant(number, np.float64) for number in (DAY, 3600, 0))
        trend = graph("Div", value, day)
        days = graph("Floor", graph("Where", graph("IsNaN", trend), zero, trend))
        hours = graph("Div", graph("Sub", value, graph("Mul", days, day)), hour)
        place = graph("Mod", graph.cast(graph("Squeeze", days, [1]), np.int64), CALENDAR_DAYS)
        parts = graph("Gather", _calendar(np.arange(CALENDAR_DAYS)).astype(np.uint8), place)
        # Adding 0 times the trend carries a gap into the parts that were looked up.
        parts = graph("Add", graph.cast(parts, np.float64), graph("Mul", trend, zero))
        return graph.cast(graph.concat([trend, parts, hours]), graph.dtype)


def is_date(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def _seconds(times: pa.Array) -> Any:
    return times.to_numpy(zero_copy_only=False).astype("M8[us]").view("m8[us]") / np.timedelta64(1, "s")


def _calendar(days: Any) -> Any:
    months = days.astype("M8[D]").astype("M8[M]")
    first_days = months.astype("M8[D]").astype(np.int64)
    return np.column_stack([months.astype(np.int64) % 12 + 1, days - first_days + 1, (days + 3) % 7])
