"""The mean loss on some rows, and its derivatives, in whitened coordinates."""

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpoly.blocks.block import Rows
from dpoly.blocks.compact import FeatureWeights, centred
from dpoly.engine.protocol import Engine
from dpoly.errors import OutOfTime, Overflow
from dpoly.geco.constraints import Constraints
from dpoly.geco.kernels import network as kernels
from dpoly.geco.moments import Summary
from dpoly.geco.self_terms import SelfTerms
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
    self_terms: SelfTerms | None = None
    ridge_weights: Floats | float = 1.0  # Each coordinate's multiple of the ridge.
    constraints: Constraints | None = None
    frequent: Any = None  # This is any `Frequent` sample, on which the trials on a sample then run.

    @property
    def n_rows(self) -> float:
        return self.summary.count(self.rows)

    @property
    def precision(self) -> np.dtype[Any]:
        """That of the driver's weights. With sparse rows, its algebra costs as much as a pass does."""
        return self.summary.dtype if self.summary.compact or self.summary.hats else np.dtype(np.float64)

    @property
    def alpha_unit(self) -> float:
        """What `rescaled` multiplies alpha by, and with it the scores of units."""
        return self.whitening.counts.unit(self.penalty.frequency_power) if self.whitening.counts else 1.0

    def rescaled(self) -> tuple["Problem", Floats | float]:
        """The problem in the coordinates that its penalty's frequency power asks for, and the factor on each."""
        if (counts := self.whitening.counts) is None:
            return self, 1.0
        scales, whitening = counts.costs(self.penalty.frequency_power) ** -0.5, self.whitening
        whitening = replace(
            whitening, multipliers=whitening.multipliers * scales, variances=whitening.variances * scales**2
        )
        scales = scales.astype(self.precision)
        penalty = replace(self.penalty.times(self.alpha_unit), linear=self.penalty.linear * counts.unit(0))
        return replace(self, whitening=whitening, penalty=penalty, ridge_weights=scales**2), scales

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
        return [centred(total, self.whitening.mean, weight or 1.0) for total in sums]

    def finite_mean(self, kernel: Callable[..., tuple[Any, ...]], *args: Any) -> list[Any]:
        """The same for a round outside a line search, where overflow cannot be mended by a shorter step."""
        means = self.mean(kernel, *args)
        if not all(np.isfinite(each).all() for each in means):
            raise Overflow
        return means

    def on_x(self, weights: Floats) -> Any:
        """Weight vectors on z as the kernels take them: on x - mean, in the blocks' precision."""
        return self.for_kernels(self.whitening.weights_on_x(weights, self.summary.dtype))

    def for_kernels(self, weights: Floats) -> Any:
        """Weight vectors on x - mean, laid out as `project` multiplies by them."""
        if self.summary.compact:
            return FeatureWeights.of(weights, self.whitening.mean)
        return np.asarray(weights, order="C" if self.summary.damage else "F")

    def on_z(self, gradient: Floats) -> Floats:
        return self.whitening.gradient_on_z(gradient.astype(self.precision, copy=False), self.summary.dtype)

    def to_x(self, network: Network, dtype: DTypeLike = np.float64) -> Network:
        """A network on z as one on x - mean."""
        layer = network.layer.astype(np.promote_types(dtype, network.layer.dtype), copy=False)
        network = replace(network, layer=self.whitening.weights_on_x(layer, dtype))
        if self.self_terms:
            self.self_terms.add(network, -1)
        return network

    def to_z(self, network: Network) -> Network:
        if self.self_terms:
            self.self_terms.add(network := replace(network, layer=network.layer.copy()), 1)
        return replace(network, layer=self.whitening.weights_on_z(network.layer).astype(self.precision))

    def point(self, network: Network) -> kernels.Point:
        return self.point_on_x(self.to_x(network, self.summary.dtype))

    def point_on_x(self, on_x: Network) -> kernels.Point:
        mean = None if self.summary.compact else self.whitening.mean
        return kernels.Point(
            replace(on_x, layer=self.for_kernels(on_x.layer)), mean, self.loss, uuid.uuid4().hex
        )

    @np.errstate(over="ignore", invalid="ignore")
    def loss_and_gradient(self, network: Network) -> tuple[float, Network]:
        """The mean loss, and its gradient in the shape of the network."""
        on_x = self.to_x(network, self.summary.dtype)
        loss, intercept, layer, outputs = self.mean(kernels.loss_and_gradient, self.point_on_x(on_x))
        gradient = Network(intercept, layer, outputs, network.n_squares)
        if self.self_terms:
            self.self_terms.correct_gradient(gradient, on_x)
        return float(loss), replace(gradient, layer=self.on_z(layer))


@dataclass(frozen=True)
class Slopes:
    """The loss's derivatives g at one network, which the greedy step weighs rows by."""

    problem: Problem
    network: Network

    @cached_property
    def _point(self) -> kernels.Point:
        return self.problem.point(self.network)

    @cached_property
    def _in_linear(self) -> Floats:
        """The loss's gradient in the linear weights on x."""
        return self.problem.finite_mean(kernels.linear_gradient, self._point)[0]

    def contract(self, factors: Floats, outputs: Floats) -> Floats:
        """mean (aⱼ·g) Πᵢ (factors[i, j]·z) z, for each j."""
        problem = self.problem
        on_x = problem.whitening.weights_on_x(factors.reshape(-1, factors.shape[2]), problem.summary.dtype)
        (result,) = problem.finite_mean(kernels.contract, self._point, problem.for_kernels(on_x), outputs)
        if problem.self_terms and len(factors) == 1:
            problem.self_terms.correct_products(result, self._in_linear, on_x, outputs)
        return problem.on_z(result)

    def times(self, vectors: Floats) -> Floats:
        """M v for each row v, where M = mean g z zᵀ, for one output."""
        return self.contract(vectors[None], np.ones((len(vectors), 1)))

    def score(self, units: Network) -> tuple[Floats, Floats, float]:
        """mean φ gᵀ and mean h (1, φ)(1, φ)ᵀ for the activations φ of candidate units, and the mean loss."""
        problem = self.problem
        layer = problem.whitening.weights_on_x(units.layer, problem.summary.dtype)
        if problem.self_terms:
            layer = np.vstack([layer, problem.self_terms.linear_parts(units.split(layer)[1])])
        raw = replace(units, layer=problem.for_kernels(layer))
        scores, gram, loss = problem.finite_mean(kernels.score_units, self._point, raw)
        return scores, gram, float(loss)
