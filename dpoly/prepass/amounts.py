"""What the ends of a regression's targets show: gross values, a heavy tail, and a floor of 0."""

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

# A target is gross if it is further from every other than this many times the range of the ordinary ones.
GROSS_RANGES = 10
ROWS_PER_GROSS = 500  # At most one row in this many is gross, or one in a smaller table. More can be learnt.
HEAVY_DEVIATIONS = 5  # A target has a heavy tail if some row is this many standard deviations from its mean.
FEWEST_ROWS = 20  # Fewer rows than this do not show what is ordinary.


def target_bounds(found: Survey, many_outliers: bool) -> Floats | None:
    """The lowest and highest ordinary value of each target, (2, targets), or None if all are ordinary.

    With `many_outliers`, up to a tenth of the rows at either end may be gross.
    """
    if found.rows < FEWEST_ROWS or found.ends is None:
        return None
    allowed, (lowest, highest) = int(np.clip(found.rows // ROWS_PER_GROSS, 1, ENDS - 1)), found.ends
    bounds, extent = found.ends[:, 0].copy(), highest[allowed] - lowest[allowed]
    for side, ends in enumerate(found.ends):
        is_gross = extent > 0
        for k in range(1, allowed + 1):  # Far targets that lie together are a group of real rows.
            is_gross &= np.abs(ends[k - 1] - ends[k]) > GROSS_RANGES * extent
            bounds[side] = np.where(is_gross, ends[k], bounds[side])
    if many_outliers:
        low, high = np.quantile(np.vstack(found.some), [0.1, 0.9], axis=0)
        reach = np.where(high > low, GROSS_RANGES * (high - low), np.inf)
        bounds = np.clip(bounds, low - reach, high + reach)
    return None if np.array_equal(bounds, found.ends[:, 0]) else bounds


def has_floor(found: Survey) -> Floats:
    """For each target, whether it cannot be negative. It then reaches 0, or has its long tail upwards."""
    assert found.ends is not None and found.mean is not None
    low, high = found.ends[:, 0]
    return (low >= 0) & ((low == 0) | (high - found.mean > 2 * (found.mean - low)))


def heavy_tailed_targets(found: Survey) -> Floats | None:
    """All targets of a small table in order, if it has one target and a few rows make up much of its variance."""
    if found.ends is None or found.ends.shape[2] > 1 or len(targets := np.vstack(found.some)) < found.rows:
        return None
    mean, deviation = found.moments()
    return np.sort(targets[:, 0]) if np.abs(found.ends - mean).max() > HEAVY_DEVIATIONS * deviation else None


def without_gross(source: Source, bounds: Any) -> Source:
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
    """The source whose targets are what any offsets leave to be explained, for a loss without a link."""
    if source.schema.offset_place is None or source.y is None:
        return source
    subtract = partial(_subtracted, source.schema.outline())
    return replace(source, y=Mapped([source.y, source.X], subtract, dtype=np.dtype(float)))


def _subtracted(schema: Schema, start: int, y: Any, X: Any) -> Any:
    columns = np.asarray(y, np.float64).reshape(len(y), -1)
    return (columns - schema.offsets(numeric(X), start)).reshape(np.shape(y))
