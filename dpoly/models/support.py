"""How many training rows, and how much of their weight, stand behind each level of a model's curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Array

MOST_CELLS = 2**20  # The tables of all pairs together have at most this many cells.


@dataclass(frozen=True)
class Support:
    """`levels` is (2, levels), with the rows and then the weight. A row between two knots counts in part for each.

    For each of `pairs` of inputs, `cells` has the same as (2, levels of the first, levels of the second). Unless it
    `is_exact`, the counts are estimated from a sample.
    """

    levels: Floats
    pairs: Sequence[Sequence[int]]
    cells: Sequence[Floats]
    is_exact: bool

    @classmethod
    def of(cls, features: Array, weight: Floats, curves: Curves, pairs: Sequence[Sequence[int]]) -> "Support":
        features, both = features.tocsc().astype(np.float64), np.array([np.ones(len(weight)), weight])
        levels, cells = (features.T @ both.T).T, []
        # The common levels have no features, and get what the others leave.
        levels[:, curves.common] = both.sum(axis=1)[:, None] - np.add.reduceat(
            levels, curves.edges[:-1], axis=1
        )
        for i, j in pairs:
            first, second = (slice(*curves.edges[n : n + 2]) for n in (i, j))
            joint = np.array([(features[:, first].T * each @ features[:, second]).toarray() for each in both])
            row, column = curves.inputs[i].common, curves.inputs[j].common
            joint[:, :, column] = (levels[:, first] - joint.sum(axis=2)) * (np.arange(joint.shape[1]) != row)
            joint[:, row] = levels[:, second] - joint.sum(axis=1)
            cells.append(joint)
        return cls(levels, pairs, cells, True)

    def __add__(self, other: "Support") -> "Support":
        cells = [own + more for own, more in zip(self.cells, other.cells, strict=True)]
        return Support(self.levels + other.levels, self.pairs, cells, self.is_exact)

    def with_levels(self, j: int, place: int, count: int) -> "Support":
        """With so many levels without rows before the gap of input j, which is at that place among all levels."""
        cells = [
            np.insert(own, [-1] * count, 0, axis=1 + list(pair).index(j)) if j in pair else own
            for pair, own in zip(self.pairs, self.cells, strict=True)
        ]
        return Support(np.insert(self.levels, [place] * count, 0, axis=1), self.pairs, cells, self.is_exact)

    def scaled(self, factors: Any, is_exact: bool) -> "Support":
        """With the rows and the weight multiplied by these two factors, and without what rounding left below 0."""
        levels, *cells = (np.maximum((each.T * factors).T, 0) for each in (self.levels, *self.cells))
        return Support(levels, self.pairs, cells, is_exact)


def paired_inputs(layer: Floats, curves: Curves) -> list[tuple[int, int]]:
    """The inputs i < j that share a square of a network with one output and this layer."""
    used = layer[1:] != 0
    used[:, curves.common] = False
    used = np.logical_or.reduceat(used, curves.edges[:-1], axis=1).astype(np.float32)
    return [(i, j) for i, j in np.argwhere(np.triu(used.T @ used, 1)).tolist()]


def cells_of(pairs: Sequence[Sequence[int]], curves: Curves) -> int:
    return sum(curves.inputs[i].levels * curves.inputs[j].levels for i, j in pairs)
