"""Importance sampling of the rows, which spends a step's passes on those with a large gradient.

Once a classifier is fairly good, most rows lie far on the correct side of the boundary, and add almost
nothing to the gradient or the curvature. One forward pass finds the others. Each row is then kept with a
probability that grows with the size of its loss derivative, and is weighted by the inverse of that
probability.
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
    """Gives each row's probability of being kept: `scale` times its largest |loss derivative|, and at least `floor`.

    The derivative is taken at the network `point`, which `token` identifies for hashing. A value above 1
    means that the row is certain to be kept.
    """

    token: str
    scale: float
    floor: float
    point: Point = field(compare=False)

    def __call__(self, block: Block) -> Array:
        slopes = self.point.loss.evaluate(raw_prediction(block, self.point), block.y)[1]
        return np.clip(self.scale * np.abs(slopes).max(axis=0), self.floor, 2)


def focused(problem: Problem, network: Network, rng: np.random.Generator) -> Problem:
    """The problem on the rows whose loss derivative at `network` is large, and on a fresh random sample of
    the others.
    """
    point = problem.point(network)
    chance = ChanceBySlope(point.token, plan.FOCUS_SCALE, plan.FOCUS_SCALE**-2, point)
    odd_seed = 2 * int(rng.integers(2**21, 2**23)) + 1
    return replace(problem, rows=replace(problem.rows, chance=chance, draw=odd_seed))
