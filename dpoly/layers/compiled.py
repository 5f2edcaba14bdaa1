"""Compiled loops of a training step: the first layer's table and gradient, sparse inputs, and Adam.

The loops allocate nothing and copy element by element, which keeps compilation short. A table has an extra
last row of zeros, so that the index -1 can stand for "no parent". An argument named `in_x` is the gradient
with respect to x.
"""

from typing import Any

import numpy as np

from dpoly.blocks.lanes import compiled
from dpoly.blocks.loops import fetch_ahead
from dpoly.models.network import Array


@compiled
def fill_table(weights: Array, nodes: Any, gains: Array, table: Array, base: Array) -> None:
    """Computes the first layer's `table` from the weights and gains, by the formula in `basis.py`.

    The table's mean output over the data is subtracted from `base`, the layer's bias, which centres the
    layer.
    """
    mean, parent, line, own, along, column = nodes
    for t in range(len(weights)):
        row, above, mine, straight = table[t], table[parent[t]], weights[t], weights[line[t]]
        a, b, m = gains[column[t]] * own[t], gains[column[t]] * along[t], mean[t]
        for c in range(len(base)):
            row[c] = above[c] + a * mine[c] + b * straight[c]
        for c in range(len(base)):
            base[c] -= m * row[c]


@compiled
def add_table_gradient(
    weights: Array,
    nodes: Any,
    gains: Array,
    in_table: Array,
    in_base: Array,
    in_weights: Array,
    in_gains: Array,
) -> None:
    """The backward pass of `fill_table`, which overwrites `in_table`.

    `in_table` and `in_base` are the gradients with respect to the table and the bias. The resulting gradients
    with respect to the weights and the gains are added to `in_weights` and `in_gains`.
    """
    mean, parent, line, own, along, column = nodes
    for t in range(len(weights) - 1, -1, -1):
        row, above, mine, in_mine = in_table[t], in_table[parent[t]], weights[t], in_weights[t]
        a, m, dot = gains[column[t]] * own[t], mean[t], np.float32(0)
        for c in range(len(in_base)):
            value = row[c] - m * in_base[c]
            row[c] = value
            in_mine[c] += a * value
            dot += value * mine[c]
        for c in range(len(in_base)):
            above[c] += row[c]
        in_gains[column[t]] += own[t] * dot
        if line[t] >= 0:
            straight, in_straight = weights[line[t]], in_weights[line[t]]
            b, dot = gains[column[t]] * along[t], np.float32(0)
            for c in range(len(in_base)):
                in_straight[c] += b * row[c]
                dot += row[c] * straight[c]
            in_gains[column[t]] += along[t] * dot


@compiled
def merge_cells(cells: Any, merge: Any, result: Any) -> None:
    """Converts sparse rows of features (`cells`) to the values of the first layer's nodes.

    `merge` is `Basis.merge_by_cell`. The values are written to `result`, the three arrays of a CSR matrix.
    """
    (values, indices, firsts, ends, are_hats), (own, following, nodes, starts) = cells, merge
    (new_values, new_indices, new_starts), count = result, np.uint64(0)
    for i in range(len(firsts)):
        fetch_ahead(cells, i)
        for k in range(firsts[i], ends[i]):
            value, level = values[k], indices[k]
            rest = np.float32(1) - value if are_hats else np.float32(0)
            for m in range(starts[level], starts[level + np.uint32(1)]):
                new = value * own[m] + rest * following[m]
                new_values[count], new_indices[count] = new, nodes[m]
                count += np.uint64(new != 0)
        new_starts[i + 1] = count


@compiled
def swap_cells(cells: Any, column: Array, swapped: Array, result: Any) -> None:
    """Copies sparse rows to the CSR arrays in `result`, with some values swapped between rows as noise.

    Where `swapped[i, j]` is set, row i takes the value of input column j from row i - 1. `column` maps each
    node to its input column.
    """
    (values, indices, firsts, ends, _), (new_values, new_indices, new_starts), count = (
        cells,
        result,
        np.uint64(0),
    )
    for i in range(len(firsts)):
        flags = swapped[i]
        for k in range(firsts[i], ends[i]):
            new_values[count], new_indices[count] = values[k], indices[k]
            count += np.uint64(not flags[column[indices[k]]])
        for k in range(firsts[i - 1], ends[i - 1]):
            new_values[count], new_indices[count] = values[k], indices[k]
            count += np.uint64(flags[column[indices[k]]])
        new_starts[i + 1] = count


@compiled
def adam_direction(gradient: Array, first: Array, second: Array, factors: Array) -> None:
    """Updates Adam's `first` and `second` moments, and overwrites `gradient` with Adam's step direction.

    `factors` has four numbers: the factor that clips the gradient, 1 - β₁, 1 - β₂, and the bias correction.
    """
    clip, a, b, size = factors[0], factors[1], factors[2], factors[3]
    for i in range(len(gradient)):
        value = clip * gradient[i]
        moment = first[i] + a * (value - first[i])
        # A tiny moment is set to 0, because arithmetic on denormal numbers would slow every step down.
        first[i] = moment if abs(moment) > np.float32(1e-30) else np.float32(0)
        second[i] += b * (value * value + np.float32(1e-14) - second[i])
        gradient[i] = size * first[i] / np.sqrt(second[i])


@compiled
def move(weights: Array, average: Array, direction: Array, rate: Any, decay: Any, recent: Any) -> None:
    """Steps the `weights` against `direction`, with weight decay, and updates their running `average`.

    `recent` is the fraction of the new average that comes from the new weights.
    """
    for i in range(len(weights)):
        weight = weights[i] - rate * (direction[i] + decay * weights[i])
        weights[i] = weight if abs(weight) > np.float32(1e-12) else np.float32(0)
        mean = average[i] + recent * (weight - average[i])
        average[i] = mean if abs(mean) > np.float32(1e-12) else np.float32(0)
