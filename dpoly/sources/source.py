"""A data set, wherever its arrays live, and its division into pieces of rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dpoly.engine.protocol import Backend
from dpoly.engine.rounds import blaming_a_change
from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.sources.arrays import Array
from dpoly.sources.pieces import Pieces

BLOCK_CELLS = 2**23  # 32 MB of float32
GPU_BLOCK_CELLS = 2**26  # Each block costs dozens of kernel launches a pass.
SMALLEST_BLOCK_CELLS = 2**16
BLOCKS = 12  # Data that is large enough is cut into at least this many blocks.


@dataclass(frozen=True)
class Source:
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
        """A power of 2 set by the data's shape alone, so that chunks and workers change no result.

        Only large data in large chunks is cut along those, to spare reading each several times. Where the
        rows will be expanded, `features` has the cells that each then stores, and its width.
        """
        cells, width = features or (self.X.cells, self.X.shape[1])
        cells = max(cells, 1)
        if self.for_gpu:
            return max(int(GPU_BLOCK_CELLS / (cells + 4)), 1)
        # Each block costs a pass over the weights, so a block of wide sparse rows must hold many.
        fewest = max(SMALLEST_BLOCK_CELLS, 16 * width) / cells
        wanted = max(min(self.rows / BLOCKS, BLOCK_CELLS / (cells + 4)), fewest, 2048 if cells <= 4096 else 1)
        rows, chunk = 2 ** int(math.log2(max(wanted, 1))), self.X.chunk_rows
        if rows % chunk and chunk > rows / 4 and self.rows * cells > 8 * BLOCK_CELLS and not features:
            return chunk * max(rows // chunk, 1) if chunk * cells <= 8 * BLOCK_CELLS else 8 * rows
        return rows

    def pieces(self, backend: Backend, size: int | None = None) -> Pieces:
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
        """Verify at the end, and after an error, whose true cause a change would be."""
        with blaming_a_change(self.verify):
            yield
        self.verify()

    def _arrays(self) -> dict[str, Array]:
        return {
            name: array
            for name in ("X", "y", "weight", "group")
            if (array := getattr(self, name)) is not None
        }
