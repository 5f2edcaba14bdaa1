"""The two products on a block of bytes, with the weights and the coefficients rounded to seven bits.

Only what varies within the block meets the rounded numbers. The block's middle, which may be far from the mean of
all rows, meets the exact ones.
"""

import math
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


def finer_vectors(steps: Array, digits: float) -> Array:
    """The indices of the vectors that get a second digit, given the step that each is first rounded to."""
    return np.argsort(-steps, kind="stable")[: math.ceil((digits - 1) * len(steps))]


def project_bytes(
    block: Block, weights: Array, mean: Array, vectors: int
) -> Iterator[tuple[slice, Array, Array]]:
    """As `project`."""
    scale, middle = _grid(block, mean)
    weights = np.ascontiguousarray(weights, np.float32)
    levels = weights * scale
    levels /= (steps := _steps(levels))
    fine = finer_vectors(steps[:, 0], block.digits)
    first = np.rint(levels)
    second = np.rint((levels[fine] - first[fine]) * BASE)
    at_middle = first @ block.middle
    at_middle[fine] += second @ block.middle / BASE
    offset = (weights @ middle - steps[:, 0] * at_middle)[:, None]
    right = np.ascontiguousarray(np.concatenate([first, second], dtype=np.int8, casting="unsafe").T)
    for part, X in block.tiles(vectors):
        sums = integer_product(X, right).T.astype(np.float32, order="C")
        projections = sums[: len(first)]
        projections[fine] += sums[len(first) :] / BASE
        projections *= steps
        projections += offset
        yield part, X, projections


class ByteSum:
    """Accumulates Σ dᵢ (xᵢ - middle) over the tiles of a block, in bytes and with rounded coefficients.

    They are rounded up or down in proportion to their nearness, so that the many small ones keep their sum.
    """

    def __init__(self, block: Block, m: int) -> None:
        self._block, self._rounded = block, np.zeros(m, np.float32)
        self._sum = np.zeros((m, block.X.shape[1]), np.float32)

    def add(self, coefficients: Array, X: Array) -> None:
        steps = _steps(coefficients)
        levels = coefficients / steps
        levels += _dither()[: len(X)]
        left = levels.astype(np.uint8)
        product = integer_product(left, flipped(X), LIMIT + 1).astype(np.float32)
        product *= steps
        self._sum += product
        self._rounded += steps[:, 0] * (left.sum(axis=1, dtype=np.int32) - (LIMIT + 1) * len(X))

    def total(self, coefficients: Array, mean: Array) -> Array:
        """Σ dᵢ (xᵢ - mean) in float64, given the exact Σ dᵢ."""
        block = self._block
        (scale, middle), amounts = _grid(block, mean), np.column_stack([self._rounded, coefficients])
        self._sum *= scale
        self._sum += amounts.astype(np.float32) @ np.stack([(128 - np.asarray(block.middle)) * scale, middle])
        return self._sum.astype(np.float64)


def _grid(block: Block, mean: Array) -> tuple[Array, Array]:
    """In float32, the step between bytes, and the block's middle less the mean."""
    center, scale = np.asarray(block.center), np.asarray(block.scale)
    return scale.astype(np.float32), (center - mean + scale * block.middle).astype(np.float32)


def _steps(rows: Array) -> Array:
    """For each row, the step at which its largest value is LIMIT."""
    return np.maximum(np.abs(rows).max(axis=1, keepdims=True) / LIMIT, np.finfo(np.float32).tiny)


@cache
def _dither() -> Array:
    """LIMIT + 1, plus fractions that are evenly spread. They keep clear of 0 and 1, which rounding could pass."""
    fractions = np.arange(1, MAX_TERMS + 1) * (np.sqrt(5) - 1) / 2 % 1
    return (LIMIT + 1 + np.clip(fractions, 1e-3, 1 - 1e-3)).astype(np.float32)
