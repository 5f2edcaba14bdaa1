"""What a stack takes from GECO's fitted network: which columns matter, and where their curves bend."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.layers.plan import BEND_SHARE, FEWEST_KNOTS, LEAST_IMPORTANCE, Recipe
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.polynomial import Polynomial


@dataclass(frozen=True)
class Guide:
    """The scale of each input column's weights in a stack (`sizes`), and the knots of the stack's curves.

    `knots` has the indices of those features (knots of GECO's curves) that the stack keeps as knots. Both
    fields take discrete values, so that rounding errors in GECO's network seldom change them.
    """

    sizes: Floats
    knots: Any


def guide(function: Polynomial, curves: Curves | None, recipe: Recipe) -> Guide:
    """Derives a stack's column scales and knots from GECO's fitted `function`."""
    if curves is None:
        squares = (function.network.layer * function.deviation) ** 2
        return Guide(_sizes(_sensitivities(function, squares) ** 2 @ squares, recipe), np.zeros(0, np.intp))
    shares, values = curves.shares(function.center), function.network.layer.astype(np.float64)
    values[:, curves.common] = 0
    values -= np.repeat(np.add.reduceat(values * shares, curves.edges[:-1], 1), np.diff(curves.edges), 1)
    squares = np.add.reduceat(values**2 * shares, curves.edges[:-1], 1)
    sensitivities = _sensitivities(function, squares)
    sizes, found = _sizes(sensitivities**2 @ squares, recipe), [np.zeros(0, np.intp)]
    numeric = [j for j, each in enumerate(curves.inputs) if each.knots is not None]
    for j in numeric:
        knots, first = np.asarray(curves.inputs[j].knots), curves.edges[j]
        count = int(np.clip(recipe.all_knots * sizes[j] / sizes[numeric].sum(), FEWEST_KNOTS, recipe.knots))
        own = slice(first, first + len(knots))
        shapes = values[:, own] * sensitivities[:, None]
        found.append(first + _knots(knots, shares[own], shapes, curves.inputs[j].common, count))
    return Guide(sizes, np.concatenate(found))


def _sensitivities(function: Polynomial, squares: Floats) -> Floats:
    """The typical derivative of the network's outputs with respect to each of its linear projections.

    `squares` is (projections, inputs), and has each input's contribution to each projection's variance.
    """
    network, deviations = function.network, np.sqrt(squares.sum(axis=1))[:, None]
    return network.backpropagate(deviations, 1, np.linalg.norm(network.outputs, axis=1)[:, None])[:, 0]


def _sizes(variances: Floats, recipe: Recipe) -> Floats:
    """Each input's importance, relative to the highest, to the power `recipe.guidance`.

    The importance is the square root of the output variance due to the input. The result is rounded to a
    power of √2.
    """
    importances = np.sqrt(variances / (variances.max() or 1)) + LEAST_IMPORTANCE
    return 2 ** (np.round(2 * recipe.guidance * np.log2(importances)) / 2)


def between(knots: Floats, chosen: Any) -> tuple[Any, Floats]:
    """Locates each of the `knots` among the subset whose indices are `chosen`, for linear interpolation.

    Returns the position in `chosen` of the chosen knot at or below each knot, and the knot's fraction of the
    way from that one to the next.
    """
    below = np.clip(np.searchsorted(chosen, np.arange(len(knots)), "right") - 1, 0, len(chosen) - 2)
    low, high = knots[chosen[below]], knots[chosen[below + 1]]
    return below, (knots - low) / (high - low)


def _knots(knots: Floats, shares: Floats, shapes: Floats, common: int, count: int) -> Any:
    """The indices of about `count` of the `knots`, which include both ends and the most common level.

    Most are evenly spaced by quantile or by index. The rest are added a few at a time, where linear
    interpolation between those chosen so far fits GECO's curves worst. Each row of `shapes` has one such
    curve's values at all the knots, and `shares` has each knot's fraction of the rows.
    """
    if len(knots) <= count:
        return np.arange(len(knots))
    bends, last, total = round(BEND_SHARE * count), len(knots) - 1, np.cumsum(shares)
    even = np.linspace(0, 1, (count - bends) // 2 + 1)
    # Adding 1e-5 keeps rounding errors in `shares` from moving a quantile that falls exactly between two
    # knots.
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
