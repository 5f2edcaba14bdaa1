"""From encoded features back to one value for each of a schema's inputs."""

from collections.abc import Iterator, Sequence

import numpy as np

from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array

TILE_CELLS = 2**20
Inputs = Sequence[tuple[int, int, str]]  # As `Schema.inputs` gives them.


def input_tiles(X: Array, inputs: Inputs) -> Iterator[tuple[Sequence[Floats], Array]]:
    """For a few rows at a time, each input's values, and the features.

    A category's value is its index, or the input's width for none. The value of tags is their count.
    """
    sparse = hasattr(X, "indptr")
    step = max(TILE_CELLS // (len(inputs) if sparse else X.shape[1]), 256)
    for start in range(0, max(X.shape[0], 1), step):
        tile = X[start : start + step]
        yield list(_of_sparse(tile, inputs)) if sparse else [_of_dense(tile, *each) for each in inputs], tile


def _of_dense(X: Array, start: int, width: int, kind: str) -> Floats:
    if kind == "number":
        return X[:, start]
    count, rank = np.array([np.ones(width), np.arange(width, 0, -1)]) @ X[:, start : start + width].T
    if kind == "tags":
        return count
    if not (((count == 0) | (count == 1)) & (rank == np.round(rank))).all():
        raise _not_one_hot()
    return width - rank


def _of_sparse(X: Array, inputs: Inputs) -> Floats:
    starts, widths, kinds = map(np.array, zip(*inputs, strict=True))
    cells, single = X.tocoo(copy=True), kinds == "category"
    cells.eliminate_zeros()
    owner = np.repeat(np.arange(len(inputs)), widths)[cells.col]
    places, size = owner * X.shape[0] + cells.row, len(inputs) * X.shape[0]
    values = np.bincount(places, cells.data, size).astype(np.float64).reshape(len(inputs), -1)
    chosen = single[owner]
    if (cells.data[chosen] != 1).any() or (values[single] > 1).any():
        raise _not_one_hot()
    values[single] = widths[single, None]
    values.ravel()[places[chosen]] = cells.col[chosen] - starts[owner[chosen]]
    return values


def _not_one_hot() -> DpolyError:
    return DpolyError(
        "The features of a text column must be one-hot: each 0 or 1, with at most one 1 in a row."
    )
