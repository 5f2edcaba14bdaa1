"""Spending a step's passes on the rows that matter.

Once a classifier is fairly good, most rows lie far on the right side and add almost nothing to the
gradient or the curvature. One pass forward finds the others. Each row then stays with a chance
that grows with its loss's slope, and is weighted up to match.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.geco import plan
from dpoly.geco.kernels.network import Point, raw_prediction
from dpoly.geco.problem import Problem
from dpoly.models.network import Network


@dataclass(frozen=True)
class ChanceBySlope:
    """Each row's chance to stay: `scale` times its slope at `point`, and at least `floor`."""

    token: str
    scale: float
    floor: float
    point: Point = field(compare=False)

    def __call__(self, block: Block) -> Array:
        slopes = self.point.loss.evaluate(raw_prediction(block, self.point), block.y)[1]
        return np.clip(self.scale * np.abs(slopes).max(axis=0), self.floor, 2)


def focused(problem: Problem, network: Network, rng: np.random.Generator) -> Problem:
    """The problem on the rows whose slope at `network` is large, and on a fresh sample of the others."""
    point = problem.point(network)
    chance = ChanceBySlope(point.token, plan.FOCUS_SCALE, plan.FOCUS_SCALE**-2, point)
    odd_seed = 2 * int(rng.integers(2**21, 2**23)) + 1
    return replace(problem, rows=replace(problem.rows, chance=chance, draw=odd_seed))
