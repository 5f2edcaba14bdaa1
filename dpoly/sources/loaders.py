"""Creates a data set's `Loader`: the recipe for building its blocks, with estimates of their memory use."""

from dataclasses import replace
from functools import partial

from dpoly.blocks.block import COPIED_CELLS, NARROW
from dpoly.engine.protocol import Backend, Loader
from dpoly.sources.blocks import Coding, build_block
from dpoly.sources.pieces import Pieces
from dpoly.sources.source import Source

# The row subsets that a block caches add up to about this many times its rows. A fit with one candidate
# penalty uses the training rows, the validation rows, and a third of the training rows.
VIEWED_SHARE = 1.5
# All blocks together may cache this many further bytes, which is enough for every fold of a small table.
SMALL_CACHE = 32_000_000
# The library that multiplies 8-bit matrices takes this many bytes, including its buffers.
RUNTIME_BYTES = 40_000_000


def loader_of(
    backend: Backend, source: Source, coding: Coding, memo: int, cells: float, pieces: Pieces | None = None
) -> Loader:
    """Return the `Loader` that builds the blocks of `source`.

    `memo` is the number of intermediate values that training caches for each row, and `cells` is the number
    of feature values stored for each row. `pieces`, an earlier division of the source, is reused if its
    ranges of rows have the size of a block.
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
    # Besides its features, a row takes bytes for its targets, its weight, its sampling key (4) and its fold
    # (1).
    others = itemsize * (coding.n_outputs + 1) + 5
    view = others + (features if copied else 8)
    # Some memory does not depend on the rows. Each stored column has a minimum and a maximum, and may have a
    # centre, a scale, an index and statistics of its quantisation error.
    columns = min(width, cells * most_rows) if coding.compact else width
    fixed = 2000 + columns * (60 if coding.rounded else 20 if sparse else 32)
    read = source.X.cells * (source.X.dtype.itemsize + 4 * source.sparse)
    # These are the bytes per row while a block is built. Positions, hashes and targets take eight bytes each,
    # and expanded features exist more than once, because they are computed in parts and then concatenated.
    building = (
        read + features * (3 if sparse or not source.schema.is_plain else 1) + 8 * (12 + 4 * coding.n_outputs)
    )
    return Loader(
        partial(build_block, replace(coding, encoding=coding.encoding.outline())),
        pieces,
        nbytes=rows * (features + others) + fixed,
        fixed=fixed,
        cache=rows * (VIEWED_SHARE * view + memo * itemsize) + SMALL_CACHE / len(pieces),
        # Cached row subsets count twice, because a block creates new ones before it drops the old ones.
        peak=most_rows * (building + 2 * view)
        + 2 * source.X.chunk_rows * read
        + RUNTIME_BYTES * coding.rounded,
        on_gpu=coding.device == "cuda",
        verify=source.verify,
    )
