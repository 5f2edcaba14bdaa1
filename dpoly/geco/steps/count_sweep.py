"""Stochastic descent on sparse counts, in which a step updates only the weights of the features in its minibatch.

As in `sweep.py`, disjoint subsets of the rows ("shares") take steps in parallel, and the driver merges the
results after each round. Only the weights that a share uses are sent to it and back.

The weights apply to the features themselves, and not to whitened ones. Each feature has its own learning
rate, a fraction of the Newton step for one row that contains it. The feature's penalty is divided among those
rows. Features that are not counts, such as the knots of a curve, occur in so many rows that they are not
penalised. The features are centred on the mean of recent minibatches instead of their true mean, which keeps
the gradient sparse.
"""

from dataclasses import dataclass, replace
from time import monotonic
from typing import cast

import numpy as np

from dpoly.blocks.block import Array, Block
from dpoly.blocks.compact import FeatureWeights, strips
from dpoly.blocks.lanes import padded
from dpoly.engine.protocol import Dealer
from dpoly.geco import plan
from dpoly.geco.kernels import counts as kernels
from dpoly.geco.problem import Problem
from dpoly.geco.state import Sweep
from dpoly.geco.steps.descent import penalty
from dpoly.geco.steps.preconditioner import curvature_moments
from dpoly.geco.steps.sweep import loss_and_gain, mean_of
from dpoly.linalg.krylov import Floats, unit_rows
from dpoly.linalg.lbfgs import Descent
from dpoly.losses.base import Loss
from dpoly.models.network import Network


@dataclass(frozen=True)
class Head:
    """The weights that every row uses (intercept and output weights), and statistics of the last round's minibatches.

    `loss` is their mean loss. `curvatures` holds the loss's mean curvature with respect to a linear
    projection, and with respect to a square's projection.
    """

    intercept: Floats
    outputs: Floats
    curvatures: Floats
    loss: float = 0.0


def descend(
    problem: Problem, sample: Problem, network: Network, own: Network, sweep: Sweep
) -> tuple[Network, Descent]:
    """Runs the rounds of `sweep` from a balanced network of squares, and stops early at the deadline.

    `own` is the same network restricted to the features of `sample`, a smaller problem that provides the
    initial loss and curvature. A round whose loss rises far above that of a constant is undone, and later
    rounds use lower learning rates.
    """
    whitening, rates, (loss, gain) = problem.whitening, _Rates(problem, sweep), loss_and_gain(sample, own)
    linear, squares = np.split(np.diag(curvature_moments(sample, own)[1]), [own.n_outputs])
    curvatures = np.array([linear.mean(), squares.sum() / max(len(squares), 1)])
    table = FeatureWeights.of(whitening.weights_on_x(network.layer, np.float32), whitening.mean)
    table.values[rates.counted & (rates.frequencies == 0)] = 0
    head, trust, done = Head(network.intercept, network.outputs, curvatures, loss), 1.0, 0
    while done < sweep.rounds and (not done or monotonic() < problem.deadline):
        paces, rows = trust * sweep.paces(done), sweep.window(problem.rows, done)
        figures, merging = rates.for_round(head.curvatures, float(paces.mean()))
        arguments, done = (table, figures, head, problem.loss, paces), done + 1
        shares = cast(Dealer, problem.engine).deal(
            take_steps, *arguments, rows=rows, shares=sweep.shares, layout=problem.summary.layout
        )
        if not (reached := mean_of([each for each, *_ in shares])).loss <= plan.DIVERGENCE_FACTOR * (
            loss + gain
        ):
            trust /= plan.DIVERGENCE_FACTOR**2
            continue
        head = reached
        for _, columns, change in shares:
            for strip in strips(len(columns)):
                used = columns[strip]
                table.values[used] = table.values.take(used, axis=0) + merging[used, None] * change[strip]
    layer = whitening.weights_on_z(np.ascontiguousarray(table.values.T)).astype(problem.precision, copy=False)
    network = Network(head.intercept, layer, unit_rows(head.outputs), network.n_squares)
    return network, Descent(
        layer.ravel(), head.loss + penalty(problem, network)[0], 1, converged=done == sweep.rounds
    )


class _Rates:
    """Computes each feature's learning rates and weight decays from its frequency and its penalties."""

    def __init__(self, problem: Problem, sweep: Sweep) -> None:
        whitening, counts = problem.whitening, problem.whitening.counts
        assert counts is not None and problem.self_terms is not None
        self.counted, self.frequencies, self._shares = counts.counted, counts.frequencies, sweep.shares
        each = 1 / np.maximum(counts.frequencies, 1 / problem.summary.rows)
        costs = np.divide(
            each * counts.counted, whitening.multipliers**2, out=0 * each, where=whitening.multipliers > 0
        )
        squares = 2 * problem.penalty.squares if problem.penalty.admits_units else 0.0
        self._stiffness = np.array(
            [problem.penalty.linear * problem.ridge_weights * costs, squares * costs], np.float32
        )
        # `met` is the expected number of rows that contain each feature in the whole sweep. `_in_round` is
        # that number for one share in one round.
        met = problem.n_rows * sweep.rounds / sweep.windows / each
        self._in_round = (met / sweep.rounds / sweep.shares).astype(np.float32)
        newton = np.minimum(
            np.maximum(plan.COUNT_RATE / np.sqrt(met), plan.COUNT_NEWTON_STEPS / met), plan.HIGHEST_COUNT_RATE
        )
        self._newton = (newton * (counts.feature_variances > 0)).astype(np.float32)
        self._figures = np.empty((len(each), 6), np.float32)
        self._figures[:, kernels.SELF_SLOPE] = problem.self_terms.slopes
        self._figures[:, kernels.SIZE] = self._sizes = (counts.feature_variances * each).astype(np.float32)

    def for_round(self, curvatures: Floats, pace: float) -> tuple[FeatureWeights, Array]:
        """For one round: each feature's rates and other constants (see `kernels/counts.py`), and its merging factor.

        The driver multiplies each share's change of a feature's weights by the merging factor, and adds them
        up. The factor is near 1 for a rare feature, which each share moves only a little towards its optimum.
        It is near 1 / shares for a frequent feature, which each share moves all the way.
        """
        rates = self._newton / (
            curvatures.astype(np.float32)[:, None] * self._sizes + self._stiffness + np.float32(1e-20)
        )
        self._figures[:, [kernels.LINEAR_RATE, kernels.SQUARE_RATE]] = rates.T
        self._figures[:, [kernels.LINEAR_DECAY, kernels.SQUARE_DECAY]] = (rates * self._stiffness).T
        way = np.maximum(pace * self._newton * self._in_round, np.float32(1e-3))
        merging = (1 - np.exp(-self._shares * way)) / (1 - np.exp(-way)) / self._shares
        return FeatureWeights(self._figures, np.zeros(6)), merging


@np.errstate(over="ignore", invalid="ignore")
def take_steps(
    block: Block,
    share: int,
    weights: FeatureWeights,
    figures: FeatureWeights,
    head: Head,
    loss: Loss,
    paces: Floats,
) -> tuple[Head, Array, Array]:
    """Cuts one share's rows into equal minibatches, and takes one step on each.

    Returns the new `Head`, the indices of the features that the rows use, and the change in those features'
    weights.
    """
    if block.common is not None:
        block = replace(block, X=block.all_features(), index=None, common=None)
    columns, m, count = (
        np.arange(block.width) if block.columns is None else block.columns,
        len(weights),
        len(head.intercept),
    )
    table, before = padded(len(columns), m + len(figures)), weights.of_columns(columns).values
    table[:, :m], table[:, m : m + len(figures)] = before, figures.of_columns(columns).values
    kinds, size = padded(2, m), -(-len(block) // len(paces))
    kinds[0, :count], kinds[1, count:m] = 1, 1
    sums, self_terms, in_sums, in_self_terms = (padded(size, m) for _ in range(4))
    intercept, outputs = head.intercept.astype(np.float32), head.outputs.astype(np.float32)
    leverage, centres, totals = np.empty((2, size), np.float32), np.zeros((2, m), np.float32), np.zeros(4)
    for start, pace in zip(range(0, len(block), max(size, 1)), paces.astype(np.float32), strict=False):
        cells = block.cells(part := slice(start, start + size))
        y, weight, n = block.y[:, part], block.weight[part], len(cells[2])
        kernels.project(cells, table, m, sums, self_terms, leverage)
        share_of_mean = weight / weight.sum()
        means = np.array([share_of_mean @ each[:n, :m] for each in (sums, self_terms)])
        centres += (means - centres) / min(start // size + 1, plan.CENTRED_BATCHES)
        projections = np.subtract(sums[:n, :m].T, centres[0, :, None], order="C")
        own = np.subtract(self_terms[:n, :m].T, centres[1, :, None], order="C")
        squares = projections[count:] ** 2
        activations = squares - own[count:]
        raw = outputs.T @ activations + projections[:count] + intercept[:, None]
        (values, slopes), h = loss.evaluate(raw, y), loss.curvature(raw, y) * weight
        # Each row's derivative is damped, so that its step cannot overshoot the minimum of that row's
        # quadratic model of the loss.
        steepness = 4 * squares.sum(axis=0)
        slopes = (
            slopes * weight / (1 + pace * h.max(axis=0) * (leverage[0, :n] + leverage[1, :n] * steepness))
        )
        at_units, by_row = outputs @ slopes if count > 1 else outputs * slopes, h.mean(axis=0)
        # The squares' learning rates were set for the curvature at the start of the round. The curvature
        # rises as the squares grow, so their steps are scaled down if it has risen too far.
        bend = by_row @ steepness / max(m - count, 1)
        at_units *= min(plan.CURVATURE_GROWTH * head.curvatures[1] * weight.sum() / (bend or 1), 1)
        in_projections = np.vstack([slopes, 2 * at_units * projections[count:]])
        in_sums[:n, :m] = (in_projections - in_projections.sum(axis=1, keepdims=True) * share_of_mean).T
        in_self_terms[:n, count:m] = (at_units.sum(axis=1, keepdims=True) * share_of_mean - at_units).T
        kernels.update(cells, table, m, kinds, in_sums, in_self_terms, pace)
        intercept -= (
            plan.HEAD_RATE
            * pace
            * slopes.sum(axis=1)
            / (h.sum(axis=1) + 1e-3 * weight.sum() * head.curvatures[0]).astype(np.float32)
        )
        if count > 1:
            bends = activations**2 @ by_row + np.float32(1e-3) * by_row.sum()
            outputs = unit_rows(
                outputs - plan.HEAD_RATE * pace * (activations @ slopes.T) / bends[:, None]
            ).astype(np.float32)
        totals += weight.sum(), values @ weight, by_row.sum(), bend
    change = table[:, :m] - before
    # An overflow in the last step would not appear in any computed loss. Adding 0 * change makes the loss NaN
    # in that case, so that the driver undoes the round.
    totals[1] += 0 * change.sum()
    means = totals[1:] / totals[0] if totals[0] else np.array([head.loss, *head.curvatures])
    reached = replace(
        head,
        intercept=intercept.astype(float),
        outputs=outputs.astype(float),
        curvatures=means[1:],
        loss=means[0],
    )
    return reached, columns, change
