"""A data set as pieces of rows, and passes over them whose number of tasks does not grow with the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar

from dpoly.engine.protocol import Backend, add
from dpoly.engine.share import count_progress

T = TypeVar("T")
MOST_TASKS = 1024  # This does not follow the workers, so that their number changes no sum.


@dataclass(frozen=True)
class Piece:
    """Some rows, as handles for `blocks.fetch`."""

    start: int
    rows: int
    X: Any = None
    y: Any = None
    weight: Any = None
    group: Any = None


@dataclass(frozen=True)
class Pieces(Sequence[Piece]):
    """Pieces of `size` rows, out of `rows` in all. `handles` has those of each array that there is."""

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
        """With only these arrays, so that no other is sent to a worker."""
        return replace(self, handles={name: each for name, each in self.handles.items() if name in names})

    def reduce(
        self, backend: Backend, function: Callable[[Piece], T], combine: Callable[[T, T], T] = add
    ) -> T:
        """Combine `function(piece)` over the pieces, in order."""
        step = -(-len(self) // MOST_TASKS)
        runs = ((self[i : i + step],) for i in range(0, len(self), step))
        return reduce(combine, backend.map(_Reduction(function, combine), runs))

    def check(self, backend: Backend, function: Callable[[Piece], None]) -> None:
        self.reduce(backend, function, lambda *_: None)


@dataclass(frozen=True)
class _Reduction:
    func: Callable[[Piece], Any]  # The task takes its name from this attribute, as from that of a partial.
    combine: Callable[[Any, Any], Any]

    def __call__(self, pieces: Pieces) -> Any:
        return reduce(self.combine, map(self._one, pieces))

    def _one(self, piece: Piece) -> Any:
        result = self.func(piece)
        count_progress()
        return result
