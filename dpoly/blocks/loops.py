"""Compiled loops over the stored values of sparse rows. Importing this module loads Numba.

`cells` is a sparse matrix X in the form that `Block.cells` returns. Every matrix that is read or written in
vectors must come from `lanes.padded`, since bounds are not checked. Such a matrix has one row for each
feature, or one for each row of X.
"""

from typing import Any

import numpy as np

from dpoly.blocks.lanes import LANES, compiled, count_at_most, fma, load, prefetch, store, times, total
from dpoly.models.network import Array

# The loops prefetch the values of the row this many rows ahead, since selected rows may lie anywhere in
# memory.
PREFETCH_ROWS = 6


@compiled
def fetch_ahead(cells: Any, row: int) -> None:
    """Prefetches the values and the indices of the row that comes PREFETCH_ROWS after `row`."""
    values, indices, firsts, ends, _ = cells
    later = min(row + PREFETCH_ROWS, len(firsts) - 1)
    for k in (firsts[later], ends[later]):
        prefetch(values, k, 0)
        prefetch(indices, k, 0)


@compiled
def look_up(cells: Any, table: Array, base: Array, result: Array) -> None:
    """Sets result = X @ table + base[0], where X is the sparse matrix `cells`."""
    values, indices, firsts, ends, are_hats = cells
    for i in range(len(firsts)):
        fetch_ahead(cells, i)
        for c in range(0, table.shape[1], LANES):
            own, following = load(base, 0, c), times(0, 0)
            if are_hats:
                for k in range(firsts[i], ends[i]):
                    value, level = values[k], indices[k]
                    own = fma(value, load(table, level, c), own)
                    following = fma(np.float32(1) - value, load(table, level + (value < 1), c), following)
            else:
                for k in range(firsts[i], ends[i]):
                    own = fma(values[k], load(table, indices[k], c), own)
            store(result, i, c, fma(1, own, following))


@compiled
def spread(cells: Any, slopes: Array, sums: Array) -> None:
    """Adds X.T @ slopes to `sums`, where X is the sparse matrix `cells`."""
    values, indices, firsts, ends, are_hats = cells
    for i in range(len(firsts)):
        fetch_ahead(cells, i)
        for k in range(firsts[i], ends[i]):
            value, level = values[k], indices[k]
            if are_hats and value < 1:
                for c in range(0, sums.shape[1], LANES):
                    slope = load(slopes, i, c)
                    store(sums, level, c, fma(value, slope, load(sums, level, c)))
                    store(sums, level + 1, c, fma(np.float32(1) - value, slope, load(sums, level + 1, c)))
            else:
                for c in range(0, sums.shape[1], LANES):
                    store(sums, level, c, fma(value, load(slopes, i, c), load(sums, level, c)))


@compiled
def quadratic(projections: Array, weights: Array, result: Array) -> None:
    """Sets result[i] = weights[0] · p + weights[1] · p², where p is row i of `projections`."""
    for i in range(len(result)):
        terms = times(0, 0)
        for c in range(0, weights.shape[1], LANES):
            p = load(projections, i, c)
            terms = fma(fma(load(weights, 1, c), p, load(weights, 0, c)), p, terms)
        result[i] = total(terms)


@compiled
def quadratic_slopes(projections: Array, weights: Array, slopes: Array, sums: Array) -> None:
    """The backward pass of `quadratic`, which overwrites `projections` with the loss's derivatives in them.

    Each row p becomes slopes[i] * (weights[0] + 2 weights[1] p). The sum of those new rows is added to
    sums[0], and Σ slopes[i] p², the gradient in weights[1], is added to sums[1].
    """
    for i in range(len(slopes)):
        for c in range(0, weights.shape[1], LANES):
            p = load(projections, i, c)
            sloped = times(slopes[i], p)
            new = fma(times(2, load(weights, 1, c)), sloped, times(slopes[i], load(weights, 0, c)))
            store(projections, i, c, new)
            store(sums, 0, c, fma(1, new, load(sums, 0, c)))
            store(sums, 1, c, fma(sloped, p, load(sums, 1, c)))


@compiled
def locate(numbers: Array, knots: Array, groups: Array, heads: Array, levels: Array, values: Array) -> None:
    """Finds each number's knot interval: a compiled version of `Input.locate`.

    `levels` gets the index of the knot at or below the number, and `values` that knot's interpolation weight.
    A missing number gets the level after the last knot. `knots` must end with an extra infinity.

    A binary search would mispredict half of its branches, so this counts with vector comparisons in two
    stages. `groups` holds the knots minus the first knot, LANES in each row, and `heads` the first entry of
    each row. Both are rounded to float32, so the exact `knots` then correct the count.
    """
    for i in range(len(numbers)):
        number = max(numbers[i], knots[0])
        if numbers[i] != numbers[i]:
            levels[i], values[i] = len(knots) - 1, 1
            continue
        offset, group = min(number - knots[0], 1e38), -1
        for c in range(0, heads.shape[1], LANES):
            group += count_at_most(load(heads, 0, c), offset)
        level = LANES * group + count_at_most(load(groups, group, 0), offset) - 1
        while knots[level] > number:
            level -= 1
        while level < len(knots) - 2 and knots[level + 1] <= number:
            level += 1
        levels[i], values[i] = (
            level,
            max(1 - (number - knots[level]) / (knots[level + 1] - knots[level]), 1e-30),
        )


@compiled
def pack(levels: Array, values: Array, edges: Array, common: Array, matrix: Any) -> None:
    """Fills the arrays (values, indices, row starts) of the CSR `matrix` from `levels` and `values`, both
    (inputs, rows).

    A value that lies entirely on its input's reference level, `common[j]`, is left out.
    """
    new_values, new_indices, starts = matrix
    count = starts[0]
    for i in range(levels.shape[1]):
        for j in range(levels.shape[0]):
            level = edges[j] + levels[j, i]
            new_values[count], new_indices[count] = values[j, i], level
            count += np.uint32((level != common[j]) | (values[j, i] < 1))
        starts[i + 1] = count
