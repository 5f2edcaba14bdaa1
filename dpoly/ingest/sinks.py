"""Pouring parts of rows into the arrays of a store, and perhaps a share of them into those of a test store."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.errors import DpolyError, Misjudged
from dpoly.ingest.checks import ROLE_OF, check_roundable, checked
from dpoly.ingest.holdout import Dealer
from dpoly.models.schema import Schema
from dpoly.readers.stream import Rows
from dpoly.sources.rows import column_range

PRECISION = "precision"  # This is in doubt once some column has shown that float32 does not hold it.
Append = Callable[[str, Any], None]  # It adds values to the array of that name.


@dataclass(frozen=True)
class Storing:
    """How rows are stored. `guessed` tells that the first rows suggested float32, which all must bear out."""

    impute: bool
    rounded: bool
    no_target: bool
    dtype: np.dtype[Any] = np.dtype(np.float64)
    guessed: bool = False

    def checked(self, schema: Schema, part: Callable[[], Rows]) -> Rows:
        """Runs a part, and checks its rows."""
        rows = part()
        if self.no_target:
            rows.values.pop("y", None)
        if self.rounded:
            check_roundable(schema, rows)
        return checked(schema, rows, keeps_gaps=self.impute or not self.rounded)


@dataclass
class Extent:
    """What some rows take in one store. `stored` counts sparse entries, and the indices are their lowest and highest.
    `fractional` names the arrays that hold more than whole numbers."""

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
    """What some rows add up to. `gaps` counts those at each place of a row, and `low` and `high` are the values'
    ranges if they are needed."""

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
    """The arrays of one store. `before` is what precedes these rows there, or None if they are its first."""

    def __init__(self, append: Append, dtype: np.dtype[Any], before: Extent | None = None) -> None:
        self._append, self._dtype = append, dtype
        self._stored = None if before is None else before.stored
        self._is_text: dict[str, bool] = {}

    def add(self, rows: Rows, chosen: Any) -> Extent:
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


def pour(
    parts: Iterable[Rows],
    storing: Storing,
    sinks: Sequence[Sink],
    dealer: Dealer,
    progress: Callable[[int], None],
) -> Totals:
    """The second sink, if there is one, gets the test rows. `progress` is told how many rows have passed."""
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
            test = dealer.test_rows(rows) if len(sinks) > 1 else None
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
