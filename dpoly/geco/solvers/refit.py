"""The convex refit of `greedy` and `corrective`: the affine part and a readout of fixed neurons."""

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
    """A map from the neurons to the outputs that is linear in its weights.

    features(neurons, projections) -> (m, n); predict(weights, features) -> (K, n);
    gradient(features, slopes) -> like the weights, which are (m, K), or (m, m) if `pairwise`.
    """

    features: Callable[[Network, Array], Array]
    predict: Callable[[Array, Array], Array]
    gradient: Callable[[Array, Array], Array]
    pairwise: bool = False


def worthwhile(found: Candidates, count: int, effort: Effort) -> Network:
    """Up to `count` candidates that gain more than the last refit may have left. One alone is the best scored."""
    hessian, none = found.hessian()[0], np.zeros(len(found.scores), bool)
    least_gain = 1e-3 * max(effort.tol, 1e-14) * found.loss + 1e-24
    scores = found.scores if count > 1 else found.scores * (found.scores == found.leading)
    return found.units.keep(forward_selection(hessian, scores, none, count, least_gain))


def refit(
    problem: Problem, network: Network, readout: Readout, weights: Floats, gram: Floats, effort: Effort
) -> tuple[Network, Floats, Descent]:
    """The network with its best affine part, and the best weights. `gram` is as in `Candidates`."""
    neurons, K = problem.point(network), network.n_outputs
    # This is no usable network. It only holds the weights that the refit packs into one vector.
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

    # The curvature in the intercept and the output weights is known; in a matrix, only its scale.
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
    """The loss, and its gradient in the intercept, the linear weights and the readout's weights."""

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
