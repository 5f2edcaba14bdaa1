"""The pinball loss, for one quantile of the targets or several."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.errors import DpolyError
from dpoly.losses.base import Array, Loss
from dpoly.losses.coding import QuantileCoding, TargetCoding, TargetStatistics

# The solver needs a smooth loss, so the kink is rounded over this share of the targets' mean absolute deviation.
SMOOTHING = 0.04


@dataclass(frozen=True)
class Quantile(Loss):
    """q (y - f) where f is below the target, and (1 - q)(f - y) where it is above. Each quantile q has an output."""

    quantile: Any

    @property
    def quantiles(self) -> tuple[float, ...]:
        return tuple(np.ravel(0.5 if self.quantile is None else self.quantile).tolist())

    def _steepness(self, residual: Array) -> Array:
        steepness = (residual > 0).astype(residual.dtype)
        for output, quantile in enumerate(self.quantiles):
            steepness[output :: len(self.quantiles)] -= quantile
        return np.abs(steepness)

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        residual = raw - y
        near = np.clip(residual, -SMOOTHING, SMOOTHING)
        slope = self._steepness(residual) * near / SMOOTHING
        return (slope * (residual - 0.5 * near)).sum(axis=0), slope

    def curvature(self, raw: Array, y: Array) -> Array:
        return self._steepness(raw - y) / np.maximum(np.abs(raw - y), SMOOTHING)

    def conjugate(self, slope: Array, y: Array) -> Array:
        return slope * (y + 0.5 * SMOOTHING * slope / self._steepness(slope))

    def pinball(self, raw: Array, y: Array) -> Array:
        """Each row's loss without the smoothing."""
        return (self._steepness(raw - y) * np.abs(raw - y)).sum(axis=0)

    def constant(self, mean: Array) -> Array:
        return np.zeros_like(mean)

    def coding(self, targets: TargetStatistics, standardize: bool) -> TargetCoding:
        """Each output starts from the targets' own quantile. Their scale is one that no outlier decides."""
        deviation, some = targets.moments()[1], targets.some_rows()
        if some.shape[1] > 1 and len(self.quantiles) > 1:
            raise DpolyError(
                "Several quantiles are for one target. Give one quantile, or fit each target apart."
            )
        offset, distances = (
            np.quantile(some, self.quantiles, axis=0).ravel(),
            np.abs(some - np.median(some, axis=0)),
        )
        scale = np.minimum(distances, np.quantile(distances, 0.95, axis=0)).mean(axis=0)
        scale = np.where(scale > 0, scale, np.where(deviation > 0, deviation, 1.0))
        return QuantileCoding(offset, np.resize(scale, len(offset)))
