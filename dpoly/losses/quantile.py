"""The pinball loss, for one quantile of the targets or several."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.errors import DpolyError
from dpoly.losses.base import Array, Loss
from dpoly.losses.coding import QuantileCoding, TargetCoding, TargetStatistics

# The solver needs a differentiable loss, so the kink is replaced by a parabola for residuals up to this size.
# The unit is the scale of the coded targets, which is about their mean absolute deviation.
SMOOTHING = 0.04


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss: q (y - f) if the prediction f is below the target y, and (1 - q)(f - y) if it is above.

    `quantile` is one level q, a sequence of levels with one output each, or None for the median.
    """

    quantile: Any

    @property
    def quantiles(self) -> tuple[float, ...]:
        return tuple(np.ravel(0.5 if self.quantile is None else self.quantile).tolist())

    def _steepness(self, residual: Array) -> Array:
        """The absolute slope of the pinball loss at each residual f - y: 1 - q if that is positive, and otherwise q."""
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
        """Each row's exact pinball loss, without the smoothing of the kink."""
        return (self._steepness(raw - y) * np.abs(raw - y)).sum(axis=0)

    def constant(self, mean: Array) -> Array:
        return np.zeros_like(mean)

    def coding(self, targets: TargetStatistics, standardize: bool) -> TargetCoding:
        """Centres each output on the targets' own quantile, and scales it by a robust measure of spread.

        The scale is the mean absolute deviation from the median, with the largest 5% of the deviations
        clipped.
        """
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
