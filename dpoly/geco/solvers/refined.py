"""The default solver: each greedy step is followed by descent on all weights of a penalised objective.

The greedy step lets descent escape from its local minima. For one output at depth 2, a network is globally
optimal if descent has converged and no eigenvalue of M = mean g z zᵀ exceeds alpha in absolute value.
"""

import math
from dataclasses import replace

import numpy as np

from dpoly.geco import plan
from dpoly.geco.problem import Problem
from dpoly.geco.settings import Settings
from dpoly.geco.state import Effort, Progress, Step
from dpoly.geco.steps import sweep
from dpoly.geco.steps.candidates import Candidates, find_candidates
from dpoly.geco.steps.descent import descend, diagonalized, objective, penalty
from dpoly.geco.steps.focus import focused
from dpoly.geco.steps.selection import backward_elimination, best_weights, forward_selection
from dpoly.linalg.krylov import Floats
from dpoly.linalg.lbfgs import Descent
from dpoly.models.network import Network


def step(
    problem: Problem, network: Network, settings: Settings, effort: Effort, rng: np.random.Generator
) -> Step:
    """Adds the units that gain more than their penalty, descends on all weights, and drops units that shrank to 0."""
    if effort.sweep:
        return _step_on_many_rows(problem, network, settings, effort, rng)
    network, first, leading, gain = network.balanced(), None, None, 0.0
    sampled = focused(problem, network, rng) if effort.focus else problem
    problem = problem if effort.exact else sampled
    room = settings.neurons - network.n_units
    admitted = settings.neurons > 0 and problem.penalty.admits_units
    if admitted and (room > 0 or effort.exchange):
        exchange = effort.exchange and room < effort.block
        found = find_candidates(sampled, network, settings, effort.block, rng, with_present=exchange)
        first = None if problem is sampled else objective(problem, network)
        value = found.loss + penalty(problem, network)[0] if first is None else first[0]
        if grown := _grow(problem, network, value, found, settings.neurons, effort):
            network, first = grown
            gain = value - first[0]
        leading = found.leading
    first = first or objective(problem, network)
    network, descent = descend(problem, network, effort.iterations, effort.tol, first)
    # If the objective has halved during this descent, slow progress may only mean that the preconditioner is
    # out of date. So the descent does not count as converged.
    descent = replace(descent, converged=descent.converged and descent.value >= first[0] / 2)
    network, descent = _simplified(problem, network, descent, effort)
    return network, Progress.of(descent, leading, gain <= _least_gain(network, effort, descent.value))


def _step_on_many_rows(
    problem: Problem, network: Network, settings: Settings, effort: Effort, rng: np.random.Generator
) -> Step:
    """`step` with stochastic descent on all rows, after a greedy step on a sample.

    New units face a weaker penalty than the sample's size would call for, because descent on all rows then
    shrinks the spurious ones to 0.
    """
    assert effort.sweep is not None
    sample, network, leading = problem.on_at_most(effort.sweep.sample_rows), network.balanced(), None
    sample, own = (
        (frequent.problem(sample), frequent.narrowed(network))
        if (frequent := problem.frequent)
        else (sample, network)
    )
    if network.n_units < settings.neurons and problem.penalty.admits_units:
        factor = math.sqrt(plan.penalty_factor(sample.n_rows, problem.n_rows))
        strict = replace(sample, penalty=problem.penalty.times(factor))
        found = find_candidates(strict, own, settings, effort.block, rng)
        value, leading = found.loss + penalty(strict, own)[0], found.leading
        if grown := _grow(strict, own, value, found, settings.neurons, effort):
            own, network = grown[0], frequent.widened(grown[0], network) if frequent else grown[0]
    if problem.whitening.counts:
        from dpoly.geco.steps import count_sweep  # This loads Numba.

        network, descent = count_sweep.descend(problem, sample, network, own, effort.sweep)
    else:
        network, descent = sweep.descend(problem, sample, network, effort.sweep)
    network, descent = _simplified(problem, network, descent, effort)
    return network, Progress.of(descent, leading, complete=True)


def _simplified(
    problem: Problem, network: Network, descent: Descent, effort: Effort
) -> tuple[Network, Descent]:
    """Rewrites the network in its equivalent form of least penalty, and drops units whose weight is nearly 0.

    Returns that network, and `descent` with its objective updated to match.
    """
    before = penalty(problem, network)[0]
    network = diagonalized(network, problem.constraints).balanced()
    value = descent.value - before + penalty(problem, network)[0]
    # Dropping a unit whose weight is optimal raises the objective by about its squared strength. A unit is
    # dropped only if that is far below the tolerance.
    alive = network.strengths() ** 2 > 1e-3 * max(effort.tol, 1e-17) * value
    return network.keep(alive), replace(descent, value=value)


def _least_gain(network: Network, effort: Effort, value: float) -> float:
    """The least decrease of the objective `value` for which new units are added.

    It is divided by the number of outputs, since a unit serves only a few of them.
    """
    return max(effort.tol, 1e-14) * value / network.n_outputs


def _grow(
    problem: Problem, network: Network, value: float, found: Candidates, n_neurons: int, effort: Effort
) -> tuple[Network, tuple[float, Floats]] | None:
    """The network with the best candidates added, and its objective and gradient, or None if that is not below `value`.

    The candidates get their weights from a Newton step, which is shortened until the objective falls. If the
    candidates include the network's own units, those that the others can best compensate for are dropped to
    make room.
    """
    (hessian, means), present = found.hessian(), found.strengths > 0
    pull = found.scores - problem.penalty.on_units(found.units) + hessian @ found.strengths
    least_gain = _least_gain(network, effort, value)
    limit = n_neurons - network.n_units + int(present.sum())
    count = effort.block if present.any() else min(effort.block, limit)
    chosen = forward_selection(hessian, pull, present, count, least_gain / effort.block)
    weights = best_weights(hessian, pull, backward_elimination(hessian, pull, chosen, limit))
    baseline = best_weights(hessian, pull, present)
    gain = (weights - baseline) @ pull / 2
    fixed = network.affine() if present.any() else network
    while weights[~present].any() and gain > least_gain:
        shift = -((weights - found.strengths) * means) @ found.units.outputs
        units = replace(found.units, intercept=shift, outputs=found.units.outputs * weights[:, None])
        grown = fixed + units.keep(weights > 0).balanced()
        if (reached := objective(problem, grown))[0] < value:
            return grown, reached
        # The Newton step is cut to a quarter. A dropped unit stays at 0, so that the network keeps within its
        # size limit.
        weights, gain = np.where(weights > 0, (weights + 3 * found.strengths) / 4, 0), gain / 4
    return None
