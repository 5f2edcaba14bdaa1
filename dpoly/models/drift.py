"""Histograms of a model's training columns (its *profile*), and the test of whether new rows have drifted from them."""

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

# The quantiles at which a numeric column's bins end. The extreme ones make a change visible even in a column
# that mostly holds a single value.
BIN_ENDS = np.array([0.01, 0.05, *np.arange(1, 10) / 10, 0.95, 0.99])
# A category gets a bin of its own if it is among the BINNED_CATEGORIES most frequent ones, and has at least
# BIN_ROWS rows.
BINNED_CATEGORIES, BIN_ROWS = 32, 20
# The profile keeps a numeric column's values at NUMBER_POINTS evenly spaced quantiles. A date column keeps
# more, because it has several cycles (month, day, weekday and hour) to represent.
NUMBER_POINTS, DATE_POINTS = 64, 256
# The population stability index takes logarithms of the bins' shares, so smaller shares are raised to this.
LEAST_SHARE = 1e-4
# A column has drifted if its population stability index is at least LEAST_INDEX, the usual threshold for a
# moderate shift, and the p-value of a G-test on its counts is below CHANCE.
LEAST_INDEX, CHANCE = 0.1, 1e-5
# A value counts as within the training range if it exceeds an end by at most this fraction of that end's
# magnitude, as rounding to float32 can make it do.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Histogram:
    """The training distribution of one column.

    `shares` has each bin's share of the training rows, and last the share of missing values.

    For a numeric column, `cuts` are the boundaries between the bins, and `points` are its values at evenly spaced
    quantiles. A date or time column has no cuts, because later rows always have later times.

    For a categorical column, `cuts` are the codes of the categories that have a bin of their own. Two more bins hold
    all other known categories, and the unknown ones.
    """

    cuts: list[float]
    shares: list[float]
    points: list[float]

    def counts(self, column: Any, values: Array) -> Floats:
        """Count the column's `values` in each bin, with the missing values last."""
        if column.is_coded:
            each = _code_counts(column, values)
            own = each[np.array(self.cuts, np.intp)]
            return np.array([*own, each[:-2].sum() - own.sum(), *each[-2:]], np.float64)
        numbers = one_number(column, values)
        bins = np.where(np.isnan(numbers), len(self.cuts) + 1, np.searchsorted(self.cuts, numbers))
        return np.bincount(bins, minlength=len(self.cuts) + 2).astype(np.float64)


@dataclass(frozen=True)
class TrainingProfile:
    """A histogram of each training column, or None for an identifier, taken from a sample of `rows` rows."""

    rows: int
    histograms: tuple[Histogram | None, ...]

    @classmethod
    def of(cls, schema: Schema, X: Array, novel: Sequence[float], time: str | None) -> "TrainingProfile":
        """Build the profile of the sample X. `time` names the column that orders the rows, if there is one.

        `novel` has, for each categorical column, the share of later rows that are expected to hold an unseen
        category even without any drift.
        """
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
        """Count the rows of X in each bin, for each column that has a histogram. The keys are column positions."""
        each = enumerate(zip(self.histograms, schema.all_columns, schema.split(X), strict=True))
        return {j: histogram.counts(column, values) for j, (histogram, column, values) in each if histogram}

    def shift(self, j: int, counts: Floats) -> tuple[float, bool]:
        """Compare new bin counts of column j with training. Return the population stability index, and
        whether it drifted.
        """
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
    """Reduce a column to one number for each row.

    That is the number itself, a date's days since 1970, or a vector's dot product with a fixed random
    direction.
    """
    features = values if isinstance(column, Offset) else column.features(values)
    if column.width > 1 and not isinstance(column, Date):
        return features @ np.random.default_rng(0).standard_normal(column.width)
    return np.asarray(features.toarray() if hasattr(features, "indptr") else features, np.float64)[:, 0]


def _code_counts(column: Any, values: Array) -> Any:
    """Count each category, then the unknown values, then the missing ones. A row with no tags counts as missing."""
    counts = column.counts(values).toarray().ravel()
    counts[-1] += np.sum(np.diff(values.indptr) == 0) if column.is_sparse else 0
    return counts


def _of_codes(column: Column, values: Array, novel: float) -> Histogram:
    each = _code_counts(column, values)[:-2]
    frequent = np.argsort(-each, kind="stable")[:BINNED_CATEGORIES]
    cuts = frequent[each[frequent] >= BIN_ROWS].tolist()
    counts = Histogram(cuts, [], []).counts(column, values)
    shares = counts / (counts.sum() or 1)
    # Later rows will hold some unseen categories by chance. Their expected share, `novel`, is moved from the
    # bin of rare known categories to the bin of unknown ones.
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
