"""The refined solver's penalised objective as a function of all weights, and L-BFGS descent on it.

A unit of degree p is a product of p projections uᵢ·z, with output weights of length 1. Its penalty is alpha/p
· Σ ‖uᵢ‖ᵖ. That is least when the factors uᵢ are equally long ("balanced"), and then equals alpha times the
unit's strength Π ‖uᵢ‖. So for squares and one output, the least penalty of the function zᵀBz is alpha times
the trace norm of B. Unlike the trace norm, the factored form is smooth.
"""

from typing import Any

import numpy as np

from dpoly.geco import plan
from dpoly.geco.constraints import Constraints
from dpoly.geco.problem import Problem
from dpoly.geco.steps.preconditioner import inverse_hessian
from dpoly.linalg.krylov import Floats, extend_basis, leading_pairs, row_lengths, unit_rows
from dpoly.linalg.lbfgs import Descent, minimize
from dpoly.models.network import Network


def pack(network: Network) -> Floats:
    """The network's intercept, layer and output weights as one flat vector."""
    parts = network.intercept, network.layer.ravel(), network.outputs.ravel()
    return np.concatenate(parts, dtype=network.layer.dtype)


def unpack(x: Floats, like: Network) -> Network:
    """The inverse of `pack`, for a network with the same shapes as `like`."""
    start, stop = like.n_outputs, like.n_outputs + like.layer.size
    intercept, layer, outputs = x[:start], x[start:stop], x[stop:]
    outputs = outputs.astype(np.float64).reshape(like.outputs.shape)
    return Network(intercept.astype(np.float64), layer.reshape(like.layer.shape), outputs, like.n_squares)


def penalty(problem: Problem, network: Network) -> tuple[float, Floats]:
    """The value of the penalty, and its curvature for each weight vector of the layer.

    For a unit's weight vector, the penalty's gradient is that curvature times the vector.
    """
    _, squares, cubes = network.split(row_lengths(network.layer).astype(np.float64))
    linear = np.vecdot(network.layer[: network.n_outputs], ridge_gradient(problem, network))
    ridge, alphas, k = problem.penalty.linear, problem.penalty.on_units(network), network.n_squares
    units = alphas @ np.concatenate([squares**2, np.sum(cubes**3, axis=0) / 3])
    rates = [np.full(len(linear), ridge), 2 * alphas[:k], (alphas[k:] * cubes).ravel()]
    return float(linear.sum() / 2 + units + _monotonicity_penalty(problem, network)[0]), np.concatenate(rates)


def _monotonicity_penalty(problem: Problem, network: Network) -> tuple[float, Any]:
    """The penalty on the linear weights for violating monotone constraints, and its gradient on z. Both are 0
    without any.
    """
    if not (problem.constraints and problem.constraints.signs):
        return 0.0, 0.0
    cost, gradient = problem.constraints.breach(
        problem.whitening.weights_on_x(network.layer[:1].astype(np.float64))[0]
    )
    return cost, problem.whitening.gradient_on_z(gradient[None])


def ridge_gradient(problem: Problem, network: Network) -> Floats:
    return network.layer[: network.n_outputs] * (problem.penalty.linear * problem.ridge_weights)


def objective(problem: Problem, network: Network) -> tuple[float, Floats]:
    """The mean loss plus the penalty, and its gradient as a flat vector.

    Each unit's output weights are normalised to length 1 first, so only their direction matters.
    """
    directions = unit_rows(network.outputs)
    loss, gradient = problem.loss_and_gradient(network.with_outputs(directions))
    cost, rates = penalty(problem, network)
    along = np.einsum("ij,ij->i", gradient.outputs, directions)[:, None]
    outputs = (gradient.outputs - along * directions) / np.linalg.norm(network.outputs, axis=1, keepdims=True)
    K = network.n_outputs
    gradient.layer[:K] += ridge_gradient(problem, network) + _monotonicity_penalty(problem, network)[1]
    for row, rate, weights in zip(gradient.layer[K:], rates[K:].tolist(), network.layer[K:], strict=True):
        row += rate * weights
    if problem.constraints:
        gradient.layer[...] *= problem.constraints.free_weights(network)
    return loss + cost, pack(gradient.with_outputs(outputs))


def descend(
    problem: Problem, network: Network, iterations: int, tol: float, first: tuple[float, Floats] | None = None
) -> tuple[Network, Descent]:
    """Runs L-BFGS on all weights of a network that is `Network.balanced`.

    `first` is the objective and its gradient at `network`, if the caller has already computed them.
    """
    step = inverse_hessian(problem, network, penalty(problem, network)[1])
    descent = minimize(
        lambda x: objective(problem, unpack(x, network)),
        pack(network),
        lambda gradient: pack(step(unpack(gradient, network))),
        iterations,
        tol,
        plan.history_length(network.layer.nbytes),
        plan.PATIENCE,
        first,
    )
    result = unpack(descent.x, network)
    return result.with_outputs(unit_rows(result.outputs)), descent


def diagonalized(network: Network, constraints: Constraints | None = None) -> Network:
    """The same function zᵀBz, with the eigenvectors of B as its squares, strongest first.

    A network with several outputs is returned as it is. Under constraints, the units on each set of inputs
    are diagonalised separately, so that no unit gains an input.
    """
    if constraints:
        return sum((diagonalized(units) for _, units in constraints.by_support(network)), network.affine())
    _, squares, _ = network.split(network.layer)
    if network.n_outputs > 1 or not len(squares):
        return network
    basis = extend_basis(squares[:0], squares)
    coordinates = basis @ squares.T
    matrix = (coordinates * network.outputs[: len(squares), 0]) @ coordinates.T
    values, mixing = leading_pairs(matrix, len(matrix))
    others = network.keep(np.arange(network.n_units) >= network.n_squares)
    return others + Network.of_units((mixing.astype(basis.dtype) @ basis)[None], values[:, None])
