"""The inner loops of a step that BLAS does not offer, compiled by Numba.

They allocate nothing and copy element by element, which keeps the compiler's work short. A table has a last row of
zeros, which the index -1 reaches.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from dpoly.models.network import Array

# Sums may be reordered, so that they use vector instructions. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "nogil": True}


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the installation nor the user's cache can be written to.
        return numba.njit(**_OPTIONS)(function)


@_compiled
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


@_compiled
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


@_compiled
def take_rows(matrix: Any, rows: Array, column: Array, swapped: Array, taken: Any) -> None:
    """Copies rows of a CSR matrix. Where `swapped[i, j]` is set, row i has the input j of the row before it."""
    (values, indices, starts), (new_values, new_indices, new_starts), count = matrix, taken, np.uint64(0)
    for i in range(len(rows)):
        first, end = starts[rows[i]], starts[rows[i] + 1]
        if len(swapped):
            flags = swapped[i]
            for k in range(first, end):
                new_values[count], new_indices[count] = values[k], indices[k]
                count += np.uint64(not flags[column[indices[k]]])
            for k in range(starts[rows[i - 1]], starts[rows[i - 1] + 1]):
                new_values[count], new_indices[count] = values[k], indices[k]
                count += np.uint64(flags[column[indices[k]]])
        else:
            for k in range(first, end):
                new_values[count], new_indices[count] = values[k], indices[k]
                count += np.uint64(1)
        new_starts[i + 1] = count


@_compiled
def look_up(matrix: Any, table: Array, base: Array, result: Array) -> None:
    """result = matrix @ table + base."""
    values, indices, starts = matrix
    for i in range(len(result)):
        row = result[i]
        for c in range(len(base)):
            row[c] = base[c]
        # Four nodes at a time spare most reads and writes of the row.
        rest = starts[i + 1] - (starts[i + 1] - starts[i]) % 4
        for k in range(starts[i], rest, 4):
            p, q, r, s = (
                table[indices[k]],
                table[indices[k + 1]],
                table[indices[k + 2]],
                table[indices[k + 3]],
            )
            a, b, d, e = values[k], values[k + 1], values[k + 2], values[k + 3]
            for c in range(len(base)):
                row[c] += a * p[c] + b * q[c] + d * r[c] + e * s[c]
        for k in range(rest, starts[i + 1]):
            node, value = table[indices[k]], values[k]
            for c in range(len(base)):
                row[c] += value * node[c]


@_compiled
def spread(matrix: Any, slopes: Array, in_table: Array) -> None:
    """in_table += matrix.T @ slopes."""
    values, indices, starts = matrix
    for i in range(len(slopes)):
        row = slopes[i]
        for k in range(starts[i], starts[i + 1]):
            node, value = in_table[indices[k]], values[k]
            for c in range(len(row)):
                node[c] += value * row[c]


@_compiled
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


@_compiled
def move(weights: Array, average: Array, direction: Array, rate: Any, decay: Any, recent: Any) -> None:
    """One step with weight decay, which enters the average with the weight `recent`."""
    for i in range(len(weights)):
        weight = weights[i] - rate * (direction[i] + decay * weights[i])
        weights[i] = weight if abs(weight) > np.float32(1e-12) else np.float32(0)
        mean = average[i] + recent * (weight - average[i])
        average[i] = mean if abs(mean) > np.float32(1e-12) else np.float32(0)
