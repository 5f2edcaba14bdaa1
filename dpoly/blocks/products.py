"""The two products that every kernel is made of: W (X - mean)ᵀ and D (X - mean).

The mean is never subtracted from the data, so sparse blocks stay sparse. It enters as a rank-one
correction in float64, together with the block's own centre and scale.
"""

from collections.abc import Iterator

import numpy as np

from dpoly.blocks.block import Array, Block


def project(
    block: Block, weights: Array, mean: Array, vectors: int = 0
) -> Iterator[tuple[slice, Array, Array]]:
    """For each tile: its place, its stored features, and its projections on `weights` (m, rows).

    Calls with the same number of `vectors`, by default m, get the same tiles.
    """
    weights = block.xp.asarray(weights, dtype=block.dtype)
    offset = (weights @ _shift(block, mean)).astype(block.dtype)[:, None]
    if block.scale is not None:
        weights = (weights * block.scale).astype(block.dtype)
    # For wide blocks, BLAS is faster with the rows as the first operand.
    wide = block.X.shape[1] > 64 or block.sparse
    weights = block.xp.asfortranarray(weights) if wide else weights
    for part, X in block.tiles(vectors or len(weights)):
        projections = block.xp.ascontiguousarray((X @ weights.T).T) if wide else weights @ X.T
        projections += offset
        yield part, X, projections


class WeightedSum:
    """Accumulates Σ dᵢ (xᵢ - mean) over tiles, in float64, for m coefficients dᵢ a row."""

    def __init__(self, block: Block, m: int, mean: Array) -> None:
        self._block, self._mean = block, mean
        self._sum = block.xp.zeros((m, block.X.shape[1]))
        self.coefficients = block.xp.zeros(m)  # Σ dᵢ

    def add(self, coefficients: Array, X: Array) -> None:
        self._sum += (X.T @ coefficients.T).T if hasattr(X, "indptr") else coefficients @ X
        self.coefficients += coefficients.sum(axis=1)

    def total(self) -> Array:
        if self._block.scale is not None:
            self._sum *= self._block.scale
        self._sum += np.outer(self.coefficients, _shift(self._block, self._mean))
        return self._sum


def _shift(block: Block, mean: Array) -> Array:
    mean = block.xp.asarray(mean)
    return -mean if block.center is None else block.center - mean
