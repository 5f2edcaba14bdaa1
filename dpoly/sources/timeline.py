"""Finds the most recent rows of a data set, which are held out for validation or testing.

Rows with the same time are never separated. If the rows have groups, whole groups are held out, and a group's
time is that of its last row. So no training row is later than the last row of any held-out group.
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

# A `Timeline` keeps at most about this many distinct times. Beyond that, neighbouring times are counted
# together.
MOST_TIMES = 2**20
# The search for the penalty also validates on this fraction of the earlier rows. The most recent rows alone
# cannot show how well a model fits the earlier dates, or a category that first appeared recently.
EARLIER_SHARE = 0.1


def time_column(schema: Schema, time: str | int) -> int:
    """Return the position of the column that the option `time` names, which must hold dates or numbers."""
    place = named_column(schema, time, "time column")
    if not isinstance(column := schema.all_columns[place], Date | Number):
        raise DpolyError(
            f"The time column {column.name!r} is read as {column}, and must hold dates or numbers. Write its dates "
            "as 2024-11-28, or give --date."
        )
    return place


@dataclass(frozen=True)
class Clock:
    """Extracts each row's time from a matrix of stored values.

    A date becomes days since 1970, a number is used as it is, and a missing value becomes minus infinity.
    `first_slot` is the matrix column at which the time column's values begin.
    """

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
    """Selects the most recent rows, which are held out.

    These are the rows at or after the time `start`. If `groups` (sorted hashes of group labels) is set, they
    are instead the rows of those groups. `edges` are the times that divide the held-out rows into periods.
    `checks_earlier` says that there are enough rows for a fit to validate on a sample of the earlier ones
    too.
    """

    clock: Clock
    start: float
    groups: NDArray[np.uint64] | None = None
    edges: tuple[float, ...] = ()
    checks_earlier: bool = False

    def periods(self, X: Any) -> Any:
        """Return the index of the period, between the `edges`, in which each row's time lies."""
        return np.searchsorted(self.edges, self.clock(X), "right")

    def holds(self, X: Any, group: Any) -> NDArray[np.bool_]:
        """Return a mask of the rows that are held out."""
        if self.groups is None:
            return self.clock(X) >= self.start
        own = group_numbers(labels(group))
        return self.groups[np.searchsorted(self.groups, own) % len(self.groups)] == own


@dataclass(frozen=True)
class Timeline:
    """The number of rows at each time, or in each group. Timelines of parts of the data can be added with `+`.

    Each of `parts` is three arrays: keys, the latest time of each key, and the row count of each key. A key
    is a group's hash if `grouped`, and otherwise the time itself.
    """

    grouped: bool
    parts: tuple[tuple[Any, Any, Any], ...]

    @classmethod
    def of(cls, times: Floats, group: Any) -> "Timeline":
        keys = times if group is None else group_numbers(labels(group))
        return cls(group is not None, ((keys, times, np.ones(len(times))),))._merged()

    def __add__(self, other: "Timeline") -> "Timeline":
        """Combine two timelines.

        The parts are merged only when their total size has doubled, so that adding many takes nearly linear
        time.
        """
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
        """The number of groups, or the number of distinct times if the rows have no groups."""
        return len(self._merged().parts[0][0])

    @property
    def can_split(self) -> bool:
        ((keys, times, _),) = self._merged().parts
        return bool(len(np.unique(times)) > 1 or self.grouped and len(keys) > 1 and np.isfinite(times).all())

    def latest(self, clock: Clock, share: float) -> Latest:
        """Select the most recent rows, as close to the fraction `share` as leaves some rows on each side."""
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
