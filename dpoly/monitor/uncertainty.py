"""The standard error of the mean raw prediction in a band, which is a bin of one column's values.

If a band's rows were given an intercept of their own, with all else held fixed, its estimate would have the
variance φ / Σ w h. The sum is over the band's training rows, w is a row's weight, and h is the loss's second
derivative. The dispersion φ = Σ (w g)² / Σ w h comes from the loss's first derivatives g on the report's
comparison rows, over all bands. For counts, the standard error is thus √(φ / expected count), and for least
squares it is σ / √rows.

This ignores the penalty, which smooths a curve, and the correlation between columns, which makes an effect
less certain.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.losses.base import Loss
from dpoly.models.model import Model
from dpoly.monitor.evidence import Evidence

# The loss's mean second derivative in a band is estimated from at most this many of the band's rows.
CURVATURE_ROWS = 1000
# A limit on rows * outputs over all bands together. Fewer rows are taken from each band to keep within it.
MOST_PREDICTIONS = 2**21
# The half-width of the finite difference in `_mean_secant`, as a fraction of the median absolute residual.
SECANT_SHARE = 0.2


@np.errstate(divide="ignore", over="ignore", invalid="ignore")
def standard_errors(model: Model, evidence: Evidence, members: Sequence[Any]) -> list[Floats]:
    """The standard errors of each column's bands, as one array (bands, outputs) for each column.

    `members` has a membership matrix (bands, training rows) for each column. A band without rows gets NaN.
    """
    loss, training = model.loss_function, evidence.training
    assert loss is not None
    raw, y, weight = evidence.coded(evidence.checked, evidence.raw)
    has_link = loss.has_log_link or loss.has_probabilities
    curvature = loss.curvature(raw, y) if has_link else _mean_secant(loss, raw, y, weight) + 0 * raw
    dispersion = loss.evaluate(raw, y)[1] ** 2 @ weight**2 / (curvature @ weight)

    most = min(CURVATURE_ROWS, max(MOST_PREDICTIONS // len(raw) // sum(m.shape[0] for m in members), 1))
    firsts = [_first_rows(each, most) for each in members]
    used = np.unique(np.concatenate([each.indices for each in firsts]))
    rows = training.take(used)
    raw, y, weight = evidence.coded(rows, model.raw(rows.X) if has_link else np.zeros((len(rows), len(raw))))
    information = (weight * (loss.curvature(raw, y) if has_link else curvature[:, :1])).T
    errors = []
    for each, first in zip(members, firsts, strict=True):
        factor = each @ training.weight / (first @ training.weight) * training.total / len(training)
        errors.append(np.sqrt(dispersion / (first[:, used] @ information * factor[:, None])))
    return [each * evidence.targets.scale for each in errors]


def _mean_secant(loss: Loss, raw: Floats, y: Floats, weight: Floats) -> Floats:
    """The loss's mean second derivative, (outputs, 1), by a wide finite difference of its first derivative.

    A loss with a kink, such as the pinball loss, has all its curvature in a few rows. The exact second
    derivative would therefore be too noisy.
    """
    reach = np.maximum(SECANT_SHARE * np.median(np.abs(raw - y), axis=1, keepdims=True), 1e-6)
    rise = loss.evaluate(raw + reach, y)[1] - loss.evaluate(raw - reach, y)[1]
    return np.average(rise / (2 * reach), axis=1, weights=weight, keepdims=True)


def _first_rows(members: Any, count: int) -> Any:
    """The membership matrix (bands, rows), cut down to the first `count` data rows of each band."""
    starts, ends = members.indptr[:-1], np.minimum(members.indptr[1:], members.indptr[:-1] + count)
    rows = np.concatenate([members.indices[start:end] for start, end in zip(starts, ends, strict=True)])
    return type(members)((np.ones(len(rows)), rows, np.append(0, np.cumsum(ends - starts))), members.shape)
