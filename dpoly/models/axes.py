"""A function's inputs: the values that each can take, their shares of the rows, and their parts of the projections."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpoly.columns.date import Date
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.encoding import Encoding
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial
from dpoly.models.schema import Schema

GRID = 33  # A numeric input without a curve is shown at this many values.


@dataclass(frozen=True)
class Axis:
    """One input of the source column number `column`. `kind` is "number", "band", "date" or "category".

    `values` are where it is shown, with None for a gap, and `shown` its part of the layer's projections there,
    (layer rows, values). `shares` gives the rows' distribution over the projections `support`. Where the input has
    levels, those are the same as `shown`.
    """

    name: str
    column: int
    kind: str
    values: list[Any]
    shown: Floats
    support: Floats
    shares: Floats

    def spaced(self, count: int) -> Any:
        """The places of so many frequent categories, or of up to so many evenly spaced knots and any gap."""
        if self.kind == "band":
            return np.arange(len(self.values))
        if self.kind == "category":
            return np.sort(np.argsort(-self.shares, kind="stable")[:count])
        knots = len(self.values) - (self.values[-1] is None)
        spaced = np.unique(np.linspace(0, knots - 1, min(count, knots)).round().astype(np.intp))
        return np.append(spaced, np.arange(knots, len(self.values)))

    def pooled_shares(self, places: Any) -> Array:
        """A distribution over these values alone. A number's other values count for the nearest."""
        if self.kind == "category":
            return self.shares[places] / self.shares[places].sum()
        if self.support is self.shown:
            distances = np.abs(np.arange(len(self.values))[:, None] - places)
        else:
            distances = np.linalg.norm(self.support[..., None] - self.shown[:, None, places], axis=0)
        return np.bincount(distances.argmin(axis=1), self.shares, len(places))

    @property
    def shown_shares(self) -> Floats | None:
        return self.shares if self.support is self.shown else None


@dataclass(frozen=True)
class Inputs(ABC):
    """`ranges` is the lowest and the highest value of each feature that is a number, where the model has them.

    `points` has typical values of columns, by their position. With `on_points`, a column that its own axes describe
    badly is one input, which takes those values.
    """

    polynomial: Polynomial
    encoding: Encoding
    ranges: Floats | None
    points: dict[int, Floats] = field(default_factory=dict)
    on_points: bool = False

    @property
    def schema(self) -> Schema:
        return self.encoding.schema

    @property
    def curves(self) -> Curves | None:
        return self.encoding.curves

    @property
    def is_plain(self) -> bool:
        """Whether each feature is a number as it was given. There may then be too many to go through one by one."""
        return self.curves is None and self.schema.is_plain

    @cached_property
    def owners(self) -> Any:
        """The number of each input's column."""
        counts = [1 if column.is_coded else column.width for column in self.schema.columns or ()]
        return np.repeat(np.arange(len(counts)), counts) if counts else np.arange(self.schema.width)

    @cached_property
    def spans(self) -> list[slice]:
        """The features of the polynomial that each input has."""
        columns = (self.schema.all_columns[j] for j in self.owners)
        plain = np.cumsum([0, *(column.width if column.is_coded else 1 for column in columns)])
        return list(
            itertools.starmap(slice, itertools.pairwise(plain if self.curves is None else self.curves.edges))
        )

    @cached_property
    def axes(self) -> list[Axis]:
        axes: list[Axis] = []
        taken, numbers = {column.name for column in self.schema.all_columns}, 0
        for j, column in enumerate(self.schema.all_columns):
            for part, name in enumerate([column.name] if column.is_coded else column.labels()):
                while name != column.name and name in taken:
                    name += "_"
                kind = (
                    "category"
                    if column.is_coded
                    else "date"
                    if isinstance(column, Date) and not part
                    else "band"
                    if self.curves and self.curves.inputs[len(axes)].banded
                    else "number"
                )
                axes.append(Axis(name, j, kind, *self._levels(len(axes), column, numbers)))
                numbers += not column.is_coded
        if not self.on_points:
            return axes
        kept = [axis for axis in axes if axis.column not in self._needing_points]
        return kept + [self._on_points(j, axes) for j in self._needing_points]

    @cached_property
    def _needing_points(self) -> list[int]:
        """The dates, whose parts depend on each other, and the numbers whose rows lie between two lone knots."""

        def is_straight(j: int) -> bool:
            own = self.curves.inputs[int(np.searchsorted(self.owners, j))] if self.curves else None
            knots = own.knots if own and not own.banded else None
            return (
                knots is not None
                and not np.isin(self.points[j], knots).all()
                and np.sum(knots <= self.points[j][-1]) <= 2
            )

        return [j for j in self.points if isinstance(self.schema.all_columns[j], Date) or is_straight(j)]

    def _on_points(self, j: int, axes: list[Axis]) -> Axis:
        column, own, points = (
            self.schema.all_columns[j],
            np.flatnonzero(self.owners == j),
            np.append(self.points[j], np.nan),
        )
        X, start = (
            np.zeros((len(points), self.schema.width)),
            sum(each.slots for each in self.schema.all_columns[:j]),
        )
        X[:, start : start + column.slots] = (
            Date.values_of(points) if isinstance(column, Date) else points[:, None]
        )
        span = slice(self.spans[own[0]].start, self.spans[own[-1]].stop)
        support, first = self.projected(self.features(X), self.polynomial.layer, span), axes[own[0]]
        gaps = first.shares[-1] if first.values[-1] is None else 0.0
        shares = np.append(np.full(len(points) - 1, (1 - gaps) / (len(points) - 1)), gaps)
        support -= (support @ shares)[:, None]
        return replace(first, values=[*points[:-1], None], shown=support, support=support, shares=shares)

    def _levels(self, j: int, column: Any, number: int) -> tuple[list[Any], Floats, Floats, Floats]:
        """Of input j, which is that `number` among those that are numbers."""
        span, categories = self.spans[j], column.names() if column.is_coded else None
        weights, mean = self.polynomial.layer[:, span], self.polynomial.center[span]
        if self.curves is None and categories is None:
            # Only a plain number's mean and deviation are known. Three points stand for a normal distribution.
            spread = self.polynomial.deviation[span] * [-1, 0, 1]
            low, high = mean + 2 * spread[::2] if self.ranges is None else self.ranges[:, number]
            grid = np.unique(np.linspace(low, high, GRID))
            return (
                grid.tolist(),
                weights * (grid - mean),
                weights * np.sqrt(3) * spread,
                np.array([1, 4, 1]) / 6,
            )
        # One level has no feature: the gap of a plain text column, or the common level of a curve.
        own = None if self.curves is None else self.curves.inputs[j]
        if own is None:
            weights, mean = np.pad(weights, ((0, 0), (0, 1))), np.append(mean, 0)
        absent, shares, projections = -1 if own is None else own.common, mean.copy(), weights.copy()
        shares[absent], projections[:, absent] = max(1 - mean.sum(), 0), 0
        if column.is_coded and column.is_sparse:
            # A row may have several tags. Each is shown beside the average number of others.
            shares = shares / shares.sum()
            mean = shares
        projections -= (weights @ mean)[:, None]
        values = [*(own.knots.tolist() if own and own.knots is not None else categories or ()), None]
        count = len(values) - (shares[-1] < 1e-7 and len(values) > 1)
        # The knots of a forecast lie beyond the training range, and belong to no row.
        is_knot = own is not None and own.knots is not None and self.ranges is not None and not own.banded
        beyond = np.sum(own.knots[1:] > self.ranges[1, number]) if is_knot else 0  # type: ignore[union-attr, index]
        kept = np.delete(np.arange(count), np.arange(len(values) - 1 - beyond, len(values) - 1))
        projections = projections[:, kept] if beyond else projections[:, :count]
        return [values[i] for i in kept], projections, projections, shares[kept]

    def by_column(self, values: Floats) -> Floats:
        """The sums over each source column of values whose first axis is the inputs."""
        sums = np.zeros((len(self.schema.columns or ()) or self.schema.width, *values.shape[1:]))
        np.add.at(sums, self.owners, values)
        return sums

    @abstractmethod
    def variances(self) -> Floats:
        """For each input, the variance of the terms that hold it, summed over the outputs."""

    def importances(self) -> Floats:
        """Each input's share. A column has the root of its variance, which its inputs share in proportion to theirs."""
        variances = self.variances()
        totals = self.by_column(variances)
        sizes: Any = totals
        if self._needing_points:
            joined = replace(self, on_points=True)
            sizes = np.bincount([axis.column for axis in joined.axes], joined.variances(), len(totals))
        shares = np.sqrt(sizes) / (np.sqrt(sizes).sum() or 1)
        return variances * (shares / np.where(totals > 0, totals, 1))[self.owners]

    def features(self, X: Array) -> Array:
        """The function's features, in a form whose columns are quick to take."""
        features = self.encoding(X)
        return features.tocsc() if hasattr(features, "indptr") else features

    def projected(self, features: Array, layer: Floats, span: slice) -> Floats:
        """The part of the projections on `layer` that these features give, (layer rows, rows)."""
        weights, center = layer[:, span], self.polynomial.center[span]
        if not hasattr(features, "indptr"):
            return weights @ (features[:, span] - center).T
        return (features[:, span] @ weights.T - weights @ center).T
