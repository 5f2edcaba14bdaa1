"""The kernels that evaluate a network on a block of rows: its loss, gradient, curvature and validation score.

Most return sums weighted by the row weights, preceded by the sum of those weights, so that the driver can
form means. g and h are the loss's first and second derivatives with respect to the raw prediction. A "tile"
is a run of rows small enough to stay in cache.
"""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.blocks.block import FOLDS, Array, Block
from dpoly.blocks.products import WeightedSum, project
from dpoly.losses.base import Loss
from dpoly.models.network import Network


@dataclass(frozen=True)
class Point:
    """A network on x - `mean` together with its loss: the point in weight space at which a kernel evaluates.

    `token` is a unique key under which blocks cache results for this network. For blocks that store only some
    columns, the network's layer is a `FeatureWeights`, and `mean` is None.
    """

    network: Network
    mean: Array
    loss: Loss
    token: str


def total_weight(block: Block) -> float:
    return float(block.weight.sum(dtype=np.float64))


def _fused_kernels(block: Block, n_outputs: int, degree: int) -> Any:
    """The module `squares` if its compiled kernels apply to this case, and otherwise None. Importing it loads Numba."""
    applies = block.uses_compiled_loops and n_outputs == 1 and degree == 2
    return importlib.import_module("dpoly.geco.kernels.squares") if applies else None


def on_block(network: Network, block: Block) -> Network:
    """The network with its intercept and output weights in the block's dtype and on the block's device."""
    intercept, outputs = (
        block.xp.asarray(a, dtype=block.dtype) for a in (network.intercept, network.outputs)
    )
    return Network(intercept, network.layer, outputs, network.n_squares)


def forward(
    block: Block, network: Network, mean: Array
) -> Iterator[tuple[slice, Array, Array, Array, Array]]:
    """Yields, for each tile of rows, its slice of the block, features, projections, activations and raw predictions."""
    network = on_block(network, block)
    for part, X, projections in project(block, network.layer, mean):
        activations = network.activations(projections)
        yield part, X, projections, activations, network.raw_prediction(projections, activations)


def loss_and_gradient(block: Block, point: Point) -> tuple[Array, ...]:
    """The rows' weight, the loss, and its gradients in the intercept, the layer and the output weights."""
    if fused := _fused_kernels(block, point.network.n_outputs, 2 + bool(point.network.n_cubes)):
        return total_weight(block), *fused.loss_and_gradient(block, point.network, point.mean, point.loss)
    network = on_block(point.network, block)
    loss = block.xp.zeros(())
    in_layer, in_outputs = (
        WeightedSum(block, len(network.layer), point.mean),
        block.xp.zeros(network.outputs.shape),
    )
    for part, X, projections, activations, raw in forward(block, network, point.mean):
        values, slopes = point.loss.evaluate(raw, block.y[:, part])
        slopes *= block.weight[part]
        loss += (values * block.weight[part]).sum(dtype=np.float64)
        at_units = network.outputs * slopes if network.n_outputs == 1 else network.outputs @ slopes
        in_layer.add(network.backpropagate(projections, slopes, at_units), X)
        in_outputs += activations @ slopes.T
    in_intercept = in_layer.coefficients[: network.n_outputs]
    return total_weight(block), loss, in_intercept, in_layer.total(), in_outputs


def curvature(block: Block, point: Point, axes: Array) -> tuple[Array, ...]:
    """The sums from which `steps/preconditioner.py` approximates the Hessian.

    Let h be the loss's curvature, φ the activations, Jᵢ the derivative of a unit with respect to its
    projection i, and aᵢₖ that unit's weight in output k. After the rows' weight, the results are Σ h for each
    output, and the Gauss-Newton matrix Σ hₖ aᵢₖ aⱼₖ Jᵢ Jⱼ. Then, with h averaged over the outputs, come Σ h J
    (x - mean), Σ h φ, Σ h φ², and Σ h (1, p)(1, p)ᵀ for the projections p on `axes`.
    """
    xp, network = block.xp, on_block(point.network, block)
    K, r = network.n_outputs, len(network.layer)
    reach = network.outputs[xp.asarray(network.unit_of_row())]
    total, gram, drift = xp.zeros(K), xp.zeros((r, r)), WeightedSum(block, r, point.mean)
    first, second = xp.zeros(network.n_units), xp.zeros(network.n_units)
    by_row, scatter = xp.empty_like(block.weight), xp.zeros((len(axes) + 1,) * 2)
    for part, X, projections, activations, raw in forward(block, network, point.mean):
        h = point.loss.curvature(raw, block.y[:, part]) * block.weight[part]
        jacobian = network.backpropagate(projections, xp.ones_like(raw), xp.ones_like(activations))
        # The first K weight vectors are the linear ones. Each affects only its own output, with a derivative
        # of 1.
        crossed = (h @ jacobian[K:].T) * reach.T
        gram[:K, :K] += xp.diag(h.sum(axis=1))
        gram[:K, K:] += crossed
        gram[K:, :K] += crossed.T
        for k in range(K if r > K else 0):
            root = jacobian[K:] * np.sqrt(h[k])
            gram[K:, K:] += (root @ root.T) * np.outer(reach[:, k], reach[:, k])
        total += h.sum(axis=1)
        by_row[part] = h = h.mean(axis=0)
        drift.add(jacobian * h, X)
        first += activations @ h
        second += (activations * activations) @ h
    for part, _, projections in project(block, axes, point.mean) if len(axes) else ():
        root = xp.concatenate([xp.ones_like(projections[:1]), projections]) * np.sqrt(by_row[part])
        scatter += root @ root.T
    return total_weight(block), total, gram, drift.total(), first, second, scatter


def raw_prediction(block: Block, point: Point) -> Array:
    """The network's outputs for the block's rows before any link function, of shape (K, n)."""
    if fused := _fused_kernels(block, point.network.n_outputs, 2 + bool(point.network.n_cubes)):
        return fused.raw_prediction(block, point.network, point.mean)
    raw = block.xp.empty_like(block.y[: point.network.n_outputs])
    for part, *_, tile in forward(block, point.network, point.mean):
        raw[:, part] = tile
    return raw


def derivatives(block: Block, point: Point) -> tuple[Array, Array, Array]:
    """The loss's derivatives g (K, n), each row's largest curvature h (n,), and the total loss, all weighted by row.

    The block caches the result, so repeated passes at the same `point` compute it once.
    """

    def compute() -> tuple[Array, Array, Array]:
        raw = raw_prediction(block, point)
        (values, slopes), h = point.loss.evaluate(raw, block.y), point.loss.curvature(raw, block.y)
        loss = (values * block.weight).sum(dtype=np.float64)
        return slopes * block.weight, h.max(axis=0) * block.weight, loss

    return block.memo(point.token, compute)


def linear_gradient(block: Block, point: Point) -> tuple[float, Array]:
    """The rows' weight, and the loss's gradient in the linear weights, Σ g (x - mean), of shape (K, d)."""
    slopes, result = derivatives(block, point)[0], WeightedSum(block, point.network.n_outputs, point.mean)
    for part, X in block.tiles():
        result.add(slopes[:, part], X)
    return total_weight(block), result.total()


def contract(block: Block, point: Point, factors: Array, outputs: Array) -> tuple[float, Array]:
    """The rows' weight, and Σ (aⱼ·g) Πᵢ (factors[i, j]·x) x for each of m units j, of shape (m, d).

    `factors` stacks p blocks of m vectors, aⱼ is row j of `outputs` (m, K), and x is centred. With p = 1 this
    is the product Xᵀ(g ∘ XV) of GECO's power iteration. With p = 2 it contracts the third-order tensor that
    scores cubes.
    """
    slopes = derivatives(block, point)[0]
    m = len(outputs)
    if fused := _fused_kernels(block, len(slopes), 1 + len(factors) // m):
        return total_weight(block), fused.contract(
            block, slopes.astype(np.float32), factors, outputs, point.mean
        )
    outputs = block.xp.asarray(outputs, dtype=block.dtype)
    result = WeightedSum(block, m, point.mean)
    for part, X, projections in project(block, factors, point.mean):
        coefficients = outputs @ slopes[:, part]
        for projection in projections.reshape(len(factors) // m, m, projections.shape[1]):
            coefficients *= projection
        result.add(coefficients, X)
    return total_weight(block), result.total()


def score_units(block: Block, point: Point, units: Network) -> tuple[float, Array, Array, Array]:
    """The rows' weight, Σ φ gᵀ (m, K), Σ h (1, φ)(1, φ)ᵀ and the current loss, for candidates with activations φ.

    The layer of `units` may end with one extra vector for each square. The projection on that vector is the
    square's linear part (see `SelfTerms`), and is subtracted from its activation.
    """
    xp, (slopes, h, loss) = block.xp, derivatives(block, point)
    scores, gram = xp.zeros(units.outputs.shape), xp.zeros((units.n_units + 1,) * 2)
    for part, _, projections in project(block, units.layer, point.mean):
        own, further = np.split(projections, [units.n_outputs + len(units.unit_of_row())])
        activations = units.activations(own)
        activations[: len(further)] -= further
        scores += activations @ slopes[:, part].T
        root = xp.concatenate([xp.ones_like(projections[:1]), activations]) * np.sqrt(h[part])
        gram += root @ root.T
    return total_weight(block), scores, gram, loss


def _raw_prediction_of(block: Block, point: Point | Array) -> Array:
    """The raw predictions (K, n) of `point`, which is either a network or a constant for each output."""
    if isinstance(point, Point):
        return raw_prediction(block, point)
    return block.xp.zeros_like(block.y[: len(point)]) + block.xp.asarray(point)[:, None]


def fold_derivatives(block: Block, loss: Loss, points: tuple[Point | Array, ...]) -> Array:
    """The sums of the loss's first and second derivatives in each fold, of shape (2, points, outputs, folds)."""
    weights = block.weight[:, None] * (block.fold[:, None] == block.xp.arange(FOLDS))
    raws = [_raw_prediction_of(block, point) for point in points]
    parts = [loss.evaluate(raw, block.y)[1] for raw in raws], [loss.curvature(raw, block.y) for raw in raws]
    return block.xp.stack([block.xp.stack(each).astype(np.float64) @ weights for each in parts])


def validate(
    block: Block, loss: Loss, points: tuple[Point | Array, ...], shifts: Array | None, limit: float
) -> tuple[Array, ...]:
    """The weighted sums behind a `Validation`.

    `points` holds the network, the best constant, and optionally an earlier network (the rival). `shifts`, of
    shape (points, outputs, folds), is added to their raw predictions. The results are the rows' weight, the
    loss, the metric, the constant's metric, the lead (the rival's metric minus the network's), the lead's
    square, and for classes the mistakes.

    In regression, each row's lead is clipped to ±`limit`. For classes it is not, since the few rows of a rare
    class rightly make up most of the lead.
    """
    raws, weight = [_raw_prediction_of(block, point) for point in points], block.weight
    if shifts is not None:
        raws = [raw + own[:, block.fold] for raw, own in zip(raws, block.xp.asarray(shifts), strict=True)]
    metric, of_constant, *of_rival = (loss.metric(each, block.y) for each in raws)
    raw, lead = raws[0], of_rival[0] - metric if of_rival else 0 * metric
    mistakes = loss.mistakes(raw, block.y)
    lead = np.clip(lead.astype(np.float64), -limit, limit) if mistakes is None else lead
    figures = (
        loss.evaluate(raw, block.y)[0],
        metric,
        of_constant,
        lead,
        weight * lead**2,
        mistakes,
    )
    return total_weight(block), *(
        (each * weight).sum(dtype=np.float64) for each in figures if each is not None
    )
