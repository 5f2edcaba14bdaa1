"""A fitted network as a function of raw features."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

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

    def projections(self, X: Array) -> Iterator[Floats]:
        """`layer @ (X - center).T` in float64, a few rows at a time."""
        layer, sparse = self.network.layer, hasattr(X, "indptr")
        step = max(2**20 // (len(layer) if sparse else max(layer.shape)), 1)
        if sparse:  # Only the weights of the features that occur are laid out for the product.
            used = np.flatnonzero(np.bincount(X.indices, minlength=1))
            X, columns = X[:, used], layer.T[used]
        for start in range(0, max(X.shape[0], 1), step):
            tile = X[start : start + step]
            yield (tile @ columns + self._at_zero).T if sparse else layer @ (tile - self.center).T

    @cached_property
    def _at_zero(self) -> Floats:
        return -(self.network.layer @ self.center)

    def raw(self, X: Array) -> Floats:
        """(rows, outputs)."""
        network = self.network
        return np.vstack([network.raw_prediction(p, network.activations(p)).T for p in self.projections(X)])

    def transform(self, X: Array) -> Floats:
        """The neurons' activations, (rows, neurons)."""
        return np.vstack([self.network.activations(p).T for p in self.projections(X)])
