"""A fitted network as a function of the features in their original units, without whitening."""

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
        """The matrix of all weight vectors on the features. The function depends on x only through `layer @ x`."""
        return self.network.layer

    @property
    def shallow(self) -> "Polynomial":
        """The function without any product layers."""
        return self

    def with_features(self, layer: Floats, center: Floats, deviation: Floats) -> Self:
        """Return the function on a new set of features, with their own `layer`, `center` and `deviation`.

        Everything that is computed from the projections stays the same.
        """
        return replace(self, center=center, network=replace(self.network, layer=layer), deviation=deviation)

    def with_added_linear_weights(self, features: slice, lifts: Floats) -> Self:
        """Return the function with `lifts`, of shape (outputs, features), added to the linear weights of `features`.

        Those features must have the centre 0, so that rows in which they are 0 keep their predictions.
        """
        layer = self.network.layer.copy()
        layer[: self.n_outputs, features] += lifts
        return replace(self, network=replace(self.network, layer=layer))

    def raised(self, shifts: Floats) -> Self:
        """Return the function with the constants `shifts` added to its outputs."""
        return replace(self, network=replace(self.network, intercept=self.network.intercept + shifts))

    def of_projections(self, projections: Floats) -> Floats:
        """Return the outputs, of shape (rows, outputs), from one batch that the method `projections` yields."""
        return self.network.raw_prediction(projections, self.network.activations(projections)).T

    def onnx_raw(self, graph: Any, project: Callable[[Floats], str], mixing: Floats) -> str:
        """Add the ONNX nodes that compute the raw prediction, multiplied by the matrix `mixing`.

        `project(layer)` must add the nodes that multiply the centred features by `layer`, and return their
        result.
        """
        return self.network.onnx_raw(graph, project(self.layer), mixing)

    def projections(self, X: Array) -> Iterator[Floats]:
        """Yield `layer @ (X - center).T` in float64, for one batch of rows at a time."""
        layer, sparse = self.layer, hasattr(X, "indptr")
        step = max(2**20 // (len(layer) if sparse else max(layer.shape)), 1)
        # For sparse X, only the weights of the features that occur in X are copied for the product.
        if sparse:
            used = np.flatnonzero(np.bincount(X.indices, minlength=1))
            X, columns = X[:, used], layer.T[used]
        for start in range(0, max(X.shape[0], 1), step):
            tile = X[start : start + step]
            yield (tile @ columns + self._at_zero).T if sparse else layer @ (tile - self.center).T

    @cached_property
    def _at_zero(self) -> Floats:
        """The projections of a row whose features are all 0. Adding them centres a sparse row without densifying it."""
        return -(self.layer @ self.center)

    def raw(self, X: Array) -> Floats:
        """Return the function's outputs on the features X, of shape (rows, outputs)."""
        return np.vstack(list(map(self.of_projections, self.projections(X))))

    def transform(self, X: Array) -> Floats:
        """The neurons' activations, (rows, neurons)."""
        count = len(self.network.layer)
        return np.vstack([self.network.activations(p[:count]).T for p in self.projections(X)])
