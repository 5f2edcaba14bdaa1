"""Checks on the extreme values of a regression's targets.

They find gross outliers (values so far from the rest that they are probably mistakes), a heavy tail, and
targets that cannot be negative.
"""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Schema
from dpoly.prepass.survey import ENDS, Survey
from dpoly.sources.arrays import Mapped
from dpoly.sources.joined import row_weights
from dpoly.sources.rows import numeric
from dpoly.sources.source import Source

# A target value is a gross outlier if its distance from every other value exceeds this multiple of the range
# of the ordinary values.
GROSS_RANGES = 10
# At each end of the range, at most one row in this many counts as a gross outlier, though one is allowed in a
# smaller table. Extreme values that are more frequent than this can be learnt.
ROWS_PER_GROSS = 500
# A target is heavy-tailed if some value lies more than this many standard deviations from the mean.
HEAVY_DEVIATIONS = 5
# With fewer rows than this no outliers are sought, because the ordinary range cannot be estimated.
FEWEST_ROWS = 20


def target_bounds(found: Survey, many_outliers: bool) -> Floats | None:
    """Return the lowest and highest value of each target that is not a gross outlier, with shape (2, targets).

    Return None if there are no outliers. With `many_outliers`, up to a tenth of the rows at each end may be
    outliers.
    """
    if found.rows < FEWEST_ROWS or found.ends is None:
        return None
    allowed, (lowest, highest) = int(np.clip(found.rows // ROWS_PER_GROSS, 1, ENDS - 1)), found.ends
    bounds, extent = found.ends[:, 0].copy(), highest[allowed] - lowest[allowed]
    for side, ends in enumerate(found.ends):
        is_gross = extent > 0
        # Extreme values are examined from the outside in, and each must be far from the next to be an
        # outlier. Extreme values that lie close together are taken to be real data.
        for k in range(1, allowed + 1):
            is_gross &= np.abs(ends[k - 1] - ends[k]) > GROSS_RANGES * extent
            bounds[side] = np.where(is_gross, ends[k], bounds[side])
    if many_outliers:
        low, high = np.quantile(np.vstack(found.some), [0.1, 0.9], axis=0)
        reach = np.where(high > low, GROSS_RANGES * (high - low), np.inf)
        bounds = np.clip(bounds, low - reach, high + reach)
    return None if np.array_equal(bounds, found.ends[:, 0]) else bounds


def has_floor(found: Survey) -> Floats:
    """Return, for each target, whether it appears to be a quantity that cannot be negative.

    Such a target has no negative value, and either reaches exactly 0 or is skewed towards high values.
    """
    assert found.ends is not None and found.mean is not None
    low, high = found.ends[:, 0]
    return (low >= 0) & ((low == 0) | (high - found.mean > 2 * (found.mean - low)))


def heavy_tailed_targets(found: Survey) -> Floats | None:
    """Return all target values in ascending order for a small table with one heavy-tailed target, or else None.

    They are used to spread the few very large values evenly over the validation folds.
    """
    if found.ends is None or found.ends.shape[2] > 1 or len(targets := np.vstack(found.some)) < found.rows:
        return None
    mean, deviation = found.moments()
    return np.sort(targets[:, 0]) if np.abs(found.ends - mean).max() > HEAVY_DEVIATIONS * deviation else None


def without_outliers(source: Source, bounds: Any) -> Source:
    """Return the source with the weight 0 for each row whose targets, minus any offset, lie outside `bounds`."""
    return replace(source, weight=row_weights(less_offsets(source), partial(_weights_within, bounds)))


def _weights_within(bounds: Any, start: int, y: Any, weight: Any = 1.0) -> Any:
    y = np.asarray(y, np.float64).reshape(len(y), -1)
    return np.ravel(weight) * ((y >= bounds[0]) & (y <= bounds[1])).all(axis=1)


def warn_of_gross_targets(found: Survey, bounds: Any) -> None:
    assert found.ends is not None
    gross = found.ends[(found.ends < bounds[0]) | (found.ends > bounds[1])]
    warnings.warn(
        "Rows are left out whose targets lie very far from all others, and would decide the whole fit: "
        f"{', '.join(f'{value:g}' for value in gross)}. Correct them if they are mistakes.",
        stacklevel=1,
    )


def less_offsets(source: Source) -> Source:
    """Return the source with any offset column subtracted from its targets. This is valid only for an identity link."""
    if source.schema.offset_place is None or source.y is None:
        return source
    subtract = partial(_subtracted, source.schema.outline())
    return replace(source, y=Mapped([source.y, source.X], subtract, dtype=np.dtype(float)))


def _subtracted(schema: Schema, start: int, y: Any, X: Any) -> Any:
    columns = np.asarray(y, np.float64).reshape(len(y), -1)
    return (columns - schema.offsets(numeric(X), start)).reshape(np.shape(y))
