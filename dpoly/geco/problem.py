"""The mean loss on some rows, and its derivatives, in whitened coordinates."""

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np

from dpoly.blocks.block import Rows
from dpoly.engine.protocol import Engine
from dpoly.errors import OutOfTime, Overflow
from dpoly.geco.kernels import network as kernels
from dpoly.geco.moments import Summary
from dpoly.geco.state import Penalty
from dpoly.linalg.krylov import Floats
from dpoly.linalg.whitening import Whitening
from dpoly.losses.base import Loss
from dpoly.models.network import Network


@dataclass(frozen=True)
class Problem:
    """`deadline` is the time on the monotonic clock after which `mean` starts no further round."""

    engine: Engine
    summary: Summary
    whitening: Whitening
    loss: Loss
    rows: Rows = Rows()
    penalty: Penalty = Penalty()
    deadline: float = math.inf

    @property
    def n_rows(self) -> float:
        return self.summary.count(self.rows)

    def on_at_most(self, n_rows: float) -> "Problem":
        """The problem on a sample of its rows."""
        if n_rows >= self.n_rows:
            return self
        return replace(self, rows=replace(self.rows, fraction=self.rows.fraction * n_rows / self.n_rows))

    def mean(self, kernel: Callable[..., tuple[Any, ...]], *args: Any) -> list[Any]:
        """One round: the kernel's sums, divided by the weight of the rows."""
        if monotonic() >= self.deadline:
            raise OutOfTime
        weight, *sums = self.engine.reduce(kernel, *args, rows=self.rows)
        return [total / (weight or 1.0) for total in sums]

    def finite_mean(self, kernel: Callable[..., tuple[Any, ...]], *args: Any) -> list[Any]:
        """The same for a round outside a line search, where overflow cannot be mended by a shorter step."""
        means = self.mean(kernel, *args)
        if not all(np.isfinite(each).all() for each in means):
            raise Overflow
        return means

    def on_x(self, weights: Floats) -> Any:
        """Weight vectors on z as the kernels take them: on x - mean, in the blocks' precision."""
        flat = self.whitening.weights_on_x(weights.reshape(-1, weights.shape[-1]), self.summary.dtype)
        # `project` multiplies by the weights in Fortran order.
        return np.asfortranarray(flat).reshape(weights.shape)

    def on_z(self, gradient: Floats) -> Floats:
        return self.whitening.gradient_on_z(gradient, self.summary.dtype)

    def to_x(self, network: Network) -> Network:
        """A network on z as one on x - mean, in full precision."""
        return replace(network, layer=self.whitening.weights_on_x(network.layer))

    def to_z(self, network: Network) -> Network:
        return replace(network, layer=self.whitening.weights_on_z(network.layer))

    def point(self, network: Network) -> kernels.Point:
        raw = replace(network, layer=self.on_x(network.layer))
        return kernels.Point(raw, self.whitening.mean, self.loss, uuid.uuid4().hex)

    @np.errstate(over="ignore", invalid="ignore")
    def loss_and_gradient(self, network: Network) -> tuple[float, Network]:
        """The mean loss, and its gradient in the shape of the network."""
        loss, intercept, layer, outputs = self.mean(kernels.loss_and_gradient, self.point(network))
        return float(loss), Network(intercept, self.on_z(layer), outputs, network.n_squares)


@dataclass(frozen=True)
class Slopes:
    """The loss's derivatives g at one network, which the greedy step weighs rows by."""

    problem: Problem
    network: Network

    @cached_property
    def _point(self) -> kernels.Point:
        return self.problem.point(self.network)

    def contract(self, factors: Floats, outputs: Floats) -> Floats:
        """mean (aⱼ·g) Πᵢ (factors[i, j]·z) z, for each j."""
        (result,) = self.problem.finite_mean(
            kernels.contract, self._point, self.problem.on_x(factors), outputs
        )
        return self.problem.on_z(result)

    def times(self, vectors: Floats) -> Floats:
        """M v for each row v, where M = mean g z zᵀ, for one output."""
        return self.contract(vectors[None], np.ones((len(vectors), 1)))

    def score(self, units: Network) -> tuple[Floats, Floats, float]:
        """mean φ gᵀ and mean h (1, φ)(1, φ)ᵀ for the activations φ of candidate units, and the mean loss."""
        raw = replace(units, layer=self.problem.on_x(units.layer))
        scores, gram, loss = self.problem.finite_mean(kernels.score_units, self._point, raw)
        return scores, gram, float(loss)
