"""Finding the latest rows of a data set, to validate or test on.

Rows of one time stay together. Where the rows have groups, each group counts as being of the time of its last row, so
no training row is later than the last row of a group that is held out.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from dpoly.columns.date import Date
from dpoly.columns.date_text import DAY
from dpoly.columns.number import Number
from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Schema
from dpoly.sources.hashes import group_numbers, uniform
from dpoly.sources.matching import named_column
from dpoly.sources.rows import labels

MOST_TIMES = 2**20  # Beyond this many different times, neighbouring ones are counted together.
# The latest rows cannot show what a trial has learnt of the earlier dates, nor of a category that has only just begun.
# So a search also validates on this share of the earlier rows.
EARLIER_SHARE = 0.1


def time_column(schema: Schema, time: str | int) -> int:
    """The position of the column that the option `time` names. Refuses one that cannot order the rows."""
    place = named_column(schema, time, "time column")
    if not isinstance(column := schema.all_columns[place], Date | Number):
        raise DpolyError(
            f"The time column {column.name!r} is read as {column}, and must hold dates or numbers. Write its dates "
            "as 2024-11-28, or give --date."
        )
    return place


@dataclass(frozen=True)
class Clock:
    """Gives each row's time from its values: the days of a date, or a number as it is. A gap counts as earliest."""

    name: str
    first_slot: int
    is_date: bool

    @classmethod
    def of(cls, schema: Schema, time: str | int) -> "Clock":
        *before, column = schema.all_columns[: time_column(schema, time) + 1]
        return cls(column.name, sum(each.slots for each in before), isinstance(column, Date))

    def __call__(self, X: Any) -> Floats:
        values = X[:, self.first_slot : self.first_slot + 1 + self.is_date]
        values = np.asarray(values.toarray() if scipy.sparse.issparse(values) else values, np.float64)
        times = values[:, 0] + values[:, 1] / DAY if self.is_date else values[:, 0]
        return np.where(np.isnan(times), -np.inf, times)


@dataclass(frozen=True)
class Latest:
    """The rows from the time `start` on, or else those of the `groups`, which are sorted hashes.

    `edges` are the times that cut them into periods. A fit `checks_earlier` rows too, if there are enough of those.
    """

    clock: Clock
    start: float
    groups: NDArray[np.uint64] | None = None
    edges: tuple[float, ...] = ()
    checks_earlier: bool = False

    def periods(self, X: Any) -> Any:
        return np.searchsorted(self.edges, self.clock(X), "right")

    def holds(self, X: Any, group: Any) -> NDArray[np.bool_]:
        if self.groups is None:
            return self.clock(X) >= self.start
        own = group_numbers(labels(group))
        return self.groups[np.searchsorted(self.groups, own) % len(self.groups)] == own


@dataclass(frozen=True)
class Timeline:
    """How many rows there are at each time, or in each group. Timelines add up.

    Each of the `parts` has keys, their last times and their counts. A key is a group's hash, or else the time itself.
    """

    grouped: bool
    parts: tuple[tuple[Any, Any, Any], ...]

    @classmethod
    def of(cls, times: Floats, group: Any) -> "Timeline":
        keys = times if group is None else group_numbers(labels(group))
        return cls(group is not None, ((keys, times, np.ones(len(times))),))._merged()

    def __add__(self, other: "Timeline") -> "Timeline":
        """Parts are merged only once they have doubled, so that adding many takes nearly linear time."""
        both = Timeline(self.grouped, self.parts + other.parts)
        first, *others = (len(keys) for keys, _, _ in both.parts)
        return both._merged() if sum(others) > first else both

    def _merged(self) -> "Timeline":
        keys, times, counts = map(np.concatenate, zip(*self.parts, strict=True))
        keys, index = np.unique(keys, return_inverse=True)
        if not self.grouped:
            step = len(keys) // MOST_TIMES + 1
            return Timeline(False, ((keys[::step], keys[::step], np.bincount(index // step, counts)),))
        np.maximum.at(last := np.full(len(keys), -np.inf), index, times)
        return Timeline(True, ((keys, last, np.bincount(index, counts)),))

    @property
    def n_keys(self) -> int:
        """The number of groups, or else of different times."""
        return len(self._merged().parts[0][0])

    @property
    def can_split(self) -> bool:
        ((keys, times, _),) = self._merged().parts
        return bool(len(np.unique(times)) > 1 or self.grouped and len(keys) > 1 and np.isfinite(times).all())

    def latest(self, clock: Clock, share: float) -> Latest:
        """As nearly that `share` of the rows as leaves some on both sides."""
        ((keys, times, counts),) = self._merged().parts
        if not self.can_split:
            cause = "there is only one group" if self.grouped and len(keys) < 2 else "it has only one value"
            raise DpolyError(
                f"The latest rows by {clock.name!r} cannot be held out, since {cause}. Leave the time column out."
            )
        order = np.lexsort([uniform(keys, 0), -times]) if self.grouped else np.argsort(-times)
        count = 1 + int(np.abs(np.cumsum(counts[order])[:-1] - share * counts.sum()).argmin())
        return Latest(
            clock, float(times[order[count - 1]]), np.sort(keys[order[:count]]) if self.grouped else None
        )
