"""What the mathematics and the data layer may ask of the place where they run."""

import math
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


def gather_rows(block: Block, gather: Callable[[Block], Any]) -> list[Any]:
    """A kernel whose results are joined with `operator.iconcat`."""
    return [gather(block)]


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


class Dealer(Engine, Protocol):
    """An engine that can also work on the rows of several blocks together."""

    def deal(
        self, gather: Callable[[Block], Any], work: Callable[..., T], *args: Any, rows: Rows, shares: int
    ) -> list[T]:
        """`work(parts, share, *args)` for each share, in one round.

        Share s has every `shares`-th block from the s-th on, and `parts` has what `gather` gives for the selected rows
        of each, in their order. So the results do not depend on which workers hold the blocks.
        """


def _unchanged() -> None:
    """Data in memory needs no check."""


@dataclass(frozen=True)
class Loader:
    """How to build a block of each of `items`, any number of times: `load(item, earlier)`.

    `earlier` is what was kept of the same block, or None. A slice of `items` holds only what its blocks need.
    A block takes `nbytes` on average, of which `fixed` do not depend on its rows, and can use `cache` more for views
    and memos. Building one takes `peak`. `verify` raises if the data has changed since it was opened.
    """

    load: Callable[[Any, Block | None], Block]
    items: Sequence[Any]
    nbytes: float = 0
    fixed: float = 0
    cache: float = math.inf
    peak: float = 0
    on_gpu: bool = False
    verify: Callable[[], None] = _unchanged


@dataclass(frozen=True)
class Worker:
    """`memory` is the limit, or 0 for none. `taken` of it is in other use."""

    threads: int
    memory: int
    taken: int = 0


class Backend(Protocol):
    """A place to compute: this process, or a dask cluster."""

    def stage(self, array: Any) -> list[Any]:
        """A handle for `blocks.fetch` to each chunk of a dask array."""

    def share(self, value: Any) -> Any:
        """An input for `map` that stands for a value, which is sent once however many calls take it."""

    def map(self, function: Callable[..., T], inputs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """`function(*each)` for each input, in order, with a bounded number in flight."""

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        """Refuse the present workers, and leave out later ones, on which `check(*args)` complains or raises."""

    def workers(self) -> Mapping[str, Worker]:
        """The threads and the memory of each worker that can be used now."""

    def hold(self, loaders: Sequence[Loader], workspace: int = 0) -> AbstractContextManager[Dealer]:
        """An engine on these blocks. A running kernel may use `workspace` bytes beside its block."""
