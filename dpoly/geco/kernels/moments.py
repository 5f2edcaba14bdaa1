"""Kernels for the sums, ranges and covariances of a block's features. Sums are weighted by the row weights w."""

from typing import Any

import numpy as np

from dpoly.blocks.block import FOLDS, HELD_OUT, Array, Block
from dpoly.blocks.compact import centred
from dpoly.blocks.products import WeightedSum, project
from dpoly.engine.protocol import add
from dpoly.geco.kernels.network import total_weight
from dpoly.linalg.krylov import Floats
from dpoly.losses.base import Loss
from dpoly.losses.offset import WithOffset


def column_sums(block: Block) -> tuple[Any, ...]:
    """The block's part of a `Summary`, which `merge_column_sums` combines across blocks.

    The first item holds what adds up: the weight, the target sums, the feature sums, the rows in each fold,
    the number of stored values, the checksum and the sum of squared weights. Then come the features' minima
    and maxima, the rounding error, the dtype, and two flags for the storage format.
    """
    training = block.fold != HELD_OUT
    weight, total = block.weight * training, WeightedSum(block, 1, np.zeros(block.width))
    for part, X in block.tiles():
        total.add(weight[None, part], X)
    counts = block.xp.asarray([int((block.fold == fold).sum()) for fold in range(FOLDS + 1)])
    low, high = block.of_all_columns(block.low), block.of_all_columns(block.high)
    cells = block.X.nnz if block.sparse else block.X.size
    if not training.any():
        low, high, cells = np.full_like(low, np.inf), np.full_like(high, -np.inf), 0
    # The total weight is taken from `total`, so that it has the same rounding error as the feature sums.
    # Their quotient then stays accurate for features with a large mean, such as 1e6.
    return (
        (
            total.coefficients[0],
            (block.y * weight).sum(axis=1, dtype=np.float64),
            centred(total.total(), None)[0].astype(np.float64),
            counts,
            cells,
            block.checksum,
            (weight * weight).sum(dtype=np.float64),
        ),
        low,
        high,
        block.damage,
        block.dtype,
        block.columns is not None,
        block.common is not None,
    )


def merge_column_sums(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    low, high = np.minimum(left[1], right[1]), np.maximum(left[2], right[2])
    return add(left[0], right[0]), low, high, left[3] and left[3] + right[3], *left[4:]


def covariance(block: Block, mean: Floats, unit: Floats) -> tuple[float, Array]:
    """The rows' weight, and Σ w s sᵀ for the standardised features s = (x - mean) / unit."""
    scatter = block.xp.zeros((len(mean),) * 2, block.dtype)
    for part, X in block.tiles(dense=True):
        root = block.standardized(X, mean, unit)
        root *= np.sqrt(block.weight[part, None])
        scatter += root.T @ root
    return total_weight(block), scatter.astype(np.float64, copy=False)


def central_moments(block: Block, mean: Floats, unit: Floats) -> tuple[float, Array]:
    """The rows' weight, and three sums for each feature, with s = (x - mean) / unit.

    They are Σ w s², Σ w s³ (computed only for a sparse block), and Σ w over the rows where the feature is
    non-zero (over all rows for a dense block).
    """
    xp, sums = block.xp, block.xp.zeros((3, len(mean)))
    for part, X in block.tiles():
        if not block.sparse:
            sums[0] += block.weight[part] @ block.standardized(X, mean, unit) ** 2
            sums[2] += block.weight[part].sum()
            continue
        X, m, u = block.features(X), xp.asarray(mean), xp.asarray(unit)
        found = _stored_powers(X, weight := block.weight[part].astype(np.float64), m, u)
        at_zero = weight.sum() - found[0]
        sums += xp.stack([found[2] + at_zero * (m / u) ** 2, found[3] - at_zero * (m / u) ** 3, found[0]])
    return total_weight(block), sums


def _stored_powers(X: Array, weight: Array, mean: Array, unit: Array) -> list[Array]:
    """For k from 0 to 3, each feature's Σ w sᵏ over its non-zero values, with s = (x - mean) / unit."""
    found: list[Array] = []
    terms, are_ones = (X.data != 0).astype(np.float64), bool((X.data == 1).all())
    values = None if are_ones else (X.data - mean[X.indices]) / unit[X.indices]
    for _ in range(4):
        if found and are_ones:
            found.append(found[-1] * (1 - mean) / unit)
            continue
        terms = terms * values if found else terms
        found.append(type(X)((terms, X.indices, X.indptr), shape=X.shape).T @ weight)
    return found


def covariance_product(block: Block, mean: Floats, vectors: Floats) -> tuple[float, Array]:
    """The rows' weight, and Σ w (v·(x - mean)) (x - mean) for each row v of `vectors`."""
    result = WeightedSum(block, len(vectors), mean)
    for part, X, projections in project(block, vectors, mean):
        result.add(projections * block.weight[part], X)
    return total_weight(block), result.total()


def projected_covariance(block: Block, mean: Floats, columns: Array, vectors: Floats) -> tuple[float, Array]:
    """The rows' weight, and Σ w p pᵀ for the centred projections p of the rows on `vectors`.

    `vectors` and `mean` have entries only for the features numbered `columns`.
    """
    xp, scatter = block.xp, block.xp.zeros((len(vectors),) * 2)
    weights, offset = xp.asarray(np.ascontiguousarray(vectors.T)), xp.asarray(vectors @ mean)
    for part, X in block.tiles(len(vectors)):
        root = block.features(X)[:, xp.asarray(columns)] @ weights - offset
        root *= np.sqrt(block.weight[part, None])
        scatter += root.T @ root
    return total_weight(block), scatter


def target_products(
    block: Block, mean: Floats, target_mean: Floats, loss: Loss
) -> tuple[float, Array, Array]:
    """The rows' weight, and for each output Σ r (x - mean) and Σ r², where r is a constant model's weighted
    residual.
    """
    if isinstance(loss, WithOffset):
        residuals = -loss.evaluate(block.xp.full_like(block.y[:1], loss.start), block.y)[1] * block.weight
    else:
        residuals = (block.y - block.xp.asarray(target_mean, dtype=block.dtype)[:, None]) * block.weight
    products = WeightedSum(block, len(residuals), mean)
    for part, X in block.tiles():
        products.add(residuals[:, part], X)
    return total_weight(block), products.total(), (residuals * residuals).sum(axis=1, dtype=np.float64)
