"""Placing the knots of a table's curves, from a sample of its rows and the exact range of each number."""

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves, Input
from dpoly.models.encoding import Encoding
from dpoly.prepass.sample import Sample

# Two forms of one number, such as float32's and float64's, differ by less than this share of it.
ROUNDING = 2e-7


def place_knots(encoding: Encoding, sample: Sample, count: int, keep_common: bool) -> Curves:
    """Curves of up to `count` knots. With `keep_common`, a column of categories leaves out the level of its gap."""
    weight, found, inputs = sample.arrays["weight"], [], iter(encoding.inputs(sample.arrays["X"]))
    ranges = zip(sample.low, sample.high, strict=True)
    for column in encoding.schema.all_columns:
        for _ in range(1 if column.is_coded else column.width):
            values, width = next(inputs), column.width if column.is_coded else 1
            if column.is_coded and (column.is_sparse or keep_common):
                found.append(Input(width, None, width, tags=column.is_sparse))
                continue
            knots = None if column.is_coded else knots_of(values, weight, *next(ranges), count)
            level, share = Input(width, knots, 0).locate(values)
            on_a_level = weight if share is None else weight * (share == 0)
            found.append(Input(width, knots, int(np.bincount(level, on_a_level, 1).argmax())))
    return Curves(tuple(found))


def knots_of(values: Floats, weight: Floats, low: float, high: float, count: int) -> Floats:
    """A knot at each value if they are few. Otherwise half go to quantiles of the rows, and half to quantiles of
    the different values, which keeps frequent values apart from their neighbours."""
    if not low <= high:
        return np.zeros(1)
    present = ~np.isnan(values)
    different, index = np.unique(np.append(values[present], [low, high]), return_inverse=True)
    # A value that differs from the one before only by rounding, and by far less than usual, is that value.
    steps, sizes = np.diff(different), np.maximum(np.abs(different[1:]), 1e-6 * (high - low))
    is_new = np.append(True, (steps > ROUNDING * sizes) | (steps > 1e-3 * (high - low) / len(different)))
    different, index = different[is_new], (np.cumsum(is_new) - 1)[index]
    if len(different) <= count or count == 2:
        return different if len(different) <= count else different[[0, -1]]
    total = np.cumsum(np.bincount(index, np.append(weight[present], [0, 0])))
    half = count // 2
    # The small surplus keeps rounding in the weights from moving a quantile that falls between two values.
    by_rows = np.searchsorted(total, ((np.arange(half - 1) + 0.5) / (half - 1) + 1e-9) * total[-1])
    by_values = np.round(np.linspace(0, len(different) - 1, half + 1)).astype(np.intp)
    return different[np.union1d(by_rows, by_values)]
