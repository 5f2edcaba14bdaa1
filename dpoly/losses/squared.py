"""The squared loss, for regression and for classification."""

from dataclasses import dataclass

import numpy as np

from dpoly.losses.base import Array, ClassLoss, Loss


@dataclass(frozen=True)
class Squared(Loss):
    """(f - y)² / 2, for the raw prediction f and the target y."""

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        residual = raw - y
        return 0.5 * (residual * residual).sum(axis=0), residual

    def curvature(self, raw: Array, y: Array) -> Array:
        return np.ones_like(raw)

    def conjugate(self, slope: Array, y: Array) -> Array:
        return slope * (0.5 * slope + y)


class SquaredMargin(ClassLoss, Squared):
    """The squared loss for classes that are coded as +1 and -1."""
