"""Appends batches of rows to the arrays of a store, and sends any held-out rows to a test store."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.errors import DpolyError, Misjudged
from dpoly.ingest.checks import ROLE_OF, check_roundable, checked
from dpoly.ingest.holdout import Splitter
from dpoly.models.schema import Schema
from dpoly.readers.stream import Rows
from dpoly.sources.rows import column_range

# The subject of the `Misjudged` error that is raised when a column turns out to need float64. The import then
# starts again with this name in `Request.wrong_guesses`, and does not choose float32.
PRECISION = "precision"
# A function (array name, values) that appends the values to that array of a store.
Append = Callable[[str, Any], None]


@dataclass(frozen=True)
class Storing:
    """The settings for storing rows.

    `impute` is the option --impute, `rounded` means that features will be quantised to int8, and `no_target`
    drops the target. `guessed` means that `dtype` is float32 on the evidence of the first rows alone, so that
    the ranges of all rows must be checked at the end.
    """

    impute: bool
    rounded: bool
    no_target: bool
    dtype: np.dtype[Any] = np.dtype(np.float64)
    guessed: bool = False

    def checked(self, schema: Schema, part: Callable[[], Rows]) -> Rows:
        """Parses one batch by calling `part`, and validates its rows."""
        rows = part()
        if self.no_target:
            rows.values.pop("y", None)
        if self.rounded:
            check_roundable(schema, rows)
        return checked(schema, rows, keeps_gaps=self.impute or not self.rounded)


@dataclass
class Extent:
    """The size of a run of rows in one store. The extents of consecutive runs can be added.

    For sparse rows, `stored` is the number of stored entries, and `lowest_index` and `highest_index` are the
    range of their column indices. `fractional` names the float arrays, such as "y", that cannot be converted
    to integers.
    """

    rows: int = 0
    stored: int = 0
    lowest_index: int = 1
    highest_index: int = -1
    fractional: frozenset[str] = frozenset()

    def __add__(self, other: "Extent") -> "Extent":
        return Extent(
            self.rows + other.rows,
            self.stored + other.stored,
            min(self.lowest_index, other.lowest_index),
            max(self.highest_index, other.highest_index),
            self.fractional | other.fractional,
        )


@dataclass
class Totals:
    """Statistics of the rows that have been imported, which are summed over batches and segments.

    `extents` has the rows' size in each store. `gaps` maps each column index of X to its number of missing
    values. `low` and `high` are the minimum and maximum of each column of X, and are tracked only if float32
    was a guess. `unseen` and `skipped` are as in `Rows`.
    """

    extents: list[Extent]
    unseen: Counter[str] = field(default_factory=Counter)
    skipped: int = 0
    warnings: list[str] = field(default_factory=list)
    gaps: Counter[int] = field(default_factory=Counter)
    low: Any = np.inf
    high: Any = -np.inf

    def __iadd__(self, other: "Totals") -> "Totals":
        self.extents = [own + more for own, more in zip(self.extents, other.extents, strict=True)]
        self.unseen += other.unseen
        self.skipped, self.warnings = self.skipped + other.skipped, (self.warnings + other.warnings)[:5]
        self.gaps = self.gaps + other.gaps
        self.low, self.high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return self

    @property
    def rows(self) -> int:
        return sum(extent.rows for extent in self.extents)


class Sink:
    """Converts batches of rows to the arrays of one store, and passes each array to `append`.

    `before` is the size of the rows that precede these in the store, or None if these rows are its first.
    """

    def __init__(self, append: Append, dtype: np.dtype[Any], before: Extent | None = None) -> None:
        self._append, self._dtype = append, dtype
        self._stored = None if before is None else before.stored
        self._is_text: dict[str, bool] = {}

    def add(self, rows: Rows, chosen: Any) -> Extent:
        """Appends the rows selected by `chosen`, a boolean mask or `slice(None)`, and returns their size."""
        X = rows.X if isinstance(chosen, slice) else rows.X[chosen]
        X, extent = self._cast(rows, X), Extent(X.shape[0])
        if not extent.rows:
            return extent
        if scipy.sparse.issparse(X):
            self._append(
                "X/indptr", X.indptr[self._stored is not None :].astype(np.int64) + (self._stored or 0)
            )
            self._append("X/data", X.data)
            self._append("X/indices", X.indices.astype(np.int32))
            self._stored = (self._stored or 0) + X.nnz
            extent = Extent(X.shape[0], X.nnz, int(X.indices.min(initial=1)), int(X.indices.max(initial=-1)))
        else:
            self._append("X", X)
        for name, values in rows.values.items():
            values, kind = values[chosen], values.dtype.kind
            if self._is_text.setdefault(name, kind in "UO") != (kind in "UO"):
                raise DpolyError(
                    f"{rows.where(0)}: the {name} is numbers in one file and text in another. Make them alike."
                )
            if kind in "iuf" and name in ROLE_OF and (values.dtype != np.uint64 or name == "weight"):
                values = values.astype(np.float64 if kind == "f" or name == "weight" else np.int64)
            if values.dtype.kind == "f" and (values % 1).any() | (np.abs(values) >= 2**53).any():
                extent.fractional |= {name}
            self._append(name, values)
        return extent

    def _cast(self, rows: Rows, X: Any) -> Any:
        try:
            with np.errstate(over="raise"):
                return X.astype(self._dtype, copy=False)
        except FloatingPointError:
            message = f"From {rows.where(0)} on, values do not fit {self._dtype}. Pass --dtype float64."
            raise Misjudged(message, PRECISION) from None


def write_parts(
    parts: Iterable[Rows],
    storing: Storing,
    sinks: Sequence[Sink],
    splitter: Splitter,
    progress: Callable[[int], None],
) -> Totals:
    """Writes every batch to the sinks, and returns the totals.

    If there are two sinks, `splitter` sends the training rows to the first and the test rows to the second.
    `progress` is called with the number of rows written so far.
    """
    totals = Totals([Extent() for _ in sinks])
    for rows in parts:
        own = Totals(
            [Extent() for _ in sinks],
            rows.unseen,
            rows.skipped,
            [*filter(None, [rows.warning])],
        )
        count = rows.X.shape[0]
        if count:
            test = splitter.test_rows(rows) if len(sinks) > 1 else None
            sides = [slice(None)] if test is None else [~test, test]
            own.extents = [sink.add(rows, side) for sink, side in zip(sinks, sides, strict=True)]
            if scipy.sparse.issparse(rows.X) and (gaps := np.isnan(rows.X.data)).any():
                own.gaps = Counter(rows.X.indices[gaps].tolist())
            elif not scipy.sparse.issparse(rows.X) and (gaps := np.isnan(rows.X)).any():
                own.gaps = +Counter(dict(enumerate(gaps.sum(axis=0).tolist())))
            if storing.guessed:
                own.low, own.high = column_range(rows.X, gaps=True)
        totals += own
        progress(totals.rows)
    return totals
