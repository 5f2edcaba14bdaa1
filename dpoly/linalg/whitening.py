"""Whitening, which defines the coordinates that the solver works in: z = Pᵀ(x - mean).

P is applied to weights and gradients, never to the data, so sparse data stays sparse. A weight vector u on z
gives the same projection as the weight vector P u on x - mean. All vectors are stored as rows.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.linalg import cholesky, get_blas_funcs, get_lapack_funcs, solve_triangular

from dpoly.linalg.counts import Counts
from dpoly.linalg.krylov import Floats, block_krylov


@dataclass(frozen=True)
class Whitening:
    """The simplest whitening, P = diag(multipliers), and the base class of the others. A constant column's
    multiplier is 0.

    `variances` and `axes` are the eigenvalues and eigenvectors (as rows) of the covariance of z. If `axes` is
    None, `variances` is a diagonal approximation of that covariance. `counts` is set if some features are
    sparse counts.
    """

    mean: Floats
    multipliers: Floats
    variances: Floats
    axes: Floats | None
    counts: Counts | None = field(default=None, kw_only=True)

    @property
    def typical_variance(self) -> float:
        """The variance of z along a direction that a fit is likely to use."""
        return float(self.variances.mean())

    def random_vectors(self, rng: np.random.Generator, count: int) -> Floats:
        """`count` random vectors on z to start a search for eigenvectors. They are 0 on constant columns,
        unless all are constant.
        """
        live = self.multipliers > 0
        return rng.standard_normal((count, len(live))) * (live if live.any() else 1)

    def weights_on_x(self, weights: Floats, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        """Converts each row u of weights on z into the equivalent weights P u on x - mean."""
        return (weights * self.multipliers).astype(dtype, copy=False)

    def gradient_on_z(self, gradient: Floats, dtype: DTypeLike = np.float64) -> Floats:
        """Converts each row g of a gradient in the weights on x - mean into the gradient Pᵀg in the weights on z."""
        return gradient * self.multipliers.astype(gradient.dtype)

    def weights_on_z(self, weights: Floats) -> Floats:
        """The inverse of `weights_on_x`."""
        return np.divide(weights, self.multipliers, out=np.zeros_like(weights), where=self.multipliers > 0)


@dataclass(frozen=True)
class DenseWhitening(Whitening):
    """P = diag(multipliers) Tᵀ, where T is the lower triangular matrix `triangle`, stored in the dtype of the
    data's blocks.
    """

    triangle: NDArray[Any]

    def weights_on_x(self, weights: Floats, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        return super().weights_on_x(self._times(weights, True, dtype), dtype)

    def gradient_on_z(self, gradient: Floats, dtype: DTypeLike = np.float64) -> Floats:
        return self._times(gradient * self.multipliers, False, dtype).astype(np.float64)

    def weights_on_z(self, weights: Floats) -> Floats:
        return solve_triangular(self.triangle, super().weights_on_z(weights).T, lower=True, trans="T").T

    def _times(self, rows: Floats, transpose: bool, dtype: DTypeLike) -> NDArray[Any]:
        trmm = get_blas_funcs("trmm", dtype=dtype)
        return trmm(1.0, self.triangle, rows.T, lower=True, trans_a=transpose).T


@dataclass(frozen=True)
class LowRankWhitening(Whitening):
    """P = diag(multipliers) S, where S scales each of the orthonormal `directions` by its `damping`, and
    changes no other.
    """

    directions: Floats
    damping: Floats

    def weights_on_x(self, weights: Floats, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        return super().weights_on_x(self._damp(weights, self.damping), dtype)

    def gradient_on_z(self, gradient: Floats, dtype: DTypeLike = np.float64) -> Floats:
        return self._damp(gradient * self.multipliers, self.damping)

    def weights_on_z(self, weights: Floats) -> Floats:
        return self._damp(super().weights_on_z(weights), 1 / self.damping)

    def _damp(self, rows: Floats, factors: Floats) -> Floats:
        return rows + ((rows @ self.directions.T) * (factors - 1)) @ self.directions


def column_multipliers(
    variance: Floats, extent: Floats, range_deviations: float, alike_columns: int
) -> Floats:
    """The reciprocal of each column's scale, or 0 for a constant column.

    The scale and `variance` refer to the column divided by its range, `extent`. The scale is normally the
    standard deviation, with two exceptions.

    Dividing a rarely non-zero column by its standard deviation would make its few values huge, and their
    squares would dominate the fit. So the scale is larger if the range exceeds `range_deviations` standard
    deviations. And if there are at least `alike_columns` columns and nearly all have a similar range, as
    pixels do, those columns keep their relative sizes.
    """
    live = extent > 0
    deviation = np.sqrt(np.maximum(variance, 1e-8))
    scale = np.sqrt(deviation * np.maximum(deviation, 1 / range_deviations))
    if live.sum() >= alike_columns:
        typical = np.median(extent[live])
        alike = (extent > typical / 2) & (extent < typical * 2)
        if alike.sum() >= 0.9 * live.sum():
            common = np.sqrt(np.mean((deviation * extent / typical)[alike] ** 2)) * typical
            scale = np.where(alike, common / np.where(alike, extent, 1), deviation)
            scale = np.maximum(scale, 1 / range_deviations)
    return live / scale


def dense_whitening(
    mean: Floats,
    multipliers: Floats,
    covariance: Floats,
    dtype: DTypeLike,
    shrinkage: float,
    spectrum_width: int,
    rank: int | None = None,
) -> Whitening:
    """The whitening with P Pᵀ ∝ (C + shrinkage · mean eigenvalue · I)⁻¹, scaled so that z has a mean variance of 1.

    C is `covariance`, that of the columns after they are multiplied by `multipliers`. The mean eigenvalue is
    taken over `rank` directions, if that is given. With at most `spectrum_width` columns, the covariance of z
    is also diagonalised.
    """
    live = max(np.count_nonzero(multipliers), 1)
    shift = shrinkage * np.trace(covariance) / max(rank or live, 1) or 1.0
    shifted = covariance.astype(dtype)
    shifted[np.diag_indices_from(shifted)] += shift
    factor = cholesky(shifted.T, lower=True, overwrite_a=True, check_finite=False)
    triangle, _ = get_lapack_funcs("trtri", (factor,))(factor, lower=True, overwrite_c=True)
    # These variances are the diagonal of T C Tᵀ, the covariance of z, where T is `triangle`.
    variances = 1 - shift * np.einsum("ij,ij->i", triangle, triangle).astype(np.float64)
    energy = max(variances.sum() / live, 1e-6)
    if len(mean) <= spectrum_width:
        variances, columns = np.linalg.eigh(triangle @ covariance @ triangle.T)
        axes = columns.T
    else:
        # Every coordinate is assigned the largest eigenvalue as its variance. Gradients lie mostly along the
        # axes of large variance, so the preconditioned step must be short enough for those.
        start = np.random.default_rng(0).standard_normal((1, len(mean)))
        (largest,), _ = block_krylov(
            lambda v: v - shift * (v.astype(dtype) @ triangle @ triangle.T), start, 3
        )
        variances, axes = np.full(len(mean), largest), None
    return DenseWhitening(
        mean, multipliers / np.sqrt(energy), np.maximum(variances / energy, 0), axes, triangle
    )


def low_rank_whitening(
    mean: Floats, multipliers: Floats, diagonal: Floats, values: Floats, vectors: Floats, shrinkage: float
) -> Whitening:
    """An approximation of `dense_whitening` for a covariance known only by its `diagonal` and its leading eigenpairs.

    The eigenpairs are `values` and `vectors`. All other eigenvalues are assumed to be equal.
    """
    live, trace = int(np.count_nonzero(multipliers)) or 1, diagonal.sum()
    # Directions outside the known eigenvectors are left unscaled. To be continuous with them, the damping is
    # normalised to 1 at the smallest known eigenvalue.
    last = max(values.min(), 0)
    shift = shrinkage * max(trace / live, last) or 1.0
    rest = max(trace - values.sum(), 0) / max(live - len(values), 1)
    values = np.maximum(values, last)
    damping = np.sqrt((last + shift) / (values + shift))
    energy = (values @ damping**2 + rest * max(live - len(values), 0)) / live or 1.0
    variances = np.maximum(diagonal - (values * (1 - damping**2)) @ vectors**2, 0) / energy
    return LowRankWhitening(mean, multipliers / np.sqrt(energy), variances, None, vectors, damping)
