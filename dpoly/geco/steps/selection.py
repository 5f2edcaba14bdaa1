"""Which candidate units enter a network, and which of its units make room for them.

Choices are made on a quadratic model of the objective in the units' weights w: w·pull is what the weights
gain, and wᵀHw / 2 what they cost. The pull on a unit that is present includes what holds it where it is.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from dpoly.linalg.krylov import Floats

Mask = NDArray[np.bool_]


def forward_selection(hessian: Floats, pull: Floats, present: Mask, count: int, least_gain: float) -> Mask:
    """The present units and up to `count` others. Each in turn is the one that gains most beside those before.

    A unit that is nearly a copy of an earlier one gains almost nothing, and so stays out.
    """
    chosen, pull, diagonal = np.zeros(len(pull), bool), pull.copy(), np.diag(hessian).copy()
    factor = np.zeros((len(pull), len(pull)))  # The rows of a Cholesky factor, in the order of choice.
    forced = np.flatnonzero(present)
    for turn in range(min(len(forced) + count, len(pull))):
        gains = np.where(chosen, 0, np.maximum(pull, 0) ** 2 / (2 * np.maximum(diagonal, 1e-300)))
        unit = forced[turn] if turn < len(forced) else gains.argmax()
        if turn >= len(forced) and not gains[unit] > least_gain:
            break
        root = np.sqrt(max(diagonal[unit], 1e-300))
        factor[turn] = row = (hessian[unit] - factor[:turn, unit] @ factor[:turn]) / root
        pull, diagonal, chosen[unit] = pull - row * pull[unit] / root, diagonal - row**2, True
    return chosen


def backward_elimination(hessian: Floats, pull: Floats, chosen: Mask, limit: int) -> Mask:
    """At most `limit` of the chosen units. Each in turn drops the one that the others can best make up for."""
    units = np.flatnonzero(chosen)
    if len(units) <= limit:
        return chosen
    inverse, kept = np.linalg.inv(hessian[np.ix_(units, units)]), np.ones(len(units), bool)
    for _ in range(len(units) - limit):
        weights = inverse @ pull[units]
        losses = np.where(kept, weights * np.abs(weights) / np.where(kept, np.diag(inverse), 1), np.inf)
        weakest = losses.argmin()
        inverse -= np.outer(inverse[weakest], inverse[weakest]) / inverse[weakest, weakest]
        kept[weakest] = False
    return np.isin(np.arange(len(pull)), units[kept])


def best_weights(hessian: Floats, pull: Floats, chosen: Mask) -> Floats:
    """The non-negative weights that gain most, with 0 for the units that were not chosen."""
    weights = np.zeros(len(pull))
    if chosen.any():
        root = cholesky(hessian[np.ix_(chosen, chosen)])
        weights[chosen] = nnls(root, solve_triangular(root, pull[chosen], trans="T"))[0]
    return weights
