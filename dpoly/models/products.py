"""Product layers, h ↦ h + (hA)∘(hB): their value, their gradient, their saved form and their ONNX nodes.

A stack of L such layers is a polynomial of degree 2^L. The last entry of h is always 1, so that A and B need no bias.
Arrays with a value for each row of data have the rows first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array

Tape = list[Array]  # For each layer, its two factors (2, n, k).


def forward(h: Array, factors: Array) -> tuple[Array, Tape]:
    """The last layer's output. `factors` is (L, 2, k, k)."""
    tape = []
    for each in factors:
        tape.append(pair := h @ each)
        h = pair[0] * pair[1] + h
    return h, tape


def backward(slopes: Array, factors: Array, tape: Tape) -> Array:
    """From the derivatives in the last layer's output, those in the first layer's input, in the place of `slopes`."""
    for each, pair in zip(factors[::-1], tape[::-1], strict=True):
        for part in (slopes * pair[::-1]) @ each.transpose(0, 2, 1):
            slopes += part
    return slopes


@dataclass(frozen=True)
class Stack:
    """L product layers of width k, with K outputs, on d centred features.

    layer: (k + K, d), and bias: (k + K,). They give the first h, and then a linear term of each output.
    factors: (L, 2, k, k). outputs: (k, K), the weights on the last h.
    limits: (2, K). The outputs are kept between these, because a polynomial of high degree may be huge on rows
    that are unlike any in training.
    """

    layer: Array
    bias: Array
    factors: Array
    outputs: Array
    limits: Array

    @property
    def width(self) -> int:
        return len(self.outputs)

    @property
    def size(self) -> int:
        return self.layer.size + self.bias.size + self.factors.size + self.outputs.size

    def unlimited(self, projections: Floats, dtype: Any = np.float64) -> Floats:
        """The polynomial's outputs (n, K), from the features' products with `layer`, (n, k + K)."""
        h, linear = np.split(projections + self.bias, [self.width], axis=1)
        return forward(h.astype(dtype, order="C"), self.factors.astype(dtype))[0] @ self.outputs + linear

    def raw(self, projections: Floats, dtype: Any = np.float64) -> Floats:
        """The outputs within their limits. The product layers compute in `dtype`."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self.limited(self.unlimited(projections, dtype))

    def limited(self, outputs: Floats) -> Floats:
        """An overflow that gave NaN ends at the lower limit."""
        return np.fmin(np.fmax(outputs, self.limits[0]), self.limits[1])

    def slopes(self, projections: Floats) -> Floats:
        """The derivatives of each unlimited output in the projections, (K, n, k + K)."""
        factors, count = self.factors.astype(np.float64), self.outputs.shape[1]
        _, tape = forward(projections[:, : self.width] + self.bias[: self.width], factors)
        result = np.empty((count, *projections.shape))
        result[..., self.width :] = np.eye(count)[:, None]
        for own, weights in zip(result, self.outputs.T.astype(np.float64), strict=True):
            own[:, : self.width] = backward(np.tile(weights, (len(projections), 1)), factors, tape)
        return result

    def mean_slopes(self, projections: Floats) -> Array:
        """The mean of `slopes` on the way from 0 to the projections. Gauss's rule is exact for their degree."""
        nodes, weights = np.polynomial.legendre.leggauss(2 ** (len(self.factors) - 1))
        points = zip((nodes + 1) / 2, weights / 2, strict=True)
        return sum(weight * self.slopes(node * projections) for node, weight in points)

    def scaled(self, factor: Array, offset: Array = 0.0) -> "Stack":
        """The stack whose outputs are multiplied by a positive `factor`, and then raised by `offset`."""
        count = self.outputs.shape[1]
        rows = np.append(np.ones(self.width), np.broadcast_to(factor, count))
        return replace(
            self,
            layer=self.layer * rows[:, None],
            bias=self.bias * rows + np.append(np.zeros(self.width), np.broadcast_to(offset, count)),
            outputs=self.outputs * rows[self.width :],
            limits=self.limits * rows[self.width :] + offset,
        )

    def widened(self, width: int) -> "Stack":
        """The same function, with further entries of h that are always 0."""
        more, places = width - self.width, [self.width] * (width - self.width)
        return replace(
            self,
            layer=np.insert(self.layer, places, 0, axis=0),
            bias=np.insert(self.bias, places, 0),
            factors=np.pad(self.factors, ((0, 0), (0, 0), (0, more), (0, more))),
            outputs=np.pad(self.outputs, ((0, more), (0, 0))),
        )


def onnx_stacks(graph: Any, projections: str, stacks: Sequence[Stack]) -> str:
    """The sum of the outputs of stacks of one shape, whose projections lie side by side.

    They share their nodes. The result is (outputs, rows).
    """
    bias, factors, outputs, limits = (
        np.array([getattr(stack, name) for stack in stacks])
        for name in ("bias", "factors", "outputs", "limits")
    )
    # The rows go last, since a runtime copies the right factor of a product, which is then the small one.
    each = graph("Add", graph("Reshape", projections, [0, *bias.shape]), bias)
    h, linear = graph.several("Split", 2, graph("Transpose", each, perm=[1, 2, 0]), outputs.shape[1:], axis=1)
    for first, second in factors.transpose(1, 2, 0, 4, 3):
        h = graph("Add", h, graph("Mul", graph("MatMul", first, h), graph("MatMul", second, h)))
    raw, low = graph("Add", graph("MatMul", outputs.swapaxes(1, 2), h), linear), limits[:, 0, :, None]
    # As in `Stack.raw`, an overflow that gave NaN ends at the lower limit.
    raw = graph("Where", graph("Greater", raw, low), raw, low)
    return graph("ReduceSum", graph("Min", raw, limits[:, 1, :, None]), [0], keepdims=0)
