"""The `Array` interface for rows in memory or in storage, and its in-memory and derived implementations.

An array is cut into handles. A handle stands for a range of rows and can be sent to a worker. It is either
the rows themselves or a function that reads them, and `rows.fetch` returns the rows in both cases.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import scipy.sparse

from dpoly.engine.protocol import Backend
from dpoly.sources.rows import fetch


class Array(Protocol):
    """An array whose rows can be read in ranges.

    `cells` is the average number of values stored for each row, which is below the width if the array is
    sparse. `chunk_rows` is the number of rows in a storage chunk, which must be read together.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def cells(self) -> float: ...
    @property
    def chunk_rows(self) -> int: ...

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        """Return a handle for each range of `size` rows. Raises an error if a worker could not read them."""

    def verify(self) -> None:
        """Raises if the array has changed since it was opened."""


class InMemory:
    """An `Array` over a NumPy array or a SciPy sparse matrix."""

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
        """Do nothing, since changes to an array in memory cannot be detected."""


@dataclass(frozen=True)
class Spans(Sequence[Any]):
    """A lazy sequence of `handle(start, stop)` for the ranges of `size` rows that begin at `starts`."""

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
    """An `Array` whose rows are computed from those of other arrays as they are read.

    The result for a range of rows is `function(start, *rows)`, where `start` is the first row's number and
    `rows` holds that range of each of `arrays`. The shape is the first array's unless `width` is given. The
    dtype is the first array's, promoted to at least float32, unless `dtype` is given.
    """

    def __init__(
        self,
        arrays: Sequence[Any],
        function: Callable[..., Any],
        width: int = 0,
        sparse: bool = False,
        dtype: Any = None,
    ) -> None:
        self._arrays, self._function, first = arrays, function, arrays[0]
        self.shape, self.chunk_rows = (first.shape[0], width) if width else first.shape, first.chunk_rows
        self.dtype = np.promote_types(first.dtype, np.float32) if dtype is None else dtype
        self.cells = first.cells if not width else min(first.cells, width - 0.5) if sparse else float(width)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        handles = [array.cut(size, backend) for array in self._arrays]
        return _MappedHandles(self._function, handles, range(0, self.shape[0], size))

    def handles(self, backend: Backend) -> Callable[[int, int], Any]:
        return partial(_mapped_handle, self._function, [array.handles(backend) for array in self._arrays])

    def verify(self) -> None:
        for array in self._arrays:
            array.verify()


@dataclass(frozen=True)
class _MappedHandles(Sequence[Any]):
    function: Callable[..., Any]
    handles: Sequence[Sequence[Any]]
    starts: range

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        handles, starts = [each[index] for each in self.handles], self.starts[index]
        if isinstance(index, slice):
            return replace(self, handles=handles, starts=starts)
        return partial(_mapped_rows, self.function, handles, starts)


def _mapped_handle(function: Callable[..., Any], handles: Sequence[Any], start: int, stop: int) -> Any:
    return partial(_mapped_rows, function, [handle(start, stop) for handle in handles], start)


def _mapped_rows(function: Callable[..., Any], handles: Sequence[Any], start: int) -> Any:
    return function(start, *map(fetch, handles))
