"""Rows as a descent takes them: gathered from the blocks, with the values of a basis's nodes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse

from dpoly.blocks.block import Block, Rows
from dpoly.engine.protocol import Engine, gather_rows
from dpoly.layers.basis import Basis
from dpoly.models.network import Array


@dataclass(frozen=True)
class Gathered:
    """X is (n, nodes), dense or CSR, and y is (outputs, n). The numbers are float32."""

    X: Array
    y: Array
    weight: Array
    key: Array
    fold: Array

    def __len__(self) -> int:
        return len(self.weight)


def gather(basis: Basis, block: Block) -> Gathered:
    y, weight = block.y.astype(np.float32), block.weight.astype(np.float32)
    return Gathered(basis.values(block), y, weight, block.key, block.fold)


def gather_window(basis: Basis, start: float, width: float, top: float, block: Block) -> Gathered:
    """The rows whose keys lie in a window from `start` on, which goes on at 0 once it reaches `top`."""
    return gather(basis, block.take(np.flatnonzero((block.key.astype(np.float64) - start) % top < width)))


def joined(parts: Sequence[Gathered]) -> Gathered:
    stack = scipy.sparse.vstack if scipy.sparse.issparse(parts[0].X) else np.vstack
    names = ("y", "weight", "key", "fold")
    others = (np.concatenate([getattr(part, name) for part in parts], axis=-1) for name in names)
    return Gathered(stack([part.X for part in parts]), *others)


def fetched(engine: Engine, basis: Basis, rows: Rows) -> Gathered:
    """The rows on the driver, in an order that does not depend on the workers."""
    parts = engine.reduce(gather_rows, partial(gather, basis), rows=rows, combine=operator.iconcat)
    return joined(sorted(parts, key=lambda part: part.key.tobytes()))
