"""A cheap approximation of the Hessian, whose inverse preconditions L-BFGS and stochastic descent.

For the layer's weights, the loss's Gauss-Newton matrix is close to a Kronecker product G ⊗ C. G couples the
layer's weight vectors, and C is the covariance of z, weighted by the loss's curvature if there are few
features.

Every step also moves the intercept so that the mean prediction stays the same. All squares have a positive
mean, so without that they would share one direction of very large curvature.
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
    """The means of the sums from `kernels.curvature`, estimated on a sample if all rows would cost too much."""
    r = len(network.layer)
    row_work = r * (problem.summary.cells_per_row + network.n_outputs * r)
    most = plan.CURVATURE_ROWS if problem.summary.hats else math.inf
    sample = problem.on_at_most(max(plan.FIRST_SAMPLE_ROWS, min(plan.ROUND_WORK / row_work, most)))
    width = network.layer.shape[1]
    axes = problem.on_x(np.eye(width)) if width <= plan.SPECTRUM_WIDTH else np.zeros((0, width))
    return sample.finite_mean(kernels.curvature, sample.point(network), axes)


def inverse_hessian(problem: Problem, network: Network, stiffness: Floats) -> Callable[[Network], Network]:
    """A function that multiplies a gradient by the approximate inverse Hessian at `network`.

    `stiffness` is the penalty's curvature for each weight vector of the layer.
    """
    h, gram, drift, first, second, scatter = curvature_moments(problem, network)
    h = h + 1e-3 * h.mean() + 1e-12
    drift, means = problem.on_z(drift) / float(h.mean()), first / h.mean()
    reach = np.vstack([np.eye(network.n_outputs), network.outputs[network.unit_of_row()]])
    # The curvature for rotating a unit's output weights, whose length is fixed at 1. It has one part from the
    # loss (the variance of the unit's activation) and one from the penalty.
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
        outputs = (
            _orthogonal_to_outputs(gradient.outputs - np.outer(means, gradient.intercept), network)
            / turning[:, None]
        )
        moved = np.vecdot(layer, drift) @ reach + means @ outputs
        return Network(gradient.intercept / h - moved, layer, outputs, network.n_squares)

    return apply


def _orthogonal_to_outputs(change: Floats, network: Network) -> Floats:
    """The part of `change` that is orthogonal to each unit's output weights, and so rotates them without scaling."""
    return change - network.outputs * np.einsum("ij,ij->i", change, network.outputs)[:, None]
