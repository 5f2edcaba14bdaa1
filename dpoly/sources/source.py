"""`Source`: the arrays of one data set, wherever they are stored, and their division into ranges of rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dpoly.engine.protocol import Backend
from dpoly.engine.rounds import verifying_on_error
from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.sources.arrays import Array
from dpoly.sources.pieces import Pieces

# A block normally holds at most this many feature values, which is 32 MB of float32.
BLOCK_CELLS = 2**23
# A block on a GPU holds up to this many values. It is larger because each block costs dozens of CUDA kernel
# launches in every pass.
GPU_BLOCK_CELLS = 2**26
# Data is not cut into blocks of much fewer than this many feature values.
SMALLEST_BLOCK_CELLS = 2**16
MIN_BLOCKS = 12  # Data that is large enough is cut into at least this many blocks.


@dataclass(frozen=True)
class Source:
    """A data set: the features `X`, with optional targets `y`, row weights and group labels.

    `schema` describes the columns of `X`. `for_gpu` selects the larger blocks that suit a GPU.
    """

    schema: Schema
    X: Array
    y: Array | None = None
    weight: Array | None = None
    group: Array | None = None
    for_gpu: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if len(self.X.shape) != 2 or not self.X.shape[1]:
            raise DpolyError(f"X must be a matrix of rows x features, and has the shape {self.X.shape}.")
        for name in ("y", "weight", "group"):
            if (array := getattr(self, name)) is None:
                continue
            if not 1 <= len(array.shape) <= 2 or name != "y" and math.prod(array.shape[1:]) != 1:
                raise DpolyError(f"{name} must have one value a row, and has the shape {array.shape}.")
            if array.shape[0] != self.rows:
                raise DpolyError(
                    f"X has {self.rows} rows and {name} has {array.shape[0]}. They must be equal."
                )

    @property
    def rows(self) -> int:
        return self.X.shape[0]

    @property
    def sparse(self) -> bool:
        return self.X.cells < self.X.shape[1]

    def block_rows(self, features: tuple[float, int] | None = None) -> int:
        """Return the number of rows in each block.

        On a CPU this is normally a power of 2 that depends only on the data's shape, so that neither the
        storage's chunks nor the workers affect results. The exception is large data in large chunks, which is
        cut along the chunks so that none is read several times.

        If the rows will be expanded into more features, `features` is (the number of values stored for each
        expanded row, the number of expanded features).
        """
        cells, width = features or (self.X.cells, self.X.shape[1])
        cells = max(cells, 1)
        if self.for_gpu:
            return max(int(GPU_BLOCK_CELLS / (cells + 4)), 1)
        # Processing a block touches all model weights once, so a block of wide sparse data needs many rows to
        # make up for that cost.
        fewest = max(SMALLEST_BLOCK_CELLS, 16 * width) / cells
        wanted = max(
            min(self.rows / MIN_BLOCKS, BLOCK_CELLS / (cells + 4)), fewest, 2048 if cells <= 4096 else 1
        )
        rows, chunk = 2 ** int(math.log2(max(wanted, 1))), self.X.chunk_rows
        if rows % chunk and chunk > rows / 4 and self.rows * cells > 8 * BLOCK_CELLS and not features:
            return chunk * max(rows // chunk, 1) if chunk * cells <= 8 * BLOCK_CELLS else 8 * rows
        return rows

    def pieces(self, backend: Backend, size: int | None = None) -> Pieces:
        """Cut the data into consecutive ranges of `size` rows, which is by default the size of a block."""
        if not self.rows:
            raise DpolyError("The data has no rows.")
        size = min(size or self.block_rows(), self.rows)
        handles = {name: array.cut(size, backend) for name, array in self._arrays().items()}
        return Pieces(range(0, self.rows, size), size, self.rows, handles)

    def verify(self) -> None:
        """Raises if a store has changed since it was opened."""
        for array in self._arrays().values():
            array.verify()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check that the stored data is unchanged when the `with` body ends.

        The check also runs if the body fails, because a change of the data would be the real cause of that
        failure.
        """
        with verifying_on_error(self.verify):
            yield
        self.verify()

    def _arrays(self) -> dict[str, Array]:
        return {
            name: array
            for name in ("X", "y", "weight", "group")
            if (array := getattr(self, name)) is not None
        }
