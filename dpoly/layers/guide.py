"""What GECO's network tells a stack before it starts: which columns matter, and where their curves bend."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.layers.plan import BEND_SHARE, FEWEST_KNOTS, LEAST_IMPORTANCE, Recipe
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.polynomial import Polynomial


@dataclass(frozen=True)
class Guide:
    """`sizes` has the relative size of each input's first weights. `knots` lists the levels that are a stack's knots.

    Both are coarse, so that rounding errors in GECO's network seldom change them.
    """

    sizes: Floats
    knots: Any


def guide(function: Polynomial, curves: Curves | None, recipe: Recipe) -> Guide:
    if curves is None:
        squares = (function.network.layer * function.deviation) ** 2
        return Guide(_sizes(_reach(function, squares) ** 2 @ squares, recipe), np.zeros(0, np.intp))
    shares, values = curves.shares(function.center), function.network.layer.astype(np.float64)
    values[:, curves.common] = 0
    values -= np.repeat(np.add.reduceat(values * shares, curves.edges[:-1], 1), np.diff(curves.edges), 1)
    squares = np.add.reduceat(values**2 * shares, curves.edges[:-1], 1)
    reach = _reach(function, squares)
    sizes, found = _sizes(reach**2 @ squares, recipe), [np.zeros(0, np.intp)]
    numeric = [j for j, each in enumerate(curves.inputs) if each.knots is not None]
    for j in numeric:
        knots, first = np.asarray(curves.inputs[j].knots), curves.edges[j]
        count = int(np.clip(recipe.all_knots * sizes[j] / sizes[numeric].sum(), FEWEST_KNOTS, recipe.knots))
        own = slice(first, first + len(knots))
        shapes = values[:, own] * reach[:, None]
        found.append(first + _knots(knots, shares[own], shapes, curves.inputs[j].common, count))
    return Guide(sizes, np.concatenate(found))


def _reach(function: Polynomial, squares: Floats) -> Floats:
    """The typical slope of the outputs in each projection. `squares` has each input's part of their variances."""
    network, deviations = function.network, np.sqrt(squares.sum(axis=1))[:, None]
    return network.backpropagate(deviations, 1, np.linalg.norm(network.outputs, axis=1)[:, None])[:, 0]


def _sizes(variances: Floats, recipe: Recipe) -> Floats:
    importances = np.sqrt(variances / (variances.max() or 1)) + LEAST_IMPORTANCE
    return 2 ** (np.round(2 * recipe.guidance * np.log2(importances)) / 2)


def between(knots: Floats, chosen: Any) -> tuple[Any, Floats]:
    """For each knot, the place of the chosen one below it, and how far it lies on the way to the next."""
    below = np.clip(np.searchsorted(chosen, np.arange(len(knots)), "right") - 1, 0, len(chosen) - 2)
    low, high = knots[chosen[below]], knots[chosen[below + 1]]
    return below, (knots - low) / (high - low)


def _knots(knots: Floats, shares: Floats, shapes: Floats, common: int, count: int) -> Any:
    """The places of about `count` knots, which include the ends and the common level.

    `shapes` has rows of values at all knots. A few at a time, knots go where those are furthest from straight lines.
    """
    if len(knots) <= count:
        return np.arange(len(knots))
    bends, last, total = round(BEND_SHARE * count), len(knots) - 1, np.cumsum(shares)
    even = np.linspace(0, 1, (count - bends) // 2 + 1)
    # The small surplus keeps rounding in the shares from moving a quantile that falls between two knots.
    quantiles = np.searchsorted(total, (even[1:-1] + 1e-5) * total[-1])
    chosen = np.unique([min(common, last), *quantiles, *np.rint(even * last).astype(np.intp)])
    while bends > 0:
        below, part = between(knots, chosen)
        lines = shapes[:, chosen[below]] * (1 - part) + shapes[:, chosen[below + 1]] * part
        errors = np.sum((shapes - lines) ** 2, axis=0) * shares
        worst = np.argsort(-np.bincount(below, errors), kind="stable")[: (bends + 2) // 3]
        chosen = np.union1d(chosen, np.argmax(errors * (below == worst[:, None]), axis=1))
        bends -= len(worst)
    return chosen
