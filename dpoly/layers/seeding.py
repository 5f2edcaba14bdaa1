"""Initialising a stack from GECO's network, so that a few passes over the rows suffice.

The projections of the network's strongest units become the first entries of the stack's hidden vector h, and
the network's linear weights become the stack's. The product layers then find interactions between pairs of
columns at once, which takes many steps from a random start.
"""

import numpy as np

from dpoly.layers.basis import Basis
from dpoly.layers.plan import SEED_EXPONENT
from dpoly.layers.trainee import Parts
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network


def seed(
    parts: Parts, basis: Basis, network: Network, deviations: Floats, shares: Floats, size: float
) -> None:
    """Overwrites some of the first layer's weights in `parts` with weights taken from GECO's `network`.

    The entry of h for the strongest unit gets the standard deviation `size`. `network` must be a function of
    the unwhitened features, and `deviations` has the standard deviations of its projections. `shares` weights
    the features where several are averaged into one node.
    """
    count, width = network.n_outputs, len(parts.outputs)
    strengths = np.linalg.norm(network.outputs, axis=1) * network.activations(deviations[:, None])[:, 0]
    strengths = strengths[network.unit_of_row()]
    order = np.argsort(-strengths, kind="stable")[: min(np.count_nonzero(strengths), width - 2)]
    sizes = size * (strengths[order] / strengths.max(initial=0)) ** SEED_EXPONENT
    linear, units = network.layer[:count], network.layer[count + order]
    vectors, places = [units * (sizes / deviations[count + order])[:, None], linear], [*range(len(order))]
    if count == 1 and deviations[0]:
        vectors, places = [vectors[0], linear * size / deviations[0], linear], [*places, len(order)]
    # The weights are rounded to float16, so that the last digits of GECO's weights, which may depend on the
    # number of workers, do not change the training.
    weights = _node_weights(basis, np.vstack(vectors).T, shares).clip(-1e3, 1e3).astype(np.float16)
    parts.nodes[:, [*places, *range(width, width + count)]] = weights


def _node_weights(basis: Basis, values: Floats, shares: Floats) -> Floats:
    """The nodes' weights at which each node's row of the table is the mean of its features' `values`.

    `values` is (features, m), and the mean is weighted by `shares`. The result is (nodes, m).
    """
    merge = basis.merge
    # In a plain basis, each node is one rescaled feature, so only the scaling has to be undone.
    if (basis.parent < 0).all() and merge.nnz == len(basis):
        table = values[merge.nonzero()[0]] / merge.data[:, None]
    else:
        table = merge.T @ (values * shares[:, None]) / np.maximum(merge.T @ shares, 1e-300)[:, None]
    steps = table - np.vstack([table, 0 * table[:1]])[basis.parent]
    return np.divide(steps, basis.own[:, None], out=np.zeros_like(steps), where=basis.own[:, None] > 0)
