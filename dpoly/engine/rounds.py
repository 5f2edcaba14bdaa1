"""The bookkeeping that all engines do around a round (one pass over the data on the workers).

An engine counts rounds, rows and block reads, and checks that the stored data did not change while it was
read.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from time import monotonic
from typing import Any, TypeVar

from dpoly.blocks.block import TRAINING, Block, Rows
from dpoly.blocks.copies import Layout
from dpoly.engine.deal import Deal, dealt, rank_rows
from dpoly.engine.protocol import Loader, add
from dpoly.engine.share import Partial, Round
from dpoly.errors import ClusterError, DpolyError, StorageError

T = TypeVar("T")
# At most this fraction of the running time is spent on checking that the stored data has not changed.
TIME_SHARE = 0.02


@contextmanager
def verifying_on_error(verify: Callable[[], None]) -> Iterator[None]:
    """If the body fails, call `verify`, so that a change of the stored data is reported as the cause.

    Data that changes while it is read can make a job fail with any error. `verify` raises if the data has
    changed, and otherwise the original error propagates.
    """
    try:
        yield
    except ClusterError:
        raise
    except StorageError as failure:
        try:
            verify()
        except StorageError:
            raise failure from None
        # Missing files may reappear, so the change is raised as a StorageError, after which a fit saves a
        # checkpoint.
        except DpolyError as change:
            raise StorageError(*change.args) from failure
        raise
    except Exception:
        verify()
        raise


class Rounds(ABC):
    """The base class of engines, which implements `Dealer` on top of a subclass's `_run`."""

    def __init__(self, loaders: Sequence[Loader]) -> None:
        self.rounds = self.rows_visited = self.blocks_read = 0
        self._loaders, self._verified_reads, self._due = loaders, 0, 0.0

    @property
    def passes(self) -> int:
        return self.rounds

    @abstractmethod
    def _run(self, this: Round, deal: Deal | None) -> Sequence[Partial]: ...

    def reduce(
        self, kernel: Callable[..., T], *args: Any, rows: Rows = TRAINING, combine: Callable[[T, T], T] = add
    ) -> T:
        return self._round(Round(kernel, args, rows, combine), None)

    def deal(self, work: Callable[..., T], *args: Any, rows: Rows, shares: int, layout: Layout) -> list[T]:
        this = Round(rank_rows, (layout,), rows, operator.iconcat)
        results = dict(self._round(this, Deal(work, args, rows, shares, layout)))
        return [results[share] for share in range(shares)]

    def fetch(self, rows: Rows, layout: Layout) -> Block:
        return dealt(layout, (self.reduce(rank_rows, layout, rows=rows, combine=operator.iconcat), 0, 0))[0]

    def _round(self, this: Round, deal: Deal | None) -> Any:
        """Run one round, update the counters, and check the stored data for changes if a check is due."""
        with verifying_on_error(self._verify):
            result, count, reads = reduce(this.merge, self._run(this, deal))
        self.rounds += 1
        self.rows_visited += count
        self.blocks_read += reads
        if monotonic() >= self._due:
            self.verify_reads()
        return result

    def verify_reads(self) -> None:
        """Check that the stored data is unchanged, if any block has been read since the last check.

        A change after the last read is harmless, so a job that holds all its blocks in memory is not stopped
        by one.
        """
        if self.blocks_read > self._verified_reads:
            self._verify()

    def _verify(self) -> None:
        start = monotonic()
        for loader in self._loaders:
            loader.verify()
        self._verified_reads, self._due = self.blocks_read, start + (monotonic() - start) / TIME_SHARE
