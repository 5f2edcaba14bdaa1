"""The coordinates that the solver works in: z = Pᵀ(x - mean).

P is applied to parameters and gradients, never to the data. A weight vector u on z is the weight
vector P u on x - mean. All vectors here are rows.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.linalg import cholesky, get_blas_funcs, get_lapack_funcs, solve_triangular

from dpoly.linalg.krylov import Floats, block_krylov

SHRINKAGE = 3.0
ALIKE_COLUMNS = 32  # fewer may share a range by chance
SPECTRUM_WIDTH = 512  # up to here, the eigenvectors of z's covariance are worth their cost


@dataclass(frozen=True)
class Whitening:
    """P = diag(gain). A constant column has gain 0.

    `variances` and `axes` are the eigenvalues and eigenvectors (rows) of the covariance of z, where
    they are known; otherwise `variances` is a diagonal that stands in for it.
    """

    mean: Floats
    gain: Floats
    variances: Floats
    axes: Floats | None

    def weights_on_x(self, weights: Floats, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        return (weights * self.gain).astype(dtype, copy=False)

    def gradient_on_z(self, gradient: Floats, dtype: DTypeLike = np.float64) -> Floats:
        return gradient * self.gain

    def weights_on_z(self, weights: Floats) -> Floats:
        return np.divide(weights, self.gain, out=np.zeros_like(weights), where=self.gain > 0)


@dataclass(frozen=True)
class DenseWhitening(Whitening):
    """P = diag(gain) Tᵀ for a lower triangular T, held in the precision of the blocks."""

    triangle: NDArray[Any]

    def weights_on_x(self, weights: Floats, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        return super().weights_on_x(self._times(weights, True, dtype), dtype)

    def gradient_on_z(self, gradient: Floats, dtype: DTypeLike = np.float64) -> Floats:
        return self._times(gradient * self.gain, False, dtype).astype(np.float64)

    def weights_on_z(self, weights: Floats) -> Floats:
        return solve_triangular(self.triangle, super().weights_on_z(weights).T, lower=True, trans="T").T

    def _times(self, rows: Floats, transpose: bool, dtype: DTypeLike) -> NDArray[Any]:
        trmm = get_blas_funcs("trmm", dtype=dtype)
        return trmm(1.0, self.triangle, rows.T, lower=True, trans_a=transpose).T


@dataclass(frozen=True)
class LowRankWhitening(Whitening):
    """P = diag(gain) S, where S scales the orthonormal `directions` by `damping`, and no others."""

    directions: Floats
    damping: Floats

    def weights_on_x(self, weights: Floats, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        return super().weights_on_x(self._damp(weights, self.damping), dtype)

    def gradient_on_z(self, gradient: Floats, dtype: DTypeLike = np.float64) -> Floats:
        return self._damp(gradient * self.gain, self.damping)

    def weights_on_z(self, weights: Floats) -> Floats:
        return self._damp(super().weights_on_z(weights), 1 / self.damping)

    def _damp(self, rows: Floats, factors: Floats) -> Floats:
        return rows + ((rows @ self.directions.T) * (factors - 1)) @ self.directions


def column_gain(variance: Floats, extent: Floats) -> Floats:
    """1 / the scale of each column. The scale and `variance` are in units of the range `extent`.

    Dividing a rarely non-zero column by its deviation would blow its few values up, and their squares
    would rule the fit. So the scale is larger than the deviation where the range is over ten of them.
    Where nearly all columns have a like range, as pixels do, those keep their relative sizes.
    """
    live = extent > 0
    deviation = np.sqrt(np.maximum(variance, 1e-8))
    scale = np.sqrt(deviation * np.maximum(deviation, 0.1))
    if live.sum() >= ALIKE_COLUMNS:
        typical = np.median(extent[live])
        alike = (extent > typical / 2) & (extent < typical * 2)
        if alike.sum() >= 0.9 * live.sum():
            scale = np.where(alike, np.sqrt(np.mean(deviation[alike] ** 2)), deviation)
            scale = np.maximum(scale, 0.1)
    return live / scale


def dense_whitening(mean: Floats, gain: Floats, covariance: Floats, dtype: DTypeLike) -> Whitening:
    """P Pᵀ ∝ (C + 3 · mean eigenvalue · I)⁻¹ for the `covariance` C of the columns times `gain`."""
    live = max(np.count_nonzero(gain), 1)
    shift = SHRINKAGE * np.trace(covariance) / live or 1.0
    shifted = covariance.astype(dtype)
    shifted[np.diag_indices_from(shifted)] += shift
    factor = cholesky(shifted.T, lower=True, overwrite_a=True, check_finite=False)
    triangle, _ = get_lapack_funcs("trtri", (factor,))(factor, lower=True, overwrite_c=True)
    variances = 1 - shift * np.einsum("ij,ij->i", triangle, triangle).astype(np.float64)  # of T C Tᵀ
    energy = max(variances.sum() / live, 1e-6)
    if len(mean) <= SPECTRUM_WIDTH:
        variances, columns = np.linalg.eigh(triangle @ covariance @ triangle.T)
        axes = columns.T
    else:  # gradients lie mostly along the axes of large variance, so a step must be short enough for those
        start = np.random.default_rng(0).standard_normal((1, len(mean)))
        (largest,), _ = block_krylov(
            lambda v: v - shift * (v.astype(dtype) @ triangle @ triangle.T), start, 3
        )
        variances, axes = np.full(len(mean), largest), None
    return DenseWhitening(mean, gain / np.sqrt(energy), np.maximum(variances / energy, 0), axes, triangle)


def low_rank_whitening(
    mean: Floats, gain: Floats, trace: float, values: Floats, vectors: Floats
) -> Whitening:
    """The same for a covariance known by its trace and leading eigenpairs, with the rest taken as flat."""
    live = int(np.count_nonzero(gain)) or 1
    shift = max(SHRINKAGE * trace / live, values.min()) or 1.0  # or the known would fall below the next
    rest = max(trace - values.sum(), 0) / max(live - len(values), 1)
    values = np.maximum(values, rest)
    damping = np.sqrt((rest + shift) / (values + shift))
    energy = (values @ damping**2 + rest * max(live - len(values), 0)) / live or 1.0
    return LowRankWhitening(mean, gain / np.sqrt(energy), np.ones(len(mean)), None, vectors, damping)
