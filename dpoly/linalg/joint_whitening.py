"""Whitening for many sparse features, in which only the few coordinates of most variance are made uncorrelated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray

from dpoly.linalg.krylov import Floats
from dpoly.linalg.whitening import Whitening

# A function that takes vectors, as the rows of a sparse matrix, and returns the covariance of the data's
# projections on them.
Covariance = Callable[[Any], Floats]


@dataclass(frozen=True)
class JointWhitening(Whitening):
    """Maps weights on z to weights on x: it scales by `multipliers`, then applies `rotation` to the
    coordinates `leading`.

    It computes in the dtype of the weights that it is given.
    """

    leading: NDArray[np.intp]
    rotation: Floats

    @property
    def typical_variance(self) -> float:
        return float(self.variances.max() if self.counts is None else self.counts.typical_variance)

    def of_columns(self, columns: NDArray[np.integer[Any]]) -> Self:
        """The whitening restricted to the sorted features `columns`. Only sparse counts may be left out."""
        return replace(
            self,
            mean=self.mean[columns],
            multipliers=self.multipliers[columns],
            variances=self.variances[columns],
            counts=self.counts and self.counts.of_columns(columns),
            leading=np.searchsorted(columns, self.leading),
        )

    def random_vectors(self, rng: np.random.Generator, count: int) -> Floats:
        """`count` random vectors on z, from which a search for eigenvectors starts.

        They are drawn on the features and then mapped to z, so that a fit does not depend on the signs or the
        order of the whitening's eigenvectors. Among sparse counts they favour the frequent ones, where a few
        iterations can tell signal from noise.
        """
        vectors: Any = rng.standard_normal((count, len(self.mean)), np.float32 if self.counts else np.float64)
        vectors = self.gradient_on_z(vectors) if self.multipliers.any() else vectors
        if self.counts:
            vectors *= self.counts.costs(1) ** 1.5
        return vectors

    def weights_on_x(self, weights: Floats, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        values = weights * self.multipliers.astype(weights.dtype)
        values[:, self.leading] = values[:, self.leading] @ self.rotation
        return values.astype(dtype, copy=False)

    def gradient_on_z(self, gradient: Floats, dtype: DTypeLike = np.float64) -> Floats:
        values, leading = gradient * self.multipliers.astype(gradient.dtype), self.leading
        values[..., leading] = gradient[..., leading] @ self.rotation.T * self.multipliers[leading]
        return values

    def weights_on_z(self, weights: Floats) -> Floats:
        values = weights.copy()
        values[:, self.leading] = np.linalg.solve(self.rotation.T, values[:, self.leading].T).T
        return super().weights_on_z(values)


W = TypeVar("W", bound=JointWhitening)


def shrunk(scaled: W, alone: NDArray[np.bool_], covariance: Covariance, joint_width: int, shift: float) -> W:
    """Completes the whitening `scaled`, which so far only scales, by dividing each coordinate by √(variance + shift).

    The `joint_width` coordinates of most variance are first rotated to be uncorrelated. Those that the mask
    `alone` marks are never rotated.
    """
    scales, variances = scaled.multipliers.copy(), scaled.variances.copy()
    eligible = np.flatnonzero((scales > 0) & ~alone)
    # The variances are rounded before sorting, so that floating-point error cannot decide between equal ones.
    leading = np.sort(eligible[np.argsort(-variances[eligible].round(10), kind="stable")[:joint_width]])
    rotation = np.diag(scales[leading])
    if len(leading):
        parts = np.array_split(leading, min(len(leading) * len(scales) // 2**20 + 1, len(leading)))
        axes = [
            scipy.sparse.csr_array(scaled.weights_on_x(1.0 * (np.arange(len(scales)) == part[:, None])))
            for part in parts
        ]
        values, vectors = np.linalg.eigh(covariance(scipy.sparse.vstack(axes, format="csr")))
        variances[leading], rotation = np.maximum(values, 0), vectors.T @ rotation
    scales[leading] = 1
    damping = 1 / (variances + shift)
    multipliers = scales * np.sqrt(damping)
    return replace(
        scaled, multipliers=multipliers, variances=variances * damping, leading=leading, rotation=rotation
    )
