"""The compiled loops of a stochastic step on sparse counts, which touch only the features that its rows use.

A feature's row of the padded `table` has its m weights, and then the values that are named below. The first row of
`kinds` marks the linear weights with 1, and the second those of the squares.
"""

from typing import Any

import numpy as np

from dpoly.blocks.lanes import LANES, at, compiled, fma, load, prefetch, store, times
from dpoly.blocks.loops import fetch_ahead
from dpoly.models.network import Array

# For its linear weights and for those of the squares, a feature has a rate and a share by which a step shrinks them.
# It also has its slope from `SelfTerms`, and the variance that it adds to a row that stores it.
LINEAR_RATE, SQUARE_RATE, LINEAR_DECAY, SQUARE_DECAY, SELF_SLOPE, SIZE = range(6)


@compiled
def fetch_weights(cells: Any, table: Array, row: int) -> None:
    """Asks for the weights of the next row's features in advance."""
    _, indices, firsts, ends, _ = cells
    following = min(row + 1, len(firsts) - 1)
    for k in range(firsts[following], ends[following]):
        for c in range(0, table.shape[1], LANES):
            prefetch(table, indices[k], c)


@compiled
def project(cells: Any, table: Array, m: int, sums: Array, self_terms: Array, leverage: Array) -> None:
    """For each row: its products with the weights, the squares' self terms, and the two sums of rates times sizes."""
    values, indices, firsts, ends, _ = cells
    for i in range(len(firsts)):
        fetch_ahead(cells, i)
        fetch_weights(cells, table, i)
        for c in range(0, m, LANES):
            total = squares = times(0, 0)
            for k in range(firsts[i], ends[i]):
                weights = load(table, indices[k], c)
                product = times(values[k], weights)
                total = fma(1, product, total)
                squares = fma(times(at(table, indices[k], m + SELF_SLOPE), weights), product, squares)
            store(sums, i, c, total)
            store(self_terms, i, c, squares)
        linear = square = np.float32(0)
        for k in range(firsts[i], ends[i]):
            size = at(table, indices[k], m + SIZE)
            linear += size * at(table, indices[k], m + LINEAR_RATE)
            square += size * at(table, indices[k], m + SQUARE_RATE)
        leverage[0, i], leverage[1, i] = linear, square


@compiled
def update(
    cells: Any, table: Array, m: int, kinds: Array, in_sums: Array, in_self_terms: Array, pace: Any
) -> None:
    """One step against the derivatives in what `project` gave, at `pace` times each feature's rates."""
    values, indices, firsts, ends, _ = cells
    for i in range(len(firsts)):
        fetch_weights(cells, table, i)
        for k in range(firsts[i], ends[i]):
            j, step = indices[k], -pace * values[k]
            linear_rate, square_rate = (
                step * at(table, j, m + LINEAR_RATE),
                step * at(table, j, m + SQUARE_RATE),
            )
            linear_decay, square_decay = (
                -pace * at(table, j, m + LINEAR_DECAY),
                -pace * at(table, j, m + SQUARE_DECAY),
            )
            slope = np.float32(2) * at(table, j, m + SELF_SLOPE)
            for c in range(0, m, LANES):
                weights, is_linear, is_square = load(table, j, c), load(kinds, 0, c), load(kinds, 1, c)
                gradient = fma(times(slope, weights), load(in_self_terms, i, c), load(in_sums, i, c))
                rates = fma(linear_rate, is_linear, times(square_rate, is_square))
                decays = fma(linear_decay, is_linear, times(square_decay, is_square))
                store(table, j, c, fma(rates, gradient, fma(decays, weights, weights)))
