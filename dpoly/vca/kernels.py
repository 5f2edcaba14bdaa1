"""The functions that VCA runs on each block of rows.

Each returns *factors*: triangular matrices R for which RᵀR is the weighted Gram matrix of some columns. The
factors of different blocks are merged by QR. Summing the Gram matrices instead would lose singular values
below 1e-8, which are needed to tell a vanishing polynomial from a merely small one.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dpoly.blocks.block import Block
from dpoly.linalg.krylov import Floats
from dpoly.models.vanishing import TILE_CELLS, Basis, Vanishing
from dpoly.vca.settings import LARGEST_TILE


def stack(*factors: Floats) -> Any:
    """Stack the matrices vertically, and return the triangular factor R of their QR decomposition."""
    rows: Any = np.vstack(factors)
    return np.linalg.qr(rows, mode="r") if len(rows) else rows


def merge(left: Any, right: Any) -> Any:
    """Merge the triangular factors of two sets of rows into one. Nested tuples of factors are merged entry by entry."""
    return tuple(map(merge, left, right)) if isinstance(left, tuple) else stack(left, right)


def features(block: Block) -> Iterator[tuple[slice, Floats]]:
    """Yield (row slice, dense features) for a few rows at a time, with any centring or scaling of the block undone."""
    for part, X in block.tiles(dense=True):
        yield part, block.features(X)


def affine_factor(block: Block) -> Floats:
    """Return the triangular factor of the block's weighted features, with a column of ones before them."""
    factor = np.zeros((0, block.X.shape[1] + 1))
    for part, X in features(block):
        factor = stack(factor, np.column_stack([np.ones(len(X)), X]) * np.sqrt(block.weight[part, None]))
    return factor


def degree_factors(
    block: Block, frame: Vanishing, growing: Mapping[int, Basis]
) -> tuple[tuple[Floats, Floats], ...]:
    """Return the triangular factors of the next degree's terms and of their gradients, for each basis in `growing`.

    `growing` maps a class's index to its polynomials so far. Each basis is evaluated only on the rows of its
    class.
    """
    z = np.hstack([np.zeros((len(frame.projection), 0)), *(frame.coordinates(X) for _, X in features(block))])
    classes = np.zeros(len(block), int)
    if len(block.y):
        classes = (block.y[0] > 0).astype(int) if len(block.y) == 1 else block.y.argmax(axis=0)
    return tuple(
        _factors(basis, z[:, classes == k], block.weight[classes == k]) for k, basis in growing.items()
    )


def _factors(basis: Basis, z: Floats, weight: Floats) -> tuple[Floats, Floats]:
    """Return the triangular factors of the next degree's terms and of their gradients, on the points `z`.

    `z` has the shape (coordinates, rows). Polynomials of degree 2 and above depend only on the non-vanishing
    directions of degree 1, so derivatives are taken only along those directions.
    """
    width = len(z)
    directions = (
        np.linalg.qr(basis.degrees[0].nonvanishing[:, 1:].T)[0] if basis.degrees else np.zeros((width, 0))
    )
    size = 1 + (sum(basis.counts) + basis.next_candidates() if basis.degrees else width)
    values = gradients = np.zeros((0, size))
    step = max(
        TILE_CELLS // (size * (1 + directions.shape[1])),
        min(size, LARGEST_TILE // (size * (1 + directions.shape[1])) + 1),
    )
    for start in range(0, len(weight), step):
        tile = z[:, start : start + step]
        jets = np.empty((width, 1 + directions.shape[1], tile.shape[1]))
        jets[:, 0], jets[:, 1:] = tile, directions[:, :, None]
        one = np.zeros(jets.shape[1:])
        one[0] = 1
        *_, terms = basis.terms(one, jets, _product_rule)
        terms *= np.sqrt(weight[start : start + step])
        values, gradients = stack(values, terms[:, 0].T), stack(gradients, terms[:, 1:].reshape(size, -1).T)
    return values, gradients


def _product_rule(left: Floats, right: Floats) -> Floats:
    """Multiply polynomials together with their derivatives, by the product rule.

    Both arrays have the shape (polynomials, 1 + directions, rows), with the value first along axis 1.
    """
    product = left * right[:, :1]
    product[:, 1:] += left[:, :1] * right[:, 1:]
    return product
