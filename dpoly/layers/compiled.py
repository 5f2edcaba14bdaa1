"""The compiled loops of a step that work on the first layer's table, on a batch's cells, and on all weights.

They allocate nothing and copy element by element, which keeps the compiler's work short. A table has a last row of
zeros, which the index -1 reaches.
"""

from typing import Any

import numpy as np

from dpoly.blocks.lanes import compiled
from dpoly.blocks.loops import fetch_ahead
from dpoly.models.network import Array


@compiled
def fill_table(weights: Array, nodes: Any, gains: Array, table: Array, base: Array) -> None:
    """Each node's row, as `Basis` defines it. The mean row is subtracted from `base`."""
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
    """Adds the derivatives in the arguments of `fill_table`, from those in its results. It changes `in_table`."""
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
    """The nodes' values, as the three arrays of a CSR matrix. `merge` is `Basis.merge_by_cell`."""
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
    """Copies the rows. Where `swapped[i, j]` is set, row i has the input j of the row before it."""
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
    """Updates Adam's moments, and puts its direction in the gradient's place.

    `factors` has the multiple of the gradient, the weight of a new value in each moment, and the direction's multiple.
    """
    clip, a, b, size = factors[0], factors[1], factors[2], factors[3]
    for i in range(len(gradient)):
        value = clip * gradient[i]
        moment = first[i] + a * (value - first[i])
        # A moment that decays into denormal numbers would slow every step down.
        first[i] = moment if abs(moment) > np.float32(1e-30) else np.float32(0)
        second[i] += b * (value * value + np.float32(1e-14) - second[i])
        gradient[i] = size * first[i] / np.sqrt(second[i])


@compiled
def move(weights: Array, average: Array, direction: Array, rate: Any, decay: Any, recent: Any) -> None:
    """One step with weight decay, which enters the average with the weight `recent`."""
    for i in range(len(weights)):
        weight = weights[i] - rate * (direction[i] + decay * weights[i])
        weights[i] = weight if abs(weight) > np.float32(1e-12) else np.float32(0)
        mean = average[i] + recent * (weight - average[i])
        average[i] = mean if abs(mean) > np.float32(1e-12) else np.float32(0)
