"""A fitted function that is the sum of GECO's network and stacks of product layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network
from dpoly.models.polynomial import Polynomial
from dpoly.models.products import Stack, onnx_stacks

# The smallest weight of the network in a function that has a forecast. A forecast's corrections must go into
# the network's linear terms, since the stacks' outputs are clipped, and so the network's weight cannot be 0.
LEAST_WEIGHT = 2.0**-20


@dataclass(frozen=True)
class Deep(Polynomial):
    """The function `weight` * network + the sum of the `stacks`' outputs. All stacks have the same number of layers."""

    weight: float
    stacks: tuple[Stack, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Deep":
        stacks = tuple(Stack(**each) for each in data["stacks"])
        return cls(**{**data, "network": Network(**data["network"]), "stacks": stacks})

    @property
    def n_layers(self) -> int:
        return len(self.stacks[0].factors)

    @property
    def size(self) -> int:
        return super().size + sum(stack.size for stack in self.stacks)

    @cached_property
    def layer(self) -> Floats:
        return np.vstack([self.network.layer, *(stack.layer for stack in self.stacks)])

    @cached_property
    def shallow(self) -> Polynomial:
        """The function without its stacks: the network alone, multiplied by `weight`."""
        return Polynomial(self.center, self.network.scaled(self.weight), self.deviation)

    def split(self, rows: Floats) -> list[Floats]:
        """Split an array that has a row for each row of `layer` into the network's rows and then each stack's rows."""
        sizes = [len(self.network.layer), *(len(stack.layer) for stack in self.stacks[:-1])]
        return np.split(rows, np.cumsum(sizes))

    def with_features(self, layer: Floats, center: Floats, deviation: Floats) -> Self:
        own, *others = self.split(layer)
        stacks = tuple(replace(stack, layer=each) for stack, each in zip(self.stacks, others, strict=True))
        return replace(super().with_features(own, center, deviation), stacks=stacks)

    def with_added_linear_weights(self, features: slice, lifts: Floats) -> Self:
        weight = max(self.weight, LEAST_WEIGHT)
        return replace(super().with_added_linear_weights(features, lifts / weight), weight=weight)

    def raised(self, shifts: Floats) -> Self:
        return replace(self, stacks=(self.stacks[0].scaled(1.0, shifts), *self.stacks[1:]))

    def of_projections(self, projections: Floats, dtype: Any = np.float64) -> Floats:
        """Return the outputs, (rows, outputs), from the projections. The product layers compute in `dtype`."""
        own, *others = self.split(projections)
        parts = (stack.raw(each.T, dtype) for stack, each in zip(self.stacks, others, strict=True))
        return sum(parts, self.weight * super().of_projections(own))

    def onnx_raw(self, graph: Any, project: Callable[[Floats], str], mixing: Floats) -> str:
        network, width = self.shallow.network, max(stack.width for stack in self.stacks)
        stacks = [stack.widened(width) for stack in self.stacks]
        layer = np.vstack([network.layer, *(stack.layer for stack in stacks)])
        sizes = [len(network.layer), len(layer) - len(network.layer)]
        own, others = graph.several("Split", 2, project(layer), sizes, axis=1)
        return graph(
            "Gemm", onnx_stacks(graph, others, stacks), mixing, network.onnx_raw(graph, own, mixing), transA=1
        )
