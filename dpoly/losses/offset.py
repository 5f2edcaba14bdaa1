"""A loss of one output whose rows each have an offset: a known part of the raw prediction."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from dpoly.losses.base import Array, Loss


@dataclass(frozen=True)
class WithOffset(Loss):
    """Wraps `loss` so that each row's offset is added to its raw prediction.

    `y` has two rows here: y[0] holds the coded targets, and y[1] the offsets. `start` is the best constant
    raw prediction, given the offsets.
    """

    loss: Loss
    start: float

    def __post_init__(self) -> None:
        for name in ("flat_at_good_rows", "has_probabilities", "has_log_link", "resists_outliers"):
            object.__setattr__(self, name, getattr(self.loss, name))

    @classmethod
    def of(cls, loss: Loss, y: Array, weight: Array) -> "WithOffset":
        """Wraps `loss`, and finds `start` by root finding on a sample `y` of coded targets and offsets."""

        @np.errstate(over="ignore")
        def slope(constant: float) -> float:
            return float(np.nan_to_num(loss.evaluate(y[1:] + constant, y[:1])[1][0] @ weight))

        low, high = -y[1].max() - np.abs(y[0]).max() - 30, -y[1].min() + np.abs(y[0]).max() + 30
        return cls(
            loss,
            brentq(slope, low, high, maxiter=2000) if slope(low) < 0 < slope(high) else -float(y[1].mean()),
        )

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        return self.loss.evaluate(raw + y[1:], y[:1])

    def curvature(self, raw: Array, y: Array) -> Array:
        return self.loss.curvature(raw + y[1:], y[:1])

    def conjugate(self, slope: Array, y: Array) -> Array:
        return self.loss.conjugate(slope, y[:1]) - slope * y[1:]

    def metric(self, raw: Array, y: Array) -> Array:
        return self.loss.metric(raw + y[1:], y[:1])

    def mistakes(self, raw: Array, y: Array) -> Array | None:
        return self.loss.mistakes(raw + y[1:], y[:1])

    def constant(self, mean: Array) -> Array:
        return np.array([self.start])

    def raw_range(self, y: Array) -> Array | None:
        return None
