"""The penalised objective in the network's factors, and descent on it.

A unit of degree p has output weights of length 1 and factors uᵢ, and costs alpha/p · Σ ‖uᵢ‖ᵖ. At
best this is alpha times its strength, so for squares on one output the least penalty of a function
is alpha times the trace norm of its matrix B. Unlike the trace norm, this form is smooth.
"""

from dataclasses import replace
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
    parts = network.intercept, network.layer.ravel(), network.outputs.ravel()
    return np.concatenate(parts, dtype=network.layer.dtype)


def unpack(x: Floats, like: Network) -> Network:
    intercept, layer, outputs = np.split(x, [like.n_outputs, like.n_outputs + like.layer.size])
    outputs = outputs.astype(np.float64).reshape(like.outputs.shape)
    return Network(intercept.astype(np.float64), layer.reshape(like.layer.shape), outputs, like.n_squares)


def penalty(problem: Problem, network: Network) -> tuple[float, Floats]:
    """The penalty, and for each row of the layer its curvature. That times a unit's factor is its gradient."""
    _, squares, cubes = network.split(row_lengths(network.layer).astype(np.float64))
    linear = np.vecdot(network.layer[: network.n_outputs], ridge_gradient(problem, network))
    ridge, alphas, k = problem.penalty.linear, problem.penalty.on_units(network), network.n_squares
    units = alphas @ np.concatenate([squares**2, np.sum(cubes**3, axis=0) / 3])
    rates = [np.full(len(linear), ridge), 2 * alphas[:k], (alphas[k:] * cubes).ravel()]
    return float(linear.sum() / 2 + units + _breach(problem, network)[0]), np.concatenate(rates)


def _breach(problem: Problem, network: Network) -> tuple[float, Any]:
    """What the linear weights pay for curves that are not monotone, and the gradient of that."""
    if not (problem.constraints and problem.constraints.signs):
        return 0.0, 0.0
    cost, gradient = problem.constraints.breach(
        problem.whitening.weights_on_x(network.layer[:1].astype(np.float64))[0]
    )
    return cost, problem.whitening.gradient_on_z(gradient[None])


def ridge_gradient(problem: Problem, network: Network) -> Floats:
    return network.layer[: network.n_outputs] * (problem.penalty.linear * problem.ridge_weights)


def objective(problem: Problem, network: Network) -> tuple[float, Floats]:
    """The value and the packed gradient. Output weights count by their direction only."""
    directions = unit_rows(network.outputs)
    loss, gradient = problem.loss_and_gradient(replace(network, outputs=directions))
    cost, rates = penalty(problem, network)
    along = np.einsum("ij,ij->i", gradient.outputs, directions)[:, None]
    outputs = (gradient.outputs - along * directions) / np.linalg.norm(network.outputs, axis=1, keepdims=True)
    K = network.n_outputs
    gradient.layer[:K] += ridge_gradient(problem, network) + _breach(problem, network)[1]
    for row, rate, weights in zip(gradient.layer[K:], rates[K:].tolist(), network.layer[K:], strict=True):
        row += rate * weights
    if problem.constraints:
        gradient.layer[...] *= problem.constraints.free_weights(network)
    return loss + cost, pack(replace(gradient, outputs=outputs))


def descend(
    problem: Problem, network: Network, iterations: int, tol: float, first: tuple[float, Floats] | None = None
) -> tuple[Network, Descent]:
    """L-BFGS on all weights of a balanced network."""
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
    return replace(result, outputs=unit_rows(result.outputs)), descent


def diagonalized(network: Network, constraints: Constraints | None = None) -> Network:
    """For one output, the same function with the eigenvectors of B as its squares, strongest first.

    Under constraints, the units on each set of inputs are treated apart.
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
