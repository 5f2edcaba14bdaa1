"""Train the stacks of a plan, as a generator of states: search each by validation, mix them, and refit those kept."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from time import monotonic
from typing import cast

import numpy as np

from dpoly.blocks.block import Block, Rows
from dpoly.engine.protocol import Dealer
from dpoly.geco.kernels.network import Point, raw_prediction
from dpoly.geco.problem import Problem
from dpoly.geco.validation import splits
from dpoly.layers import plan as constants
from dpoly.layers.basis import Basis, curve_basis, plain_basis
from dpoly.layers.descent import Leg, descend, descend_share, first_descent, merged
from dpoly.layers.guide import guide
from dpoly.layers.mixing import Held, Mix, Mixed, mix
from dpoly.layers.plan import Plan
from dpoly.layers.rows import Gathered, fetched, gather_window
from dpoly.layers.state import Descent, LayerState, Member, Score
from dpoly.layers.trainee import Trainee
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Network
from dpoly.models.polynomial import Polynomial
from dpoly.models.products import Stack


class Training:
    """`networks` are GECO's, one for each of the plan's validation splits, and have not seen its validation rows."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        networks: Sequence[Network],
        curves: Curves | None,
        deviation: Floats,
        seed: int,
        state: LayerState | None,
    ) -> None:
        self.problem, self.plan, self._seed = problem, plan, seed
        self._networks, self._curves, self._deviation = networks, curves, deviation
        self._splits = splits(problem.summary)[: min(plan.folds, len(networks))]
        self._constant = problem.loss.link(problem.summary.target_mean)
        # Each of these depends only on its arguments, and takes a round or some algebra.
        self._trainee, self._rows, self._geco = (
            cache(self._new_trainee),
            cache(self._fetch),
            cache(self._fetch_geco),
        )
        self.state = state or self._first_state()

    def run(self) -> Iterator[LayerState]:
        """The states that follow, until all is done or the deadline has passed."""
        for state in itertools.chain(self._searches(), self._refits()):
            self.state = state
            yield state
            if monotonic() >= self.problem.deadline:
                return
        self.state = replace(self.state, done=1.0)

    def result(self) -> Mixed | None:
        """None if no stack is kept. Where time ran out, the stacks are mixed as they are."""
        found, stacks, twins = self.state.mix or self._mix(), [], []
        for recipe in np.flatnonzero(found.weights[1:]):
            members = [each for each in self.state.members if each.recipe == recipe]
            weight = found.weights[1 + recipe]
            twins.append(self._stack(members[0], members[0].best).scaled(weight))
            stacks += [
                self._stack(each, each.refit or each.best).scaled(weight / len(members)) for each in members
            ]
        return (
            Mixed(self._constant, found.weights[0], tuple(stacks), tuple(twins), found.ratio)
            if stacks
            else None
        )

    def _first_state(self) -> LayerState:
        problem = self.problem
        function = Polynomial(problem.whitening.mean, problem.to_x(self._networks[0]), self._deviation)
        raw, y, weight = self._geco(0)
        squares, curvature = problem.loss.evaluate(raw, y)[1] ** 2, problem.loss.curvature(raw, y)
        # The probability of a class fixes its noise, however confident the network is.
        noise = (
            1.0 if problem.loss.has_probabilities else np.sum(squares @ weight) / np.sum(curvature @ weight)
        )
        guides = tuple(guide(function, self._curves, recipe) for recipe in self.plan.recipes)
        return LayerState(guides, _coarse(noise))

    def _searches(self) -> Iterator[LayerState]:
        pairs = list(itertools.product(range(len(self._splits)), range(len(self.plan.recipes))))
        for turn, (fold, recipe) in enumerate(pairs):
            places = [
                i for i, each in enumerate(self.state.members) if (each.fold, each.recipe) == (fold, recipe)
            ]
            if self.state.mix or fold and self._is_hopeless(recipe):
                continue
            if places:
                member = self.state.members[place := places[0]]
            else:
                start = first_descent(
                    self._trainee(recipe), np.random.default_rng([self._seed, fold, recipe])
                )
                member, place = Member(recipe, fold, start, start), len(self.state.members)
            most = self.plan.most_steps(self.plan.recipes[recipe])
            while member.latest:
                reached = self._round(member, member.latest, self._splits[fold][0], most)
                score = self._validated(member, reached)
                member = _judged(member, reached, score.relative, most, self._rival_score(member))
                is_over = member.latest is None
                done = (
                    (turn + (1 if is_over else reached.steps / most))
                    / len(pairs)
                    / (1 + constants.REFIT_SHARE)
                )
                yield self.state.with_member(place, member, score, done)

    def _refits(self) -> Iterator[LayerState]:
        self.state = replace(self.state, mix=(found := self.state.mix or self._mix()))
        for place, member in enumerate(self.state.members):
            is_kept = self.plan.refits and found.weights[1 + member.recipe] > 0
            end = int(member.best.steps * (1 + constants.REFIT_SHARE * is_kept))
            while (start := member.refit or member.best).steps < end:
                member = replace(member, refit=self._round(member, start, Rows(), end))
                done = (1 + constants.REFIT_SHARE * place / len(self.state.members)) / (
                    1 + constants.REFIT_SHARE
                )
                yield self.state.with_member(place, member, None, done)

    def _round(self, member: Member, start: Descent, rows: Rows, end: int) -> Descent:
        """Steps on these rows, up to the step `end` at most. Every share starts from the same weights."""
        plan, trainee = self.plan, self._trainee(member.recipe)
        steps = min(plan.round_steps(trainee.recipe), end - start.steps)
        arguments = (
            trainee,
            start,
            Leg(steps, plan.batch, self._pace(member, start), (self._seed, member.fold, member.recipe)),
        )
        if plan.resident:
            own = self._rows(member.recipe, Rows())
            shares = [descend(own, np.flatnonzero(np.isin(own.fold, rows.folds)), *arguments)]
        else:
            # A round takes a window of keys, and so random rows from every block. The keys end at the rows that the
            # whole search can use, since workers keep the rows with low keys when they must stream the others.
            count, taken = self.problem.summary.count(rows), plan.shares * plan.batch
            top = min(plan.most_steps(trainee.recipe) * taken / count, 1.0)
            width = min(
                steps * taken / count, plan.shares * constants.ROUND_BYTES / plan.row_bytes / count, top
            )
            first = width * (start.steps // plan.round_steps(trainee.recipe)) % top
            window = partial(gather_window, trainee.basis, first, width, top)
            shares = cast(Dealer, self.problem.engine).deal(
                window, descend_share, *arguments, rows=replace(rows, fraction=top), shares=plan.shares
            )
        return merged(trainee, start, shares)

    @np.errstate(over="ignore", invalid="ignore")
    def _validated(self, member: Member, descent: Descent) -> Score:
        held, loss = self._rows(member.recipe, self._held(member.fold)), self.problem.loss
        outputs = self._trainee(member.recipe).outputs(descent.average, held.X)
        raw, share = outputs + self._constant[:, None], held.weight / held.weight.sum(dtype=np.float64)
        metric, mistakes = loss.metric(raw, held.y) @ share, loss.mistakes(raw, held.y)
        of_constant = loss.metric(np.zeros_like(raw) + self._constant[:, None], held.y) @ share
        error = None if mistakes is None else float(mistakes @ share)
        mean_loss = float(loss.evaluate(raw, held.y)[0] @ share)
        return Score(mean_loss, float(metric / (of_constant or 1)), error)

    def _rival_score(self, member: Member) -> float:
        """The best score of an earlier recipe on the same split."""
        earlier = (
            each for each in self.state.members if each.fold == member.fold and each.recipe < member.recipe
        )
        return min((each.score for each in earlier if each.score is not None), default=math.inf)

    def _is_hopeless(self, recipe: int) -> bool:
        score = self.state.members[recipe].score
        return score is None or score > constants.HOPELESS * self._geco_score

    @cached_property
    def _geco_score(self) -> float:
        """On the first split, as a share of a constant's."""
        raw, y, weight = self._geco(0)
        own, of_constant = (
            self.problem.loss.metric(each, y) @ weight for each in (raw, 0 * raw + self._constant[:, None])
        )
        return own / (of_constant or 1)

    def _pace(self, member: Member, start: Descent) -> float:
        explained = 1 - min(self._geco_score, member.score or 1)
        for_noise = _coarse(np.clip(explained / constants.FULL_RATE_SHARE, constants.SLOWEST, 1))
        # A refit goes on from the best round, and so without the slowings that came after it.
        slowings = member.slowings - (0 if member.latest else member.misses // constants.SLOWING_ROUNDS)
        return constants.SLOWING**slowings * (for_noise if start.steps >= constants.FIRST_STEPS else 1)

    def _mix(self) -> Mix:
        """On the splits that every recipe has been tried on, apart from those that were given up after the first."""
        members = {(each.recipe, each.fold): each for each in self.state.members}
        recipes = [r for r in range(len(self.plan.recipes)) if (r, 0) in members]
        recipes = [r for r in recipes if not self._is_hopeless(r)] or recipes
        folds = [f for f in range(len(self._splits)) if all((r, f) in members for r in recipes)]
        parts = []
        for fold in folds:
            raw, y, weight = self._geco(fold)
            outputs = np.zeros((1 + len(self.plan.recipes), *raw.shape))
            outputs[0] = raw - self._constant[:, None]
            for recipe in recipes:
                member, X = members[recipe, fold], self._rows(recipe, self._held(fold)).X
                low, high = self._stack(member, member.best).limits[..., None]
                found = self._trainee(recipe).outputs(member.best.average, X)
                outputs[1 + recipe] = np.fmin(np.fmax(found, low), high)
            parts.append((outputs, y, weight))
        outputs, y, weight = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
        return mix(Held(outputs, y, weight, self._constant, self.problem.loss), self.plan.optional)

    def _stack(self, member: Member, descent: Descent) -> Stack:
        rows = self._splits[member.fold][0] if descent is member.best else Rows()
        seen = self._rows(
            member.recipe, Rows() if self.plan.resident else self._sample(rows, self.plan.driver_rows)
        )
        X = seen.X[np.isin(seen.fold, rows.folds)]
        return self._trainee(member.recipe).stack(descent.average, self.problem.whitening.mean, X)

    def _new_trainee(self, recipe: int) -> Trainee:
        plan, loss, constant = self.plan, self.problem.loss, self._constant[:, None]
        _, y, weight = self._geco(0)
        curvature = np.mean(loss.curvature(np.zeros_like(y) + constant, y) @ weight) / weight.sum()
        ridges = (
            self.state.noise / plan.rows,
            plan.recipes[recipe].output_ridge * _coarse(math.sqrt(curvature)),
        )
        return Trainee(self._basis(recipe), plan.recipes[recipe], plan.layers, loss, self._constant, *ridges)

    def _basis(self, recipe: int) -> Basis:
        summary, arguments = self.problem.summary, (self.state.guides[recipe], self.plan.recipes[recipe])
        if self._curves is None:
            return plain_basis(summary, self._deviation, *arguments)
        return curve_basis(self._curves, summary.mean, *arguments)

    def _sample(self, rows: Rows, count: float) -> Rows:
        return replace(rows, fraction=min(count / self.problem.summary.count(rows), 1.0))

    def _held(self, fold: int) -> Rows:
        return self._sample(self._splits[fold][1], self.plan.driver_rows)

    def _fetch(self, recipe: int, rows: Rows) -> Gathered:
        return fetched(self.problem.engine, self._trainee(recipe).basis, rows)

    def _fetch_geco(self, fold: int) -> tuple[Floats, ...]:
        """The raw predictions of GECO's network on a split's validation rows, their targets and their weights."""
        point = self.problem.point(self._networks[fold])
        parts = self.problem.engine.reduce(
            predictions, point, rows=self._held(fold), combine=operator.iconcat
        )
        parts = sorted(parts, key=lambda part: part[0].tobytes())
        return tuple(
            np.concatenate(each, -1, dtype=np.float64) for each in list(zip(*parts, strict=True))[1:]
        )


def _judged(member: Member, reached: Descent, score: float, most_steps: int, rival_score: float) -> Member:
    """The member after a round of its search, which has `reached` this validation score."""
    before = math.inf if member.score is None else member.score
    is_starting = reached.steps < constants.FIRST_STEPS and min(score, before) > 1 - constants.ESCAPE
    misses = 0 if is_starting or score < before * (1 - constants.PROGRESS) else member.misses + 1
    is_over = misses >= constants.PATIENCE or reached.steps >= most_steps
    if score < before:
        rounds_left = (most_steps - reached.steps) / (reached.steps - member.best.steps)
        is_over |= score * (score / before) ** rounds_left > constants.BEHIND * rival_score
        member = replace(member, best=reached, score=score)
    slowings = member.slowings + (misses > 0 and misses % constants.SLOWING_ROUNDS == 0)
    return replace(member, latest=None if is_over else reached, misses=misses, slowings=slowings)


def predictions(block: Block, point: Point) -> list[tuple[Floats, ...]]:
    return [(block.key, raw_prediction(block, point), block.y, block.weight)]


def _coarse(value: float) -> float:
    """The nearest power of √2, so that rounding errors in a value seldom change a descent."""
    return 2.0 ** (round(2 * math.log2(max(value, 1e-10))) / 2)
