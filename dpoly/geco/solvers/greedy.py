"""GECO as the paper has it (section 4.3, and Figure 2 for depth 3).

Each step adds the unit along which the loss falls fastest, and then refits the output weights. That
is a convex problem. The linear weights are output weights too, so every refit chooses the best of
all units of degree 1. Where alpha is not 0, the refit pays alpha/2 times the squared output weights.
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
    network, leading, grew = network.normalized(), None, False
    if problem.penalty.admits_units and (count := min(effort.block, settings.neurons - network.n_units)) > 0:
        found = find_candidates(problem, network, settings, count, rng)
        new = worthwhile(found, count, effort)
        network, leading, grew = network + new.scaled(0.0), found.leading, new.n_units > 0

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


WEIGHTED_SUM = Readout(_activations, _predict, _gradient)
