"""Compiled versions of the network kernels, for sparse float32 rows, one output and depth 2.

Compiled loops compute the projections, square them, and accumulate the gradient for each feature. Only the
loss is evaluated in NumPy. Each function gives the same sums as the one of the same name in `network.py`,
which calls it where it applies.
"""

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.blocks.lanes import padded
from dpoly.blocks.loops import quadratic, quadratic_slopes
from dpoly.blocks.products import WeightedSum, look_up_tiles
from dpoly.losses.base import Loss
from dpoly.models.network import Network


def raw_prediction(block: Block, network: Network, mean: Array) -> Array:
    raw, weights = np.empty_like(block.y[:1]), _output_weights(network)
    for part, _, projections in look_up_tiles(block, network.layer, mean):
        quadratic(projections, weights, raw[0, part])
    return raw + network.intercept.astype(raw.dtype)


def loss_and_gradient(block: Block, network: Network, mean: Array, loss: Loss) -> tuple[Array, ...]:
    weights, count = _output_weights(network), len(network.layer)
    total, in_layer, in_outputs = np.zeros(()), WeightedSum(block, count, mean), np.zeros(count - 1)
    for part, cells, projections in look_up_tiles(block, network.layer, mean):
        quadratic(projections, weights, raw := np.empty(len(projections), np.float32))
        values, slopes = loss.evaluate(raw[None] + np.float32(network.intercept[0]), block.y[:, part])
        total += (values * block.weight[part]).sum(dtype=np.float64)
        slopes = np.multiply(slopes[0], block.weight[part], dtype=np.float32)
        quadratic_slopes(projections, weights, slopes, sums := np.zeros_like(weights))
        in_layer.spread(cells, projections, sums[0])
        in_outputs += sums[1, 1:count]
    return total, in_layer.coefficients[:1], in_layer.total(), in_outputs[:, None]


def contract(block: Block, slopes: Array, vectors: Array, outputs: Array, mean: Array) -> Array:
    weights, result = padded(2, len(vectors)), WeightedSum(block, len(vectors), mean)
    weights[1, : len(vectors)] = outputs[:, 0] / 2
    for part, cells, projections in look_up_tiles(block, vectors, mean):
        quadratic_slopes(projections, weights, slopes[0, part], sums := np.zeros_like(weights))
        result.spread(cells, projections, sums[0])
    return result.total()


def _output_weights(network: Network) -> Array:
    """A padded (2, m) matrix: the output's coefficients on the m projections, and on their squares."""
    weights = padded(2, len(network.layer))
    weights[0, 0], weights[1, 1 : len(network.layer)] = 1, network.outputs[:, 0]
    return weights
