"""The interfaces through which solvers and data sources run computations, in process or on a cluster.

Terms:
- The driver is the process that runs the user's command. Workers hold the data and compute on it.
- A block is a group of rows in memory. Each row has a key, a pseudo-random number in [0, 1), so a range of
  keys selects a random sample of the rows.
- A kernel is a pure function of one block, such as the block's contribution to a gradient.
- A pass applies a kernel to every block and combines the results.
- A round is a pass that goes to the workers, as opposed to one over a sample that the driver holds.
"""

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
    """Runs kernels over one data set, which it holds as blocks of rows."""

    @property
    def rounds(self) -> int:
        """The number of passes over the data that have been sent to the workers so far."""

    @property
    def passes(self) -> int:
        """The number of passes so far: those on the workers, plus those on the driver's sample of the rows."""

    @property
    def rows_visited(self) -> int: ...

    def reduce(
        self, kernel: Callable[..., T], *args: Any, rows: Rows = TRAINING, combine: Callable[[T, T], T] = add
    ) -> T:
        """Combine `kernel(block, *args)` over the selected rows of every block, in a fixed order.

        A kernel is a pure module-level function, and must accept a block with no rows.
        """


class Dealer(Engine, Protocol):
    """An engine that can also regroup rows across blocks, so that one task sees rows from all blocks."""

    def deal(self, work: Callable[..., T], *args: Any, rows: Rows, shares: int, layout: Layout) -> list[T]:
        """Split the selected rows into `shares` random subsets, and call `work(block, share, *args)` on each.

        The selected range of row keys is cut into equal intervals, one for each share. `share` is the
        interval's index, and `block` holds the interval's rows, sorted by key and stored as `layout`
        specifies. The results therefore do not depend on which workers hold the rows. All of this takes one
        round. Returns one result for each share, in order.
        """

    def fetch(self, rows: Rows, layout: Layout) -> Block:
        """Copy the selected rows to this process, and return them as one block sorted by row key."""


def _unchanged() -> None:
    """Do nothing. This is the default `Loader.verify`, since data in memory needs no check for changes."""


@dataclass(frozen=True)
class Loader:
    """A recipe for building the blocks of one data set, with estimates of their memory use in bytes.

    - load: `load(item, earlier)` builds one block, and may be called any number of times. `earlier` is the
      part of the same block that is still in memory from a previous call, or None.
    - items: one item for each block. A slice of `items` holds only what its own blocks need.
    - nbytes: the average size of a block.
    - fixed: the part of `nbytes` that does not depend on the number of rows.
    - cache: the further memory that a block can use to cache row subsets and intermediate results.
    - peak: the memory needed while one block is being built.
    - verify: raises an error if the data has changed since it was opened.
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
    """The resources of one worker process.

    `memory` is the worker's memory limit in bytes, or 0 if it has none. `taken` is the number of those bytes
    that are not available to the job. `card` identifies the GPU that the worker would use.
    """

    threads: int
    memory: int
    taken: int = 0
    card: str = ""


class Backend(Protocol):
    """A place to compute: this process, or a dask cluster."""

    def stage(self, array: Any) -> list[Any]:
        """Return a handle for each chunk of a dask array. `sources.rows.fetch` turns a handle into rows."""

    def share(self, value: Any) -> Any:
        """Wrap a value for use as an argument in `map`, so that it is sent once however many calls use it."""

    def map(self, function: Callable[..., T], inputs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """Yield `function(*each)` for each of `inputs` in order, with a bounded number of calls pending."""

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        """Require every worker to pass `check(*args)`, which returns a problem's description or None.

        A worker fails if the check returns a description or raises. A failure on a current worker raises an
        error here. A worker that joins later and fails is excluded from the job.
        """

    def workers(self) -> Mapping[str, Worker]:
        """Return the resources of each currently usable worker, by the worker's name."""

    def hold(self, loaders: Sequence[Loader], workspace: int = 0) -> AbstractContextManager[Dealer]:
        """Return a context manager that gives an engine over the loaders' blocks, and frees them on exit.

        `workspace` is the number of bytes that a running kernel may use in addition to its block.
        """
