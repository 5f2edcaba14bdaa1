"""Arrays of rows, wherever they live, cut into handles that `blocks.fetch` turns into rows."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import scipy.sparse

from dpoly.engine.protocol import Backend


class Array(Protocol):
    """`cells` is the stored values a row, and `chunk_rows` the rows that must be read together."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def cells(self) -> float: ...
    @property
    def chunk_rows(self) -> int: ...

    def cut(self, edges: Sequence[int], backend: Backend) -> list[Any]:
        """A handle for each range of rows. Refuses workers that could not read them."""


class InMemory:
    chunk_rows = 1

    def __init__(self, array: Any) -> None:
        sparse = scipy.sparse.issparse(array)
        self.array: Any = scipy.sparse.csr_array(array) if sparse else np.asarray(array)
        self.shape, self.dtype = self.array.shape, self.array.dtype
        self.cells = self.array.size / max(self.shape[0] if self.shape else 1, 1)

    def cut(self, edges: Sequence[int], backend: Backend) -> list[Any]:
        return [self.array[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]
