"""Describes each input of a fitted function, as the basis for its effects and importances.

An input is one number or one categorical column. Its `Axis` holds the values that it can take, their shares
of the training rows, and what each value adds to the network's projections.
"""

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

# The effect of a numeric input that has no curve is shown at this many evenly spaced values.
GRID = 33


@dataclass(frozen=True)
class Axis:
    """One input of a function, with its training distribution.

    `column` is the position of its source column, and `kind` is "number", "band", "date" or "category".

    `values` are the values at which its effect is shown, with None for a missing value. `shown` is what each of them
    adds to the projections, of shape (layer rows, values).

    `support` and `shares` are the input's distribution: it adds `support[:, i]` to the projections with the
    probability `shares[i]`. For an input with knots or categories, `support` is the same array as `shown`.
    """

    name: str
    column: int
    kind: str
    values: list[Any]
    shown: Floats
    support: Floats
    shares: Floats

    def spaced(self, count: int) -> Any:
        """Choose about `count` of `values` to show, and return their indices.

        They are the most frequent categories, or evenly spaced knots plus any missing value. Bands are all
        shown.
        """
        if self.kind == "band":
            return np.arange(len(self.values))
        if self.kind == "category":
            return np.sort(np.argsort(-self.shares, kind="stable")[:count])
        knots = len(self.values) - (self.values[-1] is None)
        spaced = np.unique(np.linspace(0, knots - 1, min(count, knots)).round().astype(np.intp))
        return np.append(spaced, np.arange(knots, len(self.values)))

    def pooled_shares(self, places: Any) -> Array:
        """Return the input's distribution restricted to the values with the indices `places`.

        For a number, the share of every other value goes to the nearest chosen one. For categories, the
        chosen shares are rescaled to sum to 1.
        """
        if self.kind == "category":
            return self.shares[places] / self.shares[places].sum()
        if self.support is self.shown:
            distances = np.abs(np.arange(len(self.values))[:, None] - places)
        else:
            distances = np.linalg.norm(self.support[..., None] - self.shown[:, None, places], axis=0)
        return np.bincount(distances.argmin(axis=1), self.shares, len(places))

    @property
    def shown_shares(self) -> Floats | None:
        """The share of the training rows at each of `values`, or None for a number without a curve."""
        return self.shares if self.support is self.shown else None


@dataclass(frozen=True)
class Inputs(ABC):
    """The inputs of a fitted function. This is the base of the classes that split the function into effects.

    `ranges` holds the lowest and the highest training value of each numeric feature, if the model has them.
    `points` holds the training values of number and date columns at evenly spaced quantiles, by column position.

    Separate, independent inputs describe some columns badly, such as a date, whose parts depend on each other. With
    `on_points`, each such column becomes a single input that takes the values in `points`.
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
        """Whether every feature is a number exactly as it was given.

        Such a model may have too many features to loop over, so its effects use vectorised formulas.
        """
        return self.curves is None and self.schema.is_plain

    @cached_property
    def owners(self) -> Any:
        """For each input, the position of the source column that it belongs to."""
        counts = [1 if column.is_coded else column.width for column in self.schema.columns or ()]
        return np.repeat(np.arange(len(counts)), counts) if counts else np.arange(self.schema.width)

    @cached_property
    def spans(self) -> list[slice]:
        """For each input, the slice of the polynomial's features that encode it."""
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
        """The positions of the columns whose importance must be computed from their `points`.

        They are the dates, whose parts depend on each other, and the numbers whose curve has only two knots
        with training values between them, so that the knots do not describe their distribution.
        """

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
        """Return a single `Axis` for column j, whose distribution is uniform over its `points`, plus missing values."""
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
        """Return the fields `values`, `shown`, `support` and `shares` of the `Axis` of input j.

        `number` is the input's index among the numeric inputs, which is its column in `ranges`.
        """
        span, categories = self.spans[j], column.names() if column.is_coded else None
        weights, mean = self.polynomial.layer[:, span], self.polynomial.center[span]
        if self.curves is None and categories is None:
            # For a number without a curve, only the mean and the standard deviation are known. Its
            # distribution is taken as normal, and represented by the three points of Gauss-Hermite
            # quadrature.
            spread = self.polynomial.deviation[span] * [-1, 0, 1]
            low, high = mean + 2 * spread[::2] if self.ranges is None else self.ranges[:, number]
            grid = np.unique(np.linspace(low, high, GRID))
            return (
                grid.tolist(),
                weights * (grid - mean),
                weights * np.sqrt(3) * spread,
                np.array([1, 4, 1]) / 6,
            )
        # One level of each input has no feature, so its share is 1 minus the others'. It is the missing value
        # for a categorical column without curves, and otherwise the most common level.
        own = None if self.curves is None else self.curves.inputs[j]
        if own is None:
            weights, mean = np.pad(weights, ((0, 0), (0, 1))), np.append(mean, 0)
        absent, shares, projections = -1 if own is None else own.common, mean.copy(), weights.copy()
        shares[absent], projections[:, absent] = max(1 - mean.sum(), 0), 0
        if column.is_coded and column.is_sparse:
            # A row may have several tags, so their mean counts need not sum to 1, and are normalised. Each
            # tag's effect is then shown with the average number of other tags beside it.
            shares = shares / shares.sum()
            mean = shares
        projections -= (weights @ mean)[:, None]
        values = [*(own.knots.tolist() if own and own.knots is not None else categories or ()), None]
        count = len(values) - (shares[-1] < 1e-7 and len(values) > 1)
        # Knots that were added for a forecast lie beyond the training range and have no rows, so they are
        # dropped.
        is_knot = own is not None and own.knots is not None and self.ranges is not None and not own.banded
        beyond = np.sum(own.knots[1:] > self.ranges[1, number]) if is_knot else 0  # type: ignore[union-attr, index]
        kept = np.delete(np.arange(count), np.arange(len(values) - 1 - beyond, len(values) - 1))
        projections = projections[:, kept] if beyond else projections[:, :count]
        return [values[i] for i in kept], projections, projections, shares[kept]

    def by_column(self, values: Floats) -> Floats:
        """Sum `values`, whose first axis runs over the inputs, over the inputs of each source column."""
        sums = np.zeros((len(self.schema.columns or ()) or self.schema.width, *values.shape[1:]))
        np.add.at(sums, self.owners, values)
        return sums

    @abstractmethod
    def variances(self) -> Floats:
        """For each input, the variance of all terms that involve it, summed over the outputs."""

    def importances(self) -> Floats:
        """Return each input's importance, scaled so that they sum to 1.

        A column's importance is the square root of its variance. It is divided among the column's inputs in
        proportion to their variances.
        """
        variances = self.variances()
        totals = self.by_column(variances)
        sizes: Any = totals
        if self._needing_points:
            joined = replace(self, on_points=True)
            sizes = np.bincount([axis.column for axis in joined.axes], joined.variances(), len(totals))
        shares = np.sqrt(sizes) / (np.sqrt(sizes).sum() or 1)
        return variances * (shares / np.where(totals > 0, totals, 1))[self.owners]

    def features(self, X: Array) -> Array:
        """Encode X as the function's features. Sparse features are returned as CSC, whose columns are quick
        to slice.
        """
        features = self.encoding(X)
        return features.tocsc() if hasattr(features, "indptr") else features

    def projected(self, features: Array, layer: Floats, span: slice) -> Floats:
        """Return what the centred features in `span` add to the projections on `layer`, as (layer rows, data rows)."""
        weights, center = layer[:, span], self.polynomial.center[span]
        if not hasattr(features, "indptr"):
            return weights @ (features[:, span] - center).T
        return (features[:, span] @ weights.T - weights @ center).T
