"""A data set as a sequence of pieces, each of which is a range of consecutive rows that has not been read yet.

A pass over the pieces uses a bounded number of tasks, however large the data is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar

from dpoly.engine.protocol import Backend, add
from dpoly.engine.share import count_progress

T = TypeVar("T")
# A pass over the pieces uses at most this many tasks. The limit does not depend on the number of workers, so
# that the order of summation, and hence the result, does not either.
MOST_TASKS = 1024


@dataclass(frozen=True)
class Piece:
    """The `rows` consecutive rows from row `start` on. `rows.fetch` reads each of X, y, weight and group."""

    start: int
    rows: int
    X: Any = None
    y: Any = None
    weight: Any = None
    group: Any = None


@dataclass(frozen=True)
class Pieces(Sequence[Piece]):
    """A sequence of ranges of `size` rows that begin at `starts`, in a data set of `rows` rows.

    `handles` maps the name of each array that is present, such as "X", to its handle for each range.
    """

    starts: range
    size: int
    rows: int
    handles: Mapping[str, Sequence[Any]]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        start, handles = self.starts[index], {name: each[index] for name, each in self.handles.items()}
        if isinstance(index, slice):
            return replace(self, starts=start, handles=handles)
        return Piece(start, min(self.size, self.rows - start), **handles)

    def only(self, *names: str) -> "Pieces":
        """Return the same ranges with only the named arrays, so that the other arrays are not sent to workers."""
        return replace(self, handles={name: each for name, each in self.handles.items() if name in names})

    def reduce(
        self, backend: Backend, function: Callable[[Piece], T], combine: Callable[[T, T], T] = add
    ) -> T:
        """Combine `function(piece)` over the pieces, in order."""
        step = -(-len(self) // MOST_TASKS)
        runs = ((self[i : i + step],) for i in range(0, len(self), step))
        return reduce(combine, backend.map(_Reduction(function, combine), runs))

    def check(self, backend: Backend, function: Callable[[Piece], None]) -> None:
        """Call `function` on every piece, only for the errors that it may raise."""
        self.reduce(backend, function, lambda *_: None)


@dataclass(frozen=True)
class _Reduction:
    """A task that applies `func` to each of several pieces, and combines the results."""

    # This field is named `func`, as in `functools.partial`, so that `task_name` names the dask task after it.
    func: Callable[[Piece], Any]
    combine: Callable[[Any, Any], Any]

    def __call__(self, pieces: Pieces) -> Any:
        return reduce(self.combine, map(self._one, pieces))

    def _one(self, piece: Piece) -> Any:
        result = self.func(piece)
        count_progress()
        return result
