"""The two products on a block of bytes, with the weights and the coefficients rounded to seven bits.

Only what varies within the block meets the rounded numbers. The block's middle, which may be far from the mean of
all rows, meets the exact ones.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.blocks.integers import LIMIT, MAX_TERMS, integer_product
from dpoly.blocks.rounding import flipped

BASE = 2 * LIMIT  # A second digit counts this many times less than the first.
FEWEST_VECTORS = 8  # For fewer, packing the integers takes longer than widening the tile does.


def takes_integers(block: Block, vectors: int) -> bool:
    """Whether the block's products with so many vectors are rounded. Otherwise each tile is widened."""
    possible = block.middle is not None and block.xp is np and block.X.shape[1] <= MAX_TERMS
    return possible and block.digits > 0 and vectors >= FEWEST_VECTORS


def project_bytes(
    block: Block, weights: Array, offset: Array, vectors: int
) -> Iterator[tuple[slice, Array, Array]]:
    """As `project`, for `weights` on the bytes, and the projections `offset` of a row of zero bytes."""
    m, steps = len(weights), _steps(weights)
    levels = weights / steps
    digits = np.rint(levels)
    rest = levels - digits
    if block.digits > 1:
        second = np.rint(rest * BASE)
        digits, rest = np.concatenate([digits, second]), rest - second / BASE
    offset = offset + steps * (rest @ block.middle)[:, None]
    right = digits.T.astype(np.int8, order="C")
    for part, X in block.tiles(vectors):
        sums = integer_product(X, right).T.astype(np.float32, order="C")
        projections = sums[:m]
        if block.digits > 1:
            projections += sums[m:] / BASE
        projections *= steps
        projections += offset
        yield part, X, projections


def sum_bytes(coefficients: Array, X: Array) -> tuple[Array, Array]:
    """`coefficients @ (X - 128)` with the coefficients rounded, and the sum of each row of the rounded ones.

    They are rounded up or down in proportion to their nearness, so that the many small ones keep their sum.
    """
    steps = _steps(coefficients)
    levels = coefficients / steps
    levels += _dither()[: len(X)]
    left = levels.astype(np.uint8)
    product = integer_product(left, flipped(X), LIMIT + 1).astype(np.float32)
    product *= steps
    return product, steps[:, 0] * (left.sum(axis=1, dtype=np.int32) - (LIMIT + 1) * len(X))


def _steps(rows: Array) -> Array:
    """For each row, the step at which its largest value is LIMIT."""
    largest = np.maximum(rows.max(axis=1, keepdims=True), -rows.min(axis=1, keepdims=True))
    return np.maximum(largest / LIMIT, np.finfo(np.float32).tiny)


@cache
def _dither() -> Array:
    """LIMIT + 1, plus fractions that are evenly spread. They keep clear of 0 and 1, which rounding could pass."""
    fractions = np.arange(1, MAX_TERMS + 1) * (np.sqrt(5) - 1) / 2 % 1
    return (LIMIT + 1 + np.clip(fractions, 1e-3, 1 - 1e-3)).astype(np.float32)
