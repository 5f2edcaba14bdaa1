"""Columns of times of day, such as 17:45. Their one feature is the number of hours since midnight."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.base import Column, Hints, Where
from dpoly.columns.profile import Profile, are_levels
from dpoly.columns.text import decoded, floats, matching, replaced

CLOCK = r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\s?(?P<half>[AaPp][Mm])?"


@dataclass(frozen=True)
class TimeOfDay(Column):
    """A column of times of day. Both the stored value and the ONNX input are the seconds since midnight."""

    kind = "time of day"

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        texts, counts = profile.common(hints.markers)
        typed = any(map(pa.types.is_time, profile.types))
        unread = ~matching(texts, f"^{CLOCK}$")
        return not profile.categorical and (
            typed or 2 * unread.sum() < len(texts) and not are_levels(counts, unread)
        )

    def read(self, array: pa.Array, where: Where) -> Any:
        if pa.types.is_time((array := decoded(array)).type):
            return floats(array.cast(pa.time64("ns")).cast(pa.int64()))[:, None] / 1e9
        return self.parsed(array, _parse, where, "is not a time of day. Write it as 17:45 or 5:45 PM.")[
            :, None
        ]

    def to_arrow(self, values: Any) -> pa.Array:
        return pa.array(np.round(1e6 * values[:, 0]), from_pandas=True).cast(pa.int64()).cast(pa.time64("us"))

    def features(self, values: Any) -> Any:
        return values.astype(np.float64) / 3600

    def onnx_features(self, graph: Any, value: str) -> str:
        return graph("Div", value, 3600.0)


def clock_seconds(found: pa.StructArray) -> Any:
    """The seconds since midnight, from the groups captured by the pattern `CLOCK`. An empty group counts as 0."""
    hour, minute, second = (
        floats(replaced(pc.struct_field(found, name), ("^$", "0"), (",", ".")))
        for name in ("hour", "minute", "second")
    )
    before_noon, after_noon = (
        matching(pc.struct_field(found, "half"), f"(?i){half}") for half in ("am", "pm")
    )
    hour = np.where((before_noon | after_noon) & (hour <= 12), hour % 12 + 12 * after_noon, hour)
    return 3600 * hour + 60 * minute + second


def _parse(texts: pa.Array) -> Any:
    return clock_seconds(pc.extract_regex(texts, f"^{CLOCK}$"))
