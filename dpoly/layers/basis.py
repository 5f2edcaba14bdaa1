"""The coordinates in which a stack's first layer is trained.

The first layer is a table with a row for each node. A node is a knot, a category or a plain feature. Its row is its
parent's, plus its column's gain times two terms: a multiple of its own weights, and a multiple of the weights of its
column's straight line. Knots descend from each other, so their weights are steps, and small ones give a smooth curve.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.blocks.block import Block, cells_of
from dpoly.geco.moments import Summary
from dpoly.layers.compiled import merge_cells
from dpoly.layers.guide import Guide, between
from dpoly.layers.plan import MOST_FEATURES, Recipe
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves, Input
from dpoly.models.network import Array

LEAST_VARIANCE = 0.1  # A column that is nearly constant is scaled up as if it had this variance.
RANGE_UNITS = (
    5  # A plain feature is scaled by its deviation, or less, so that its range is at most this many units.
)
LINEAR_DEVIATIONS = 3  # A number's straight line flattens beyond about this many deviations from its median.


@dataclass(frozen=True)
class Basis:
    """The nodes' values are (features - `origin`) @ `merge`, and have the `mean`.

    For each node, `parent` and `line` are the numbers of earlier nodes, or -1 for none. `own` and `along` are the two
    multiples, and `column` is its input. `swaps` has each input's chance to be swapped in training. `joins_next` marks
    the features that are a knot below another. With `dense`,
    `merge` only scales and selects features, and the values are a dense array.
    """

    merge: Any
    origin: Floats
    mean: Array
    parent: Array
    line: Array
    own: Array
    along: Array
    column: Array
    swaps: Floats
    joins_next: Array
    dense: bool = False

    def __len__(self) -> int:
        return len(self.mean)

    def values(self, block: Block) -> Array:
        """The nodes' values for the block's rows, in float32."""
        if self.dense:
            used, result = self.merge.nonzero()[0], np.empty((len(block), len(self)), np.float32)
            unit = np.ones(block.width)
            unit[used] = 1 / self.merge.data
            for part, tile in block.tiles(dense=True):
                tile = block.standardized(tile, self.origin, unit)
                result[part] = tile if len(used) == block.width else tile.take(used, axis=1)
            return result
        if block.common is None:
            X = scipy.sparse.csr_array(block.all_features())
            values, *places = cells_of(X, False)
            cells = (
                (values - self.origin[X.indices] if self.origin.any() else values).astype(np.float32),
                *places,
            )
        else:
            cells = block.cells(slice(None))
        room = 2 * int(np.sum(cells[3] - cells[2])) + 1
        values, indices, starts = (
            np.empty(room, np.float32),
            np.empty(room, np.int32),
            np.zeros(len(block) + 1, np.int32),
        )
        merge_cells(cells, self.merge_by_cell, (values, indices, starts))
        return scipy.sparse.csr_array(
            (values[: starts[-1]], indices[: starts[-1]], starts), (len(block), len(self))
        )

    @cached_property
    def merge_by_cell(self) -> tuple[Array, ...]:
        """For a cell on each feature: the factors of that feature and of the next on up to two nodes, and those nodes.

        The last array tells where each feature's entries start.
        """
        following = (
            scipy.sparse.diags_array(self.joins_next[:-1] * 1.0, offsets=1, shape=(len(self.origin),) * 2)
            @ self.merge
        )
        both = scipy.sparse.csr_array(self.merge + 1j * following)
        factors = both.data.real.astype(np.float32), both.data.imag.astype(np.float32)
        return *factors, both.indices.astype(np.uint32), both.indptr.astype(np.uint32)


def plain_basis(summary: Summary, deviation: Floats, guide: Guide, recipe: Recipe) -> Basis:
    """A node for each feature. Of too many features, those that matter most."""
    width, (low, high) = len(deviation), (summary.low, summary.high)
    unit = np.where(high > low, np.maximum(deviation, (high - low) / RANGE_UNITS), 1)
    spread = guide.sizes * deviation / unit
    used = np.sort(np.argsort(-spread, kind="stable")[:MOST_FEATURES])
    dense, nodes = (
        summary.cells_per_row == width and not summary.compact,
        np.arange(len(used), dtype=np.int32),
    )
    # Moving the origin of a sparse feature would fill its zeros.
    origin = np.where(dense | (low > 0) | (high < 0), summary.mean, 0)
    none = np.full(len(used), -1, np.int32)
    return Basis(
        scipy.sparse.csr_array((1 / unit[used], (used, nodes)), (width, len(used))),
        origin,
        ((summary.mean - origin) / unit)[used].astype(np.float32),
        none,
        none,
        (guide.sizes * (high > low) / (np.linalg.norm(spread[used]) or 1))[used].astype(np.float32),
        np.zeros(len(used), np.float32),
        nodes,
        np.full(len(used), recipe.number_swaps),
        np.zeros(width, bool),
        dense,
    )


@dataclass(frozen=True)
class _Nodes:
    """Those of one input, numbered from 0. `merge` is (levels, nodes)."""

    merge: Any
    parent: Any
    own: Floats
    along: Floats


def curve_basis(curves: Curves, mean: Floats, guide: Guide, recipe: Recipe) -> Basis:
    """Nodes for the guide's knots and for the most frequent categories. The first node of a number is its line."""
    shares = curves.shares(mean)
    rarest = np.sort(mean)[-MOST_FEATURES - 1] if len(mean) > MOST_FEATURES else 0
    inputs, swaps = [], []
    for each, first, end in zip(curves.inputs, curves.edges, curves.edges[1:], strict=False):
        chosen = guide.knots[(guide.knots >= first) & (guide.knots < end)] - first
        if len(chosen) > 2:
            inputs.append(_number(each, shares[first:end], chosen, recipe))
        else:
            inputs.append(_category(shares[first:end], np.flatnonzero(mean[first:end] > rarest)))
        swaps.append(recipe.number_swaps if len(chosen) > 2 else recipe.category_swaps)
    counts = [len(each.own) for each in inputs]
    column = np.repeat(np.arange(len(inputs), dtype=np.int32), counts)
    firsts, scales = np.cumsum([0, *counts])[column], (guide.sizes / np.linalg.norm(guide.sizes))[column]
    parent, own, along = (
        np.concatenate([getattr(each, name) for each in inputs]) for name in ("parent", "own", "along")
    )
    merge = scipy.sparse.block_diag([each.merge for each in inputs], "csr")
    merge.data[np.isin(merge.tocoo().row, curves.common)] = 0  # The features leave these levels out.
    merge.eliminate_zeros()
    return Basis(
        merge,
        np.zeros(len(mean)),
        (mean @ merge).astype(np.float32),
        np.where(parent < 0, -1, firsts + parent).astype(np.int32),
        np.where(along == 0, -1, firsts).astype(np.int32),
        (own * scales).astype(np.float32),
        (along * scales).astype(np.float32),
        column,
        np.array(swaps),
        np.concatenate(
            [
                np.arange(each.levels) < (0 if each.knots is None else each.levels - 2)
                for each in curves.inputs
            ]
        ),
    )


def _scale(shares: Floats) -> float:
    """The factor that gives variance 1 to the sum of indicators with these means and random weights."""
    return max(np.sum(shares * (1 - shares)), LEAST_VARIANCE) ** -0.5


def _category(shares: Floats, kept: Any) -> _Nodes:
    """The features leave out the common level. Its weights go to a root instead, so that all levels cost the same."""
    count = len(kept) + 1
    merge = scipy.sparse.coo_array((np.ones(len(kept)), (kept, np.arange(1, count))), (len(shares), count))
    return _Nodes(
        merge, np.append(-1, np.zeros(len(kept), int)), np.full(count, _scale(shares)), np.zeros(count)
    )


def _number(each: Input, shares: Floats, chosen: Any, recipe: Recipe) -> _Nodes:
    """The line, the knots from a root outwards, and the gap. The root is the common level, unless that is the gap."""
    knots, count = np.asarray(each.knots), len(chosen)
    gap_is_common = each.common == len(knots)
    root = count // 2 if gap_is_common else int(np.searchsorted(chosen, each.common))
    order = np.array([*range(root, count), *reversed(range(root))])
    node, towards_root = np.argsort(order) + 1, order - np.sign(order - root)

    below, part = between(knots, chosen)
    mass = np.bincount(below, shares[:-1] * (1 - part), count) + np.bincount(below + 1, shares[:-1] * part)
    line = recipe.line * _straight(knots[chosen], mass)
    step, gap = recipe.roughness * _scale(np.cumsum(mass[::-1])[:-1]), _scale(shares[-1:])
    own = np.array(
        [0, gap * gap_is_common, *[step] * (count - 1), gap * (shares[-1] > 0 and not gap_is_common)]
    )

    rows = np.append(np.tile(np.arange(len(knots)), 2), len(knots))
    columns = np.concatenate([node[below], node[below + 1], [count + 1]])
    # The row of a root without weights is 0, and need not be looked up.
    values = np.concatenate([1 - part, part, [1]]) * (own[columns] > 0)
    return _Nodes(
        scipy.sparse.coo_array((values, (rows, columns)), (len(shares), count + 2)),
        np.array([-1, -1, *node[towards_root[1:]], node[count // 2]]),
        own,
        np.pad(line[order] - line[towards_root], 1),
    )


def _straight(values: Floats, mass: Array) -> Floats:
    """The values in standard deviations, with long tails drawn in."""
    mass = (mass + 1e-9) / (mass + 1e-9).sum()
    values, median = (values - values[0]) / np.ptp(values), np.searchsorted(np.cumsum(mass), 0.5)

    def standardized(values: Floats) -> Floats:
        return (values - values[median]) / np.sqrt(mass @ (values - mass @ values) ** 2)

    # A far tail inflates the deviation, so one turn is not enough.
    for _ in range(3):
        values = np.arcsinh(standardized(values) / LINEAR_DEVIATIONS)
    return standardized(values)
