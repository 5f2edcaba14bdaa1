"""An engine that keeps a sample of the rows in this process, or all rows of a small table.

Many of a fit's reductions need only a few thousand rows. Spread over every block of a cluster,
those cost far more in messages than in arithmetic.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from dpoly.blocks.block import FOLDS, TRAINING, Block, Rows
from dpoly.blocks.compact import Indices
from dpoly.blocks.copies import Layout, copied, finished, stacked
from dpoly.engine.local import SERIAL_BYTES, in_process
from dpoly.engine.protocol import Dealer, Engine, add

T = TypeVar("T")
# The copy has this many blocks, or this many for each of so many bytes. They do not follow the threads, so that their
# number changes no result.
PARTS, PARTS_BYTES = 2, 16e6


@dataclass(frozen=True)
class Sampled:
    """`sample` has the rows of `engine` whose key is below `fraction`. Passes over it are not rounds."""

    engine: Dealer
    sample: Dealer
    fraction: float

    @property
    def rounds(self) -> int:
        return self.engine.rounds

    @property
    def passes(self) -> int:
        return self.engine.passes + self.sample.passes

    @property
    def rows_visited(self) -> int:
        return self.engine.rows_visited + self.sample.rows_visited

    def reduce(
        self, kernel: Callable[..., T], *args: Any, rows: Rows = TRAINING, combine: Callable[[T, T], T] = add
    ) -> T:
        return self._holder(rows).reduce(kernel, *args, rows=rows, combine=combine)

    def deal(self, work: Callable[..., T], *args: Any, rows: Rows, shares: int, layout: Layout) -> list[T]:
        return self._holder(rows).deal(work, *args, rows=rows, shares=shares, layout=layout)

    def fetch(self, rows: Rows, layout: Layout) -> Block:
        return self._holder(rows).fetch(rows, layout)

    def _holder(self, rows: Rows) -> Dealer:
        return self.sample if rows.fraction <= self.fraction else self.engine


@contextmanager
def with_sample(engine: Dealer, fraction: float, layout: Layout) -> Iterator[Dealer]:
    """Fetch the sample in one round."""
    with in_process(_fetch(engine, fraction, layout), share=fraction) as sample:
        yield Sampled(engine, sample, fraction)


@contextmanager
def of_columns(engine: Dealer, selections: Sequence[Rows], columns: Indices) -> Iterator[Dealer]:
    """An engine in this process on a sample of sparse rows, whose features are only these columns."""
    blocks = [engine.fetch(rows, Layout()) for rows in selections]
    copy = stacked(
        [replace(copied(each, Layout()), X=each.all_features()[:, columns], common=None) for each in blocks]
    )
    parts = [
        finished(copy.take(index).detached(), Layout())
        for index in np.array_split(np.arange(len(copy)), PARTS)
    ]
    with in_process(parts, share=selections[0].fraction) as sample:
        yield sample


def _fetch(engine: Engine, fraction: float, layout: Layout) -> list[Block]:
    everything = Rows(tuple(range(FOLDS + 1)), fraction)
    copies = engine.reduce(copy_rows, layout, rows=everything, combine=operator.iconcat)
    # The order in which the copies arrive depends on the workers.
    copies = sorted(copies, key=lambda copy: (copy.key.tobytes(), copy.fold.tobytes()))
    size = sum(copy.__sizeof__() for copy in copies)
    parts = min(PARTS * max(int(size / PARTS_BYTES), 1) if size >= SERIAL_BYTES else 1, len(copies))
    return [finished(stacked(copies[part::parts]), layout) for part in range(parts)]


def copy_rows(block: Block, layout: Layout) -> list[Block]:
    return [copied(block, layout)] if len(block) else []
