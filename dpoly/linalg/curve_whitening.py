"""The solver's coordinates for curves, in which the length of a weight vector measures how rough its curves are.

A numeric input costs the squared differences between neighbouring knots. Its coordinates are the eigenvectors of
that cost under the input's own distribution: waves, of which the slowest have the most variance. A category or a
gap costs its own squared weight. Each input is scaled to a total variance of 1, and a little more where the targets
show spikes in it. The coordinates of most variance are then rotated to be uncorrelated across inputs, and all are
whitened with shrinkage. So z has a nearly diagonal covariance, and no levels x levels matrix is ever formed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.linalg import eigh_tridiagonal

from dpoly.linalg.joint_whitening import Covariance, JointWhitening, shrunk
from dpoly.linalg.krylov import Floats


@dataclass(frozen=True)
class Waves:
    """`shapes` has a row of values at the knots for each coordinate. The rows are orthonormal under `mass`."""

    knots: slice
    shapes: Floats
    mass: Floats

    @cached_property
    def _single(self) -> NDArray[np.float32]:
        return self.shapes.astype(np.float32)

    def shapes_like(self, values: NDArray[Any]) -> NDArray[Any]:
        """The shapes in the precision of these values."""
        return self._single if values.dtype == np.float32 else self.shapes


@dataclass(frozen=True)
class CurveWhitening(JointWhitening):
    """From z to the levels: `multipliers`, then `rotation` on the coordinates `leading`, then each input's `waves`.

    The features leave out each input's `common` level, so its weight is last subtracted from the input's others.
    It keeps its own place, where it has no effect on predictions and makes the map invertible.
    """

    edges: NDArray[np.intp]
    common: NDArray[np.intp]
    waves: tuple[Waves, ...]

    def of_columns(self, columns: NDArray[np.integer[Any]]) -> Self:
        """The common levels must be among them."""
        waves = tuple(
            replace(each, knots=slice(*np.searchsorted(columns, [each.knots.start, each.knots.stop])))
            for each in self.waves
        )
        edges, common = (np.searchsorted(columns, each) for each in (self.edges, self.common))
        return replace(super().of_columns(columns), edges=edges, common=common, waves=waves)

    def weights_on_x(self, weights: Floats, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        values = super().weights_on_x(weights, weights.dtype)
        for each in self.waves:
            values[:, each.knots] = values[:, each.knots] @ each.shapes_like(values)
        return self._add_common(values, -1).astype(dtype, copy=False)

    def gradient_on_z(self, gradient: Floats, dtype: DTypeLike = np.float64) -> Floats:
        values = np.array(gradient, ndmin=2, order="C")
        values[:, self.common] -= np.add.reduceat(values, self.edges[:-1], axis=1) - values[:, self.common]
        for each in self.waves:
            values[:, each.knots] = values[:, each.knots] @ each.shapes_like(values).T
        return super().gradient_on_z(values).reshape(gradient.shape)

    def weights_on_z(self, weights: Floats) -> Floats:
        values = self._add_common(weights.copy(), 1)
        for each in self.waves:
            # The constant wave is switched off. Moving it to the level of the gap keeps the function as it is.
            values[:, each.knots.stop] -= values[:, each.knots] @ each.mass
            values[:, each.knots] = (values[:, each.knots] * each.mass) @ each.shapes.T
        return super().weights_on_z(values)

    def _add_common(self, values: Floats, sign: int) -> Floats:
        common = values[:, self.common]
        values += np.repeat(sign * common, np.diff(self.edges), axis=1)
        values[:, self.common] = common
        return values


def curve_whitening(
    mean: Floats,
    shares: Floats,
    edges: NDArray[np.intp],
    common: NDArray[np.intp],
    numeric: Sequence[bool],
    alone: NDArray[np.bool_],
    covariance: Covariance,
    joint_width: int,
    shrinkage: float,
    evidence: tuple[Floats, float] | None,
) -> CurveWhitening:
    """`shares` is each level's share of the rows. The levels that `alone` marks are not rotated, and keep their
    own variances.

    `evidence` is the covariance of each target with the features, (targets, levels), and the variance of that
    estimate for a feature of variance 1.
    """
    scales, variances, waves = np.ones(len(mean)), np.maximum(shares * (1 - shares), 0), []
    for first, end, has_knots in zip(edges[:-1], edges[1:], numeric, strict=True):
        own = slice(first, end - 1 if has_knots else end)
        if has_knots:
            shapes, mass, roughness = _waves(shares[own])
            present = shares[own].sum()
            waves.append(Waves(own, shapes, mass))
            # The first wave is constant. It only repeats what the gap's level says, and so is switched off.
            scales[own] = np.append(0, roughness[1:] ** -0.5)
            variances[own] = present * scales[own] ** 2
        if (total := variances[own].sum()) and not alone[first]:
            scales[own] /= np.sqrt(total)
            variances[own] /= total
    if evidence is not None and waves:
        products = evidence[0].copy()
        products[:, common] = -np.add.reduceat(products, edges[:-1], axis=1)
        factors = _spikiness(waves, variances, products, evidence[1], fast_below=shrinkage**2)
        scales, variances = scales * np.sqrt(factors), variances * factors
    scales[variances < 1e-12] = 0
    scaled = CurveWhitening(
        mean, scales, variances, None, np.zeros(0, np.intp), np.eye(0), edges, common, tuple(waves)
    )
    return shrunk(scaled, alone, covariance, joint_width, shrinkage)


def _spikiness(
    waves: Sequence[Waves], variances: Floats, products: Floats, noise: float, fast_below: float
) -> Floats:
    """For each coordinate, a factor of 1 or more on its variance, which makes the fast waves of a spiky input cheaper.

    Without it, one input with spikes pulls the ridge down, and the curves of all the others fill with noise. Fast
    waves of different inputs are nearly uncorrelated, so each input's own can be judged alone: the targets'
    coefficients on them are taken as normal, with a variance of `noise` plus a multiple of the wave's. The factor is
    the most likely multiple, over the variance of the targets that an average input explains. It lifts no wave
    above `fast_below`.
    """
    squares = [np.mean((products[:, each.knots] @ each.shapes.T) ** 2, axis=0) for each in waves]
    usual = np.mean([each.sum() for each in squares])
    factors, multiples = np.ones(len(variances)), 2 ** np.arange(0, 14, 0.25)
    for each, seen in zip(waves, squares, strict=True):
        own = variances[each.knots]
        fast = (own > 0) & (own < fast_below)
        expected = usual * multiples[:, None] * own[fast] + noise
        best = multiples[np.argmin(np.sum(np.log(expected) + seen[fast] / expected, axis=1))]
        factors[each.knots][fast] = np.minimum(best, fast_below / own[fast])
    return factors


def _waves(shares: Floats) -> tuple[Floats, Floats, Floats]:
    """The eigenvectors of the sum of squared differences, the mass that they are orthonormal under, and their sums."""
    mass = shares + 1e-3 * shares.mean() + 1e-12
    mass /= mass.sum()
    root, neighbours = np.sqrt(mass), np.full(len(mass), 2.0)
    neighbours[0] -= 1
    neighbours[-1] -= 1
    # LAPACK's other fast driver, stemr, fails to converge on some of these matrices.
    roughness, vectors = eigh_tridiagonal(
        neighbours / mass, -1 / (root[1:] * root[:-1]), lapack_driver="stevd"
    )
    return np.ascontiguousarray(vectors.T / root), mass, roughness
