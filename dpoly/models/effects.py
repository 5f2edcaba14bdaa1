"""Splits a network into a baseline, a curve for each input, and a surface for each pair of inputs.

This is the functional ANOVA under the inputs' training distributions, taken as independent: a curve averages
to 0, and so does a surface along either of its inputs. At depth 2 these terms sum to the raw prediction. At
depth 3 there are also terms of three inputs, which are not shown. Everything is computed from the weights,
with no pass over the data.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.axes import Inputs
from dpoly.models.explain import attributions, unit_slopes
from dpoly.models.network import Array, Network

USUAL_PAIRS = 6  # Effects show this many pairs, unless the user asks for another number.
# The search for the strongest pairs keeps a Gram matrix for each candidate input. The number of candidates is
# limited so that those matrices have about this many entries in total.
PAIR_CELLS = 2**24


@dataclass(frozen=True)
class Decomposition(Inputs):
    """The exact functional ANOVA of a network without product layers."""

    # A pair's surface is shown at no more than this many values of each input.
    pair_values: ClassVar[int] = 500

    @property
    def network(self) -> Network:
        return self.polynomial.network

    def _cube_products(self, projections: Floats) -> Floats:
        """For each factor of each cube, the product of the other two: (3, cubes, values)."""
        cubes = self.network.split(projections)[2]
        return cubes[[1, 2, 0]] * cubes[[2, 0, 1]]

    @cached_property
    def _product_means(self) -> Floats:
        """For each input, the mean of `_cube_products` over its distribution, of shape (inputs, 3, cubes)."""
        return np.array([self._cube_products(axis.support) @ axis.shares for axis in self.axes])

    @cached_property
    def _all_product_means(self) -> Floats:
        return self._product_means.sum(axis=0)

    def _alone(self, j: int, projections: Floats) -> Floats:
        """Return the terms that involve input j, averaged over all other inputs, as (outputs, values).

        `projections` holds what input j adds to the projections at each of those values.
        """
        network, others = self.network, self._all_product_means - self._product_means[j]
        activations = network.activations(projections)
        activations[network.n_squares :] += np.einsum("icn,ic->cn", network.split(projections)[2], others)
        return network.outputs.T @ activations + projections[: network.n_outputs]

    @cached_property
    def _means(self) -> Floats:
        """What each input adds to the mean raw prediction, of shape (inputs, outputs)."""
        if self.is_plain:
            squares = self.network.split(self.network.layer)[1] * self.polynomial.deviation
            return (squares**2).T @ self.network.outputs[: len(squares)]
        return np.array([self._alone(j, axis.support) @ axis.shares for j, axis in enumerate(self.axes)])

    @property
    def baseline(self) -> Floats:
        return self.network.intercept + self._means.sum(axis=0)

    def curve(self, j: int) -> Floats:
        """Return the effect of input j at each of its shown values, centred on 0, of shape (values, outputs)."""
        return self._alone(j, self.axes[j].shown).T - self._means[j]

    def _factors(self, j: int, projections: Floats) -> Floats:
        """Return the functions of input j from which its surfaces are built, with one row for each function.

        The surface of two inputs is a weighted sum of products of one such row of each input. `_pairing`
        gives the rows that are multiplied, and the weights.
        """
        products = self._cube_products(projections) - self._product_means[j][..., None]
        return np.vstack([projections[self.network.n_outputs :], *products])

    @cached_property
    def _pairing(self) -> tuple[Any, Floats]:
        """For each row of `_factors`, the other input's row that it multiplies, and that product's output weights."""
        k, rows = self.network.n_squares, 3 * self.network.n_cubes
        partner = np.concatenate([np.arange(k), k + np.roll(np.arange(2 * rows), rows)])
        return partner, np.vstack([2 * self.network.outputs[:k], *[self.network.outputs[k:]] * 6])

    def surface(self, i: int, j: int, rows: Any = slice(None), columns: Any = slice(None)) -> Floats:
        """Return the interaction of inputs i and j, of shape (outputs, values of i, values of j).

        `rows` and `columns` select among the values of i and of j.
        """
        partner, weights = self._pairing
        first, second = (
            self._factors(n, self.axes[n].shown[:, some]) for n, some in ((i, rows), (j, columns))
        )
        return np.array([(first.T * each) @ second[partner] for each in weights.T])

    def _gram(self, j: int) -> Floats:
        """Return the Gram matrix of input j's `_factors` under that input's distribution."""
        factors = self._factors(j, self.axes[j].support)
        return (factors * self.axes[j].shares) @ factors.T

    def _paired(self, gram: Floats) -> Floats:
        """Turn one input's Gram matrix into M, such that <M, another input's Gram matrix> is their surface's
        variance.
        """
        partner, weights = self._pairing
        return gram[np.ix_(partner, partner)] * (weights @ weights.T)

    @cached_property
    def _pair_variances(self) -> Floats:
        """For each input, the sum of the variances of its surfaces with all other inputs."""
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

    def strongest_pairs(self, count: int) -> list[tuple[int, int, float]]:
        """Return up to `count` triples (i, j, root mean square of their surface) with i < j, the strongest first.

        If there are many inputs, only those with the largest total interaction are searched.
        """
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
        """Return each source column's contribution to the raw prediction, and last the baseline.

        The shape is (rows, source columns + 1, outputs), and the sum over axis 1 is the raw prediction. A
        column gets its own curve and half of each of its surfaces. At depth 3, each monomial is split among
        its columns in proportion to their exponents.
        """
        if not self.is_plain:
            step = max(2**21 // (len(self.network.layer) + self.network.n_outputs * len(self.spans)), 1)
            return np.concatenate(
                [self._explain(X[i : i + step]) for i in range(0, max(X.shape[0], 1), step)]
            )
        parts = attributions(self.polynomial, self.encoding(X))
        parts += np.vstack([-self._means, self._means.sum(axis=0)])
        if self.schema.has_vectors:
            parts = np.add.reduceat(parts, np.cumsum([0, *(c.width for c in self.schema.all_columns)]), 1)
        return parts

    def _explain(self, X: Array) -> Floats:
        network = self.network
        projections = partial(self.projected, self.features(X), network.layer)
        (slopes, reach), count = unit_slopes(network, projections(slice(None))), network.n_outputs
        parts = np.array(
            [own[:count].T + (slopes * own[count:]).T @ reach for own in map(projections, self.spans)]
        )
        parts = self.by_column(parts - self._means[:, None])
        return np.concatenate([parts, np.broadcast_to(self.baseline, parts[:1].shape)]).transpose(1, 0, 2)
