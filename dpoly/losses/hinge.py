"""The hinge loss of a support vector machine, squared so that it is differentiable."""

import numpy as np

from dpoly.losses.base import Array
from dpoly.losses.squared import SquaredMargin


class SquaredHinge(SquaredMargin):
    """max(0, 1 - y f)² / 2, for the raw prediction f and a class y of +1 or -1."""

    flat_at_good_rows = True

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        short = np.maximum(1 - y * raw, 0)
        return 0.5 * (short * short).sum(axis=0), -y * short

    def curvature(self, raw: Array, y: Array) -> Array:
        return np.maximum((y * raw < 1).astype(raw.dtype), 1e-4)
