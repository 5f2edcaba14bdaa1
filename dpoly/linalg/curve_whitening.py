"""Whitening for piecewise-linear curves, such that the length of a weight vector measures how rough its curves are.

An input's features are its "levels": one for each knot or category, and one for a missing value. For a
numeric input, the penalty is the sum of squared differences between the weights of neighbouring knots. Its
coordinates are that penalty's eigenvectors under the input's own distribution. These are called "waves",
since they oscillate, and the slowest have the most variance. For a category or a missing value, the penalty
is its squared weight.

Each input is scaled to a total variance of 1. It gets less if nearly all its rows have one level, and a
little more if the targets have narrow spikes in it. The coordinates of most variance are then rotated to be
uncorrelated across inputs, and all are whitened with shrinkage. So z has a nearly diagonal covariance, and no
levels x levels matrix is ever formed.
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
    """The basis functions ("waves") of one numeric input, from the smoothest to the most oscillating.

    `knots` is the slice of the input's knots among all features. Each row of `shapes` holds one wave's values
    at the knots. The rows are orthonormal when weighted by `mass`, each knot's fraction of the data.
    """

    knots: slice
    shapes: Floats
    mass: Floats

    @cached_property
    def _single(self) -> NDArray[np.float32]:
        return self.shapes.astype(np.float32)

    def shapes_like(self, values: NDArray[Any]) -> NDArray[Any]:
        """`shapes` in the dtype of `values`."""
        return self._single if values.dtype == np.float32 else self.shapes


@dataclass(frozen=True)
class CurveWhitening(JointWhitening):
    """Maps weights on z to weights on the curves' features: by `multipliers`, then `rotation`, then the `waves`.

    Input j has the features from `edges[j]` to `edges[j + 1]`. Its most common level, `common[j]`, is the
    reference level, whose feature is always 0. So the last step subtracts that level's weight from the
    input's other weights. The reference level keeps its own entry, which does not affect predictions but
    makes the map invertible.
    """

    edges: NDArray[np.intp]
    common: NDArray[np.intp]
    waves: tuple[Waves, ...]

    def of_columns(self, columns: NDArray[np.integer[Any]]) -> Self:
        """The whitening restricted to the sorted features `columns`, which must include every input's most
        common level.
        """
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
            # The constant wave has no coordinate in z. Subtracting its weight from the missing-value level
            # instead gives the same centred function.
            values[:, each.knots.stop] -= values[:, each.knots] @ each.mass
            values[:, each.knots] = (values[:, each.knots] * each.mass) @ each.shapes.T
        return super().weights_on_z(values)

    def _add_common(self, values: Floats, sign: int) -> Floats:
        """Adds, in place, `sign` times the weight of each input's most common level to the input's other weights."""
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
    least_variance: float,
    evidence: tuple[Floats, float] | None,
) -> CurveWhitening:
    """Builds the whitening for the features (levels) of curves.

    shares: each level's fraction of the rows.
    edges, common: the index at which each input's levels start, and the index of its most common level.
    numeric: whether each input has knots.
    alone: a mask of levels (sparse counts) that are not rotated, and whose input is not scaled to variance 1.
    joint_width: the most coordinates that are decorrelated across inputs.
    least_variance: an input with a smaller total variance than this is scaled as if it had this one.
    evidence: the covariance of each target with each feature, (targets, levels), and the sampling variance of
        such an estimate for a feature of variance 1. It is used to detect spikes, and may be None.
    """
    scales, variances, waves = np.ones(len(mean)), np.maximum(shares * (1 - shares), 0), []
    for first, end, has_knots in zip(edges[:-1], edges[1:], numeric, strict=True):
        own = slice(first, end - 1 if has_knots else end)
        if has_knots:
            shapes, mass, roughness = _waves(shares[own])
            present = shares[own].sum()
            waves.append(Waves(own, shapes, mass))
            # The first wave is constant, so it only tells whether the value is present. The missing-value
            # level already tells that, so this wave gets a scale of 0.
            scales[own] = np.append(0, roughness[1:] ** -0.5)
            variances[own] = present * scales[own] ** 2
        if not alone[first]:
            total = max(variances[own].sum(), least_variance)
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
    """A factor of 1 or more on each coordinate's variance, which weakens the penalty on the fast waves of spiky inputs.

    Without it, one input with narrow spikes would make validation choose a weak ridge, and the curves of all
    other inputs would fit noise. A wave is fast if its variance is below `fast_below`.

    Fast waves of different inputs are nearly uncorrelated, so each input is judged separately. The targets'
    coefficients on its fast waves are modelled as normal, with the variance `noise` plus a multiple of the
    wave's variance. The factor is the maximum-likelihood multiple, divided by the target variance that an
    average input explains. It never raises a wave's variance above `fast_below`.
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
    """The eigenvectors of the roughness penalty, the sum of squared differences between neighbouring knots.

    `shares` is each knot's fraction of the rows. Returns the eigenvectors as rows, the knot weights under
    which they are orthonormal, and the eigenvalues (each eigenvector's roughness) in rising order.
    """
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
