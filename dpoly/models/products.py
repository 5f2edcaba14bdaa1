"""Product layers, h ↦ h + (hA)∘(hB): their value, their gradient, their saved form and their ONNX nodes.

Here h is the vector of k hidden values, and ∘ is the element-wise product. A *stack* is a sequence of L such
layers, which is a polynomial of degree 2^L. The last entry of h is always 1, so that A and B need no bias. In
this module, arrays that have a value for each of the n data rows have those rows on the first axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array

# What `forward` saves for `backward`: each layer's hA and hB, as one array of shape (2, rows, width).
Tape = list[Array]


def forward(h: Array, factors: Array) -> tuple[Array, Tape]:
    """Run the layers on h, and return the last layer's output and the `Tape` of values that `backward` needs.

    `factors` holds each layer's matrices A and B, and has the shape (layers, 2, width, width).
    """
    tape = []
    for each in factors:
        tape.append(pair := h @ each)
        h = pair[0] * pair[1] + h
    return h, tape


def backward(slopes: Array, factors: Array, tape: Tape) -> Array:
    """Backpropagate through the layers, from the derivatives with respect to the last output to the first input.

    `slopes` holds the derivatives with respect to the last layer's output. It is overwritten with the result.
    """
    for each, pair in zip(factors[::-1], tape[::-1], strict=True):
        for part in (slopes * pair[::-1]) @ each.transpose(0, 2, 1):
            slopes += part
    return slopes


@dataclass(frozen=True)
class Stack:
    """A stack of L product layers of width k, with K outputs, on d centred features.

    - `layer` (k + K, d) and `bias` (k + K,) are an affine map of the features. It gives the first hidden vector h
      (k values), followed by a linear term for each output (K values).
    - `factors` (L, 2, k, k) holds the matrices A and B of each layer.
    - `outputs` (k, K) holds the output weights on the last h.
    - `limits` (2, K) holds the lower and upper limits to which the outputs are clipped, because a polynomial of high
      degree may be huge on rows that are unlike any in training.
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
        """Return the outputs before clipping, (rows, outputs), from the centred features times `layer.T`."""
        h, linear = np.split(projections + self.bias, [self.width], axis=1)
        return forward(h.astype(dtype, order="C"), self.factors.astype(dtype))[0] @ self.outputs + linear

    def raw(self, projections: Floats, dtype: Any = np.float64) -> Floats:
        """Return the outputs clipped to `limits`, of shape (rows, outputs). The product layers compute in `dtype`."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self.limited(self.unlimited(projections, dtype))

    def limited(self, outputs: Floats) -> Floats:
        """Clip the outputs to `limits`. A NaN, which an overflow can produce, becomes the lower limit."""
        return np.fmin(np.fmax(outputs, self.limits[0]), self.limits[1])

    def slopes(self, projections: Floats) -> Floats:
        """Return the derivatives of the unclipped outputs with respect to the projections, (outputs, rows,
        layer rows).
        """
        factors, count = self.factors.astype(np.float64), self.outputs.shape[1]
        _, tape = forward(projections[:, : self.width] + self.bias[: self.width], factors)
        result = np.empty((count, *projections.shape))
        result[..., self.width :] = np.eye(count)[:, None]
        for own, weights in zip(result, self.outputs.T.astype(np.float64), strict=True):
            own[:, : self.width] = backward(np.tile(weights, (len(projections), 1)), factors, tape)
        return result

    def mean_slopes(self, projections: Floats) -> Array:
        """Return the mean of `slopes` along the straight line from 0 to the projections, for integrated gradients.

        Gauss-Legendre quadrature with 2^(L - 1) nodes is exact, since the derivatives have degree 2^L - 1.
        """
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
        """Return the same function as a stack of the larger `width`. The added hidden values are always 0."""
        more, places = width - self.width, [self.width] * (width - self.width)
        return replace(
            self,
            layer=np.insert(self.layer, places, 0, axis=0),
            bias=np.insert(self.bias, places, 0),
            factors=np.pad(self.factors, ((0, 0), (0, 0), (0, more), (0, more))),
            outputs=np.pad(self.outputs, ((0, more), (0, 0))),
        )


def onnx_stacks(graph: Any, projections: str, stacks: Sequence[Stack]) -> str:
    """Add the ONNX nodes that compute the sum of the stacks' outputs, of shape (outputs, rows).

    The stacks must have equal shapes, and are evaluated together by batched nodes. The tensor `projections`
    holds their projections side by side.
    """
    bias, factors, outputs, limits = (
        np.array([getattr(stack, name) for stack in stacks])
        for name in ("bias", "factors", "outputs", "limits")
    )
    # The data rows are moved to the last axis, so that the weights are the left operand of each MatMul. This
    # layout is chosen for speed, because a runtime copies the right operand of a product.
    each = graph("Add", graph("Reshape", projections, [0, *bias.shape]), bias)
    h, linear = graph.several("Split", 2, graph("Transpose", each, perm=[1, 2, 0]), outputs.shape[1:], axis=1)
    for first, second in factors.transpose(1, 2, 0, 4, 3):
        h = graph("Add", h, graph("Mul", graph("MatMul", first, h), graph("MatMul", second, h)))
    raw, low = graph("Add", graph("MatMul", outputs.swapaxes(1, 2), h), linear), limits[:, 0, :, None]
    # As in `Stack.raw`, an overflow that gave NaN ends at the lower limit.
    raw = graph("Where", graph("Greater", raw, low), raw, low)
    return graph("ReduceSum", graph("Min", raw, limits[:, 1, :, None]), [0], keepdims=0)
