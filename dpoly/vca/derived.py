"""An engine on features that are computed from another engine's blocks."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from dpoly.blocks.block import TRAINING, Array, Block, Rows
from dpoly.engine.protocol import Engine, add

T = TypeVar("T")
PART_CELLS = 2**21
KEPT_BYTES = 150_000_000  # The derived features of a selection are kept between rounds up to this total size.


@dataclass(frozen=True)
class Derived:
    """`function` maps (rows, d) to (rows, width). Small selections keep the result between rounds."""

    engine: Engine
    function: Callable[[Array], Array]
    width: int
    n_rows: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def rounds(self) -> int:
        return self.engine.rounds

    @property
    def passes(self) -> int:
        return self.engine.passes

    @property
    def rows_visited(self) -> int:
        return self.engine.rows_visited

    def reduce(
        self, kernel: Callable[..., T], *args: Any, rows: Rows = TRAINING, combine: Callable[[T, T], T] = add
    ) -> T:
        keep = 8 * self.width * self.n_rows * rows.fraction <= KEPT_BYTES
        parts = partial(_parts, self.function, self.width)
        return self.engine.reduce(
            on_derived, parts, keep and self.token, combine, kernel, args, rows=rows, combine=combine
        )


def on_derived(
    block: Block,
    parts: Callable[[Block], Iterator[Block]],
    token: str | bool,
    combine: Callable[[T, T], T],
    kernel: Callable[..., T],
    args: tuple[Any, ...],
) -> T:
    derived = block.memo(token, lambda: list(parts(block))) if token else parts(block)
    return reduce(combine, (kernel(part, *args) for part in derived))


def _parts(function: Callable[[Array], Array], width: int, block: Block) -> Iterator[Block]:
    step = max(PART_CELLS // max(width, block.X.shape[1]), 64)
    for start in range(0, max(len(block), 1), step):
        part = block.take(np.arange(start, min(start + step, len(block))))
        X = np.ascontiguousarray(function(part.all_features()))
        low, high = X.min(axis=0, initial=np.inf), X.max(axis=0, initial=-np.inf)
        yield replace(part, X=X, low=low, high=high, center=None, scale=None, index=None)
