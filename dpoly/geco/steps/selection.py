"""Chooses which candidate units enter a network, and which of its present units are dropped to make room.

The choices use a quadratic model of the objective: giving the units the weights w lowers it by w·pull - wᵀHw
/ 2, where H is `hessian`. So `pull` is the model's negative gradient at w = 0, where even the present units
have no weight.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from dpoly.linalg.krylov import Floats

Mask = NDArray[np.bool_]


def forward_selection(hessian: Floats, pull: Floats, present: Mask, count: int, least_gain: float) -> Mask:
    """A mask of the `present` units and up to `count` others, chosen greedily.

    Each added unit is the one that lowers the objective most, given those already chosen, and must lower it
    by more than `least_gain`. A near copy of a chosen unit gains almost nothing, and so is left out.
    """
    chosen, pull, diagonal = np.zeros(len(pull), bool), pull.copy(), np.diag(hessian).copy()
    # The rows of the Cholesky factor of the Hessian, in the order in which the units are chosen.
    factor = np.zeros((len(pull), len(pull)))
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
    """A mask of at most `limit` of the `chosen` units. It repeatedly drops the unit whose removal costs least."""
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
    """The non-negative weights that lower the quadratic model most, with 0 for the units that are not `chosen`."""
    weights = np.zeros(len(pull))
    if chosen.any():
        root = cholesky(hessian[np.ix_(chosen, chosen)])
        weights[chosen] = nnls(root, solve_triangular(root, pull[chosen], trans="T"))[0]
    return weights
