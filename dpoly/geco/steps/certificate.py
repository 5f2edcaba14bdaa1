"""The duality gap: a bound on how far the refined objective is above its global minimum, for one output at depth 2.

For any dual variable θ, one value for each row, with mean θ = 0 and ‖mean θ z zᵀ‖₂ ≤ alpha, the minimum is at
least

    -mean ℓ*(θ) - ‖mean θ z‖² / (2 ridge),

where ℓ* is the loss's convex conjugate. θ is made from the loss's derivatives g. Either the positive or the
negative ones are scaled down until their sum is 0, and then all are scaled down until the norm is at most
alpha. The norm comes from the dense matrix, since an iterative method underestimates it and would invalidate
the bound.
"""

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.blocks.products import WeightedSum
from dpoly.geco.kernels.network import Point, derivatives, total_weight
from dpoly.geco.problem import Problem
from dpoly.geco.steps.descent import objective
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network


def duality_gap(problem: Problem, network: Network) -> tuple[float, float]:
    """The duality gap, and the spectral norm of mean θ z zᵀ before θ is scaled down to alpha. Takes four passes."""
    point, whitening = problem.point(network), problem.whitening
    up, down = problem.mean(slope_sums, point)
    balance = np.array([min(down / up, 1.0) if up else 0.0, min(up / down, 1.0) if down else 0.0])
    extent = problem.summary.high - problem.summary.low
    unit = np.maximum(extent, np.abs(problem.summary.mean - whitening.mean))
    unit[unit == 0] = 1.0
    linear, matrix = problem.mean(dual_moments, point, balance, unit)
    linear = whitening.gradient_on_z(linear)
    matrix = whitening.gradient_on_z(whitening.gradient_on_z(matrix * unit).T * unit)
    norm = float(np.abs(np.linalg.eigvalsh(matrix)).max())
    shrink = min(problem.penalty.squares / norm, 1.0) if norm else 1.0
    (conjugate,) = problem.mean(conjugate_sum, point, balance * shrink)
    dual = -conjugate - shrink**2 * np.sum(linear**2) / (2 * problem.penalty.linear)
    primal = objective(problem, network.balanced())[0]
    rounding = 200 * np.finfo(problem.summary.dtype).eps * primal
    return float(max(primal - dual, 0.0) + rounding), norm


def slope_sums(block: Block, point: Point) -> tuple[float, Array, Array]:
    """A kernel: the rows' weight, the sum of the loss's positive derivatives, and minus the sum of its
    negative ones.
    """
    slopes = derivatives(block, point)[0].astype(np.float64)
    return total_weight(block), np.maximum(slopes, 0).sum(), np.maximum(-slopes, 0).sum()


def _weighted_dual(block: Block, point: Point, factors: Floats) -> Array:
    """θ times each row's weight: positive loss derivatives scaled by factors[0], and negative ones by factors[1]."""
    slopes = derivatives(block, point)[0]
    return np.where(slopes > 0, float(factors[0]) * slopes, float(factors[1]) * slopes)


def dual_moments(block: Block, point: Point, factors: Floats, unit: Floats) -> tuple[float, Array, Array]:
    """A kernel: the rows' weight, Σ θ (x - mean), and Σ θ s sᵀ for s = (x - mean) / unit. θ is the dual variable."""
    dual = _weighted_dual(block, point, factors)
    linear, matrix = WeightedSum(block, 1, point.mean), block.xp.zeros((len(unit),) * 2)
    for part, X in block.tiles():
        linear.add(dual[:, part], X)
    for part, X in block.tiles(dense=True):
        tile = block.standardized(X, point.mean, unit)
        matrix += (tile.T * dual[:, part]) @ tile
    return total_weight(block), linear.total(), matrix


def conjugate_sum(block: Block, point: Point, factors: Floats) -> tuple[float, Array]:
    """A kernel: the rows' weight, and the weighted sum of the loss's convex conjugate at the dual variable θ."""
    dual = (_weighted_dual(block, point, factors) / block.weight).astype(np.float64)
    return total_weight(block), (point.loss.conjugate(dual, block.y) * block.weight).sum()
