"""The default solver: after each greedy step, descend on all weights of a penalised objective.

The greedy step is what gets descent out of its local minima. On one output at depth 2, a point
where descent has stopped and no eigenvalue of M exceeds alpha is the global optimum.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from dpoly.geco.problem import Problem
from dpoly.geco.settings import Settings
from dpoly.geco.state import Effort, Step
from dpoly.geco.steps.candidates import Candidates, find_candidates
from dpoly.geco.steps.descent import descend, diagonalized, objective, penalty
from dpoly.geco.steps.focus import focused
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network

GROWING_ITERATIONS = 4
WEAKEST = 0.2  # of the best score: at depth 3, a weaker unit waits for a later step


def step(
    problem: Problem, network: Network, settings: Settings, effort: Effort, rng: np.random.Generator
) -> Step:
    """Add the units that pay for their penalty, descend, and drop the units that have faded."""
    network, first, leading, grew = network.balanced(), None, None, False
    fewer = focused(problem, network, effort.focus, rng)
    problem = problem if effort.exact else fewer
    if room := max(settings.n_neurons - network.n_units, 0):
        block = settings.block(
            default=max(8, min(settings.n_neurons * 3 // 5, max(48, network.n_units // 2)))
        )
        found = find_candidates(fewer, network, settings, block, rng, effort.cycles)
        leading = found.leading
        chosen = found.best(
            min(block, room), above=max(problem.alpha, WEAKEST * leading * (settings.depth == 3))
        )
        if chosen.units.n_units:
            loss = chosen.loss if problem is fewer else problem.loss_and_gradient(network)[0]
            grown, first = _grow(problem, network, loss, chosen, effort.tol)
            network, grew = grown, grown.n_units > network.n_units
    hurry = grew and network.n_units < settings.n_neurons and network.n_outputs == 1 and settings.depth == 2
    network, descent = descend(
        problem,
        network,
        min(effort.iterations, GROWING_ITERATIONS) if hurry else effort.iterations,
        effort.tol,
        first,
    )

    before = penalty(problem, network)[0]
    network = diagonalized(network).balanced()
    value = descent.value - before + penalty(problem, network)[0]
    alive = network.strengths() ** 2 > 1e-2 * np.clip(effort.tol, 1e-18, 1e-4) * value
    full = (alive.sum() if effort.tol < 1e-4 else network.n_units) >= settings.n_neurons
    settled = descent.converged and (full or bool(room) and not grew)
    return Step(network.keep(alive), value, leading, descent.iterations, settled)


def _grow(
    problem: Problem, network: Network, loss: float, chosen: Candidates, tol: float
) -> tuple[Network, tuple[float, Floats] | None]:
    """Give the new units their weights by a Newton step, shortened until the objective falls."""
    hessian, means = chosen.hessian()
    gains = chosen.scores - problem.alpha
    root = cholesky(hessian + np.diag(1e-3 * np.diag(hessian) + 1e-9 * np.diag(chosen.gram)[1:] + 1e-300))
    weights = nnls(root, solve_triangular(root, gains, trans="T"))[0]
    start = loss + penalty(problem, network)[0]
    while weights @ gains > max(tol, 1e-14) * start:
        outputs = chosen.units.outputs * weights[:, None]
        units = replace(chosen.units, intercept=-means @ outputs, outputs=outputs).keep(weights > 0)
        grown = network + units.balanced()
        if (reached := objective(problem, grown))[0] < start:
            return grown, reached
        weights = weights / 4
    return network, None
