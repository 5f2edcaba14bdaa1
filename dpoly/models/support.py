"""The number and the total weight of the training rows at each knot and category, which rating tables show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Array

# The largest total number of cells (combinations of two levels) that a model's pairs may have in a rating
# table, or in the counts of training rows.
MOST_CELLS = 2**20


@dataclass(frozen=True)
class Support:
    """Counts of the training rows at each level (knot or category) of a model's curves.

    `levels` has the shape (2, levels): the number of rows, and then their total weight. A row between two knots counts
    in part for each. For each pair of inputs in `pairs`, `cells` has the same two figures as an array of shape
    (2, levels of the first, levels of the second). If `is_exact` is false, the counts are estimated from a sample.
    """

    levels: Floats
    pairs: Sequence[Sequence[int]]
    cells: Sequence[Floats]
    is_exact: bool

    @classmethod
    def of(cls, features: Array, weight: Floats, curves: Curves, pairs: Sequence[Sequence[int]]) -> "Support":
        features, both = features.tocsc().astype(np.float64), np.array([np.ones(len(weight)), weight])
        levels, cells = (features.T @ both.T).T, []
        # Each input's most common level is left out of the features, so its counts are the totals minus those
        # of the input's other levels.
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
        """Return the counts with `count` empty levels inserted into input j, just before its missing-value level.

        `place` is the index of that missing-value level among the levels of all inputs.
        """
        cells = [
            np.insert(own, [-1] * count, 0, axis=1 + list(pair).index(j)) if j in pair else own
            for pair, own in zip(self.pairs, self.cells, strict=True)
        ]
        return Support(np.insert(self.levels, [place] * count, 0, axis=1), self.pairs, cells, self.is_exact)

    def scaled(self, factors: Any, is_exact: bool) -> "Support":
        """Multiply the row counts and the weights by the two `factors`, and set negative rounding errors to 0."""
        levels, *cells = (np.maximum((each.T * factors).T, 0) for each in (self.levels, *self.cells))
        return Support(levels, self.pairs, cells, is_exact)


def paired_inputs(layer: Floats, curves: Curves) -> list[tuple[int, int]]:
    """Return the pairs of inputs i < j that interact, because some square has non-zero weights on both.

    `layer` is the weight matrix of a network with one output, so its rows after the first are the squares'
    vectors.
    """
    used = layer[1:] != 0
    used[:, curves.common] = False
    used = np.logical_or.reduceat(used, curves.edges[:-1], axis=1).astype(np.float32)
    return [(i, j) for i, j in np.argwhere(np.triu(used.T @ used, 1)).tolist()]


def cells_of(pairs: Sequence[Sequence[int]], curves: Curves) -> int:
    """Return the number of combinations of two levels, summed over the pairs of inputs."""
    return sum(curves.inputs[i].levels * curves.inputs[j].levels for i, j in pairs)
