"""A cheap model of the Hessian, whose inverse starts L-BFGS off with well-scaled steps.

In the layer, the loss's Gauss-Newton matrix is close to a Kronecker product G ⊗ C, where G couples
the rows of the layer and C is the covariance of z, which for narrow data is weighted by the
loss's curvature. The intercept follows every other move so as to
keep the mean prediction, which removes the one large direction that all squares share.
"""

import math
from collections.abc import Callable

import numpy as np

from dpoly.blocks.compact import strips
from dpoly.geco import plan
from dpoly.geco.kernels import network as kernels
from dpoly.geco.problem import Problem
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network


def curvature_moments(problem: Problem, network: Network) -> list[Floats]:
    """The means of `kernels.curvature`, on a sample where all rows would cost too much."""
    r = len(network.layer)
    row_work = r * (problem.summary.cells_per_row + network.n_outputs * r)
    most = plan.CURVATURE_ROWS if problem.summary.hats else math.inf
    sample = problem.on_at_most(max(plan.FIRST_SAMPLE_ROWS, min(plan.ROUND_WORK / row_work, most)))
    width = network.layer.shape[1]
    axes = problem.on_x(np.eye(width)) if width <= plan.SPECTRUM_WIDTH else np.zeros((0, width))
    return sample.finite_mean(kernels.curvature, sample.point(network), axes)


def inverse_hessian(problem: Problem, network: Network, stiffness: Floats) -> Callable[[Network], Network]:
    """A function from gradients to steps. `stiffness` is the penalty's curvature in each row of the layer."""
    h, gram, drift, first, second, scatter = curvature_moments(problem, network)
    h = h + 1e-3 * h.mean() + 1e-12
    drift, means = problem.on_z(drift) / float(h.mean()), first / h.mean()
    reach = np.vstack([np.eye(network.n_outputs), network.outputs[network.unit_of_row()]])
    # Turning a unit's output weights costs their curvature in the loss, and bends against the penalty.
    turning = (
        np.maximum(second - first * means, 0)
        + problem.penalty.on_units(network) * network.strengths()
        + 1e-12
    )

    root = np.sqrt(stiffness + 1e-4 * np.diag(gram) + 1e-12)
    couplings, mixing = np.linalg.eigh(gram / np.outer(root, root))
    mixing /= root[:, None]
    axes, variances = problem.whitening.axes, problem.whitening.variances
    if len(scatter) > 1 and scatter[0, 0] > 0:
        scatter /= scatter[0, 0]
        covariance = scatter[1:, 1:] - np.outer(scatter[0, 1:], scatter[0, 1:])
        variances, columns = np.linalg.eigh(covariance)
        axes, variances = columns.T, np.maximum(variances, 0) + 1e-9
    masks = problem.constraints.free_weights(network) if problem.constraints else None
    drift = drift if masks is None else drift * masks
    couplings, variances, mixing = (each.astype(drift.dtype) for each in (couplings, variances, mixing))
    shrink = 1 / (1 + np.outer(np.maximum(couplings, 0), variances))

    def apply(gradient: Network) -> Network:
        pulls, layer = (
            (reach @ gradient.intercept).astype(drift.dtype)[:, None],
            np.empty_like(gradient.layer),
        )
        if axes is None:
            for strip in strips(layer.shape[1]):
                mixed = mixing.T @ (gradient.layer[:, strip] - pulls * drift[:, strip])
                layer[:, strip] = mixing @ (mixed * shrink[:, strip])
        else:
            layer[...] = mixing @ ((mixing.T @ (gradient.layer - pulls * drift) @ axes.T) * shrink) @ axes
        if masks is not None:
            layer *= masks
        outputs = _across(gradient.outputs - np.outer(means, gradient.intercept), network) / turning[:, None]
        moved = np.vecdot(layer, drift) @ reach + means @ outputs
        return Network(gradient.intercept / h - moved, layer, outputs, network.n_squares)

    return apply


def _across(change: Floats, network: Network) -> Floats:
    """The part of a change in the unit-length output weights that turns them."""
    return change - network.outputs * np.einsum("ij,ij->i", change, network.outputs)[:, None]
