"""The sums, ranges and covariances of the columns of a block."""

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
    training = block.fold != HELD_OUT
    weight, total = block.weight * training, WeightedSum(block, 1, np.zeros(block.width))
    for part, X in block.tiles():
        total.add(weight[None, part], X)
    counts = block.xp.asarray([int((block.fold == fold).sum()) for fold in range(FOLDS + 1)])
    low, high = block.of_all_columns(block.low), block.of_all_columns(block.high)
    cells = block.X.nnz if block.sparse else block.X.size
    if not training.any():
        low, high, cells = np.full_like(low, np.inf), np.full_like(high, -np.inf), 0
    # Dividing by the sum as the block rounded it keeps the mean of values near 1e6 exact.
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
    scatter = block.xp.zeros((len(mean),) * 2, block.dtype)
    for part, X in block.tiles(dense=True):
        root = block.standardized(X, mean, unit)
        root *= np.sqrt(block.weight[part, None])
        scatter += root.T @ root
    return total_weight(block), scatter.astype(np.float64, copy=False)


def central_moments(block: Block, mean: Floats, unit: Floats) -> tuple[float, Array]:
    """Σ w s² for s = (x - mean) / unit. Then Σ w s³ for a sparse block, and Σ w over the rows that store x."""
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
    """Σ w sᵏ over the values other than 0, for k from 0 to 3."""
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
    result = WeightedSum(block, len(vectors), mean)
    for part, X, projections in project(block, vectors, mean):
        result.add(projections * block.weight[part], X)
    return total_weight(block), result.total()


def projected_covariance(block: Block, mean: Floats, columns: Array, vectors: Floats) -> tuple[float, Array]:
    """Of the projections on `vectors`, which weigh only the features `columns`. `mean` is that of those."""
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
    """For the weighted residuals r of a constant prediction: Σ r (x - mean) and Σ r², by output."""
    if isinstance(loss, WithOffset):
        residuals = -loss.evaluate(block.xp.full_like(block.y[:1], loss.start), block.y)[1] * block.weight
    else:
        residuals = (block.y - block.xp.asarray(target_mean, dtype=block.dtype)[:, None]) * block.weight
    products = WeightedSum(block, len(residuals), mean)
    for part, X in block.tiles():
        products.add(residuals[:, part], X)
    return total_weight(block), products.total(), (residuals * residuals).sum(axis=1, dtype=np.float64)
