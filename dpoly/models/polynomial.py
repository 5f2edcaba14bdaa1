"""A fitted network as a function of raw features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array, Network


@dataclass(frozen=True)
class Polynomial:
    """`network` applied to x - `center`. `deviation` is each feature's standard deviation in training."""

    center: Floats
    network: Network
    deviation: Floats

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Polynomial":
        return cls(**{**data, "network": Network(**data["network"])})

    @property
    def n_outputs(self) -> int:
        return self.network.n_outputs

    @property
    def n_layers(self) -> int:
        """The number of product layers."""
        return 0

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.network.layer.size + self.network.outputs.size + self.n_outputs

    @property
    def layer(self) -> Floats:
        """The function depends on the features only through their products with these rows."""
        return self.network.layer

    @property
    def shallow(self) -> "Polynomial":
        """The function without any product layers."""
        return self

    def with_features(self, layer: Floats, center: Floats, deviation: Floats) -> Self:
        """The same function of the projections, which this `layer` makes of other features."""
        return replace(self, center=center, network=replace(self.network, layer=layer), deviation=deviation)

    def with_lifts(self, features: slice, lifts: Floats) -> Self:
        """The function to whose outputs these features add `lifts` more, (outputs, features). Their centre is 0."""
        layer = self.network.layer.copy()
        layer[: self.n_outputs, features] += lifts
        return replace(self, network=replace(self.network, layer=layer))

    def raised(self, shifts: Floats) -> Self:
        """The function whose outputs are higher by `shifts`."""
        return replace(self, network=replace(self.network, intercept=self.network.intercept + shifts))

    def of_projections(self, projections: Floats) -> Floats:
        """(rows, outputs), from one of the arrays that `projections` gives."""
        return self.network.raw_prediction(projections, self.network.activations(projections)).T

    def onnx_raw(self, graph: Any, project: Callable[[Floats], str], mixing: Floats) -> str:
        """The raw prediction times the matrix `mixing`. `project` adds the nodes that multiply by a layer."""
        return self.network.onnx_raw(graph, project(self.layer), mixing)

    def projections(self, X: Array) -> Iterator[Floats]:
        """`layer @ (X - center).T` in float64, a few rows at a time."""
        layer, sparse = self.layer, hasattr(X, "indptr")
        step = max(2**20 // (len(layer) if sparse else max(layer.shape)), 1)
        if sparse:  # Only the weights of the features that occur are laid out for the product.
            used = np.flatnonzero(np.bincount(X.indices, minlength=1))
            X, columns = X[:, used], layer.T[used]
        for start in range(0, max(X.shape[0], 1), step):
            tile = X[start : start + step]
            yield (tile @ columns + self._at_zero).T if sparse else layer @ (tile - self.center).T

    @cached_property
    def _at_zero(self) -> Floats:
        return -(self.layer @ self.center)

    def raw(self, X: Array) -> Floats:
        """(rows, outputs)."""
        return np.vstack(list(map(self.of_projections, self.projections(X))))

    def transform(self, X: Array) -> Floats:
        """The neurons' activations, (rows, neurons)."""
        count = len(self.network.layer)
        return np.vstack([self.network.activations(p[:count]).T for p in self.projections(X)])
