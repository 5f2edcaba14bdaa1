"""How to build the blocks of a data set, with the memory that they are projected to take."""

from dataclasses import replace
from functools import partial

from dpoly.blocks.block import COPIED_CELLS, NARROW
from dpoly.engine.protocol import Backend, Loader
from dpoly.sources.blocks import Coding, build_block
from dpoly.sources.pieces import Pieces
from dpoly.sources.source import Source

# A trial uses views of its training rows, of its validation rows, and of a third of the former.
VIEWED_SHARE = 1.5
# All blocks together may cache this much more, which holds every fold of a small table.
SMALL_CACHE = 32_000_000
RUNTIME_BYTES = 40_000_000  # The library of integer products and its buffers take this much.


def loader_of(
    backend: Backend, source: Source, coding: Coding, memo: int, cells: float, pieces: Pieces | None = None
) -> Loader:
    """`memo` is the values that a kernel remembers for each row, and `cells` the features that a row stores.

    The source's `pieces` are used again if they have the size of its blocks.
    """
    itemsize, width = coding.dtype.itemsize, coding.encoding.width
    size = min(source.block_rows(None if source.schema.is_plain else (cells, width)), source.rows)
    pieces = pieces if pieces and pieces.size == size else source.pieces(backend, size)
    sparse = cells < width
    rows, most_rows = source.rows / len(pieces), min(pieces.size, source.rows)
    if sparse:
        features, copied = cells * (itemsize + 4) + 4, cells * most_rows <= COPIED_CELLS
    else:
        features, copied = cells * coding.storage.itemsize, width <= NARROW
    others = itemsize * (coding.n_outputs + 1) + 5  # These are the targets, the weight, the key and the fold.
    view = others + (features if copied else 8)
    # Each stored column has a range, and may have a centre, a scale, an index and a measure of its rounding.
    columns = min(width, cells * most_rows) if coding.compact else width
    fixed = 2000 + columns * (60 if coding.rounded else 20 if sparse else 32)
    read = source.X.cells * (source.X.dtype.itemsize + 4 * source.sparse)
    # While a block is built, its positions, hashes and targets are held in eight bytes each, and curves are
    # expanded in tiles and then joined.
    building = (
        read + features * (3 if sparse or not source.schema.is_plain else 1) + 8 * (12 + 4 * coding.n_outputs)
    )
    return Loader(
        partial(build_block, replace(coding, encoding=coding.encoding.outline())),
        pieces,
        nbytes=rows * (features + others) + fixed,
        fixed=fixed,
        cache=rows * (VIEWED_SHARE * view + memo * itemsize) + SMALL_CACHE / len(pieces),
        # A block's new views exist before its old ones are dropped.
        peak=most_rows * (building + 2 * view)
        + 2 * source.X.chunk_rows * read
        + RUNTIME_BYTES * coding.rounded,
        on_gpu=coding.device == "cuda",
        verify=source.verify,
    )
