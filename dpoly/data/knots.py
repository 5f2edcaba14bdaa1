"""One pass over the features, which places the knots of the curves or finds the means that fill gaps.

The knots come from a sample that is drawn by a hash of each row's position, so they depend on neither chunks nor
workers.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dpoly.data.blocks import column_range, fetch, numeric, present_sums
from dpoly.data.hashes import uniform
from dpoly.data.pieces import Piece, Pieces
from dpoly.engine.protocol import Backend
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves, Input
from dpoly.models.inputs import input_tiles
from dpoly.models.schema import Schema


@dataclass(frozen=True)
class Sample:
    """Some rows' values (inputs, rows), as `input_tiles` gives them, and their weights, both in parts.

    `low` and `high` are each input's range over all rows, or NaN where it has only gaps.
    """

    values: list[Floats]
    weights: list[Floats]
    low: Floats
    high: Floats

    def __add__(self, other: "Sample") -> "Sample":
        ranges = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return Sample(self.values + other.values, self.weights + other.weights, *ranges)


def place_knots(
    backend: Backend,
    pieces: Pieces,
    schema: Schema,
    fraction: float,
    count: int,
    keep_common: bool = False,
) -> tuple[Curves, float]:
    """Curves of up to `count` knots from a `fraction` of the rows, and the non-zeros that a row expands to.

    With `keep_common`, the level that a column of categories leaves out is its gap, and not its most common.
    """
    sample = pieces.only("X", "weight").reduce(backend, partial(sample_piece, schema, fraction))
    weight, low, high = np.concatenate(sample.weights), sample.low, sample.high
    found, non_zeros = [], 0.0
    for j, (start, width, kind) in enumerate(schema.inputs()):
        values = np.concatenate([part[j] for part in sample.values])
        if kind == "tags":
            found.append(Input(start, width, None, width, tags=True))
            non_zeros += values.sum() / max(len(values), 1)
            continue
        knots = knots_of(values, weight, low[j], high[j], count) if kind == "number" else None
        level, share = Input(start, width, knots, 0).locate(values)
        between = np.zeros(len(level), bool) if share is None else share > 0
        common = int(np.bincount(level, weight * ~between, 1).argmax())
        common = width if keep_common and knots is None else common
        found.append(Input(start, width, knots, common))
        non_zeros += (np.sum(level != common) + between.sum()) / max(len(level), 1)
    return Curves(tuple(found)), non_zeros


def knots_of(values: Floats, weight: Floats, low: float, high: float, count: int) -> Floats:
    """A knot at each value if they are few. Otherwise half go to quantiles of the rows, and half to quantiles of
    the different values, which keeps frequent values apart from their neighbours."""
    if np.isnan(low):
        return np.zeros(1)
    present = ~np.isnan(values)
    different, index = np.unique(np.append(values[present], [low, high]), return_inverse=True)
    if len(different) <= count:
        return different
    total = np.cumsum(np.bincount(index, np.append(weight[present], [0, 0])))
    half = count // 2
    # The small surplus keeps rounding in the weights from moving a quantile that falls between two values.
    by_rows = np.searchsorted(total, ((np.arange(half - 1) + 0.5) / (half - 1) + 1e-9) * total[-1])
    by_values = np.round(np.linspace(0, len(different) - 1, half + 1)).astype(np.intp)
    return different[np.union1d(by_rows, by_values)]


def sample_piece(schema: Schema, fraction: float, piece: Piece) -> Sample:
    X, weight = _rows(schema, piece)
    chosen = (uniform(np.arange(piece.start, piece.start + piece.rows, dtype=np.uint64), 0) < fraction)[
        weight > 0
    ]
    tiles = input_tiles(X if (weight > 0).all() else X[weight > 0], schema.inputs())
    values = np.hstack([values for values, _ in tiles], dtype=np.float64)
    low, high = (extreme.reduce(values, axis=1, initial=np.nan) for extreme in (np.fmin, np.fmax))
    return Sample([values[:, chosen]], [weight[weight > 0][chosen]], low, high)


def feature_means(backend: Backend, pieces: Pieces, schema: Schema) -> Floats:
    """The weighted mean of each feature over the rows that have it, or 0 if none has."""
    total, weight = pieces.only("X", "weight").reduce(backend, partial(sum_piece, schema))
    return np.divide(total, weight, out=np.zeros_like(total), where=weight > 0)


def sum_piece(schema: Schema, piece: Piece) -> tuple[Floats, Floats]:
    return present_sums(*_rows(schema, piece))


def _rows(schema: Schema, piece: Piece) -> tuple[Any, Floats]:
    X, weight = numeric(fetch(piece.X)), fetch(piece.weight)
    column_range(X, piece.start, schema, gaps=True)
    return X, np.ones(X.shape[0]) if weight is None else np.asarray(weight, np.float64).ravel()
