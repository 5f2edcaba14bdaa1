"""Estimates how much rounding a fit can tolerate when its features are stored as bytes.

Noise of variance v in a projection w·x raises the mean loss by about v/2 times the loss's curvature in that
projection. Rounding the weights adds such noise, and its cost must stay below what one iteration gains.
Rounding the features adds such noise too, and raises the statistical error by the same fraction as it raises
the loss.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.blocks.byte_products import BASE, finer_vectors
from dpoly.blocks.integers import LIMIT
from dpoly.blocks.rounding import RoundingNoise
from dpoly.geco import plan
from dpoly.geco.kernels.network import Point, forward, on_block, total_weight
from dpoly.geco.problem import Problem
from dpoly.models.network import Network

# The rounding noise is estimated on this many rows. It need only be known within a factor of 2.
SAMPLE_ROWS = 500


@dataclass(frozen=True)
class Noise:
    """The mean `loss`, and how much rounding adds to it.

    `of_features` is the increase from rounding the features. `of_vectors[i]` is the increase from rounding
    weight vector i to one byte, that is to multiples of `steps[i]`.
    """

    loss: float
    of_features: float
    of_vectors: Array
    steps: Array

    def of_weights(self, digits: float) -> float:
        """The increase in the loss from rounding the weights to `digits` bytes each on average (see `Rows`)."""
        each = self.of_vectors.copy()
        each[finer_vectors(self.steps, digits)] /= BASE**2
        return float(each.sum())


def fewest_digits(problem: Problem, network: Network, tol: float) -> float:
    """The fewest bytes per weight (`Rows.digits`) whose rounding noise still lets descent reach the tolerance `tol`.

    The result is 0, which means no rounding, if two bytes are too few or the features are not bytes.
    """
    if problem.summary.damage is None:
        return 0
    noise = rounding_noise(problem, network)
    return next((n for n in (1, 1.125, 1.25, 1.5, 2) if noise.of_weights(n) <= tol * noise.loss), 0)


def harmed_columns(damage: RoundingNoise, name_of: Callable[[int], str]) -> str | None:
    """A message that names the columns which lose too much by rounding to bytes, or None if there are none."""
    shares = damage.shares()
    if not len(harmed := np.argsort(-shares, kind="stable")[: np.count_nonzero(shares > plan.TOLERANCE)]):
        return None
    names = ", ".join(repr(name_of(i)) for i in harmed[:5]) + f" and {len(harmed) - 5:,} more" * (
        len(harmed) > 5
    )
    return f"Outliers leave too few of int8's 256 levels for the other values of these columns: {names}."


def rounding_limits_the_fit(problem: Problem, network: Network) -> bool:
    """Whether the network is so accurate that the rounding of the features adds noticeably to its loss."""
    if problem.summary.damage is None or not problem.summary.damage.errors.any():
        return False
    noise = rounding_noise(replace(problem, deadline=math.inf), network)
    return noise.of_features > plan.TOLERANCE * noise.loss


def rounding_noise(problem: Problem, network: Network) -> Noise:
    """Estimates, on a small sample, how much rounding the features and the weights adds to the network's loss."""
    damage, sample = problem.summary.damage, problem.on_at_most(SAMPLE_ROWS)
    assert damage is not None
    point = sample.point(network)
    loss, curvature, spread = sample.finite_mean(noise_moments, point, damage.step)
    on_bytes = point.network.layer * damage.step
    steps = np.abs(on_bytes).max(axis=1) / LIMIT
    errors = np.divide(
        damage.variance, damage.step**2, out=np.zeros(len(damage.step)), where=damage.step**2 > 0
    )
    return Noise(
        float(loss),
        float(np.vdot(curvature, (on_bytes * errors) @ on_bytes.T) / 2),
        np.diag(curvature) * steps**2 * spread / 12 / 2,
        steps,
    )


def noise_moments(block: Block, point: Point, step: Array) -> tuple[float, Array, Array, Array]:
    """A kernel: the rows' weight, the loss, its Gauss-Newton matrix in the projections, and Σ ‖(x - mean) / step‖²."""
    xp, network = block.xp, on_block(point.network, block)
    reach = xp.concatenate([xp.eye(network.n_outputs), network.outputs[xp.asarray(network.unit_of_row())]])
    loss, spread, curvature = xp.zeros(()), xp.zeros(()), xp.zeros((len(reach),) * 2)
    for part, X, projections, activations, raw in forward(block, network, point.mean):
        y, weight = block.y[:, part], block.weight[part]
        h = point.loss.curvature(raw, y) * weight
        jacobian = network.backpropagate(projections, xp.ones_like(raw), xp.ones_like(activations))
        root = jacobian * np.sqrt(h.mean(axis=0))
        curvature += (root @ root.T) * (reach @ reach.T)
        loss += point.loss.evaluate(raw, y)[0] @ weight
        deviations = block.standardized(X, point.mean, np.where(step > 0, step, 1))
        spread += np.einsum("ij,ij->i", deviations, deviations) @ weight
    return total_weight(block), loss, curvature, spread
