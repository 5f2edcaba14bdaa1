"""A network as a baseline, a curve for each input, and a surface for each pair of inputs.

This is the functional ANOVA under the inputs' own distributions, taken as independent: a curve averages to 0, and
so does a surface along either of its inputs. At depth 2 these terms sum to the raw prediction. At depth 3 the terms
of three inputs remain. All of it follows from the weights, with no pass over the data.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dpoly.columns.date import Date
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.encoding import Encoding
from dpoly.models.explain import attributions, unit_slopes
from dpoly.models.network import Array, Network
from dpoly.models.polynomial import Polynomial
from dpoly.models.schema import Schema

GRID = 33  # A numeric input without a curve is shown at this many values.
PAIR_CELLS = 2**24  # The search for pairs holds this many numbers.


@dataclass(frozen=True)
class Axis:
    """One input of the source column number `column`. `kind` is "number", "date" or "category".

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

    def most_frequent(self, count: int) -> Any:
        """The places of so many categories, in their order, or of all values of a number."""
        if self.kind != "category":
            return np.arange(len(self.values))
        return np.sort(np.argsort(-self.shares, kind="stable")[:count])

    @property
    def shown_shares(self) -> Floats | None:
        return self.shares if self.support is self.shown else None


@dataclass(frozen=True)
class Decomposition:
    """`ranges` is the lowest and the highest value of each feature that is a number, where the model has them."""

    polynomial: Polynomial
    encoding: Encoding
    ranges: Floats | None

    @property
    def schema(self) -> Schema:
        return self.encoding.schema

    @property
    def curves(self) -> Curves | None:
        return self.encoding.curves

    @property
    def network(self) -> Network:
        return self.polynomial.network

    @property
    def is_plain(self) -> bool:
        """Whether each feature is a number as it was given. There may then be too many to go through one by one."""
        return self.curves is None and self.schema.is_plain

    @cached_property
    def _owners(self) -> Any:
        """The number of each input's column."""
        counts = [1 if column.is_coded else column.width for column in self.schema.columns or ()]
        return np.repeat(np.arange(len(counts)), counts) if counts else np.arange(self.schema.width)

    @cached_property
    def _spans(self) -> list[slice]:
        """The features of the polynomial that each input has."""
        columns = (self.schema.all_columns[j] for j in self._owners)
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
                    else "number"
                )
                axes.append(Axis(name, j, kind, *self._levels(len(axes), column, numbers)))
                numbers += not column.is_coded
        return axes

    def _levels(self, j: int, column: Any, number: int) -> tuple[list[Any], Floats, Floats, Floats]:
        """Of input j, which is that `number` among those that are numbers."""
        span, categories = self._spans[j], column.names() if column.is_coded else None
        weights, mean = self.network.layer[:, span], self.polynomial.center[span]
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
        projections = projections[:, :count]
        return values[:count], projections, projections, shares[:count]

    def _cube_products(self, projections: Floats) -> Floats:
        """For each factor of each cube, the product of the other two: (3, cubes, values)."""
        cubes = self.network.split(projections)[2]
        return cubes[[1, 2, 0]] * cubes[[2, 0, 1]]

    @cached_property
    def _product_means(self) -> Floats:
        """(inputs, 3, cubes)."""
        return np.array([self._cube_products(axis.support) @ axis.shares for axis in self.axes])

    @cached_property
    def _all_product_means(self) -> Floats:
        return self._product_means.sum(axis=0)

    def _alone(self, j: int, projections: Floats) -> Floats:
        """The mean over the other inputs of the terms that hold input j, (outputs, values)."""
        network, others = self.network, self._all_product_means - self._product_means[j]
        activations = network.activations(projections)
        activations[network.n_squares :] += np.einsum("icn,ic->cn", network.split(projections)[2], others)
        return network.outputs.T @ activations + projections[: network.n_outputs]

    @cached_property
    def _means(self) -> Floats:
        """(inputs, outputs)."""
        if self.is_plain:
            squares = self.network.split(self.network.layer)[1] * self.polynomial.deviation
            return (squares**2).T @ self.network.outputs[: len(squares)]
        return np.array([self._alone(j, axis.support) @ axis.shares for j, axis in enumerate(self.axes)])

    @property
    def baseline(self) -> Floats:
        return self.network.intercept + self._means.sum(axis=0)

    def curve(self, j: int) -> Floats:
        """(values, outputs)."""
        return self._alone(j, self.axes[j].shown).T - self._means[j]

    def _factors(self, j: int, projections: Floats) -> Floats:
        """A surface is a sum of products of one such row of each input. `_pairing` says which, and their weights."""
        products = self._cube_products(projections) - self._product_means[j][..., None]
        return np.vstack([projections[self.network.n_outputs :], *products])

    @cached_property
    def _pairing(self) -> tuple[Any, Floats]:
        k, rows = self.network.n_squares, 3 * self.network.n_cubes
        partner = np.concatenate([np.arange(k), k + np.roll(np.arange(2 * rows), rows)])
        return partner, np.vstack([2 * self.network.outputs[:k], *[self.network.outputs[k:]] * 6])

    def surface(self, i: int, j: int, rows: Any = slice(None), columns: Any = slice(None)) -> Floats:
        """(outputs, values of i, values of j), for all of those values or some."""
        partner, weights = self._pairing
        first, second = (
            self._factors(n, self.axes[n].shown[:, some]) for n, some in ((i, rows), (j, columns))
        )
        return np.array([(first.T * each) @ second[partner] for each in weights.T])

    def _gram(self, j: int) -> Floats:
        factors = self._factors(j, self.axes[j].support)
        return (factors * self.axes[j].shares) @ factors.T

    def _paired(self, gram: Floats) -> Floats:
        """The matrix whose inner product with another input's Gram matrix is the variance of their surface."""
        partner, weights = self._pairing
        return gram[np.ix_(partner, partner)] * (weights @ weights.T)

    @cached_property
    def _pair_variances(self) -> Floats:
        """For each input, the sum over its surfaces."""
        inputs = range(len(self.axes))
        total = sum(map(self._gram, inputs))
        return np.maximum([np.vdot(gram, self._paired(total - gram)) for gram in map(self._gram, inputs)], 0)

    def variances(self) -> Floats:
        """For each input, the variance of its curve and of all its surfaces, summed over the outputs."""
        if self.is_plain and not self.network.n_cubes:
            linear, squares, _ = self.network.split(self.network.layer * self.polynomial.deviation)
            paired = (squares @ squares.T) * (self.network.outputs @ self.network.outputs.T)
            own = np.sum((self.network.outputs.T @ squares**2) ** 2, axis=0)
            return np.maximum(
                np.sum(linear**2, axis=0) + 4 * np.sum(squares * (paired @ squares), axis=0) - 2 * own, 0
            )
        curves = (self._alone(j, axis.support).T - self._means[j] for j, axis in enumerate(self.axes))
        alone = [np.sum(axis.shares @ curve**2) for axis, curve in zip(self.axes, curves, strict=True)]
        return alone + self._pair_variances

    def by_column(self, values: Floats) -> Floats:
        """The sums over each source column of values whose first axis is the inputs."""
        sums = np.zeros((len(self.schema.columns or ()) or self.schema.width, *values.shape[1:]))
        np.add.at(sums, self._owners, values)
        return sums

    def importances(self) -> Floats:
        """Each input's share. A column has the root of its inputs' variances, which they share in proportion."""
        variances = self.variances()
        sizes = np.sqrt(self.by_column(variances))
        return variances / np.where(sizes > 0, sizes * sizes.sum(), 1)[self._owners]

    def strongest_pairs(self, count: int) -> list[tuple[int, int, float]]:
        """Inputs i < j, and the root mean square of their surface. It searches the inputs that interact most."""
        most = max(PAIR_CELLS // max(len(self._pairing[0]), 128) ** 2, 8)
        inputs = np.sort(np.argsort(-self._pair_variances, kind="stable")[:most])
        grams = np.array([self._gram(j) for j in inputs])
        paired = np.array([self._paired(gram).ravel() for gram in grams])
        variances = np.triu(grams.reshape(len(inputs), -1) @ paired.T, 1)
        order = np.argsort(-variances, axis=None, kind="stable")[:count]
        return [
            (int(inputs[i]), int(inputs[j]), float(np.sqrt(variances[i, j])))
            for i, j in zip(*np.unravel_index(order, variances.shape), strict=True)
            if variances[i, j] > 0
        ]

    def explain(self, X: Array) -> Floats:
        """(rows, source columns + 1, outputs), which sums to the raw prediction. The last entry is the baseline.

        A column gets its own curve and half of each of its surfaces. At depth 3, a product is split among its columns
        in proportion to their exponents.
        """
        if not self.is_plain:
            step = max(2**21 // (len(self.network.layer) + self.network.n_outputs * len(self._spans)), 1)
            return np.concatenate(
                [self._explain(X[i : i + step]) for i in range(0, max(X.shape[0], 1), step)]
            )
        parts = attributions(self.polynomial, self.encoding(X))
        parts += np.vstack([-self._means, self._means.sum(axis=0)])
        if self.schema.has_vectors:
            parts = np.add.reduceat(parts, np.cumsum([0, *(c.width for c in self.schema.all_columns)]), 1)
        return parts

    def _explain(self, X: Array) -> Floats:
        features = self.encoding(X)
        features = features.tocsc() if hasattr(features, "indptr") else features
        network, center = self.network, self.polynomial.center

        def projections(span: slice) -> Floats:
            weights = network.layer[:, span]
            if not hasattr(features, "indptr"):
                return weights @ (features[:, span] - center[span]).T
            return (features[:, span] @ weights.T - weights @ center[span]).T

        (slopes, reach), count = unit_slopes(network, projections(slice(None))), network.n_outputs
        parts = np.array(
            [own[:count].T + (slopes * own[count:]).T @ reach for own in map(projections, self._spans)]
        )
        parts = self.by_column(parts - self._means[:, None])
        return np.concatenate([parts, np.broadcast_to(self.baseline, parts[:1].shape)]).transpose(1, 0, 2)
