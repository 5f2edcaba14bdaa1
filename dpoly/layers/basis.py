"""The parametrisation of a stack's first layer, which favours smooth curves and few active columns.

The first layer is an embedding table with one row for each node. A node is a knot of a numeric column's
curve, a category, or a plain feature. The table is computed from the trained weights, node by node:

table[t] = table[parent[t]] + gain[column[t]] * (own[t] * weights[t] + along[t] * weights[line[t]])

A knot's parent is its neighbouring knot, so its weights are the increment between the two, and small weights
give a smooth curve. `line[t]` is an extra node whose weights are the slope of the column's straight line. A
column's gain is a learned scale factor.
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

# A nearly constant column is scaled as if it had this variance, which limits how far it is scaled up.
LEAST_VARIANCE = 0.1
# A plain feature is divided by its standard deviation, or by more if needed to keep its range within this
# many units.
RANGE_UNITS = 5
# The straight-line term of a numeric column flattens beyond about this many standard deviations from the
# column's median.
LINEAR_DEVIATIONS = 3


@dataclass(frozen=True)
class Basis:
    """The nodes of a first layer, and the map from a row's features to the nodes' values.

    The values are (features - `origin`) @ `merge`, and `mean` is their mean over the rows.

    - parent, line: for each node, the indices of its parent and of its column's straight-line node, both of
      which come earlier, or -1 for none.
    - own, along: for each node, the multipliers on its own weights and on its straight-line node's weights.
    - column: for each node, the index of its input column.
    - swaps: for each input column, the probability in training that its value is replaced by another row's.
    - joins_next: for each feature, whether it is a knot and the next feature is the next knot of its curve.
    - dense: whether the values are a dense array, in which case `merge` only scales and selects features.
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
        """`merge` in the form that `compiled.merge_cells` needs, as CSR arrays with one row for each feature.

        A stored value of a curve (a cell) is split between one knot's feature and the next, so each entry has
        coefficients for both. The four arrays are the feature's coefficients, the next feature's
        coefficients, the nodes that they apply to, and the index at which each feature's entries start.
        """
        following = (
            scipy.sparse.diags_array(self.joins_next[:-1] * 1.0, offsets=1, shape=(len(self.origin),) * 2)
            @ self.merge
        )
        # The real and imaginary parts hold the two matrices, so that they get one sparsity pattern.
        both = scipy.sparse.csr_array(self.merge + 1j * following)
        factors = both.data.real.astype(np.float32), both.data.imag.astype(np.float32)
        return *factors, both.indices.astype(np.uint32), both.indptr.astype(np.uint32)


def plain_basis(summary: Summary, deviation: Floats, guide: Guide, recipe: Recipe) -> Basis:
    """The basis for features without curves. Each feature is one node, which is one input of the first layer.

    If there are over `MOST_FEATURES` features, only the most important get a node.
    """
    width, (low, high) = len(deviation), (summary.low, summary.high)
    unit = np.where(high > low, np.maximum(deviation, (high - low) / RANGE_UNITS), 1)
    spread = guide.sizes * deviation / unit
    used = np.sort(np.argsort(-spread, kind="stable")[:MOST_FEATURES])
    dense, nodes = (
        summary.cells_per_row == width and not summary.compact,
        np.arange(len(used), dtype=np.int32),
    )
    # A sparse feature whose range includes 0 is not centred, since centring would turn its zeros into
    # non-zeros.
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
    """The nodes of one input column, numbered from 0, with fields as in `Basis`.

    `merge` is (levels, nodes), where the column's levels are its categories or knots, and the missing value.
    """

    merge: Any
    parent: Any
    own: Floats
    along: Floats


def curve_basis(curves: Curves, mean: Floats, guide: Guide, recipe: Recipe) -> Basis:
    """The basis for a table with curves: nodes for the guide's knots and for the most frequent categories.

    `mean` is the mean of each feature. The first node of a numeric column holds the slope of its straight
    line.
    """
    shares = curves.shares(mean)
    rarest = np.sort(mean)[-MOST_FEATURES - 1] if len(mean) > MOST_FEATURES else 0
    inputs, swaps = [], []
    for each, first, end in zip(curves.inputs, curves.edges, curves.edges[1:], strict=False):
        chosen = guide.knots[(guide.knots >= first) & (guide.knots < end)] - first
        if len(chosen) > 2:
            inputs.append(_number_nodes(each, shares[first:end], chosen, recipe))
        else:
            inputs.append(_category_nodes(shares[first:end], np.flatnonzero(mean[first:end] > rarest)))
        swaps.append(recipe.number_swaps if len(chosen) > 2 else recipe.category_swaps)
    counts = [len(each.own) for each in inputs]
    column = np.repeat(np.arange(len(inputs), dtype=np.int32), counts)
    firsts, scales = np.cumsum([0, *counts])[column], (guide.sizes / np.linalg.norm(guide.sizes))[column]
    parent, own, along = (
        np.concatenate([getattr(each, name) for each in inputs]) for name in ("parent", "own", "along")
    )
    merge = scipy.sparse.block_diag([each.merge for each in inputs], "csr")
    # Each column's most common level is left out of the features, so it contributes to no node.
    merge.data[np.isin(merge.tocoo().row, curves.common)] = 0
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
    """The factor that gives variance 1 to a sum of indicator variables with standard normal weights.

    `shares` has the indicators' means.
    """
    return max(np.sum(shares * (1 - shares)), LEAST_VARIANCE) ** -0.5


def _category_nodes(shares: Floats, kept: Any) -> _Nodes:
    """The nodes of a categorical column: a root, and a child of the root for each of the `kept` categories.

    The features leave out the most common category. The root carries that category's weights instead, so that
    the ridge penalises all categories alike. `shares` has each category's fraction of the rows.
    """
    count = len(kept) + 1
    merge = scipy.sparse.coo_array((np.ones(len(kept)), (kept, np.arange(1, count))), (len(shares), count))
    return _Nodes(
        merge, np.append(-1, np.zeros(len(kept), int)), np.full(count, _scale(shares)), np.zeros(count)
    )


def _number_nodes(each: Input, shares: Floats, chosen: Any, recipe: Recipe) -> _Nodes:
    """The nodes of a numeric column, in order: its straight line, its `chosen` knots, its missing value.

    The knots are ordered outwards from a root knot, and each one's parent is its neighbour nearer the root.
    The root is the column's most common level, or the middle knot if that level is the missing value.
    """
    knots, count = np.asarray(each.knots), len(chosen)
    gap_is_common = each.common == len(knots)
    root = count // 2 if gap_is_common else int(np.searchsorted(chosen, each.common))
    order = np.array([*range(root, count), *reversed(range(root))])
    node, towards_root = np.argsort(order) + 1, order - np.sign(order - root)

    below, part = between(knots, chosen)
    mass = np.bincount(below, shares[:-1] * (1 - part), count) + np.bincount(below + 1, shares[:-1] * part)
    line = recipe.line * _line_values(knots[chosen], mass)
    step, gap = recipe.roughness * _scale(np.cumsum(mass[::-1])[:-1]), _scale(shares[-1:])
    own = np.array(
        [0, gap * gap_is_common, *[step] * (count - 1), gap * (shares[-1] > 0 and not gap_is_common)]
    )

    rows = np.append(np.tile(np.arange(len(knots)), 2), len(knots))
    columns = np.concatenate([node[below], node[below + 1], [count + 1]])
    # A node without weights of its own, as the root knot usually is, has a table row of zeros. Its entries
    # are zeroed here, so that the row is never looked up.
    values = np.concatenate([1 - part, part, [1]]) * (own[columns] > 0)
    return _Nodes(
        scipy.sparse.coo_array((values, (rows, columns)), (len(shares), count + 2)),
        np.array([-1, -1, *node[towards_root[1:]], node[count // 2]]),
        own,
        np.pad(line[order] - line[towards_root], 1),
    )


def _line_values(values: Floats, mass: Array) -> Floats:
    """The knots' `values` in standard deviations from the median, with long tails compressed by arcsinh.

    `mass` is each knot's fraction of the rows.
    """
    mass = (mass + 1e-9) / (mass + 1e-9).sum()
    values, median = (values - values[0]) / np.ptp(values), np.searchsorted(np.cumsum(mass), 0.5)

    def standardized(values: Floats) -> Floats:
        return (values - values[median]) / np.sqrt(mass @ (values - mass @ values) ** 2)

    # A long tail inflates the standard deviation, so the values are standardised and compressed three times.
    for _ in range(3):
        values = np.arcsinh(standardized(values) / LINEAR_DEVIATIONS)
    return standardized(values)
