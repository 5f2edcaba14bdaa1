"""A stack in training: its weights as one vector, and the gradient of its loss on a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dpoly.layers import compiled
from dpoly.layers.basis import Basis
from dpoly.layers.plan import FIRST_WEIGHTS, OVERSHOOT, Recipe
from dpoly.linalg.krylov import Floats
from dpoly.losses.base import Loss
from dpoly.models import products
from dpoly.models.network import Array
from dpoly.models.products import Stack

TILE_ROWS = 512  # The layers' values for this many rows stay in cache.


class Parts(NamedTuple):
    """Views of a vector of weights: (nodes, k + K), (inputs,), (k + K,), (k, K) and (L, 2, k, k)."""

    nodes: Array
    gains: Array
    bias: Array
    outputs: Array
    factors: Array


@dataclass(frozen=True)
class Trainee:
    """The stack's outputs are added to `constant`, the best constant prediction.

    The objective is the mean loss, plus `output_ridge` times half the outputs' mean square, plus the recipe's ridges
    times `prior_weight`, which is the noise of a target over the number of rows.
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
        """The outputs start at 0. A number's curves start nearly straight."""
        weights, k = np.zeros(sum(map(math.prod, self._shapes)), np.float32), self.recipe.width
        parts, is_step = self.parts(weights), self.basis.line[:, None] >= 0
        parts.nodes[:, : k - 1] = (
            FIRST_WEIGHTS * np.where(is_step, 0.5, 1) * rng.normal(size=(len(is_step), k - 1))
        )
        parts.factors[..., :-1] = rng.uniform(-1, 1, parts.factors[..., :-1].shape) / math.sqrt(k)
        parts.gains[:], parts.bias[k - 1] = 1, 1
        return weights

    def _table(self, parts: Parts) -> tuple[Array, Array]:
        """The nodes' rows, and the row that is added to their weighted sum."""
        table, base = np.empty((len(parts.nodes) + 1, len(parts.bias)), np.float32), parts.bias.copy()
        table[-1] = 0
        compiled.fill_table(parts.nodes, self._nodes, parts.gains, table, base)
        return table, base

    def _forward(
        self, parts: Parts, table: Array, base: Array, X: Any, masks: Sequence[Array] = ()
    ) -> tuple[Array, Array, products.Tape]:
        """X is a dense array, or the three arrays of a CSR matrix."""
        if self.basis.dense:
            first = X @ table[:-1] + base
        else:
            compiled.look_up(X, table, base, first := np.empty((len(X[2]) - 1, len(base)), np.float32))
        k = self.recipe.width
        h, tape = products.forward(first[:, :k].copy(), parts.factors, masks)
        return h @ parts.outputs + first[:, k:], h, tape

    def outputs(self, weights: Array, X: Array) -> Array:
        """(outputs, rows), for a matrix of the nodes' values."""
        table, base = self._table(parts := self.parts(weights))
        matrix, tiles = X if self.basis.dense else csr_arrays(X), []
        for start in range(0, max(X.shape[0], 1), TILE_ROWS):
            end = start + TILE_ROWS
            tile = X[start:end] if self.basis.dense else (*matrix[:2], matrix[2][start : end + 1])
            with np.errstate(over="ignore", invalid="ignore"):
                tiles.append(self._forward(parts, table, base, tile)[0])
        return np.vstack(tiles).T

    def gradient(
        self,
        parts: Parts,
        X: Any,
        targets: Sequence[tuple[Array, Array]],
        masks: Sequence[Array],
        result: Parts,
    ) -> None:
        """That of the objective on a batch, which is written to `result`.

        `targets` has the rows' targets with their weights. Rows that blend two others have two such pairs.
        """
        (table, base), k, recipe = self._table(parts), self.recipe.width, self.recipe
        outputs, h, tape = self._forward(parts, table, base, X, masks)
        raw, in_first = (
            outputs.T + self.constant.astype(np.float32)[:, None],
            np.empty((len(h), len(base)), np.float32),
        )
        ridge = self.output_ridge * outputs.T
        each = [(self.loss.evaluate(raw, y)[1] + ridge) * weight for y, weight in targets]
        in_first[:, k:] = slopes = sum(each[1:], each[0]).T
        np.matmul(h.T, slopes, out=result.outputs)
        in_h = slopes * parts.outputs.T if len(raw) == 1 else slopes @ parts.outputs.T
        in_first[:, :k] = products.backward(in_h, parts.factors, tape, masks, result.factors)
        in_first[:, k - 1] = 0  # This entry of h stays 1.
        np.matmul(np.ones(len(h), np.float32), in_first, out=result.bias)
        if self.basis.dense:
            np.matmul(X.T, in_first, out=table[:-1])
        else:
            table[:] = 0
            compiled.spread(X, in_first, table)
        np.multiply(parts.nodes, recipe.ridge * self.prior_weight, out=result.nodes)
        np.multiply(parts.gains, recipe.gain_ridge * self.prior_weight, out=result.gains)
        compiled.add_table_gradient(
            parts.nodes, self._nodes, parts.gains, table, result.bias, result.nodes, result.gains
        )

    def stack(self, weights: Array, center: Floats, seen: Array, y: Array) -> Stack:
        """The same outputs as a function of features - `center`, limited by their range on the rows `seen`.

        For amounts, that range ends at the lowest and the highest of those rows' targets `y`.
        """
        (table, base), basis = self._table(parts := self.parts(weights)), self.basis
        layer = (basis.merge @ table[:-1].astype(np.float64)).T
        outputs = np.nan_to_num(self.outputs(weights, seen), posinf=0, neginf=0).astype(np.float64)
        ends = np.array([outputs.min(axis=1, initial=0), outputs.max(axis=1, initial=0)])
        if y.size and self.loss.mistakes(y, y) is None:
            with np.errstate(divide="ignore"):
                low, high = (self.loss.link(end) - self.constant for end in (y.min(axis=1), y.max(axis=1)))
            ends = np.clip(ends, np.minimum(low, 0), np.maximum(high, 0))
        return Stack(
            layer,
            base + layer @ (center - basis.origin),
            parts.factors.copy(),
            parts.outputs.copy(),
            ends + OVERSHOOT * (ends - ends[::-1]),
        )


def csr_arrays(X: Array) -> tuple[Array, Array, Array]:
    """The loops are compiled for one type of index, which has no sign, so that they need not test for one."""
    indices, starts = (each.astype(np.int32, copy=False).view(np.uint32) for each in (X.indices, X.indptr))
    return X.data, indices, starts
