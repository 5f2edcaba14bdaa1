"""What a polynomial network can say exactly about its predictions."""

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial


def importances(function: Polynomial) -> Floats | None:
    """Each feature's share of its deviation times the prediction's typical slope in it. None for a checkpoint."""
    if function.sensitivity is None:
        return None
    effect = function.deviation * function.sensitivity
    return effect / (effect.sum() or 1.0)


def interactions(function: Polynomial, count: int) -> list[tuple[int, int, Floats]]:
    """The pairs i < j with the largest coefficient of xᵢxⱼ, in deviations from the centre, by output.

    Pairs are ranked by that coefficient's length over the outputs. Features are scanned in order of a
    Cauchy-Schwarz bound, a band of the matrix at a time, until no further pair can rank.
    """
    network = function.network
    vectors = (network.split(network.layer)[1] * function.deviation).T  # (d, k)
    weights = network.outputs[: network.n_squares]
    bounds = np.sqrt(2 * vectors**2 @ np.linalg.norm(weights, axis=1))
    order = np.argsort(-bounds, kind="stable")
    vectors, bounds = vectors[order], bounds[order]
    found: list[tuple[float, int, int]] = []
    start, bar = 0, 0.0
    while count and start < len(order) - 1 and bounds[start] * bounds[start + 1] > bar:
        stop = int(np.searchsorted(-bounds, -bar / bounds[start]))
        band = vectors[start : start + max(2**20 // (stop - start), 1)]
        squares = sum((2 * (band * a) @ vectors[start:stop].T) ** 2 for a in weights.T)
        sizes = np.triu(np.sqrt(squares), 1).ravel()
        above = np.flatnonzero(sizes > bar)
        for flat in above[np.argsort(-sizes[above], kind="stable")[:count]]:
            i, j = divmod(int(flat), stop - start)
            found.append((float(sizes[flat]), start + i, start + j))
        found = sorted(found, reverse=True)[:count]
        start, bar = start + len(band), found[-1][0] if len(found) == count else 0.0
    return [
        (int(min(order[[i, j]])), int(max(order[[i, j]])), 2 * (vectors[i] * vectors[j]) @ weights)
        for _, i, j in found
    ]


def attributions(function: Polynomial, X: Array) -> Floats:
    """(rows, features + 1, outputs), summing to the raw prediction. The last entry is that at the centre.

    These are integrated gradients from the centre, in closed form: a monomial's value is split among
    its features in proportion to their exponents.
    """
    network = function.network
    centred = (X.toarray() if hasattr(X, "indptr") else X) - function.center
    projections = network.layer @ centred.T
    degrees = np.where(np.arange(network.n_units) < network.n_squares, 2, 3)
    result = np.empty((len(centred), centred.shape[1] + 1, network.n_outputs))
    for k, one_hot in enumerate(np.eye(network.n_outputs)):
        slopes = network.backpropagate(
            projections, one_hot[:, None], (network.outputs[:, k] / degrees)[:, None]
        )
        result[:, :-1, k] = centred * (slopes.T @ network.layer)
    result[:, -1] = network.intercept
    return result
