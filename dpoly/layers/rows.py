"""Rows prepared for training a stack: converted to the first layer's inputs, and cut into noisy batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.blocks.block import Block, cells_of
from dpoly.blocks.lanes import padded
from dpoly.layers.basis import Basis
from dpoly.layers.compiled import swap_cells
from dpoly.layers.trainee import Masks, TrainableStack
from dpoly.models.network import Array

# Each random mask is a window, at a random offset, into one array of random values that is drawn in advance.
# That array has at least about this many more values than one mask.
POOL_SURPLUS = 8192


@dataclass(frozen=True)
class NodeRows:
    """Rows converted to the inputs of a stack's first layer, which has one input for each node of a `Basis`.

    X is (rows, nodes), dense or CSR, and y is (outputs, rows). X, y and `weight` are float32. `fold` is each
    row's validation fold.
    """

    X: Array
    y: Array
    weight: Array
    fold: Array

    @classmethod
    def of(cls, block: Block, basis: Basis) -> "NodeRows":
        y, weight = (each.astype(np.float32, copy=False) for each in (block.y, block.weight))
        return cls(basis.values(block), y, weight, block.fold)


def batches(
    rows: NodeRows, chosen: Array, trainee: TrainableStack, steps: int, batch: int, rng: np.random.Generator
) -> Iterator[tuple[Any, list[tuple[Array, Array]], Masks]]:
    """Yields the inputs, the targets and the dropout masks of `steps` batches drawn from the `chosen` rows.

    The inputs have the recipe's noise: values swapped between rows, and mixup. The targets are a list of
    (targets, row weights) pairs, which has two pairs under mixup and otherwise one. The first pass takes the
    rows in the order of `chosen`, which must therefore be random.
    """
    basis, recipe = trainee.basis, trainee.recipe
    weight = rows.weight / (batch * rows.weight[chosen].mean())
    passes = [chosen, *(rng.permutation(chosen) for _ in range(math.ceil(steps * batch / len(chosen)) - 1))]
    order = np.concatenate(passes)[: steps * batch].reshape(steps, batch)

    def pool(chances: Array, each: int) -> tuple[Array, Array]:
        """Rows of flags set with the given `chances`, and `each` random row offsets for every step."""
        surplus = max(POOL_SURPLUS // len(chances), batch // 4)
        return rng.random((batch + surplus, len(chances)), np.float32) < chances, rng.integers(
            surplus, size=(steps, each)
        )

    stay, mask_starts = pool(np.full(recipe.width - 1, 1 - recipe.dropout), trainee.layers)
    masks = padded(len(stay), recipe.width)
    masks[:, : recipe.width - 1] = stay * np.float32(1 / (1 - recipe.dropout))
    swaps, swap_starts = pool(basis.swaps, 1) if basis.swaps.any() else (None, mask_starts)
    if swaps is not None and not basis.dense:
        room = 2 * np.diff(rows.X.indptr)[order].sum(axis=1).max() + 1
        copy = np.empty(room, np.float32), np.empty(room, np.uint32), np.zeros(batch + 1, np.uint32)
    for taken, starts, (start, *_) in zip(order, mask_starts, swap_starts, strict=True):
        swapped = None if swaps is None else swaps[start : start + batch]
        targets = [(rows.y.take(taken, axis=1), weight[taken])]
        if basis.dense:
            X, share = rows.X[taken], np.float32(recipe.blend * rng.random() ** 2)
            if share or swapped is not None:
                X += (share if swapped is None else swapped * (1 - share) + share) * (
                    np.roll(X, 1, axis=0) - X
                )
            if share:
                others = np.roll(taken, 1)
                targets = [
                    (targets[0][0], (1 - share) * weight[taken]),
                    (rows.y[:, others], share * weight[others]),
                ]
        else:
            X = cells_of(rows.X, False, taken)
            if swapped is not None:
                swap_cells(X, basis.column.view(np.uint32), swapped, copy)
                X = *copy[:2], copy[2][:-1], copy[2][1:], False
        yield X, targets, (masks, starts)
