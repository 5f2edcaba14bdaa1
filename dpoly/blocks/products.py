"""The two products that every kernel is made of: W (X - mean)ᵀ and D (X - mean).

The mean is never subtracted from the data, so sparse blocks stay sparse. It enters as a rank-one
correction in float64, together with the block's own centre and scale. A block of bytes is multiplied in
integers, or else each of its tiles is widened.
"""

from collections.abc import Iterator

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.blocks.byte_products import ByteSum, project_bytes, takes_integers
from dpoly.blocks.compact import FeatureSums, FeatureWeights


def project(
    block: Block, weights: Array, mean: Array, vectors: int = 0
) -> Iterator[tuple[slice, Array, Array]]:
    """For each tile: its place, its stored features, and its projections on `weights` (m, rows).

    Calls with the same number of `vectors`, by default m, get the same tiles.
    """
    if takes_integers(block, len(weights)):
        yield from project_bytes(block, weights, mean, vectors or len(weights))
        return
    if block.columns is None:
        weights = block.xp.asarray(weights, dtype=block.dtype)
        offset = weights @ _shift(block, mean)
    else:
        shared = weights if isinstance(weights, FeatureWeights) else FeatureWeights.of(weights, mean)
        weights = shared.of_columns(block.columns).values.astype(block.dtype, copy=False).T
        offset = shared.offset if block.center is None else shared.offset + weights @ block.center
    offset = offset.astype(block.dtype)[:, None]
    if block.scale is not None:
        weights = (weights * block.scale).astype(block.dtype, copy=False)
    # For wide blocks, BLAS is faster with the rows as the first operand.
    wide = block.X.shape[1] > 64 or block.sparse
    weights = block.xp.asfortranarray(weights) if wide else weights
    for part, X in block.tiles(vectors or len(weights)):
        values = X if block.middle is None else X.astype(block.dtype)
        projections = block.xp.ascontiguousarray((values @ weights.T).T) if wide else weights @ values.T
        projections += offset
        yield part, X, projections


class WeightedSum:
    """Accumulates Σ dᵢ (xᵢ - mean) over tiles, in float64, for m coefficients dᵢ a row.

    For a block that has only some columns, the total is `FeatureSums` in the block's precision, without the mean.
    """

    def __init__(self, block: Block, m: int, mean: Array) -> None:
        self._block, self._mean = block, mean
        self._bytes = ByteSum(block, m) if takes_integers(block, m) else None
        self._sum = (
            block.xp.zeros((m, block.X.shape[1])) if block.columns is None and not self._bytes else None
        )
        self.coefficients = block.xp.zeros(m)  # Σ dᵢ

    def add(self, coefficients: Array, X: Array) -> None:
        self.coefficients += coefficients.sum(axis=1)
        if self._bytes:
            self._bytes.add(coefficients, X)
            return
        sparse = hasattr(X, "indptr")
        product = (
            (X.T @ coefficients.T).T if sparse else coefficients @ X.astype(self._block.dtype, copy=False)
        )
        if self._sum is None:
            self._sum = product
        else:
            self._sum += product

    def total(self) -> Array:
        if self._bytes:
            return self._bytes.total(self.coefficients, self._mean)
        block, total = self._block, self._sum
        if total is None:
            total = np.zeros((block.X.shape[1], len(self.coefficients)), block.dtype).T
        if block.scale is not None:
            total *= block.scale
        if block.columns is None:
            total += np.outer(self.coefficients, _shift(block, self._mean))
            return total
        if block.center is not None:
            moved = np.flatnonzero(block.center)
            total[:, moved] += np.outer(self.coefficients, block.center[moved])
        return FeatureSums(total.T, self.coefficients, block.columns, block.width)


def _shift(block: Block, mean: Array) -> Array:
    mean = block.xp.asarray(mean)
    return -mean if block.center is None else block.center - mean
