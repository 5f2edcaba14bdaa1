"""An engine that keeps a small sample of the rows in this process.

Many of a fit's reductions need only a few thousand rows. Spread over every block of a cluster,
those cost far more in messages than in arithmetic.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from dpoly.blocks.block import FOLDS, TRAINING, Array, Block, Rows
from dpoly.engine.local import in_process
from dpoly.engine.protocol import Engine, add

T = TypeVar("T")
SAMPLE_BYTES = 64_000_000
PARTS = 2  # whatever the threads, so that they change no result


@dataclass(frozen=True)
class Sampled:
    """`sample` has the training rows of `engine` whose key is below `fraction`. Its passes are not rounds."""

    engine: Engine
    sample: Engine
    fraction: float

    @property
    def rounds(self) -> int:
        return self.engine.rounds

    @property
    def rows_visited(self) -> int:
        return self.engine.rows_visited + self.sample.rows_visited

    def reduce(
        self, kernel: Callable[..., T], *args: Any, rows: Rows = TRAINING, combine: Callable[[T, T], T] = add
    ) -> T:
        within = rows.fraction <= self.fraction and max(rows.folds) < FOLDS
        return (self.sample if within else self.engine).reduce(kernel, *args, rows=rows, combine=combine)

    def delegate(self, function: Callable[..., T], *args: Any) -> T:
        return self.engine.delegate(function, *args)


@contextmanager
def with_sample(engine: Engine, fraction: float, center: Array, scale: Array) -> Iterator[Engine]:
    """Fetch the sample in one round. Its features are stored as (x - center) / scale."""
    with in_process(_fetch(engine, fraction, center, scale)) as sample:
        yield Sampled(engine, sample, fraction)


def _fetch(engine: Engine, fraction: float, center: Array, scale: Array) -> list[Block]:
    copies = engine.reduce(copy_rows, center, scale, rows=Rows(fraction=fraction), combine=operator.concat)
    copies = sorted(copies, key=lambda copy: copy.key.tobytes())  # their order depends on the workers
    return [_joined(copies[part::PARTS]) for part in range(min(PARTS, len(copies)))]


def copy_rows(block: Block, center: Array, scale: Array) -> list[Block]:
    X = np.empty((len(block), len(center)), block.dtype)
    for part, tile in block.tiles(dense=True):
        X[part] = block.standardized(tile, center, scale)
    return [replace(block, X=X, center=center, scale=scale, index=None)]


def _joined(blocks: list[Block]) -> Block:
    axes = {"X": 0, "y": 1, "weight": 0, "key": 0, "fold": 0}
    arrays: dict[str, Array] = {
        name: np.concatenate([getattr(block, name) for block in blocks], axis) for name, axis in axes.items()
    }
    return replace(blocks[0], **arrays)
