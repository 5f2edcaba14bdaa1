"""A small profile of a model's training columns, and how far the columns of new rows have moved from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, xlogy

from dpoly.columns.base import Column
from dpoly.columns.date import Date
from dpoly.columns.offset import Offset
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array
from dpoly.models.schema import Schema

# A number's bins end at these quantiles. The outer ones let a change show in a column that is mostly one value.
BIN_ENDS = np.array([0.01, 0.05, *np.arange(1, 10) / 10, 0.95, 0.99])
# A category has a bin of its own if it is among this many most frequent ones, and has this many rows.
BINNED_CATEGORIES, BIN_ROWS = 32, 20
# A number keeps its values at this many evenly spaced ranks. A date keeps more, since it has several cycles.
NUMBER_POINTS, DATE_POINTS = 64, 256
LEAST_SHARE = 1e-4  # The index takes a logarithm, so an empty bin counts as having this share.
# A column has moved if its population stability index is at least this, which is the usual bar for a moderate shift,
# and if chance alone would give such counts with less than the second probability.
LEAST_INDEX, CHANCE = 0.1, 1e-5
ROUNDING = 1e-6  # A value may leave the training range by this share of its size, as float32 makes it do.


@dataclass(frozen=True)
class Histogram:
    """`shares` has each bin's share of the training rows, and last that of the gaps.

    For a number, `cuts` separate the bins, and `points` are its values at evenly spaced ranks. A column of time has no
    cuts, since later rows always differ in it. For categories, `cuts` are the codes with a bin of their own, and two
    more bins hold all other known values and the unknown ones.
    """

    cuts: list[float]
    shares: list[float]
    points: list[float]

    def counts(self, column: Any, values: Array) -> Floats:
        if column.is_coded:
            each = _code_counts(column, values)
            own = each[np.array(self.cuts, np.intp)]
            return np.array([*own, each[:-2].sum() - own.sum(), *each[-2:]], np.float64)
        numbers = one_number(column, values)
        bins = np.where(np.isnan(numbers), len(self.cuts) + 1, np.searchsorted(self.cuts, numbers))
        return np.bincount(bins, minlength=len(self.cuts) + 2).astype(np.float64)


@dataclass(frozen=True)
class TrainingProfile:
    """Of a sample of `rows` rows. There is a histogram for each column, or None for an identifier."""

    rows: int
    histograms: tuple[Histogram | None, ...]

    @classmethod
    def of(cls, schema: Schema, X: Array, novel: Sequence[float], time: str | None) -> "TrainingProfile":
        """For each column with codes, `novel` is the share of later rows that should have a new value by chance."""
        expected, histograms = iter(novel), list[Histogram | None]()
        for column, values in zip(schema.all_columns, schema.split(X), strict=True):
            if column.is_coded:
                histograms.append(_of_codes(column, values, next(expected)))
            else:
                is_time = isinstance(column, Date) or column.name == time
                is_used = column.width or isinstance(column, Offset)
                histograms.append(_of_numbers(column, values, is_time) if is_used else None)
        return cls(X.shape[0], tuple(histograms))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TrainingProfile":
        return cls(data["rows"], tuple(each and Histogram(**each) for each in data["histograms"]))

    def counts(self, schema: Schema, X: Array) -> dict[int, Floats]:
        """By the position of each column that has a histogram, the rows in each of its bins."""
        each = enumerate(zip(self.histograms, schema.all_columns, schema.split(X), strict=True))
        return {j: histogram.counts(column, values) for j, (histogram, column, values) in each if histogram}

    def shift(self, j: int, counts: Floats) -> tuple[float, bool]:
        """The population stability index of a column's counts, and whether the column has moved."""
        shares = np.array(self.histograms[j].shares)  # type: ignore[union-attr]
        before, after = (np.maximum(each, LEAST_SHARE) for each in (shares, counts / (counts.sum() or 1)))
        index = float((after - before) @ np.log(after / before))
        table = np.array([shares * self.rows, counts])
        table = table[:, table.any(axis=0)]
        expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
        # This is the G-test of whether both rows of the table come from one distribution.
        evidence = 2 * np.sum(xlogy(table, table) - xlogy(table, expected))
        return index, bool(index >= LEAST_INDEX and chdtrc(max(table.shape[1] - 1, 1), evidence) < CHANCE)


def one_number(column: Column, values: Array) -> Floats:
    """For each row, the column's number, a date's days, or a vector's product with a fixed direction."""
    features = values if isinstance(column, Offset) else column.features(values)
    if column.width > 1 and not isinstance(column, Date):
        return features @ np.random.default_rng(0).standard_normal(column.width)
    return np.asarray(features.toarray() if hasattr(features, "indptr") else features, np.float64)[:, 0]


def _code_counts(column: Any, values: Array) -> Any:
    """As the column's `counts`. A row without any tag counts as a gap."""
    counts = column.counts(values).toarray().ravel()
    counts[-1] += np.sum(np.diff(values.indptr) == 0) if column.is_sparse else 0
    return counts


def _of_codes(column: Column, values: Array, novel: float) -> Histogram:
    each = _code_counts(column, values)[:-2]
    frequent = np.argsort(-each, kind="stable")[:BINNED_CATEGORIES]
    cuts = frequent[each[frequent] >= BIN_ROWS].tolist()
    counts = Histogram(cuts, [], []).counts(column, values)
    shares = counts / (counts.sum() or 1)
    # Values that will be new take the place of the rare known ones.
    moved = min(novel, shares[-3])
    shares[-3:-1] += [-moved, moved]
    return Histogram(cuts, shares.tolist(), [])


def _of_numbers(column: Column, values: Array, is_time: bool) -> Histogram:
    ordered = np.sort(numbers := one_number(column, values))[: np.sum(~np.isnan(numbers))]
    if not len(ordered):
        return Histogram([], [0.0, 1.0], [])
    # A cut lies midway between two values, so that rounding moves no value to another bin.
    ends = ordered[(BIN_ENDS * len(ordered)).astype(np.intp)]
    ends = ends[ends < ordered[-1]]
    inner = np.unique(ends / 2 + ordered[np.searchsorted(ordered, ends, "right")] / 2)
    low, high = ordered[0] - ROUNDING * abs(ordered[0]), ordered[-1] + ROUNDING * abs(ordered[-1])
    cuts = [] if is_time else [float(np.nextafter(low, -np.inf)), *inner.tolist(), float(high)]
    counts = Histogram(cuts, [], []).counts(column, values)
    count = 0 if isinstance(column, Offset) else DATE_POINTS if is_time else NUMBER_POINTS
    ranks = (np.arange(count) + 0.5) / count * len(ordered)
    return Histogram(cuts, (counts / counts.sum()).tolist(), ordered[ranks.astype(np.intp)].tolist())
