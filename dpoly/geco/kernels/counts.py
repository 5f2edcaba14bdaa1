"""The compiled loops of a stochastic step on sparse counts. They touch only the features in the minibatch.

`table` has one padded row for each feature: its m weights (linear ones first, then one for each square),
followed by the six constants named below. `kinds[0]` is 1 at the positions of the linear weights, and
`kinds[1]` at those of the squares' weights.
"""

from typing import Any

import numpy as np

from dpoly.blocks.lanes import LANES, at, compiled, fma, load, prefetch, store, times
from dpoly.blocks.loops import fetch_ahead
from dpoly.models.network import Array

# The positions of a feature's constants in its row of the table, counted from the end of its weights. The
# first four are the learning rates and weight decays of its linear weights and of its weights in the squares.
# SELF_SLOPE is its slope from `SelfTerms`, and SIZE is its variance divided by its frequency, about its
# squared value where it is non-zero.
LINEAR_RATE, SQUARE_RATE, LINEAR_DECAY, SQUARE_DECAY, SELF_SLOPE, SIZE = range(6)


@compiled
def fetch_weights(cells: Any, table: Array, row: int) -> None:
    """Prefetches into the cache the weights of the features of the row after `row`."""
    _, indices, firsts, ends, _ = cells
    following = min(row + 1, len(firsts) - 1)
    for k in range(firsts[following], ends[following]):
        for c in range(0, table.shape[1], LANES):
            prefetch(table, indices[k], c)


@compiled
def project(cells: Any, table: Array, m: int, sums: Array, self_terms: Array, leverage: Array) -> None:
    """The forward pass of a minibatch, which fills `sums`, `self_terms` and `leverage` for each row.

    `sums` gets the row's m projections, and `self_terms` the linear parts that are subtracted from its
    squares. `leverage` gets Σ SIZE * rate over the row's features, for the linear rate and for the squares'
    rate. That measures how far the row's own step moves its projections.
    """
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
    """Applies one gradient step with weight decay to `table`, at `pace` times each feature's learning rates.

    `in_sums` and `in_self_terms` are the loss's derivatives with respect to the `sums` and `self_terms` of
    `project`.
    """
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
