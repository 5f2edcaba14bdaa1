"""Place the knots of a table's curves, using a sample of its rows and the exact range of each numeric column.

A curve is a piecewise-linear function of one column, and its knots are the values at which it may bend. Each
knot, each category and the missing value is a level of the column, and has one feature.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np

from dpoly.columns.base import Column
from dpoly.engine.local import LocalBackend
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves, Input, band_labels
from dpoly.models.encoding import Encoding
from dpoly.prepass.sample import Sample

# Values whose relative difference is below this may be one number stored in two precisions, such as float32
# and float64, and can be merged.
ROUNDING = 2e-7
# A numeric column with too many distinct values for a knot at each gets at most this many knots at quantiles.
# The cost of a solver step grows with the square of the number of knots.
MOST_QUANTILES = 256
# A model with banded columns is meant to be read as a table, so its other numeric columns get at most this
# many knots at quantiles.
BANDED_QUANTILES = 32
# Where the mean target jumps at some value of a column, a knot is placed on each side of the jump. This is
# the greatest number of such jumps for one column.
JUMPS = 4
# A jump is detected by comparing the mean target in a window on each side of a value. Each window holds the
# rows of `JUMP_KNOTS` knot intervals, and the means must differ by more than `JUMP_ERRORS` standard errors.
JUMP_KNOTS, JUMP_ERRORS = 2, 6
# A column's most common knot or category is found from at most this many rows. For a larger sample, the
# columns are also processed on parallel threads.
COMMON_ROWS = 20_000
# Jumps are sought in at most this many target columns, or in the frequencies of this many most common
# classes.
JUMP_TARGETS = 8


def place_knots(
    encoding: Encoding,
    sample: Sample,
    count: int,
    omit_missing_level: bool,
    are_classes: bool,
    bands: Mapping[str, Any],
) -> Curves:
    """Return curves with up to `count` knots for each numeric column, plus a few at jumps in the mean target.

    One level of each column is left out of its features, normally the most common. With `omit_missing_level`, a
    categorical column leaves out the level for missing values instead. `bands` maps each banded column's name
    to its band edges.
    """
    weight, inputs = sample.arrays["weight"], encoding.inputs(sample.arrays["X"])
    targets, ranges = (
        _jump_series(sample.arrays["y"], weight, are_classes),
        zip(sample.low, sample.high, strict=True),
    )
    columns = encoding.schema.input_columns
    quantiles = BANDED_QUANTILES if bands else MOST_QUANTILES
    some = slice(None, None, len(weight) // COMMON_ROWS + 1)

    def placed(column: Column, values: Any, ends: tuple[float, float]) -> Input:
        width = column.width if column.is_coded else 1
        if column.is_coded and (column.is_sparse or omit_missing_level):
            return Input(width, None, width, tags=column.is_sparse)
        if (edges := bands.get(column.name)) is not None:
            each = _banded(column.name, edges, values, *ends)
        else:
            each = Input(
                width,
                None if column.is_coded else knots_of(values, weight, *ends, count, targets, quantiles),
                0,
            )
        level, share = each.locate(values[some])
        on_a_level = weight[some] if share is None else weight[some] * (share == 0)
        return replace(each, common=int(np.bincount(level, on_a_level, 1).argmax()))

    each = [
        (column, values, () if column.is_coded else next(ranges))
        for column, values in zip(columns, inputs, strict=True)
    ]
    return Curves(
        tuple(LocalBackend().map(placed, each) if len(weight) > COMMON_ROWS else starmap(placed, each))
    )


def _banded(name: str, edges: list[float], values: Floats, low: float, high: float) -> Input:
    """Return the input for a column that is cut into bands at `edges`, and warn about bands without training rows.

    The knots are the edges, preceded by one that only represents the lowest band. That first knot is the
    column's minimum, or an arbitrary lower number if the minimum is not below the first edge.
    """
    first = low if low < edges[0] else edges[0] - max(abs(edges[0]), 1)
    each = Input(1, np.array([first, *edges], np.float64), 0, banded=True)
    reached = {
        *each.locate(values)[0].tolist(),
        *(each.locate(np.array([low, high]))[0].tolist() if low <= high else ()),
    }
    if empty := [label for j, label in enumerate(band_labels(np.asarray(each.knots))) if j not in reached]:
        warnings.warn(
            f"These bands of {name!r} have no training rows, or next to none: {', '.join(map(repr, empty))}. Their "
            "terms come from the neighbouring bands and the penalty alone.",
            stacklevel=1,
        )
    return each


def knots_of(
    values: Floats,
    weight: Floats,
    low: float,
    high: float,
    count: int,
    targets: Floats,
    quantiles: int = MOST_QUANTILES,
) -> Floats:
    """Return the knots of one numeric column, whose exact range is `low` to `high`.

    With at most `count` distinct values, each value is a knot. Otherwise half of the knots are at quantiles
    of the rows, and half at quantiles of the distinct values, which separates frequent values from their
    neighbours. Knots are added around jumps in the mean of `targets`.
    """
    if not low <= high:
        return np.zeros(1)
    present = ~np.isnan(values)
    different, index = np.unique(np.append(values[present], [low, high]), return_inverse=True)
    # A value is merged with the previous one if their difference is both within rounding error and far below
    # the column's usual spacing.
    steps, sizes = np.diff(different), np.maximum(np.abs(different[1:]), 1e-6 * (high - low))
    is_new = np.append(True, (steps > ROUNDING * sizes) | (steps > 1e-3 * (high - low) / len(different)))
    different, index = different[is_new], (np.cumsum(is_new) - 1)[index]
    if len(different) <= count or count == 2:
        return different if len(different) <= count else different[[0, -1]]
    count = min(count, quantiles)
    sums = [
        np.bincount(index[:-2], weight[present] * each, len(different)) for each in (1, *targets[:, present])
    ]
    total, *totals = np.cumsum(sums, axis=1)
    jumps = _jumps(total, np.array(totals), JUMP_KNOTS / count, present.sum())
    half = count // 2
    # Adding 1e-9 breaks ties when a quantile falls exactly between two values, so that rounding errors in the
    # summed weights cannot change which value is chosen.
    by_rows = np.searchsorted(total, ((np.arange(half - 1) + 0.5) / (half - 1) + 1e-9) * total[-1])
    by_values = np.round(np.linspace(0, len(different) - 1, half + 1)).astype(np.intp)
    return different[np.unique([*by_rows, *by_values, *jumps, *(jumps + 1)])]


def _jump_series(y: Any, weight: Floats, are_classes: bool) -> Floats:
    """Return the standardised series in which jumps are sought, with shape (series, rows).

    They are the indicators of the most common classes, or the ranks of numeric targets.
    """
    rows = []
    for column in np.reshape(y, (len(weight), -1)).T[:JUMP_TARGETS]:
        places = np.unique(column, return_inverse=True)[1]
        mass = np.bincount(places, weight)
        if are_classes:
            rows += [places == each for each in np.argsort(-mass, kind="stable")[:JUMP_TARGETS]]
        else:
            rows.append((np.cumsum(mass) - mass / 2)[places])
    centred = rows - np.average(rows, 1, weight, keepdims=True)
    return centred / np.sqrt(np.average(centred**2, 1, weight, keepdims=True) + 1e-12)


def _jumps(total: Floats, totals: Floats, share: float, rows: int) -> Any:
    """Return the indices of the distinct values just after which a target's mean jumps.

    `total` and `totals` are the cumulative sums of the weights and of the weighted targets, over the sorted
    distinct values. Means are compared between two adjacent windows, each holding the fraction `share` of the
    `rows` rows.
    """
    width, at = share * total[-1], total[:-1]
    start, end = np.maximum(at - width, 0), np.minimum(at + width, total[-1])
    before, after = (
        np.array([np.interp(edge, np.append(0, total), np.append(0, each)) for each in totals])
        for edge in (start, end)
    )
    whole = (at - start > width / 2) & (end - at > width / 2)
    left, right = (np.where(whole, size, np.inf) for size in (at - start, end - at))
    steps = (after - totals[:, :-1]) / right - (totals[:, :-1] - before) / left
    errors = np.abs(steps).max(axis=0) * np.sqrt(share * rows / 2)
    found: list[int] = []
    while len(found) < JUMPS and errors.max() > JUMP_ERRORS:
        # Comparing two windows locates a jump only roughly. Its exact position is the split of both windows'
        # rows that most reduces the squared error, as in a regression tree.
        near = np.flatnonzero(np.abs(at - at[best := errors.argmax()]) < width / 2)
        below, above = totals[:, near] - before[:, [best]], after[:, [best]] - totals[:, near]
        gains = below**2 / (at[near] - start[best]) + above**2 / (end[best] - at[near])
        found.append(int(near[gains.sum(axis=0).argmax()]))
        errors[np.abs(at - at[best]) < width] = 0
    return np.array(found, np.intp)
