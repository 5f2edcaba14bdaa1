"""What every engine does around a round: it counts, and makes sure that all rows came from one version of the data."""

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
TIME_SHARE = 0.02  # At most this share of the time goes into checking that streamed data is unchanged.


@contextmanager
def blaming_a_change(verify: Callable[[], None]) -> Iterator[None]:
    """Data that has changed can make a job fail in any way, so after an error `verify` may raise the true cause."""
    try:
        yield
    except ClusterError:
        raise
    except StorageError as failure:
        try:
            verify()
        except StorageError:
            raise failure from None
        except DpolyError as change:  # Files that have gone may come back, so this still earns a checkpoint.
            raise StorageError(*change.args) from failure
        raise
    except Exception:
        verify()
        raise


class Rounds(ABC):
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
        with blaming_a_change(self._verify):
            result, count, reads = reduce(this.merge, self._run(this, deal))
        self.rounds += 1
        self.rows_visited += count
        self.blocks_read += reads
        if monotonic() >= self._due:
            self.verify_reads()
        return result

    def verify_reads(self) -> None:
        """Once the blocks are all in memory, the data may change."""
        if self.blocks_read > self._verified_reads:
            self._verify()

    def _verify(self) -> None:
        start = monotonic()
        for loader in self._loaders:
            loader.verify()
        self._verified_reads, self._due = self.blocks_read, start + (monotonic() - start) / TIME_SHARE
