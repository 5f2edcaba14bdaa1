"""An engine whose features are computed on the fly from the blocks of another engine."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from dpoly.blocks.block import TRAINING, Array, Block, Rows
from dpoly.engine.protocol import Engine, add

T = TypeVar("T")
# The derived features are computed for about this many values (rows times columns) at a time.
PART_CELLS = 2**21
# The derived features of the selected rows are cached between passes if they take at most this many bytes.
KEPT_BYTES = 150_000_000


@dataclass(frozen=True)
class Derived:
    """An engine that runs kernels on `function(X)` in place of the features X of the underlying `engine`.

    `function` maps an array of shape (rows, features) to one of shape (rows, width). If the selected rows are
    few enough, their derived features are cached in the blocks, under the key `token`.
    """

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
    """Run `kernel` on the derived features of one block. They are cached under `token` unless that is False."""
    derived = block.memo(token, lambda: list(parts(block))) if token else parts(block)
    return reduce(combine, (kernel(part, *args) for part in derived))


def _parts(function: Callable[[Array], Array], width: int, block: Block) -> Iterator[Block]:
    """Yield the block as smaller blocks, whose features are `function` of the original features."""
    step = max(PART_CELLS // max(width, block.X.shape[1]), 64)
    for start in range(0, max(len(block), 1), step):
        part = block.take(np.arange(start, min(start + step, len(block))))
        X = np.ascontiguousarray(function(part.all_features()))
        low, high = X.min(axis=0, initial=np.inf), X.max(axis=0, initial=-np.inf)
        yield replace(part, X=X, low=low, high=high, center=None, scale=None, index=None)
