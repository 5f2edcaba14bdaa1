"""Arrays of rows, wherever they live, cut into handles that `rows.fetch` turns into rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import scipy.sparse

from dpoly.engine.protocol import Backend
from dpoly.sources.rows import fetch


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

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        """A handle for each piece of `size` rows. Refuses workers that could not read them."""

    def verify(self) -> None:
        """Raises if the array has changed since it was opened."""


class InMemory:
    chunk_rows = 1

    def __init__(self, array: Any) -> None:
        sparse = scipy.sparse.issparse(array)
        self.array: Any = scipy.sparse.csr_array(array) if sparse else np.asarray(array)
        self.shape, self.dtype = self.array.shape, self.array.dtype
        self.cells = self.array.size / max(self.shape[0] if self.shape else 1, 1)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        return [self.array[start : start + size] for start in range(0, self.shape[0], size)]

    def handles(self, backend: Backend) -> Callable[[int, int], Any]:
        return lambda start, stop: self.array[start:stop]

    def verify(self) -> None:
        """Nothing can tell whether an array in memory has changed."""


@dataclass(frozen=True)
class Spans(Sequence[Any]):
    """`handle(start, stop)` for pieces of `size` rows. Each is made only when it is asked for."""

    handle: Callable[[int, int], Any]
    starts: range
    size: int
    rows: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, starts=self.starts[index])
        return self.handle(self.starts[index], min(self.starts[index] + self.size, self.rows))


def spans(handle: Callable[[int, int], Any], rows: int, size: int) -> Spans:
    return Spans(handle, range(0, rows, size), size, rows)


class Mapped:
    """The rows of `width` values that `function(rows, start)` makes of the same rows of another array."""

    def __init__(
        self, array: Any, function: Callable[[Any, int], Any], width: int, sparse: bool = False
    ) -> None:
        self._array, self._function, self.chunk_rows = array, function, array.chunk_rows
        self.shape = (array.shape[0], width)[: len(array.shape)]
        self.dtype = np.promote_types(array.dtype, np.float32)
        self.cells = min(array.cells, width - 0.5) if sparse else float(width)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        return _MappedHandles(self._function, self._array.cut(size, backend), range(0, self.shape[0], size))

    def handles(self, backend: Backend) -> Callable[[int, int], Any]:
        return partial(_mapped_handle, self._function, self._array.handles(backend))

    def verify(self) -> None:
        self._array.verify()


@dataclass(frozen=True)
class _MappedHandles(Sequence[Any]):
    function: Callable[[Any, int], Any]
    handles: Sequence[Any]
    starts: range

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, handles=self.handles[index], starts=self.starts[index])
        return partial(_mapped_rows, self.function, self.handles[index], self.starts[index])


def _mapped_handle(function: Callable[[Any, int], Any], handle: Any, start: int, stop: int) -> Any:
    return partial(_mapped_rows, function, handle(start, stop), start)


def _mapped_rows(function: Callable[[Any, int], Any], handle: Any, start: int) -> Any:
    return function(fetch(handle), start)
