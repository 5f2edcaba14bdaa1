"""Huber's loss, for targets with outliers."""

from dataclasses import dataclass

import numpy as np

from dpoly.losses.base import Array
from dpoly.losses.squared import Squared


@dataclass(frozen=True)
class Huber(Squared):
    """(f - y)² / 2 while the raw prediction f is within `huber_delta` of the target y, and linear beyond that."""

    huber_delta: float
    resists_outliers = True

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        residual = raw - y
        slope = np.clip(residual, -self.huber_delta, self.huber_delta)
        return (slope * (residual - 0.5 * slope)).sum(axis=0), slope

    def curvature(self, raw: Array, y: Array) -> Array:
        return self.huber_delta / np.maximum(np.abs(raw - y), self.huber_delta)
