"""The log loss of logistic and softmax regression."""

import numpy as np
from scipy.special import expit, softmax, xlogy

from dpoly.losses.base import Array, ClassLoss

# Exponents are clipped from below at this value. exp(-34) is negligible beside 1 even in float64, and is far
# above float32's denormal numbers, on which arithmetic is slow.
_FLOOR = -34.0


def _log1p(values: Array) -> Array:
    """log(1 + values) for values from 0 to 1, several times faster than `np.log1p`.

    The quotient corrects for the rounding error in 1 + values.
    """
    total = 1 + values
    return np.log(total) + (values - (total - 1)) / total


class Logistic(ClassLoss):
    """log(1 + exp(-y f)) for one output, and the cross-entropy of the softmax for several."""

    flat_at_good_rows = True
    has_probabilities = True

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        if len(raw) == 1:
            margin = y * raw
            small = np.exp(np.maximum(-np.abs(margin), _FLOOR))
            wrong = np.maximum(small, margin < 0) / (1 + small)
            return (_log1p(small) - np.minimum(margin, 0))[0], -y * wrong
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

    def metric(self, raw: Array, y: Array) -> Array:
        """The log loss itself. Unlike the error rate, it distinguishes good from bad probabilities of a rare class."""
        return self.evaluate(raw, y)[0]

    def link(self, mean: Array) -> Array:
        """The log odds for two classes, or for more classes the log of each class's fraction of the rows."""
        shares = np.maximum(np.array([1 + mean, 1 - mean]) / 2, np.exp(_FLOOR))
        return np.log(shares[0] / shares[1] if len(mean) == 1 else shares[0])

    def inverse_link(self, raw: Array) -> Array:
        """The probabilities (rows, classes). `raw` is (rows,) for two classes, and otherwise (rows, classes)."""
        if raw.ndim == 1:
            return expit(np.column_stack([-raw, raw]))
        return softmax(raw, axis=1) if len(raw) else raw

    def canonical_intercept(self, intercept: Array) -> Array:
        """The intercepts with their mean subtracted, which does not change the softmax. A single one is left
        as it is.
        """
        return intercept - intercept.mean() if len(intercept) > 1 else intercept
