"""Exact explanations of a polynomial network in terms of its features: pair coefficients and attributions."""

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array, Network
from dpoly.models.polynomial import Polynomial


def interactions(function: Polynomial, count: int) -> list[tuple[int, int, Floats]]:
    """Return the `count` pairs of features i < j with the largest coefficient of xᵢxⱼ, as (i, j, coefficients).

    The features are measured in standard deviations from the centre. A pair has a coefficient for each
    output, and pairs are ranked by the Euclidean norm of those. To avoid forming the whole matrix of
    coefficients, features are sorted by a Cauchy-Schwarz bound and scanned a band of rows at a time, until no
    remaining pair can enter the ranking.
    """
    network = function.network
    # `vectors` holds the squares' weight vectors in standardised units, with the shape (features, squares).
    vectors = (network.split(network.layer)[1] * function.deviation).T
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
    """Return each feature's contribution to the raw prediction, and last the raw prediction at the centre.

    The shape is (rows, features + 1, outputs), and the sum over axis 1 is the raw prediction. The
    contributions are integrated gradients from the centre, in closed form: a monomial's value is split among
    its features in proportion to their exponents.
    """
    network = function.network
    centred = (X.toarray() if hasattr(X, "indptr") else X) - function.center
    slopes, reach = unit_slopes(network, network.layer @ centred.T)
    result, units = (
        np.empty((len(centred), centred.shape[1] + 1, network.n_outputs)),
        network.layer[network.n_outputs :],
    )
    for k in range(network.n_outputs):
        result[:, :-1, k] = centred * (network.layer[k] + (slopes.T * reach[:, k]) @ units)
    result[:, -1] = network.intercept
    return result


def unit_slopes(network: Network, projections: Floats) -> tuple[Floats, Floats]:
    """Return the two arrays from which the units' integrated gradients are computed.

    Both have a row for each linear factor of a unit. The first, (factors, data rows), is the derivative of
    the unit with respect to that factor. The second, (factors, outputs), is the unit's output weights divided
    by its degree.
    """
    ones = np.ones((network.n_units, 1))
    degrees = np.where(np.arange(network.n_units) < network.n_squares, 2, 3)[:, None]
    slopes = network.backpropagate(projections, 0, ones)[network.n_outputs :]
    return slopes, (network.outputs / degrees)[network.unit_of_row()]
