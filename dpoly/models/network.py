"""A polynomial network of depth 2 or 3.

    f(x) = b + W x + Σ aᵢ (vᵢ·x)² + Σ cⱼ (wⱼ·x)(uⱼ·x)(vⱼ·x)

A *unit* (a neuron) is a *square* (vᵢ·x)² or a *cube* (wⱼ·x)(uⱼ·x)(vⱼ·x), and its weight vectors are its *factors*.
Every weight vector on x is a row of the one matrix `layer`, so that a single product `layer @ X.T` gives all the
*projections*. In this module, arrays that have a value for each of the n data rows have those rows on the last axis.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats, row_lengths, unit_rows

Array = Any


@dataclass(frozen=True)
class Network:
    """K outputs, k squares and c cubes on d inputs.

    intercept: (K,).
    layer: (K + k + 3c, d): W, the squares' vectors, then the cubes' first, second and third factors.
    outputs: (k + c, K): the output weights of the squares, then of the cubes.
    """

    intercept: Array
    layer: Array
    outputs: Array
    n_squares: int

    @classmethod
    def zero(cls, n_outputs: int, width: int, dtype: Any = np.float64) -> "Network":
        return cls(np.zeros(n_outputs), np.zeros((n_outputs, width), dtype), np.zeros((0, n_outputs)), 0)

    @classmethod
    def of_units(cls, factors: Floats, outputs: Floats) -> "Network":
        """Build a network of m units with no affine part: squares if `factors` is (1, m, d), and cubes if (3, m, d)."""
        layer = np.vstack([np.zeros((outputs.shape[1], factors.shape[2]), factors.dtype), *factors])
        return cls(np.zeros(outputs.shape[1]), layer, outputs, len(outputs) if len(factors) == 1 else 0)

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def n_units(self) -> int:
        return len(self.outputs)

    @property
    def n_cubes(self) -> int:
        return self.n_units - self.n_squares

    def with_layer(self, layer: Array) -> "Network":
        """The network with another layer. Small fits call this so often that `replace` would be too slow."""
        return Network(self.intercept, layer, self.outputs, self.n_squares)

    def with_outputs(self, outputs: Array) -> "Network":
        """The network with other output weights."""
        return Network(self.intercept, self.layer, outputs, self.n_squares)

    def split(self, rows: Array) -> tuple[Array, Array, Array]:
        """Split an array that has a row for each row of `layer` into linear (K, …), squares (k, …) and cubes
        (3, c, …).
        """
        first, second = self.n_outputs, self.n_outputs + self.n_squares
        return rows[:first], rows[first:second], rows[second:].reshape(3, self.n_cubes, *rows.shape[1:])

    def activations(self, projections: Array) -> Array:
        """Return the values of the squares and then the cubes, (units, data rows), from the projections
        `layer @ X.T`.
        """
        _, squares, cubes = self.split(projections)
        if not self.n_cubes:
            return squares * squares
        return np.concatenate([squares * squares, cubes[0] * cubes[1] * cubes[2]])

    def raw_prediction(self, projections: Array, activations: Array) -> Array:
        """Return the network's outputs, of shape (outputs, data rows), from the projections and the units' values."""
        return self.outputs.T @ activations + projections[: self.n_outputs] + self.intercept[:, None]

    def backpropagate(self, projections: Array, at_outputs: Array, at_units: Array) -> Array:
        """Return the derivatives of a loss with respect to the projections, by the chain rule.

        `at_outputs` holds its derivatives with respect to the outputs, (outputs, data rows), and `at_units`
        those with respect to the units' values, (units, data rows).
        """
        result = np.empty_like(projections)
        linear, squares, cubes = self.split(result)
        _, square_values, cube_values = self.split(projections)
        linear[:] = at_outputs
        np.multiply(square_values, 2 * at_units[: self.n_squares], out=squares)
        for i in range(3 if self.n_cubes else 0):
            cubes[i] = cube_values[i - 1] * cube_values[i - 2] * at_units[self.n_squares :]
        return result

    def onnx_raw(self, graph: Any, projections: str, mixing: Floats) -> str:
        """Add the ONNX nodes that compute the raw prediction from the projections, multiplied by the matrix
        `mixing`.
        """
        places, k = self.split(np.arange(len(self.layer))), self.n_squares
        linear, squares = np.zeros((2, len(self.layer), mixing.shape[1]))
        linear[places[0]], squares[places[1]] = mixing, self.outputs[:k] @ mixing
        raw = graph("Gemm", projections, linear, self.intercept @ mixing)
        if k:
            raw = graph("Gemm", graph("Mul", projections, projections), squares, raw)
        if self.n_cubes:
            first, second, third = (graph("Gather", projections, rows, axis=1) for rows in places[2])
            raw = graph(
                "Gemm", graph("Mul", graph("Mul", first, second), third), self.outputs[k:] @ mixing, raw
            )
        return raw

    def unit_of_row(self) -> Array:
        """For each row of `layer` after the linear ones, the unit that it belongs to."""
        return np.concatenate(
            [np.arange(self.n_squares), np.tile(np.arange(self.n_squares, self.n_units), 3)]
        )

    def strengths(self) -> Floats:
        """Return each unit's size: the norm that its output weights would have if its factors were scaled to norm 1."""
        lengths = row_lengths(self.layer).astype(np.float64)[:, None]
        return self.activations(lengths)[:, 0] * np.linalg.norm(self.outputs, axis=1)

    def normalized(self) -> "Network":
        """Return the same function with every unit's factors scaled to norm 1, and its output weights to compensate."""
        outputs = unit_rows(self.outputs) * self.strengths()[:, None]
        return replace(self, layer=self._with_lengths(np.ones(self.n_units)), outputs=outputs)

    def balanced(self) -> "Network":
        """Return the same function with each unit's output weights scaled to norm 1, and its factors to equal norms."""
        roots = self.strengths() ** np.where(np.arange(self.n_units) < self.n_squares, 1 / 2, 1 / 3)
        return replace(self, layer=self._with_lengths(roots), outputs=unit_rows(self.outputs))

    def _with_lengths(self, lengths: Floats) -> Array:
        """Return `layer` with each unit's factors scaled to that unit's norm in `lengths`. A zero factor stays zero."""
        now = row_lengths(self.layer[self.n_outputs :])
        factors = np.divide(lengths[self.unit_of_row()], now, out=np.zeros(len(now)), where=now > 0)
        return self.layer * np.append(np.ones(self.n_outputs), factors).astype(self.layer.dtype)[:, None]

    def keep(self, units: Array) -> "Network":
        """Return the network with only those units for which the boolean mask `units` is true."""
        rows = np.concatenate([np.ones(self.n_outputs, bool), units[self.unit_of_row()]])
        return Network(
            self.intercept, self.layer[rows], self.outputs[units], int(units[: self.n_squares].sum())
        )

    def affine(self) -> "Network":
        """Return the network's intercept and linear part, without any units."""
        return self.keep(np.zeros(self.n_units, bool))

    def shifted(self, shift: Floats) -> "Network":
        """The network g with g(x) = f(x + shift). This is exact only if f has no cubes."""
        at_shift = (self.layer @ shift)[:, None]
        _, squares, _ = self.split(self.layer)
        layer = self.layer.copy()
        layer[: self.n_outputs] += 2 * (self.outputs * self.split(at_shift)[1]).T @ squares
        return replace(
            self, intercept=self.raw_prediction(at_shift, self.activations(at_shift))[:, 0], layer=layer
        )

    def without_affine(self) -> "Network":
        """Return the network with its intercept and linear weights set to 0, so that only the units remain."""
        layer = self.layer.copy()
        layer[: self.n_outputs] = 0
        return replace(self, intercept=np.zeros(self.n_outputs), layer=layer)

    def __add__(self, other: "Network") -> "Network":
        mine, theirs = self.split(self.layer), other.split(other.layer)
        layer = np.vstack([mine[0] + theirs[0], mine[1], theirs[1], *np.hstack([mine[2], theirs[2]])])
        k, m = self.n_squares, other.n_squares
        outputs = np.vstack([self.outputs[:k], other.outputs[:m], self.outputs[k:], other.outputs[m:]])
        return Network(self.intercept + other.intercept, layer, outputs, k + m)

    def scaled(self, factor: Array) -> "Network":
        """The network whose outputs are multiplied by `factor`, a number or (K,)."""
        layer = self.layer.copy()
        layer[: self.n_outputs] *= np.reshape(factor, (-1, 1))
        return Network(self.intercept * factor, layer, self.outputs * factor, self.n_squares)
