"""The two matrix products (see `products.py`) in integer arithmetic, for a block whose features are bytes.

The weights and the rows' coefficients are rounded to seven bits. To limit the error, the rounded numbers only
multiply each row's difference from the block's approximate mean, `Block.middle`. That mean, which may be far
from the mean of all the data, is multiplied by the exact numbers.
"""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.blocks.integers import LIMIT, MAX_TERMS, integer_product
from dpoly.blocks.rounding import flipped

# A weight may be rounded to two integer digits. One unit of the first digit is worth this many units of the
# second.
BASE = 2 * LIMIT
# Integer products are used only for at least this many weight vectors. For fewer, packing the integers takes
# longer than converting the tile to floats.
FEWEST_VECTORS = 8


def takes_integers(block: Block, vectors: int) -> bool:
    """Whether the block's products with `vectors` vectors run in integers. Otherwise each tile is converted
    to floats.
    """
    possible = block.middle is not None and block.xp is np and block.X.shape[1] <= MAX_TERMS
    return possible and block.digits > 0 and vectors >= FEWEST_VECTORS


def finer_vectors(steps: Array, digits: float) -> Array:
    """The indices of the weight vectors that are rounded to two digits instead of one.

    They are the fraction `digits - 1` of the vectors with the coarsest rounding `steps`.
    """
    return np.argsort(-steps, kind="stable")[: math.ceil((digits - 1) * len(steps))]


def project_bytes(
    block: Block, weights: Array, mean: Array, vectors: int
) -> Iterator[tuple[slice, Array, Array]]:
    """`products.project` for a block of bytes, computed in integers with rounded weights."""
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
    """Accumulates Σ dᵢ xᵢ over the tiles of a block of bytes, in integers, for m coefficients dᵢ in each row.

    The coefficients are rounded with dithering: each goes up or down in proportion to its nearness to the two
    neighbouring integers. The many small coefficients then keep their sum, instead of all becoming 0.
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
        """Σ dᵢ (xᵢ - mean) in float64. `coefficients` is the exact, unrounded Σ dᵢ."""
        block = self._block
        (scale, middle), amounts = _grid(block, mean), np.column_stack([self._rounded, coefficients])
        self._sum *= scale
        self._sum += amounts.astype(np.float32) @ np.stack([(128 - np.asarray(block.middle)) * scale, middle])
        return self._sum.astype(np.float64)


def _grid(block: Block, mean: Array) -> tuple[Array, Array]:
    """For each column, in float32: the value of one byte step, and the block's middle in true units minus `mean`."""
    center, scale = np.asarray(block.center), np.asarray(block.scale)
    return scale.astype(np.float32), (center - mean + scale * block.middle).astype(np.float32)


def _steps(rows: Array) -> Array:
    """For each row, the rounding step that maps the row's largest absolute value to the integer LIMIT."""
    return np.maximum(np.abs(rows).max(axis=1, keepdims=True) / LIMIT, np.finfo(np.float32).tiny)


@cache
def _dither() -> Array:
    """The offsets that are added to coefficients before they are truncated to unsigned bytes.

    Each is LIMIT + 1, which makes the coefficient positive, plus a fraction from a low-discrepancy sequence.
    The fractions stay away from 0 and 1, so that a floating-point error cannot push a result out of range.
    """
    fractions = np.arange(1, MAX_TERMS + 1) * (np.sqrt(5) - 1) / 2 % 1
    return (LIMIT + 1 + np.clip(fractions, 1e-3, 1 - 1e-3)).astype(np.float32)
