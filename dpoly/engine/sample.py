"""An engine that keeps a copy of a sample of the rows, or of all rows of a small table, on the driver.

Many passes of a fit need only a few thousand rows. When those rows are spread over every block of a cluster,
such a pass costs far more in communication than in arithmetic.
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
# The driver's copy is split into PARTS blocks for every PARTS_BYTES bytes, and into at least PARTS unless it
# is tiny. The split does not depend on the number of threads, so that the number of threads cannot change a
# result.
PARTS, PARTS_BYTES = 2, 16e6


@dataclass(frozen=True)
class Sampled:
    """An engine that runs a pass on the local `sample` when that has all the rows needed, and else on `engine`.

    `sample` holds the rows of `engine` whose key is below `fraction`. Passes over the sample count in
    `passes`, but not in `rounds`.
    """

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
        return self._engine_for(rows).reduce(kernel, *args, rows=rows, combine=combine)

    def deal(self, work: Callable[..., T], *args: Any, rows: Rows, shares: int, layout: Layout) -> list[T]:
        return self._engine_for(rows).deal(work, *args, rows=rows, shares=shares, layout=layout)

    def fetch(self, rows: Rows, layout: Layout) -> Block:
        return self._engine_for(rows).fetch(rows, layout)

    def _engine_for(self, rows: Rows) -> Dealer:
        return self.sample if rows.fraction <= self.fraction else self.engine


@contextmanager
def with_sample(engine: Dealer, fraction: float, layout: Layout) -> Iterator[Dealer]:
    """Copy the rows with keys below `fraction` to the driver in one round, and yield a `Sampled` engine."""
    with in_process(_fetch(engine, fraction, layout), share=fraction) as sample:
        yield Sampled(engine, sample, fraction)


@contextmanager
def of_columns(engine: Dealer, selections: Sequence[Rows], columns: Indices) -> Iterator[Dealer]:
    """Yield an in-process engine over a copy of the selected sparse rows, with only `columns` as features."""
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
    """Copy the rows of all folds with keys below `fraction` to this process, as a few blocks."""
    everything = Rows(tuple(range(FOLDS + 1)), fraction)
    copies = engine.reduce(copy_rows, layout, rows=everything, combine=operator.iconcat)
    # The copies arrive in an order that depends on the workers, so they are sorted to make results
    # reproducible.
    copies = sorted(copies, key=lambda copy: (copy.key.tobytes(), copy.fold.tobytes()))
    size = sum(copy.__sizeof__() for copy in copies)
    parts = min(PARTS * max(int(size / PARTS_BYTES), 1) if size >= SERIAL_BYTES else 1, len(copies))
    return [finished(stacked(copies[part::parts]), layout) for part in range(parts)]


def copy_rows(block: Block, layout: Layout) -> list[Block]:
    return [copied(block, layout)] if len(block) else []
