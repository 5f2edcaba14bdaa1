"""A stack in training: its weights as one vector, and the gradient of its loss on a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dpoly.blocks.block import cells_of
from dpoly.blocks.lanes import padded
from dpoly.blocks.loops import look_up, spread
from dpoly.layers import compiled, passes
from dpoly.layers.basis import Basis
from dpoly.layers.plan import INITIAL_DEVIATION, OVERSHOOT, Recipe
from dpoly.linalg.krylov import Floats
from dpoly.losses.base import Loss
from dpoly.models.network import Array
from dpoly.models.products import Stack

# `TrainableStack.outputs` predicts this many rows at a time.
TILE_ROWS = 1536
# An array whose rows are dropout masks, and for each layer the row at which its masks start.
Masks = tuple[Array, Array]


class Parts(NamedTuple):
    """Named views into the flat vector of a stack's weights, for L layers of width k and K outputs.

    - nodes: (nodes, k + K), the first layer's weights, for the hidden vector h and each output's linear term.
    - gains: (inputs,), each input column's scale factor.
    - bias: (k + K,), the first layer's bias.
    - outputs: (k, K), the output layer's weights.
    - factors: (L, 2, k, k), each product layer's matrices A and B.
    """

    nodes: Array
    gains: Array
    bias: Array
    outputs: Array
    factors: Array


class Scratch:
    """Work arrays for the forward and backward passes over up to `rows` rows, laid out as in `passes.py`.

    Each thread needs its own instance.
    """

    def __init__(self, rows: int, layers: int, width: int, outputs: int, nodes: int) -> None:
        k, self.width = padded(0, width).shape[1], width
        self.table, self.base = padded(nodes + 1, width + outputs), padded(1, width + outputs)
        self.first, self.head = padded(rows, width + outputs), padded(outputs, width + outputs)
        self.head[:, width : width + outputs] = np.eye(outputs)
        self.factors, self.in_factors = padded(2 * layers * k, 2 * k).reshape(2, layers, k, 2 * k)
        self.transposed = padded(layers * 2 * k, k).reshape(layers, 2 * k, k)
        self.h = padded((layers + 1) * rows, k, np.empty).reshape(layers + 1, rows, k)
        self.pairs = padded(layers * rows, 2 * k, np.empty).reshape(layers, rows, 2 * k)

    def unpadded(self, factors: Array) -> Array:
        """A view of the padded array `factors` or `in_factors`, with the shape (layers, 2, width, width)."""
        layers, k, _ = factors.shape
        return factors.reshape(layers, k, 2, k).swapaxes(1, 2)[..., : self.width, : self.width]


@dataclass(frozen=True)
class TrainableStack:
    """The structure and the training objective of one stack. Its weights are passed to the methods.

    The raw prediction is the stack's outputs plus `constant`, the best constant prediction. The objective is
    the mean loss, plus `output_ridge` times half the outputs' mean square, plus the recipe's ridge penalties
    times `prior_weight`. `prior_weight` is the target's noise level divided by the number of rows.
    """

    basis: Basis
    recipe: Recipe
    layers: int
    loss: Loss
    constant: Floats
    prior_weight: float
    output_ridge: float

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        k, count = self.recipe.width, len(self.constant)
        inputs = len(self.basis.swaps)
        return [(len(self.basis), k + count), (inputs,), (k + count,), (k, count), (self.layers, 2, k, k)]

    @cached_property
    def _nodes(self) -> tuple[Array, ...]:
        basis = self.basis
        return basis.mean, basis.parent, basis.line, basis.own, basis.along, basis.column

    def parts(self, weights: Array) -> Parts:
        pieces = np.split(weights, np.cumsum(list(map(math.prod, self._shapes)))[:-1])
        return Parts(*(piece.reshape(shape) for piece, shape in zip(pieces, self._shapes, strict=True)))

    def first_weights(self, rng: np.random.Generator) -> Array:
        """Random initial weights, at which the outputs are 0 and the numeric curves are nearly straight."""
        weights, k = np.zeros(sum(map(math.prod, self._shapes)), np.float32), self.recipe.width
        parts, is_step = self.parts(weights), self.basis.line[:, None] >= 0
        parts.nodes[:, : k - 1] = (
            INITIAL_DEVIATION * np.where(is_step, 0.5, 1) * rng.normal(size=(len(is_step), k - 1))
        )
        parts.factors[..., :-1] = rng.uniform(-1, 1, parts.factors[..., :-1].shape) / math.sqrt(k)
        parts.gains[:], parts.bias[k - 1] = 1, 1
        return weights

    def scratch(self, rows: int) -> Scratch:
        return Scratch(rows, self.layers, self.recipe.width, len(self.constant), len(self.basis))

    def _lay_out(self, parts: Parts, scratch: Scratch) -> None:
        """Fills `scratch` with the first layer's table and bias, and the product layers' matrices."""
        base = scratch.base[0, : len(parts.bias)]
        base[:], scratch.table[-1] = parts.bias, 0
        compiled.fill_table(parts.nodes, self._nodes, parts.gains, scratch.table, base)
        scratch.unpadded(scratch.factors)[:] = parts.factors

    def _forward(self, parts: Parts, X: Any, masks: Masks, scratch: Scratch) -> Array:
        """The stack's outputs, (rows, outputs). X is a dense array, or sparse rows from `cells_of`."""
        k, count = self.recipe.width, len(X) if self.basis.dense else len(X[2])
        first, end = scratch.first[:count], len(parts.bias)
        if self.basis.dense:
            np.matmul(X, scratch.table[:-1, :end], out=first[:, :end])
            first[:, end:] = 0
            first += scratch.base
        else:
            look_up(X, scratch.table, scratch.base, first)
        passes.forward(first, scratch.factors, *masks, scratch.h, scratch.pairs)
        return scratch.h[-1, :count, :k] @ parts.outputs + first[:, k:end]

    @np.errstate(over="ignore", invalid="ignore")
    def outputs(self, weights: Array, X: Array) -> Array:
        """The stack's outputs without dropout, (outputs, rows), for first-layer inputs X (rows, nodes)."""
        self._lay_out(parts := self.parts(weights), scratch := self.scratch(TILE_ROWS))
        masks, tiles = (np.ones_like(scratch.h[0]), np.zeros(self.layers, np.int64)), []
        for start in range(0, max(X.shape[0], 1), TILE_ROWS):
            part = slice(start, start + TILE_ROWS)
            tiles.append(
                self._forward(
                    parts, X[part] if self.basis.dense else cells_of(X, False, part), masks, scratch
                )
            )
        return np.vstack(tiles).T

    def gradient(
        self,
        parts: Parts,
        X: Any,
        targets: Sequence[tuple[Array, Array]],
        masks: Masks,
        scratch: Scratch,
        result: Parts,
    ) -> None:
        """Writes the gradient of the objective on one batch to `result`.

        The batch must have exactly as many rows as `scratch`. `targets` is a list of (targets, row weights)
        pairs. It has one pair, or two if mixup has blended each row with another.
        """
        k, end, recipe, table = self.recipe.width, len(parts.bias), self.recipe, scratch.table
        self._lay_out(parts, scratch)
        outputs = self._forward(parts, X, masks, scratch).T
        raw, ridge = outputs + self.constant.astype(np.float32)[:, None], self.output_ridge * outputs
        each = [(self.loss.evaluate(raw, y)[1] + ridge) * weight for y, weight in targets]
        slopes, in_first = np.ascontiguousarray(sum(each[1:], each[0]).T, np.float32), scratch.first
        np.matmul(scratch.h[-1, :, :k].T, slopes, out=result.outputs)
        scratch.head[:, :k], scratch.transposed[:] = parts.outputs.T, scratch.factors.swapaxes(1, 2)
        passes.multiply(slopes, scratch.head, in_first, False)
        passes.backward(in_first, scratch.transposed, *masks, scratch.h, scratch.pairs, scratch.in_factors)
        result.factors[:] = scratch.unpadded(scratch.in_factors)
        # The last entry of h is the constant 1, which acts as the layers' bias, so it gets no gradient.
        in_first[:, k - 1] = 0
        np.matmul(np.ones(len(slopes), np.float32), in_first[:, :end], out=result.bias)
        if self.basis.dense:
            np.matmul(X.T, in_first[:, :end], out=table[:-1, :end])
        else:
            table[:] = 0
            spread(X, in_first, table)
        np.multiply(parts.nodes, recipe.ridge * self.prior_weight, out=result.nodes)
        np.multiply(parts.gains, recipe.gain_ridge * self.prior_weight, out=result.gains)
        compiled.add_table_gradient(
            parts.nodes, self._nodes, parts.gains, table, result.bias, result.nodes, result.gains
        )

    def stack(self, weights: Array, center: Floats, outputs: Array, y: Array) -> Stack:
        """Converts trained weights to the `Stack` that a model saves, as a function of features - `center`.

        The stack's predictions are clipped to the range of `outputs`, its outputs on some sample rows,
        widened by `OVERSHOOT`. In a regression, that range is first narrowed to the range of those rows'
        targets `y`.
        """
        self._lay_out(parts := self.parts(weights), scratch := self.scratch(1))
        basis, end = self.basis, len(parts.bias)
        layer, base = (basis.merge @ scratch.table[:-1, :end].astype(np.float64)).T, scratch.base[0, :end]
        outputs = np.nan_to_num(outputs, posinf=0, neginf=0).astype(np.float64)
        ends = np.array([outputs.min(axis=1, initial=0), outputs.max(axis=1, initial=0)])
        if y.size and (bounds := self.loss.raw_range(y)) is not None:
            low, high = bounds - self.constant
            ends = np.clip(ends, np.minimum(low, 0), np.maximum(high, 0))
        return Stack(
            layer,
            base + layer @ (center - basis.origin),
            parts.factors.copy(),
            parts.outputs.copy(),
            ends + OVERSHOOT * (ends - ends[::-1]),
        )
