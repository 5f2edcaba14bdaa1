"""What the training of layers does on the data: rounds of steps, validation, and turning weights into a stack."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from dpoly.blocks.block import Block, Rows
from dpoly.engine.protocol import Dealer
from dpoly.geco.kernels.network import Point, raw_prediction
from dpoly.geco.problem import Problem
from dpoly.geco.validation import splits
from dpoly.layers.basis import curve_basis, plain_basis
from dpoly.layers.descent import Leg, descend, descend_share, merged
from dpoly.layers.guide import guide
from dpoly.layers.mixing import Held
from dpoly.layers.plan import ROUND_BYTES, Plan, coarse
from dpoly.layers.rows import Gathered, fetched, gather_window
from dpoly.layers.state import Descent, LayerState, Member, Score
from dpoly.layers.trainee import Trainee
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Network
from dpoly.models.polynomial import Polynomial
from dpoly.models.products import Stack

T = TypeVar("T")


@dataclass(frozen=True)
class Work:
    """`networks` are GECO's, one for each of the first validation splits, and have not seen its validation rows.

    `deviation` is each feature's, and `saved` is the state of an earlier run of the same fit.
    """

    problem: Problem
    plan: Plan
    networks: Sequence[Network]
    curves: Curves | None
    deviation: Floats
    saved: LayerState | None = None
    _memos: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def _memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memos:
            self._memos[key] = compute()
        return self._memos[key]

    @property
    def splits(self) -> list[tuple[Rows, Rows]]:
        return splits(self.problem.summary)[: min(self.plan.folds, len(self.networks))]

    @property
    def constant(self) -> Floats:
        """The raw prediction of the mean target."""
        return self.problem.loss.link(self.problem.summary.target_mean)

    @property
    def first_state(self) -> LayerState:
        def new() -> LayerState:
            problem, held = self.problem, self.held(0)
            function = Polynomial(problem.whitening.mean, problem.to_x(self.networks[0]), self.deviation)
            raw, loss = held.raw(np.ones(1)), problem.loss
            squares, curvature = loss.evaluate(raw, held.y)[1] ** 2, loss.curvature(raw, held.y)
            # The probability of a class fixes its noise, however confident the network is.
            noise = (
                1.0
                if loss.has_probabilities
                else np.sum(squares @ held.weight) / np.sum(curvature @ held.weight)
            )
            guides = tuple(guide(function, self.curves, recipe) for recipe in self.plan.recipes)
            return LayerState(
                self.plan.recipes, guides, coarse(noise * len(held.weight) / held.effective_rows)
            )

        return self.saved or self._memo("state", new)

    def trainee(self, recipe: int) -> Trainee:
        def new() -> Trainee:
            summary, loss, own, held = (
                self.problem.summary,
                self.problem.loss,
                self.plan.recipes[recipe],
                self.held(0),
            )
            if self.curves is None:
                basis = plain_basis(summary, self.deviation, self.first_state.guides[recipe], own)
            else:
                basis = curve_basis(self.curves, summary.mean, self.first_state.guides[recipe], own)
            curvature = np.average(loss.curvature(held.raw(np.zeros(1)), held.y), 1, held.weight).mean()
            ridges = self.first_state.noise / self.plan.rows, own.output_ridge * coarse(math.sqrt(curvature))
            return Trainee(basis, own, self.plan.layers, loss, self.constant, *ridges)

        return self._memo(("trainee", recipe), new)

    def held(self, fold: int) -> Held:
        """A split's validation rows, as many as the driver can hold, with the outputs of GECO's network alone."""

        def new() -> Held:
            point, rows = self.problem.point(self.networks[fold]), self._sample(self.splits[fold][1])
            parts = self.problem.engine.reduce(predictions, point, rows=rows, combine=operator.iconcat)
            # This is the order in which `fetched` gives the same rows.
            _, *arrays = zip(*sorted(parts, key=lambda part: part[0].tobytes()), strict=True)
            raw, y, weight = (np.concatenate(each, -1, dtype=np.float64) for each in arrays)
            return Held((raw - self.constant[:, None])[None], y, weight, self.constant, self.problem.loss)

        return self._memo(("held", fold), new)

    def advance(self, member: Member, start: Descent, rows: Rows, leg: Leg) -> Descent:
        """One round of steps on these rows. Every share starts from the same weights."""
        plan, trainee = self.plan, self.trainee(member.recipe)
        if plan.resident:
            own = self._rows(member.recipe, Rows())
            chosen = np.flatnonzero(np.isin(own.fold, rows.folds))
            return merged(trainee, start, [descend(own, chosen, trainee, start, leg)])
        # A round takes a window of keys, and so random rows from every block. The keys end at the rows that a whole
        # search can use, since workers keep the rows with low keys when they must stream the others.
        each, usual = plan.shares / self.problem.summary.count(rows), plan.round_steps(trainee.recipe)
        top = min(plan.most_steps(trainee.recipe) * leg.batch * each, 1.0)
        width = min(usual * leg.batch * each, ROUND_BYTES / plan.row_bytes * each, top)
        window = partial(gather_window, trainee.basis, width * (start.steps // usual) % top, width, top)
        shares = cast(Dealer, self.problem.engine).deal(
            window, descend_share, trainee, start, leg, rows=replace(rows, fraction=top), shares=plan.shares
        )
        return merged(trainee, start, shares)

    def outputs(self, member: Member, descent: Descent) -> Floats:
        """Those of the averaged weights on the validation rows of the member's split, (outputs, rows)."""
        rows = self._rows(member.recipe, self._sample(self.splits[member.fold][1]))
        return self.trainee(member.recipe).outputs(descent.average, rows.X)

    @np.errstate(over="ignore", invalid="ignore")
    def validated(self, member: Member, descent: Descent) -> Score:
        held = replace(self.held(member.fold), outputs=self.outputs(member, descent)[None])
        raw, share = held.raw(np.ones(1)), held.weight / held.weight.sum()
        mistakes = held.loss.mistakes(raw, held.y)
        error = None if mistakes is None else float(mistakes @ share)
        return Score(float(held.loss.evaluate(raw, held.y)[0] @ share), held.first_score(), error)

    def stack(self, member: Member, refitted: bool) -> Stack:
        """That of the member's best round, or with `refitted` that of any refit."""
        refit = member.refit if refitted else None

        def new() -> Stack:
            rows = Rows() if refit else self.splits[member.fold][0]
            seen = self._rows(member.recipe, Rows() if self.plan.resident else self._sample(Rows()))
            weights, center = (refit or member.best).average, self.problem.whitening.mean
            own = np.isin(seen.fold, rows.folds)
            return self.trainee(member.recipe).stack(weights, center, seen.X[own], seen.y[:, own])

        return self._memo(("stack", member.recipe, member.fold, (refit or member.best).steps), new)

    def _sample(self, rows: Rows) -> Rows:
        return replace(rows, fraction=min(self.plan.driver_rows / self.problem.summary.count(rows), 1.0))

    def _rows(self, recipe: int, rows: Rows) -> Gathered:
        return self._memo(
            (recipe, rows), lambda: fetched(self.problem.engine, self.trainee(recipe).basis, rows)
        )


def predictions(block: Block, point: Point) -> list[tuple[Floats, ...]]:
    return [(block.key, raw_prediction(block, point), block.y, block.weight)]
