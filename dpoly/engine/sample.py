"""An engine that keeps a sample of the rows in this process, or all rows of a small table.

Many of a fit's reductions need only a few thousand rows. Spread over every block of a cluster,
those cost far more in messages than in arithmetic.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from dpoly.blocks.block import FOLDS, TRAINING, Array, Block, Rows
from dpoly.blocks.compact import compacted
from dpoly.blocks.rounding import TOP, middle_of
from dpoly.engine.local import SERIAL_BYTES, in_process
from dpoly.engine.protocol import Dealer, Engine, add

T = TypeVar("T")
PARTS = 2  # The copy has this many blocks whatever the threads, so that their number changes no result.


@dataclass(frozen=True)
class Sampled:
    """`sample` has the rows of `engine` whose key is below `fraction`. Passes over it are not rounds."""

    engine: Dealer
    sample: Engine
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
        engine = self.sample if rows.fraction <= self.fraction else self.engine
        return engine.reduce(kernel, *args, rows=rows, combine=combine)

    def deal(
        self, gather: Callable[[Block], Any], work: Callable[..., T], *args: Any, rows: Rows, shares: int
    ) -> list[T]:
        return self.engine.deal(gather, work, *args, rows=rows, shares=shares)


@dataclass(frozen=True)
class Layout:
    """The copy has (x - center) / scale, perhaps `rounded` to bytes. Where those are None, it stays sparse."""

    center: Array | None = None
    scale: Array | None = None
    rounded: bool = False


@contextmanager
def with_sample(engine: Dealer, fraction: float, layout: Layout) -> Iterator[Dealer]:
    """Fetch the sample in one round."""
    with in_process(_fetch(engine, fraction, layout), share=fraction) as sample:
        yield Sampled(engine, sample, fraction)


def _fetch(engine: Engine, fraction: float, layout: Layout) -> list[Block]:
    everything = Rows(tuple(range(FOLDS + 1)), fraction)
    copies = engine.reduce(copy_rows, layout, rows=everything, combine=operator.iconcat)
    # The order in which the copies arrive depends on the workers.
    copies = sorted(copies, key=lambda copy: (copy.key.tobytes(), copy.fold.tobytes()))
    parts = min(PARTS if sum(copy.__sizeof__() for copy in copies) >= SERIAL_BYTES else 1, len(copies))
    return [_joined(copies[part::parts], layout) for part in range(parts)]


def copy_rows(block: Block, layout: Layout) -> list[Block]:
    """The block's rows if it has any, without the arrays that have a value for each column."""
    if not len(block):
        return []
    if layout.center is None or layout.scale is None:
        X = scipy.sparse.csr_array(block.all_features(), dtype=block.dtype)
    else:
        X = np.empty((len(block), len(layout.center)), np.uint8 if layout.rounded else block.dtype)
        unit = np.where(layout.scale > 0, layout.scale, 1)
        for part, tile in block.tiles(dense=True):
            values = block.standardized(tile, layout.center, unit)
            X[part] = np.rint(values, out=values).clip(0, TOP, out=values) if layout.rounded else values
    none = np.zeros(0)
    columns = None if block.columns is None else none
    return [
        Block(X, block.y, block.weight, block.key, block.fold, none, none, block.checksum, columns=columns)
    ]


def _joined(blocks: list[Block], layout: Layout) -> Block:
    stack = scipy.sparse.vstack if layout.center is None else np.vstack
    rows: dict[str, Array] = {
        name: np.concatenate([getattr(block, name) for block in blocks], axis=-1)
        for name in ("y", "weight", "key", "fold")
    }
    X = stack([block.X for block in blocks])
    middle = middle_of(X) if layout.rounded else None
    joined = replace(blocks[0], X=X, center=layout.center, scale=layout.scale, middle=middle, **rows)
    if joined.columns is None:
        return joined
    X, columns = compacted(joined.X)
    return replace(joined, X=X, columns=columns, all_columns=joined.X.shape[1])
