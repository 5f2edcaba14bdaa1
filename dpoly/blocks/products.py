"""The two products that every kernel is made of: W (X - mean)ᵀ and D (X - mean).

The mean is never subtracted from the data, so sparse blocks stay sparse. It enters as a rank-one
correction in float64, together with the block's own centre and scale. A block of bytes is multiplied in
integers, or else each of its tiles is widened. Sparse rows in float32 go through the loops of `loops`, which are
imported on first use.
"""

from collections.abc import Iterator

import numpy as np

from dpoly.blocks.block import Array, Block, Cells, cells_of
from dpoly.blocks.byte_products import ByteSum, project_bytes, takes_integers
from dpoly.blocks.compact import FeatureSums, FeatureWeights

# In the compiled loops, a tile's projections have about this many values. With smaller tiles, threads would often wait
# for each other's calls of NumPy.
LOOP_CELLS = 2**20
SUMMED_ROWS = 2**16  # The loops add in float32, so their sums move to float64 after this many rows.


def project(
    block: Block, weights: Array, mean: Array, vectors: int = 0
) -> Iterator[tuple[slice, Array, Array]]:
    """For each tile: its place, its stored features, and its projections on `weights` (m, rows).

    Calls with the same number of `vectors`, by default m, get the same tiles. A tile lasts until the next is taken.
    """
    if takes_integers(block, len(weights)):
        yield from project_bytes(block, weights, mean, vectors or len(weights))
        return
    if block.takes_loops:
        for part, cells, projections in look_up_tiles(block, weights, mean, vectors):
            yield part, cells, projections[:, : len(weights)].T
        return
    weights, offset = _on_stored(block, weights, mean)
    # For wide blocks, BLAS is faster with the rows as the first operand.
    wide = block.X.shape[1] > 64 or block.sparse
    weights = block.xp.asfortranarray(weights) if wide else weights
    for part, X in block.tiles(vectors or len(weights)):
        values = X if block.middle is None else X.astype(block.dtype)
        projections = block.xp.ascontiguousarray((values @ weights.T).T) if wide else weights @ values.T
        projections += offset[:, None]
        yield part, X, projections


def look_up_tiles(
    block: Block, weights: Array, mean: Array, vectors: int = 0
) -> Iterator[tuple[slice, Cells, Array]]:
    """As `project`, for a block that takes loops. The projections have a padded row for each row of data."""
    from dpoly.blocks import lanes, loops

    weights, offset = _on_stored(block, weights, mean)
    table, base = lanes.padded(*weights.shape[::-1]), lanes.padded(1, len(weights))
    table[:, : len(weights)], base[0, : len(weights)] = weights.T, offset
    if block.common is not None:
        table[block.common] = 0
    step = max(LOOP_CELLS // max(vectors or len(weights), lanes.LANES), 128)
    tile = lanes.padded(min(step, len(block)), len(weights), np.empty)
    for start in range(0, len(block), step):
        cells = block.cells(part := slice(start, start + step))
        loops.look_up(cells, table, base, projections := tile[: len(cells[2])])
        yield part, cells, projections


def _on_stored(block: Block, weights: Array, mean: Array) -> tuple[Array, Array]:
    """The weights on the block's stored columns, and what each adds to their products."""
    if block.columns is None:
        weights = block.xp.asarray(weights, dtype=block.dtype)
        offset = weights @ _shift(block, mean)
    else:
        shared = weights if isinstance(weights, FeatureWeights) else FeatureWeights.of(weights, mean)
        weights = shared.of_columns(block.columns).values.astype(block.dtype, copy=False).T
        offset = shared.offset if block.center is None else shared.offset + weights @ block.center
    if block.scale is not None:
        weights = (weights * block.scale).astype(block.dtype, copy=False)
    return weights, offset.astype(block.dtype)


class WeightedSum:
    """Accumulates Σ dᵢ (xᵢ - mean) over tiles, in float64, for m coefficients dᵢ a row.

    For a block that has only some columns, the total is `FeatureSums` in the block's precision, without the mean.
    """

    def __init__(self, block: Block, m: int, mean: Array) -> None:
        self._block, self._mean = block, mean
        self._bytes = ByteSum(block, m) if takes_integers(block, m) else None
        is_plain = block.columns is None and not self._bytes and not block.takes_loops
        self._sum = block.xp.zeros((m, block.X.shape[1])) if is_plain else None
        self._by_feature: Array = None  # The loops add to this padded matrix first.
        self._rows = 0
        self.coefficients = block.xp.zeros(m)  # Σ dᵢ

    def add(self, coefficients: Array, X: Array) -> None:
        """X is a tile from `project`, or one from `Block.tiles` that is as it is stored."""
        if self._block.takes_loops:
            from dpoly.blocks.lanes import padded

            rows = padded(*coefficients.shape[::-1])
            rows[:, : len(coefficients)] = coefficients.T
            cells = X if isinstance(X, tuple) else cells_of(X, self._block.common is not None)
            self.spread(cells, rows, coefficients.sum(axis=1, dtype=np.float64))
            return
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

    def spread(self, cells: Cells, coefficients: Array, sums: Array) -> None:
        """As `add`, for the padded rows of `look_up_tiles`, whose sum over the rows is `sums`."""
        from dpoly.blocks import lanes, loops

        if self._by_feature is None:
            self._by_feature = lanes.padded(self._block.X.shape[1], len(self.coefficients))
        loops.spread(cells, coefficients, self._by_feature)
        self.coefficients += sums[: len(self.coefficients)]
        self._rows += len(coefficients)
        if self._rows >= SUMMED_ROWS and self._block.columns is None:
            self._sum, self._by_feature, self._rows = self._spread_total(), None, 0

    def _spread_total(self) -> Array:
        """What the loops have summed so far, as (m, features)."""
        block, m = self._block, len(self.coefficients)
        sums = np.zeros((block.X.shape[1], m)) if self._by_feature is None else self._by_feature[:, :m]
        total = sums.astype(np.float64 if block.columns is None else block.dtype).T
        return total if self._sum is None else np.add(total, self._sum, out=total)

    def total(self) -> Array:
        if self._bytes:
            return self._bytes.total(self.coefficients, self._mean)
        block, total = self._block, self._sum
        if total is None or block.takes_loops:
            total = self._spread_total()
        if block.common is not None:
            total[:, block.common] = 0
        if block.scale is not None:
            total *= block.scale
        if block.columns is None:
            total += np.outer(_shift(block, self._mean), self.coefficients).T
            return total
        if block.center is not None:
            moved = np.flatnonzero(block.center)
            total[:, moved] += np.outer(self.coefficients, block.center[moved])
        return FeatureSums(total.T, self.coefficients, block.columns, block.width)


def _shift(block: Block, mean: Array) -> Array:
    mean = block.xp.asarray(mean)
    return -mean if block.center is None else block.center - mean
