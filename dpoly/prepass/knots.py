"""Placing the knots of a table's curves, from a sample of its rows and the exact range of each number."""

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

# Two forms of one number, such as float32's and float64's, differ by less than this share of it.
ROUNDING = 2e-7
# A number that cannot have a knot at each value gets at most this many. Their square sets the cost of each step.
MOST_QUANTILES = 256
# In a model with bands, which is meant to be read as a table, it gets at most this many.
BANDED_QUANTILES = 32
# Where the targets jump at some value of a number, both sides of the jump get a knot, for up to this many jumps.
JUMPS = 4
# A jump is between the means of this many knots' worth of rows on either side, and has this many standard errors.
JUMP_KNOTS, JUMP_ERRORS = 2, 6
COMMON_ROWS = 20_000  # The most common level is that of this many rows. More are worth threads.
WATCHED_TARGETS = 8  # Jumps are sought in this many outputs, or in the shares of this many frequent classes.


def place_knots(
    encoding: Encoding,
    sample: Sample,
    count: int,
    keep_common: bool,
    are_classes: bool,
    bands: Mapping[str, Any],
) -> Curves:
    """Curves of up to `count` knots, and a few more at jumps of the targets.

    With `keep_common`, a column of categories leaves out the level of its gap. `bands` has the edges of some columns.
    """
    weight, inputs = sample.arrays["weight"], encoding.inputs(sample.arrays["X"])
    targets, ranges = (
        _watched(sample.arrays["y"], weight, are_classes),
        zip(sample.low, sample.high, strict=True),
    )
    columns = encoding.schema.input_columns
    quantiles = BANDED_QUANTILES if bands else MOST_QUANTILES
    some = slice(None, None, len(weight) // COMMON_ROWS + 1)

    def placed(column: Column, values: Any, ends: tuple[float, float]) -> Input:
        width = column.width if column.is_coded else 1
        if column.is_coded and (column.is_sparse or keep_common):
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
    """The first knot only shows the lowest band. It is the lowest value, or else any number below the first edge."""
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
    count = min(count, quantiles)
    sums = [
        np.bincount(index[:-2], weight[present] * each, len(different)) for each in (1, *targets[:, present])
    ]
    total, *totals = np.cumsum(sums, axis=1)
    jumps = _jumps(total, np.array(totals), JUMP_KNOTS / count, present.sum())
    half = count // 2
    # The small surplus keeps rounding in the weights from moving a quantile that falls between two values.
    by_rows = np.searchsorted(total, ((np.arange(half - 1) + 0.5) / (half - 1) + 1e-9) * total[-1])
    by_values = np.round(np.linspace(0, len(different) - 1, half + 1)).astype(np.intp)
    return different[np.unique([*by_rows, *by_values, *jumps, *(jumps + 1)])]


def _watched(y: Any, weight: Floats, are_classes: bool) -> Floats:
    """Rows of variance 1 in which jumps are sought: indicators of classes, or the ranks of amounts."""
    rows = []
    for column in np.reshape(y, (len(weight), -1)).T[:WATCHED_TARGETS]:
        places = np.unique(column, return_inverse=True)[1]
        mass = np.bincount(places, weight)
        if are_classes:
            rows += [places == each for each in np.argsort(-mass, kind="stable")[:WATCHED_TARGETS]]
        else:
            rows.append((np.cumsum(mass) - mass / 2)[places])
    centred = rows - np.average(rows, 1, weight, keepdims=True)
    return centred / np.sqrt(np.average(centred**2, 1, weight, keepdims=True) + 1e-12)


def _jumps(total: Floats, totals: Floats, share: float, rows: int) -> Any:
    """The places of the values after which a target's mean jumps, between windows of this share of the `rows`.

    `total` and `totals` are the running sums of the weights and the weighted targets, over the different values.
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
        # The windows' far ends blur the place. It is the best split of the rows in both, as a tree would choose it.
        near = np.flatnonzero(np.abs(at - at[best := errors.argmax()]) < width / 2)
        below, above = totals[:, near] - before[:, [best]], after[:, [best]] - totals[:, near]
        gains = below**2 / (at[near] - start[best]) + above**2 / (end[best] - at[near])
        found.append(int(near[gains.sum(axis=0).argmax()]))
        errors[np.abs(at - at[best]) < width] = 0
    return np.array(found, np.intp)
