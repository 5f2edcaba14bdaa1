"""Copies rows from several blocks into one storage format, so that they can be sent elsewhere and joined into
one block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from dpoly.blocks.block import Array, Block
from dpoly.blocks.compact import compacted
from dpoly.blocks.rounding import PAIRS, TOP, middle_of


@dataclass(frozen=True)
class Layout:
    """The storage format of copied rows: dense (x - center) / scale, as bytes if `rounded` is true.

    If `center` and `scale` are None, the rows stay sparse.
    """

    center: Array | None = None
    scale: Array | None = None
    rounded: bool = False


def copied(block: Block, layout: Layout) -> Block:
    """The block's rows in the format `layout`, ready to be sent to another process.

    The arrays with one value for each column are left out, so kernels can use the copy only after `finished`.
    """
    if block.common is not None:
        X = block.detached().X
    elif layout.center is None or layout.scale is None:
        X = scipy.sparse.csr_array(block.all_features(), dtype=block.dtype)
    elif layout.rounded and np.all(block.center == layout.center) and np.all(block.scale == layout.scale):
        X = block.detached().X
    else:
        X = np.empty((len(block), len(layout.center)), np.uint8 if layout.rounded else block.dtype)
        unit = np.where(layout.scale > 0, layout.scale, 1)
        for part, tile in block.tiles(dense=True):
            values = block.standardized(tile, layout.center, unit)
            X[part] = np.rint(values, out=values).clip(0, TOP, out=values) if layout.rounded else values
    none = np.zeros(0)
    columns = None if block.columns is None else none
    rows = block.y, block.weight, block.key, block.fold
    return Block(X, *rows, none, none, block.checksum, columns=columns, common=block.common)


def stacked(copies: Sequence[Block]) -> Block:
    """Concatenates the rows of several results of `copied`."""
    if len(copies) == 1:
        return copies[0]
    rows: dict[str, Array] = {
        name: np.concatenate([getattr(copy, name) for copy in copies], axis=-1)
        for name in ("y", "weight", "key", "fold")
    }
    stack = _stack_sparse if copies[0].sparse else np.vstack
    return replace(copies[0], X=stack([copy.X for copy in copies]), **rows)


def _stack_sparse(parts: Sequence[Array]) -> Array:
    """Like `scipy.sparse.vstack` for CSR matrices, but without converting the indices to int64 and back."""
    values, indices = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("data", "indices")
    )
    starts = np.cumsum(np.concatenate([[0], *(np.diff(part.indptr) for part in parts)])).astype(indices.dtype)
    return scipy.sparse.csr_array((values, indices, starts), (len(starts) - 1, parts[0].shape[1]))


def finished(copy: Block, layout: Layout) -> Block:
    """Turns a result of `copied` or `stacked`, or a view of one, into a block that kernels can use."""
    middle = (
        middle_of(copy.X if copy.index is None else copy.X[copy.index[:PAIRS]]) if layout.rounded else None
    )
    block = replace(copy, center=layout.center, scale=layout.scale, middle=middle)
    if block.columns is None:
        return block
    X, columns = compacted(block.X)
    return replace(block, X=X, columns=columns, all_columns=block.X.shape[1])
