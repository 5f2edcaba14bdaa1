"""GECO as published in the paper (section 4.3, and Figure 2 for depth 3).

    repeat:
        g = the loss's derivative at each row, for the current network
        v = the leading eigenvector of M = mean g z zᵀ
        add the unit (v·z)², along which the loss falls fastest
        refit all output weights with the units fixed, which is a convex problem

`step` is one iteration, and `geco/loop.py` repeats it. At depth 3, products of three projections are
candidates too. The linear weights count as output weights, so every refit also chooses the best unit of
degree 1. If alpha is not 0, the refit adds the penalty alpha/2 times the squared output weights.
"""

from dataclasses import replace

import numpy as np

from dpoly.blocks.block import Array
from dpoly.geco.problem import Problem, Slopes
from dpoly.geco.settings import Settings
from dpoly.geco.solvers.refit import Readout, refit, worthwhile
from dpoly.geco.state import Effort, Progress, Step
from dpoly.geco.steps.candidates import find_candidates
from dpoly.models.network import Network


def step(
    problem: Problem, network: Network, settings: Settings, effort: Effort, rng: np.random.Generator
) -> Step:
    """One iteration of GECO. It adds up to `effort.block` units, where the paper adds one."""
    network, leading, grew = network.normalized(), None, False
    if problem.penalty.admits_units and (count := min(effort.block, settings.neurons - network.n_units)) > 0:
        # The greedy step: find the units along which the loss falls fastest, and add them with output weights
        # of 0.
        found = find_candidates(problem, network, settings, count, rng)
        new = worthwhile(found, count, effort)
        network, leading, grew = network + new.scaled(0.0), found.leading, new.n_units > 0

    # The refit: minimise the loss over the affine part and all output weights. `gram` preconditions the
    # descent.
    gram = Slopes(problem, network).score(network)[1]
    network, outputs, descent = refit(problem, network, WEIGHTED_SUM, network.outputs, gram, effort)
    complete = not grew or network.n_units >= settings.neurons
    return replace(network, outputs=outputs), Progress.of(descent, leading, complete)


def _activations(units: Network, projections: Array) -> Array:
    return units.activations(projections)


def _predict(outputs: Array, activations: Array) -> Array:
    return outputs.T @ activations


def _gradient(activations: Array, slopes: Array) -> Array:
    return activations @ slopes.T


# The readout of an ordinary network: each output is a weighted sum of the units' activations.
WEIGHTED_SUM = Readout(_activations, _predict, _gradient)
