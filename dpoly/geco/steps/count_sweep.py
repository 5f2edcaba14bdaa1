"""Stochastic descent on sparse counts. A step touches only the weights that its rows use, and a round ships only those.

The weights are on the features themselves. Each feature's rate is a share of the Newton step for one of its rows, and
that row also pays its part of the feature's penalty. The features that are no counts, such as the knots of a curve, are
met in so many rows that they go without one. Each batch is centred on its own mean, which keeps its gradient sparse.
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
from dpoly.geco.steps.sweep import mean_of
from dpoly.linalg.krylov import Floats, unit_rows
from dpoly.linalg.lbfgs import Descent
from dpoly.losses.base import Loss
from dpoly.models.network import Network


@dataclass(frozen=True)
class Head:
    """The parts of a network that every row uses, and the mean `loss` of the last round's batches.

    `curvatures` has the loss's mean curvature in a linear projection, and in that of a square.
    """

    intercept: Floats
    outputs: Floats
    curvatures: Floats
    loss: float = 0.0


def descend(
    problem: Problem, network: Network, curvatures: Floats, sweep: Sweep, rounds: int
) -> tuple[Network, Descent]:
    """Up to `rounds` of the sweep, from a balanced network of squares."""
    whitening, rates = problem.whitening, _Rates(problem, sweep)
    table = FeatureWeights.of(whitening.weights_on_x(network.layer, np.float32), whitening.mean)
    table.values[rates.counted & (rates.frequencies == 0)] = 0
    head, done = Head(network.intercept, network.outputs, curvatures), 0
    while done < rounds and (not done or monotonic() < problem.deadline):
        paces = sweep.paces(done)
        figures, merging = rates.for_round(head.curvatures, float(paces.mean()))
        shares = cast(Dealer, problem.engine).deal(
            take_steps,
            table,
            figures,
            head,
            problem.loss,
            paces,
            rows=sweep.window(problem.rows, done),
            shares=sweep.shares,
            layout=problem.summary.layout,
        )
        for _, columns, change in shares:
            for strip in strips(len(columns)):
                own = columns[strip]
                table.values[own] = table.values.take(own, axis=0) + merging[own, None] * change[strip]
        head, done = mean_of([own for own, *_ in shares]), done + 1
    layer = whitening.weights_on_z(np.ascontiguousarray(table.values.T)).astype(problem.precision, copy=False)
    network = Network(head.intercept, layer, unit_rows(head.outputs), network.n_squares)
    value = head.loss + penalty(problem, network)[0]
    return network, Descent(layer.ravel(), value, done, converged=done == sweep.rounds)


class _Rates:
    """Each feature's rates, from its frequency and its penalties."""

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
        # These are the rows of a feature in the whole sweep, and then in one share's round.
        met = problem.n_rows * sweep.rounds / sweep.windows / each
        self._in_round = (met / sweep.rounds / sweep.shares).astype(np.float32)
        newton = np.minimum(
            np.maximum(plan.COUNT_RATE / np.sqrt(met), plan.COUNT_TURNS / met), plan.HIGHEST_COUNT_RATE
        )
        self._newton = (newton * (counts.feature_variances > 0)).astype(np.float32)
        self._figures = np.empty((len(each), 6), np.float32)
        self._figures[:, kernels.SELF_SLOPE] = problem.self_terms.slopes
        self._figures[:, kernels.SIZE] = self._sizes = (counts.feature_variances * each).astype(np.float32)

    def for_round(self, curvatures: Floats, pace: float) -> tuple[FeatureWeights, Array]:
        """The values that follow the weights in the kernels' table, and the factors on the shares' changes.

        Shares that each go a small part of a feature's way add up, and those that go all of it are averaged.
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
    """One step on each of equal parts of the rows. It also gives their features, and the change in their weights."""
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
    leverage, totals = np.empty((2, size), np.float32), np.zeros(4)
    for start, pace in zip(range(0, len(block), max(size, 1)), paces.astype(np.float32), strict=False):
        cells = block.cells(part := slice(start, start + size))
        y, weight, n = block.y[:, part], block.weight[part], len(cells[2])
        kernels.project(cells, table, m, sums, self_terms, leverage)
        share_of_mean = weight / weight.sum()
        projections, own = (
            np.subtract(each[:n, :m].T, (share_of_mean @ each[:n, :m])[:, None], order="C")
            for each in (sums, self_terms)
        )
        squares = projections[count:] ** 2
        activations = squares - own[count:]
        raw = outputs.T @ activations + projections[:count] + intercept[:, None]
        (values, slopes), h = loss.evaluate(raw, y), loss.curvature(raw, y) * weight
        if not np.isfinite(total := values @ weight):
            continue
        # No row's step goes past the point at which the loss's quadratic model of that row is least.
        steepness = 4 * squares.sum(axis=0)
        slopes = (
            slopes * weight / (1 + pace * h.max(axis=0) * (leverage[0, :n] + leverage[1, :n] * steepness))
        )
        at_units = outputs @ slopes if count > 1 else outputs * slopes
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
        by_row = h.mean(axis=0)
        if count > 1:
            bends = activations**2 @ by_row + np.float32(1e-3) * by_row.sum()
            outputs = unit_rows(
                outputs - plan.HEAD_RATE * pace * (activations @ slopes.T) / bends[:, None]
            ).astype(np.float32)
        totals += weight.sum(), total, by_row.sum(), by_row @ steepness / max(m - count, 1)
    means = totals[1:] / totals[0] if totals[0] else np.array([head.loss, *head.curvatures])
    reached = replace(
        head,
        intercept=intercept.astype(float),
        outputs=outputs.astype(float),
        curvatures=means[1:],
        loss=means[0],
    )
    return reached, columns, table[:, :m] - before
