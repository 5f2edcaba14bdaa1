"""What the mathematics and the data layer may ask of the place where they run."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from dpoly.blocks.block import TRAINING, Block, Rows
from dpoly.blocks.copies import Layout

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


class Dealer(Engine, Protocol):
    """An engine that can also work on the rows of several blocks together."""

    def deal(self, work: Callable[..., T], *args: Any, rows: Rows, shares: int, layout: Layout) -> list[T]:
        """`work(block, share, *args)` for each share, in one round.

        The range of the selected keys is cut into equal parts. Each share's block has the rows of one part, in the
        order of their keys and in the `layout`. So the results do not depend on which workers hold the rows.
        """

    def fetch(self, rows: Rows, layout: Layout) -> Block:
        """The selected rows in this process, in the order of their keys."""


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
    """`memory` is the limit, or 0 for none. `taken` of it is in other use. `card` names the GPU that it would use."""

    threads: int
    memory: int
    taken: int = 0
    card: str = ""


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
