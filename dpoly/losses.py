"""Pointwise losses: convex, smooth, and functions of the raw prediction alone.

`raw` and `y` are (outputs, rows), NumPy or CuPy. Classes are coded +1 and -1: one output for two
classes, and one a class for more. A row's loss is the sum over its outputs.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.special import xlogy

Array = Any

# exp(-34) is below float64's resolution beside 1, and far above float32's slow denormals.
_FLOOR = -34.0


class Loss(Protocol):
    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        """The loss (rows,), and its derivative in `raw` (outputs, rows)."""

    def curvature(self, raw: Array, y: Array) -> Array:
        """The diagonal of the second derivative, or a positive stand-in where that is 0."""

    def conjugate(self, slope: Array, y: Array) -> Array:
        """sup over f of slope * f - loss(f, y), for one output and slopes between 0 and a derivative."""


@dataclass(frozen=True)
class Squared:
    """(f - y)² / 2."""

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        residual = raw - y
        return 0.5 * (residual * residual).sum(axis=0), residual

    def curvature(self, raw: Array, y: Array) -> Array:
        return np.ones_like(raw)

    def conjugate(self, slope: Array, y: Array) -> Array:
        return slope * (0.5 * slope + y)


@dataclass(frozen=True)
class SquaredHinge(Squared):
    """max(0, 1 - y f)² / 2."""

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        short = np.maximum(1 - y * raw, 0)
        return 0.5 * (short * short).sum(axis=0), -y * short

    def curvature(self, raw: Array, y: Array) -> Array:
        return np.maximum((y * raw < 1).astype(raw.dtype), 1e-4)


@dataclass(frozen=True)
class Huber(Squared):
    """(f - y)² / 2 within `delta` of the target, and linear beyond."""

    delta: float = 0.25

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        residual = raw - y
        slope = np.clip(residual, -self.delta, self.delta)
        return (slope * (residual - 0.5 * slope)).sum(axis=0), slope

    def curvature(self, raw: Array, y: Array) -> Array:
        return self.delta / np.maximum(np.abs(raw - y), self.delta)


@dataclass(frozen=True)
class Logistic:
    """log(1 + exp(-y f)) for one output, and the cross-entropy of the softmax for several."""

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        if len(raw) == 1:
            margin = y * raw
            small = np.exp(np.maximum(-np.abs(margin), _FLOOR))
            wrong = np.where(margin < 0, 1, small) / (1 + small)
            return (np.log1p(small) - np.minimum(margin, 0))[0], -y * wrong
        shifted = raw - raw.max(axis=0)
        odds = np.exp(np.maximum(shifted, _FLOOR))
        total, true = odds.sum(axis=0), y > 0
        return np.log(total) - (shifted * true).sum(axis=0), odds / total - true

    def curvature(self, raw: Array, y: Array) -> Array:
        miss = np.abs(self.evaluate(raw, y)[1])
        return miss * (1 - miss) + 1e-9

    def conjugate(self, slope: Array, y: Array) -> Array:
        wrong = np.clip(-y * slope, 0, 1)
        return xlogy(wrong, wrong) + xlogy(1 - wrong, 1 - wrong)


# By task; the first of each is its default.
LOSSES: dict[str, dict[str, type]] = {
    "classify": {"logistic": Logistic, "squared_hinge": SquaredHinge, "squared": Squared},
    "regress": {"squared": Squared, "huber": Huber},
}
