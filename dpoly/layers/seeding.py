"""Starting a stack from GECO's network, so that a few passes suffice.

The projections of the network's strongest units become the first entries of h, and its linear weights the stack's own.
The product layers then find pairs at once, which from a random start takes them many steps.
"""

import numpy as np

from dpoly.layers.basis import Basis
from dpoly.layers.plan import SEED_CONTRAST
from dpoly.layers.trainee import Parts
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network


def seed(
    parts: Parts, basis: Basis, network: Network, deviations: Floats, shares: Floats, size: float
) -> None:
    """Overwrites some of the first layer's weights. The strongest entry of h gets the deviation `size`.

    `network` is on the features, `deviations` are those of its projections, and `shares` is each feature's weight
    where several are merged into one node.
    """
    count, width = network.n_outputs, len(parts.outputs)
    strengths = np.linalg.norm(network.outputs, axis=1) * network.activations(deviations[:, None])[:, 0]
    strengths = strengths[network.unit_of_row()]
    order = np.argsort(-strengths, kind="stable")[: min(np.count_nonzero(strengths), width - 2)]
    sizes = size * (strengths[order] / strengths.max(initial=0)) ** SEED_CONTRAST
    linear, units = network.layer[:count], network.layer[count + order]
    vectors, places = [units * (sizes / deviations[count + order])[:, None], linear], [*range(len(order))]
    if count == 1 and deviations[0]:
        vectors, places = [vectors[0], linear * size / deviations[0], linear], [*places, len(order)]
    # Rounding keeps the last digits of GECO's weights, which may depend on the workers, from changing the descent.
    weights = _node_weights(basis, np.vstack(vectors).T, shares).clip(-1e3, 1e3).astype(np.float16)
    parts.nodes[:, [*places, *range(width, width + count)]] = weights


def _node_weights(basis: Basis, values: Floats, shares: Floats) -> Floats:
    """The weights at which each node's row is the mean of its features' `values`, (features, m)."""
    merge = basis.merge
    if (basis.parent < 0).all() and merge.nnz == len(basis):  # Each node is one feature, on its own scale.
        table = values[merge.nonzero()[0]] / merge.data[:, None]
    else:
        table = merge.T @ (values * shares[:, None]) / np.maximum(merge.T @ shares, 1e-300)[:, None]
    steps = table - np.vstack([table, 0 * table[:1]])[basis.parent]
    return np.divide(steps, basis.own[:, None], out=np.zeros_like(steps), where=basis.own[:, None] > 0)
