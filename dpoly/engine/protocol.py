"""What the mathematics and the data layer may ask of the place where they run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from dpoly.blocks.block import TRAINING, Block, Rows

T = TypeVar("T")


def add(left: Any, right: Any) -> Any:
    """Sum two results: numbers, arrays, or tuples of them."""
    if isinstance(left, tuple):
        return tuple(map(add, left, right))
    return left + right


class Engine(Protocol):
    """One data set, held in blocks."""

    @property
    def rounds(self) -> int:
        """Calls of `reduce` so far."""

    @property
    def passes(self) -> int:
        """The rounds, and also the reductions that ran on the driver's own copy of some rows."""

    @property
    def rows_visited(self) -> int: ...

    def reduce(
        self, kernel: Callable[..., T], *args: Any, rows: Rows = TRAINING, combine: Callable[[T, T], T] = add
    ) -> T:
        """Combine `kernel(block, *args)` over the selected rows of every block, in a fixed order.

        A kernel is a pure module-level function, and must accept a block with no rows.
        """


@dataclass(frozen=True)
class Loader:
    """How to build one block, any number of times: `load(*inputs)`.

    `nbytes` is the block's projected size, and `peak` the memory that building it takes.
    """

    load: Callable[..., Block]
    inputs: tuple[Any, ...]
    nbytes: int
    peak: int


@dataclass(frozen=True)
class Worker:
    threads: int
    memory: int  # 0 for no limit


class Backend(Protocol):
    """A place to compute: this process, or a dask cluster."""

    def stage(self, delayed: Sequence[Any]) -> list[Any]:
        """Handles to the values of dask.delayed objects, for use as inputs of `map` and loaders."""

    def share(self, value: Any) -> Any:
        """A handle like those of `stage`, to a value that is sent once however many tasks use it."""

    def map(self, function: Callable[..., T], inputs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """`function(*each)` for each input, in order, with a bounded number in flight."""

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        """Refuse any worker, present or to come, on which `check(*args)` returns a complaint."""

    def workers(self) -> Mapping[str, Worker]:
        """The threads and the memory of each worker there is now."""

    def hold(self, loaders: Sequence[Loader], workspace: int = 0) -> AbstractContextManager[Engine]:
        """An engine on these blocks. A running kernel may use `workspace` bytes beside its block."""
