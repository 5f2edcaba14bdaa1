"""The optimisation problem that a solver sees: the mean loss on some rows, and its derivatives.

The solver's weights apply to the whitened input z = Pᵀ(x - mean), but the data is never transformed. So each
call converts the weights to ones on x - mean, runs a kernel over the blocks of rows, and converts the
gradient back.
"""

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
    """The data, the selected `rows`, the loss and the penalty of one optimisation.

    `deadline` is a time on the monotonic clock. After it, `mean` raises `OutOfTime` instead of starting a
    pass.
    """

    engine: Engine
    summary: Summary
    whitening: Whitening
    loss: Loss
    rows: Rows = Rows()
    penalty: Penalty = Penalty()
    deadline: float = math.inf
    self_terms: SelfTerms | None = None
    # The factor by which the ridge penalty is multiplied for each coordinate.
    ridge_weights: Floats | float = 1.0
    constraints: Constraints | None = None
    # An optional `Frequent` sample of sparse counts. Trials whose rows lie within it run on its features
    # only.
    frequent: Any = None

    @property
    def n_rows(self) -> float:
        return self.summary.count(self.rows)

    @property
    def precision(self) -> np.dtype[Any]:
        """The dtype of the weights on the driver.

        It is float64, except for sparse blocks in compact form. There the driver's linear algebra costs as
        much as a pass over the data, so it uses the blocks' dtype.
        """
        return self.summary.dtype if self.summary.compact or self.summary.hats else np.dtype(np.float64)

    @property
    def alpha_unit(self) -> float:
        """The factor by which `rescaled` multiplies alpha, and so candidate units' scores. It is 1 without
        sparse counts.
        """
        return self.whitening.counts.unit(self.penalty.frequency_power) if self.whitening.counts else 1.0

    def rescaled(self) -> tuple["Problem", Floats | float]:
        """The problem in coordinates where the frequency-dependent penalty on units is a plain norm, and the scales.

        Dividing a network's layer by the scales, one for each coordinate, converts it to the new coordinates.
        Without sparse counts, the result is this problem and the scale 1.
        """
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
        """The problem on a sample of about `n_rows` of its rows, or the problem itself if it has no more than that."""
        if n_rows >= self.n_rows:
            return self
        return replace(self, rows=replace(self.rows, fraction=self.rows.fraction * n_rows / self.n_rows))

    def mean(self, kernel: Callable[..., tuple[Any, ...]], *args: Any) -> list[Any]:
        """Runs `kernel` over the selected rows in one pass, and returns its sums divided by the rows' total weight."""
        if monotonic() >= self.deadline:
            raise OutOfTime
        weight, *sums = self.engine.reduce(kernel, *args, rows=self.rows)
        return [centred(total, self.whitening.mean, weight or 1.0) for total in sums]

    def finite_mean(self, kernel: Callable[..., tuple[Any, ...]], *args: Any) -> list[Any]:
        """Like `mean`, but raises `Overflow` if a result is not finite.

        It is for passes outside a line search, where a shorter step cannot cure the overflow.
        """
        means = self.mean(kernel, *args)
        if not all(np.isfinite(each).all() for each in means):
            raise Overflow
        return means

    def on_x(self, weights: Floats) -> Any:
        """Converts weight vectors on z into the form that kernels take: on x - mean, in the blocks' dtype."""
        return self.for_kernels(self.whitening.weights_on_x(weights, self.summary.dtype))

    def for_kernels(self, weights: Floats) -> Any:
        """Weight vectors on x - mean, in the memory layout that `blocks.products.project` needs for these blocks."""
        if self.summary.compact:
            return FeatureWeights.of(weights, self.whitening.mean)
        return np.asarray(weights, order="C" if self.summary.damage else "F")

    def on_z(self, gradient: Floats) -> Floats:
        """Converts a gradient with respect to weights on x - mean into one with respect to weights on z."""
        return self.whitening.gradient_on_z(gradient.astype(self.precision, copy=False), self.summary.dtype)

    def to_x(self, network: Network, dtype: DTypeLike = np.float64) -> Network:
        """Converts a network on the whitened input z into the equivalent network on x - mean."""
        layer = network.layer.astype(np.promote_types(dtype, network.layer.dtype), copy=False)
        network = network.with_layer(self.whitening.weights_on_x(layer, dtype))
        if self.self_terms:
            self.self_terms.add(network, -1)
        return network

    def to_z(self, network: Network) -> Network:
        """Converts a network on x - mean into the equivalent network on the whitened input z."""
        if self.self_terms:
            self.self_terms.add(network := replace(network, layer=network.layer.copy()), 1)
        return replace(network, layer=self.whitening.weights_on_z(network.layer).astype(self.precision))

    def point(self, network: Network) -> kernels.Point:
        """Packs a network on z, with the loss, into the argument that the kernels take."""
        return self.point_on_x(self.to_x(network, self.summary.dtype))

    def point_on_x(self, on_x: Network) -> kernels.Point:
        mean = None if self.summary.compact else self.whitening.mean
        return kernels.Point(on_x.with_layer(self.for_kernels(on_x.layer)), mean, self.loss, uuid.uuid4().hex)

    @np.errstate(over="ignore", invalid="ignore")
    def loss_and_gradient(self, network: Network) -> tuple[float, Network]:
        """The mean loss without the penalty, and its gradient as a `Network` of the same shape."""
        on_x = self.to_x(network, self.summary.dtype)
        loss, intercept, layer, outputs = self.mean(kernels.loss_and_gradient, self.point_on_x(on_x))
        gradient = Network(intercept, layer, outputs, network.n_squares)
        if self.self_terms:
            self.self_terms.correct_gradient(gradient, on_x)
        return float(loss), gradient.with_layer(self.on_z(layer))


@dataclass(frozen=True)
class Slopes:
    """The loss's derivative g at each row for a fixed network, and the g-weighted means that the greedy step needs.

    Each method call is a pass over the rows. The values of g are cached with the blocks, and never come to
    the driver.
    """

    problem: Problem
    network: Network

    @cached_property
    def _point(self) -> kernels.Point:
        return self.problem.point(self.network)

    @cached_property
    def _in_linear(self) -> Floats:
        """The loss's gradient with respect to the linear weights on x - mean, of shape (K, d)."""
        return self.problem.finite_mean(kernels.linear_gradient, self._point)[0]

    def contract(self, factors: Floats, outputs: Floats) -> Floats:
        """For each j, the vector mean (aⱼ·g) Πᵢ (factors[i, j]·z) z, where aⱼ is `outputs[j]`.

        `factors` is (p, m, d), `outputs` is (m, K), and the result is (m, d). With p = 1 this is a
        matrix-vector product for finding squares, and with p = 2 a tensor contraction for finding cubes.
        """
        problem = self.problem
        on_x = problem.whitening.weights_on_x(factors.reshape(-1, factors.shape[2]), problem.summary.dtype)
        (result,) = problem.finite_mean(kernels.contract, self._point, problem.for_kernels(on_x), outputs)
        if problem.self_terms and len(factors) == 1:
            problem.self_terms.correct_products(result, self._in_linear, on_x, outputs)
        return problem.on_z(result)

    def times(self, vectors: Floats) -> Floats:
        """The product M v for each row v of `vectors`, where M = mean g z zᵀ. The network must have one output."""
        return self.contract(vectors[None], np.ones((len(vectors), 1)))

    def score(self, units: Network) -> tuple[Floats, Floats, float]:
        """Three means from which candidate `units`, with the activations φ, are scored.

        They are mean φ gᵀ, the gradient in the units' output weights; mean h (1, φ)(1, φ)ᵀ, the curvature in
        the intercept and those weights; and the mean loss of the current network.
        """
        problem = self.problem
        layer = problem.whitening.weights_on_x(units.layer, problem.summary.dtype)
        if problem.self_terms:
            layer = np.vstack([layer, problem.self_terms.linear_parts(units.split(layer)[1])])
        raw = replace(units, layer=problem.for_kernels(layer))
        scores, gram, loss = problem.finite_mean(kernels.score_units, self._point, raw)
        return scores, gram, float(loss)
