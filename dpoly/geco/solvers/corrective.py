"""The fully corrective GECO of Shalev-Shwartz's 2013 talk, which refits a whole matrix over the span of the units.

Let V be an orthonormal basis of the span of the units' vectors. After the greedy step has extended V, the
refit minimises the loss of (Vz)ᵀ B (Vz) over all symmetric matrices B. The new units are B's eigenvectors. If
alpha is not 0, the refit adds the penalty alpha/2 times the sum of B's squared entries.
"""

import numpy as np

from dpoly.blocks.block import Array
from dpoly.geco.problem import Problem, Slopes
from dpoly.geco.settings import Settings
from dpoly.geco.solvers.refit import Readout, refit, worthwhile
from dpoly.geco.state import Effort, Progress, Step
from dpoly.geco.steps.candidates import find_candidates
from dpoly.linalg.krylov import extend_basis, leading_pairs
from dpoly.models.network import Network


def step(
    problem: Problem, network: Network, settings: Settings, effort: Effort, rng: np.random.Generator
) -> Step:
    """One iteration: extends the basis V by the best new directions, refits B, and diagonalises it."""
    network, leading = network.normalized(), None
    affine, vectors = network.affine(), network.layer[1:]
    basis = np.linalg.qr(vectors.T)[0].T
    before = len(basis)
    if problem.penalty.admits_units and (count := min(effort.block, settings.neurons - before)) > 0:
        found = find_candidates(problem, network, settings, count, rng)
        new, leading = worthwhile(found, count, effort), found.leading
        basis = np.vstack([basis, extend_basis(basis, new.layer[1:])])

    span = affine + Network.of_units(basis[None], np.zeros((len(basis), 1)))
    coordinates = basis @ vectors.T
    matrix = (coordinates * network.outputs[:, 0]) @ coordinates.T
    gram = Slopes(problem, network).score(span)[1]
    span, matrix, descent = refit(problem, span, QUADRATIC_FORM, matrix, gram, effort)

    values, rotation = leading_pairs(matrix, len(matrix))
    network = span.affine() + Network.of_units((rotation @ basis)[None], values[:, None])
    complete = len(basis) == before or len(basis) >= settings.neurons
    return network, Progress.of(descent, leading, complete)


def _coordinates(units: Network, projections: Array) -> Array:
    return projections[1:]


def _predict(matrix: Array, coordinates: Array) -> Array:
    return ((matrix @ coordinates) * coordinates).sum(axis=0, keepdims=True)


def _gradient(coordinates: Array, slopes: Array) -> Array:
    return (coordinates * slopes) @ coordinates.T


# The readout pᵀ B p, for the projections p of a row on the basis V.
QUADRATIC_FORM = Readout(_coordinates, _predict, _gradient, pairwise=True)
