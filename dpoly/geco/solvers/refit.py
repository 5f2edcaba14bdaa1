"""The convex refit of the `greedy` and `corrective` solvers.

The units' vectors stay fixed. L-BFGS optimises the intercept, the linear weights, and the weights of a
`Readout`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.blocks.products import WeightedSum, project
from dpoly.geco import plan
from dpoly.geco.kernels.network import Point, on_block, total_weight
from dpoly.geco.problem import Problem
from dpoly.geco.state import Effort
from dpoly.geco.steps.candidates import Candidates
from dpoly.geco.steps.descent import pack, unpack
from dpoly.geco.steps.selection import forward_selection
from dpoly.linalg.krylov import Floats
from dpoly.linalg.lbfgs import Descent, minimize
from dpoly.models.network import Network


@dataclass(frozen=True)
class Readout:
    """A map from fixed units to the K outputs, which is linear in its weights. For m units and n rows:

    features(units, projections): the (m, n) values that the weights act on.
    predict(weights, features): the (K, n) contribution to the raw prediction.
    gradient(features, slopes): the loss's gradient with respect to the weights, in their shape.
    pairwise: whether the weights are an (m, m) matrix over pairs of features. Otherwise they are (m, K).
    """

    features: Callable[[Network, Array], Array]
    predict: Callable[[Array, Array], Array]
    gradient: Callable[[Array, Array], Array]
    pairwise: bool = False


def worthwhile(found: Candidates, count: int, effort: Effort) -> Network:
    """Up to `count` candidate units whose predicted gain exceeds the error that the last refit may have left.

    If `count` is 1, only the candidate with the highest score is considered, as in the paper.
    """
    hessian, none = found.hessian()[0], np.zeros(len(found.scores), bool)
    least_gain = 1e-3 * max(effort.tol, 1e-14) * found.loss + 1e-24
    scores = found.scores if count > 1 else found.scores * (found.scores == found.leading)
    return found.units.keep(forward_selection(hessian, scores, none, count, least_gain))


def refit(
    problem: Problem, network: Network, readout: Readout, weights: Floats, gram: Floats, effort: Effort
) -> tuple[Network, Floats, Descent]:
    """Minimises the penalised loss over the affine part and the readout's `weights`, with the units fixed.

    Returns the network with its new affine part, the new weights, and the outcome of the descent. `gram` is
    the curvature matrix described in `Candidates`, and serves as the preconditioner.
    """
    neurons, K = problem.point(network), network.n_outputs
    # This `Network` cannot predict. It is only a container for the weights that `pack` flattens into one
    # vector.
    start = Network(network.intercept, network.layer[:K], weights, 0)

    ridge, alphas = problem.penalty.linear * problem.ridge_weights, problem.penalty.on_units(network)

    def objective(x: Floats) -> tuple[float, Floats]:
        at = unpack(x, start)
        raw = replace(at, layer=problem.on_x(at.layer))
        loss, intercept, linear, outputs = problem.mean(readout_gradient, neurons, readout, raw)
        cost = np.sum(ridge * at.layer**2) + np.sum(alphas[:, None] * at.outputs**2)
        linear = problem.on_z(linear) + ridge * at.layer
        return float(loss + cost / 2), pack(
            Network(intercept, linear, outputs + alphas[:, None] * at.outputs, 0)
        )

    # The preconditioner inverts the curvature in the intercept and the output weights. For a pairwise
    # readout, that covers the diagonal of the matrix, and the other entries are only rescaled.
    gram = gram + np.diag(1e-6 * np.diag(gram) + 1e-300 + np.append(0, alphas))
    sizes = np.sqrt(np.diag(gram))
    inverse = np.linalg.inv(gram / np.outer(sizes, sizes)) / np.outer(sizes, sizes)
    in_linear = gram[0, 0] * (problem.whitening.variances.mean() or 1.0) + ridge
    if problem.whitening.axes is None:
        in_linear = gram[0, 0] * (problem.whitening.variances + 1e-6) + ridge

    def precondition(x: Floats) -> Floats:
        g = unpack(x, start)
        joint = inverse @ np.vstack(
            [g.intercept, np.diag(g.outputs)[:, None] if readout.pairwise else g.outputs]
        )
        outputs = joint[1:]
        if readout.pairwise:
            outputs = g.outputs / np.outer(sizes[1:], sizes[1:])
            np.fill_diagonal(outputs, joint[1:, 0])
        return pack(Network(joint[0], (g.layer / in_linear).astype(x.dtype), outputs, 0))

    descent = minimize(
        objective,
        pack(start),
        precondition,
        effort.iterations,
        effort.tol,
        plan.history_length(start.layer.nbytes + weights.nbytes),
        plan.PATIENCE,
    )
    best = unpack(descent.x, start)
    layer = np.vstack([best.layer, network.layer[K:]])
    return replace(network, intercept=best.intercept, layer=layer), best.outputs, descent


@np.errstate(over="ignore", invalid="ignore")
def readout_gradient(
    block: Block, neurons: Point, readout: Readout, at: Network
) -> tuple[float, Array, Array, Array, Array]:
    """A kernel: the rows' weight, the loss, and its gradients in the intercept, linear weights and readout of `at`."""

    def compute() -> list[Array]:
        tiles = project(block, neurons.network.layer, neurons.mean)
        return [readout.features(neurons.network, projections) for _, _, projections in tiles]

    at, loss = on_block(at, block), block.xp.zeros(())
    in_linear, in_weights = WeightedSum(block, at.n_outputs, neurons.mean), block.xp.zeros(at.outputs.shape)
    tiles = zip(
        project(block, at.layer, neurons.mean, len(neurons.network.layer)),
        block.memo(neurons.token, compute),
        strict=True,
    )
    for (part, X, linear), features in tiles:
        raw = readout.predict(at.outputs, features) + linear + at.intercept[:, None]
        values, slopes = neurons.loss.evaluate(raw, block.y[:, part])
        slopes *= block.weight[part]
        loss += (values * block.weight[part]).sum(dtype=np.float64)
        in_linear.add(slopes, X)
        in_weights += readout.gradient(features, slopes)
    return total_weight(block), loss, in_linear.coefficients, in_linear.total(), in_weights
