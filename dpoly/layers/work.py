"""The operations of the training of layers that touch the data: steps, validation, and building final stacks."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np

from dpoly.blocks.block import Block, Rows
from dpoly.blocks.products import project
from dpoly.engine.protocol import Dealer
from dpoly.geco.kernels.network import raw_prediction
from dpoly.geco.problem import Problem
from dpoly.geco.validation import splits
from dpoly.layers.basis import curve_basis, plain_basis
from dpoly.layers.descent import Leg, descend, descend_share, first_descent, merged
from dpoly.layers.guide import guide
from dpoly.layers.mixing import ValidationRows
from dpoly.layers.plan import FULL_RATE_SHARE, LEAST_NOISE_PACE, Plan, coarse
from dpoly.layers.rows import NodeRows
from dpoly.layers.seeding import seed
from dpoly.layers.state import Descent, LayerState, Member, Score
from dpoly.layers.trainee import TrainableStack
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Network
from dpoly.models.polynomial import Polynomial
from dpoly.models.products import Stack

T = TypeVar("T")


@dataclass(frozen=True)
class Work:
    """Gives the training loop access to one fit's data, and caches what is derived from the data.

    `networks` has GECO's network for each validation split in use, fitted without that split's validation
    rows. `deviation` is each feature's standard deviation. `saved` is the state to resume from, which comes
    from a checkpoint or a warm start.
    """

    problem: Problem
    plan: Plan
    networks: Sequence[Network]
    curves: Curves | None
    deviation: Floats
    saved: LayerState | None = None
    _memos: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _outputs: dict[Hashable, tuple[Descent, Floats]] = field(default_factory=dict, init=False)

    def _memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memos:
            self._memos[key] = compute()
        return self._memos[key]

    @property
    def splits(self) -> list[tuple[Rows, Rows]]:
        """The (training rows, validation rows) of each validation split in use."""
        return splits(self.problem.summary)[: min(self.plan.folds, len(self.networks))]

    @property
    def constant(self) -> Floats:
        """The raw prediction of the mean target."""
        return self.problem.loss.constant(self.problem.summary.target_mean)

    @property
    def first_state(self) -> LayerState:
        """The state from which training starts: `saved`, or else a new state derived from GECO's network."""

        def new() -> LayerState:
            problem, held = self.problem, self.held(0)
            function = Polynomial(problem.whitening.mean, problem.to_x(self.networks[0]), self.deviation)
            raw, loss = held.raw(np.ones(1)), problem.loss
            squares, curvature = loss.evaluate(raw, held.y)[1] ** 2, loss.curvature(raw, held.y)
            # For a loss with class probabilities, the labels' variance equals the loss's curvature, so the
            # noise level is 1 however confident the network is.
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

    def trainee(self, recipe: int) -> TrainableStack:
        def new() -> TrainableStack:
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
            return TrainableStack(basis, own, self.plan.layers, loss, self.constant, *ridges)

        return self._memo(("trainee", recipe), new)

    def held(self, fold: int) -> ValidationRows:
        """One split's validation rows, as many as the driver can hold, with GECO's network's outputs."""

        def new() -> ValidationRows:
            block = self._block(self._sample(self.splits[fold][1]))
            raw = raw_prediction(block, self.problem.point(self.networks[fold]))
            raw, y, weight = (each.astype(np.float64) for each in (raw, block.y, block.weight))
            periods = block.fold if self.problem.summary.by_time else None
            outputs = (raw - self.constant[:, None])[None]
            return ValidationRows(outputs, y, weight, self.constant, self.problem.loss, periods).balanced()

        return self._memo(("held", fold), new)

    def start(self, recipe: int, fold: int, rng: np.random.Generator) -> Descent:
        """A stack's initial optimiser state. The weights are random, or partly from GECO's network."""
        trainee, problem = self.trainee(recipe), self.problem
        weights = trainee.first_weights(rng)
        if size := trainee.recipe.seed_size:
            # The network's linear weights normally compensate for the product of each feature with itself
            # (`self_terms`). The new stack has no such products yet, so that compensation is left out.
            network = replace(problem, self_terms=None).to_x(self.networks[fold])
            block = self._block(self._sample(self.splits[fold][1]))
            *_, projections = next(project(block, network.layer, problem.whitening.mean))
            shares = (
                self.curves.shares(problem.summary.mean) if self.curves else np.ones(network.layer.shape[1])
            )
            seed(trainee.parts(weights), trainee.basis, network, projections.std(axis=1), shares + 1e-9, size)
        return first_descent(trainee, weights)

    def advance(self, member: Member, start: Descent, rows: Rows, leg: Leg) -> Descent:
        """Runs one round of steps on the selected rows, and returns the optimiser's new state.

        The round runs on the driver if the plan keeps the rows there. Otherwise parallel shares each step
        from `start` on their own rows, and their results are averaged.
        """
        plan, trainee = self.plan, self.trainee(member.recipe)
        if plan.resident:
            own = self._rows(member.recipe, Rows())
            rng = np.random.default_rng([*leg.seed, start.steps, 1])
            chosen = rng.permutation(np.flatnonzero(np.isin(own.fold, rows.folds)))
            return merged(trainee, start, [descend(own, chosen, trainee, start, leg)])
        each = plan.shares * leg.batch / self.problem.summary.count(rows)
        window, layout = rows.window(each * start.steps, each * leg.steps), self.problem.summary.layout
        shares = cast(Dealer, self.problem.engine).deal(
            descend_share, trainee, start, leg, rows=window, shares=plan.shares, layout=layout
        )
        return merged(trainee, start, shares)

    def outputs(self, member: Member, descent: Descent) -> Floats:
        """The stack's outputs at its averaged weights on its split's validation rows, as (outputs, rows)."""
        key = member.recipe, member.fold
        if self._outputs.get(key, [None])[0] is not descent:
            rows = self._rows(member.recipe, self._sample(self.splits[member.fold][1]))
            self._outputs[key] = descent, self.trainee(member.recipe).outputs(descent.average, rows.X)
        return self._outputs[key][1]

    def noise_pace(self, score: float | None = None) -> float:
        """A multiplier on the learning rate, which is below 1 if the target is mostly noise.

        The noise is judged by the better of two relative validation scores: that of GECO's network, and any
        given `score` of a stack.
        """
        explained = 1 - min(
            self._memo("first score", self.held(0).first_score), 1 if score is None else score
        )
        return coarse(np.clip(explained / FULL_RATE_SHARE, LEAST_NOISE_PACE, 1))

    @np.errstate(over="ignore", invalid="ignore")
    def validated(self, member: Member, descent: Descent) -> Score:
        held = replace(self.held(member.fold), outputs=self.outputs(member, descent)[None])
        raw, share = held.raw(np.ones(1)), held.weight / held.weight.sum()
        mistakes = held.loss.mistakes(raw, held.y)
        error = None if mistakes is None else float(mistakes @ share)
        return Score(float(held.loss.evaluate(raw, held.y)[0] @ share), held.first_score(), error)

    def stack(self, member: Member, refitted: bool) -> Stack:
        """The member's `Stack` at its search's best round, or with `refitted`, after any refit."""
        refit = member.refit if refitted else None

        def new() -> Stack:
            descent, trainee = refit or member.best, self.trainee(member.recipe)
            if self.plan.resident:
                seen = self._rows(member.recipe, Rows())
                own = np.isin(seen.fold, (Rows() if refit else self.splits[member.fold][0]).folds)
                outputs, y = trainee.outputs(descent.average, seen.X[own]), seen.y[:, own]
            elif self.problem.summary.held_out_rows or self.plan.grouped or not self.plan.anneals:
                seen = self._rows(member.recipe, self._sample(Rows()))
                outputs, y = trainee.outputs(descent.average, seen.X), seen.y
            # The validation rows are a random sample of the same data, so they give the outputs' range as
            # well as a sample of the training rows would.
            else:
                outputs, y = self.outputs(member, descent), self.held(member.fold).y
            return trainee.stack(descent.average, self.problem.whitening.mean, outputs, y)

        return self._memo(("stack", member.recipe, member.fold, (refit or member.best).steps), new)

    def _sample(self, rows: Rows) -> Rows:
        """A random subset of the selected rows that is small enough for the driver."""
        return replace(rows, fraction=min(self.plan.driver_rows / self.problem.summary.count(rows), 1.0))

    def _block(self, rows: Rows) -> Block:
        """The selected rows, fetched to the driver once and cached."""
        return self._memo(
            rows, lambda: cast(Dealer, self.problem.engine).fetch(rows, self.problem.summary.layout)
        )

    def _rows(self, recipe: int, rows: Rows) -> NodeRows:
        return self._memo((recipe, rows), lambda: NodeRows.of(self._block(rows), self.trainee(recipe).basis))
