"""The two matrix products from which every kernel is built, for all storage formats of a block.

`project` computes the projections W (X - mean)ᵀ of the forward pass. `WeightedSum` computes the sums D (X -
mean) of the backward pass, where D holds coefficients for each row.

The mean is never subtracted from the data, so sparse blocks stay sparse. It enters as a rank-one correction
in float64, together with the block's own centre and scale. A block of bytes is multiplied in integers, or
else each of its tiles is converted to floats. Sparse float32 rows go through the compiled loops of
`loops.py`, which is imported on first use.
"""

from collections.abc import Iterator

import numpy as np

from dpoly.blocks.block import Array, Block, Cells, cells_of
from dpoly.blocks.byte_products import ByteSum, project_bytes, takes_integers
from dpoly.blocks.compact import FeatureSums, FeatureWeights

# In the compiled loops, a tile's projections have about this many values. Smaller tiles would mean more calls
# of NumPy between the loops, for which threads have to wait on Python's global interpreter lock.
LOOP_CELLS = 2**20
# The compiled loops accumulate in float32. To limit rounding error, their sums are moved to a float64 total
# after this many rows.
SUMMED_ROWS = 2**16


def project(
    block: Block, weights: Array, mean: Array, vectors: int = 0
) -> Iterator[tuple[slice, Array, Array]]:
    """Yields, for each tile of rows: its slice of the block, its stored features, and `weights @ (X - mean).T`.

    The projections have the shape (m, rows) for m weight vectors. Tiles are sized for `vectors` vectors, by
    default m, so calls with the same `vectors` get the same tiles. A tile's arrays may be overwritten when
    the next is yielded.
    """
    if takes_integers(block, len(weights)):
        yield from project_bytes(block, weights, mean, vectors or len(weights))
        return
    if block.uses_compiled_loops:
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
    """`project` for a block that uses the compiled loops. The projections are (rows, m), with the columns padded."""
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
    """Weights and offsets such that `weights @ X.T + offset` on the block's stored X gives the projections of
    x - mean.
    """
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
    """Accumulates Σ dᵢ (xᵢ - mean) in float64 over the tiles of a block, where dᵢ holds m coefficients for row i.

    The total is (m, features). For a block that stores only some columns, it is instead a `FeatureSums` in
    the block's dtype, from which the mean has not yet been subtracted.
    """

    def __init__(self, block: Block, m: int, mean: Array) -> None:
        self._block, self._mean = block, mean
        self._bytes = ByteSum(block, m) if takes_integers(block, m) else None
        is_plain = block.columns is None and not self._bytes and not block.uses_compiled_loops
        self._sum = block.xp.zeros((m, block.X.shape[1])) if is_plain else None
        # The compiled loops accumulate into this padded float32 matrix, of shape (features, m).
        self._by_feature: Array = None
        self._rows = 0
        # The sum Σ dᵢ of the coefficients over the rows added so far.
        self.coefficients = block.xp.zeros(m)

    def add(self, coefficients: Array, X: Array) -> None:
        """Adds one tile, with `coefficients` (m, rows). `X` comes from `project`, or from `Block.tiles`
        without `dense`.
        """
        if self._block.uses_compiled_loops:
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
        """`add` for the compiled loops. `coefficients` is a padded (rows, m) matrix, and `sums` is its sum
        over the rows.
        """
        from dpoly.blocks import lanes, loops

        if self._by_feature is None:
            self._by_feature = lanes.padded(self._block.X.shape[1], len(self.coefficients))
        loops.spread(cells, coefficients, self._by_feature)
        self.coefficients += sums[: len(self.coefficients)]
        self._rows += len(coefficients)
        if self._rows >= SUMMED_ROWS and self._block.columns is None:
            self._sum, self._by_feature, self._rows = self._spread_total(), None, 0

    def _spread_total(self) -> Array:
        """The sums that the compiled loops have accumulated so far, of shape (m, features)."""
        block, m = self._block, len(self.coefficients)
        sums = np.zeros((block.X.shape[1], m)) if self._by_feature is None else self._by_feature[:, :m]
        total = sums.astype(np.float64 if block.columns is None else block.dtype).T
        return total if self._sum is None else np.add(total, self._sum, out=total)

    def total(self) -> Array:
        """The sum over all tiles that were added. Call it once, since it changes the accumulator in place."""
        if self._bytes:
            return self._bytes.total(self.coefficients, self._mean)
        block, total = self._block, self._sum
        if total is None or block.uses_compiled_loops:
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
