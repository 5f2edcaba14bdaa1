"""Training one stack on many rows: the learning rate is steady for half the steps, then falls to 0.

The number of steps is doubled as long as doubling improves the validation score enough. If the steps take
more than one pass over the rows, the search ends before the learning rate reaches 0, and a stack that is kept
takes its last steps on the validation rows too. Under a time limit, the steps are cut to what the time
allows.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from time import monotonic

import numpy as np

from dpoly.blocks.block import Rows
from dpoly.layers import plan
from dpoly.layers.descent import Leg
from dpoly.layers.state import Descent, LayerState, Member
from dpoly.layers.work import Work


@dataclass
class _Rounds:
    """Runs the rounds of an annealed stack, and times them.

    `speeds` has each round's steps per second. `in_time` is the step number that the training can reach
    before the deadline, at the median speed of the last three rounds.
    """

    work: Work
    seed: int
    in_time: float = math.inf
    speeds: list[float] = field(default_factory=list)

    def pace(self, step: int, end: int) -> float:
        """The multiplier on the learning rate at `step`, in a schedule of `end` steps.

        It is constant for the first half, and then falls linearly to 0. It is lower throughout for a noisy
        target and for a long schedule.
        """
        falling = min(2 * max(1 - step / end, 0), 1)
        return falling * self.work.noise_pace() * min(plan.USUAL_STEPS / end, 1) ** plan.LENGTH_EXPONENT

    def advance(
        self, member: Member, start: Descent, rows: Rows, stop: int, paces: tuple[float, float]
    ) -> Descent:
        """Runs one round from `start` towards the step number `stop`, and returns the optimiser's state.

        The learning rate's multiplier changes linearly, from `paces[0]` at `start` to `paces[1]` at `stop`.
        """
        work, began, left = self.work, monotonic(), stop - start.steps
        steps = math.ceil(left / math.ceil(left / work.plan.round_steps(work.plan.recipes[0], 2 * stop)))
        # Under a time limit, the first round is kept short, to measure the speed early.
        steps = (
            min(steps, 2 * plan.SHORTEST_ROUND) if work.plan.seconds and math.isinf(self.in_time) else steps
        )
        leg = Leg(steps, work.plan.batch, paces[0], (self.seed,), (paces[0] - paces[1]) / left)
        reached = work.advance(member, start, rows, leg)
        self.speeds.append(steps / max(monotonic() - began, 1e-9))
        speed = statistics.median_high(self.speeds[-3:])
        self.in_time = reached.steps + speed * plan.TIME_SHARE * max(work.problem.deadline - monotonic(), 0)
        return reached


def search(work: Work, state: LayerState, seed: int) -> Iterator[LayerState]:
    """Trains the stack without the validation rows, and yields the state after each round.

    The stack is validated at three marks: after a quarter of the steps, after half, and at the end of the
    search. At the halfway mark, the gain since the previous validation decides whether the steps are doubled.
    """
    rounds = _Rounds(work, seed)
    if (member := state.member(0, 0)) is None:
        member = Member(0, 0, start := work.start(0, 0, np.random.default_rng(seed)), start)
    while reached := member.latest:
        planned = work.plan.recipes[0].steps * state.stretch
        end, score = max(int(min(planned, rounds.in_time)), 4), None
        share = work.plan.search_share(end)
        marks = end // 4, end // 2, int(share * end)
        if stop := next((mark for mark in marks if mark > reached.steps), 0):
            paces = rounds.pace(reached.steps, end), rounds.pace(stop, end)
            reached = rounds.advance(member, reached, work.splits[0][0], stop, paces)
        # If the time limit sets the number of steps, the marks at which the stack is validated shift with
        # every round. The stack is then validated only at the last mark, or at the deadline.
        if reached.steps >= (stop if end == planned else marks[-1]) or monotonic() >= work.problem.deadline:
            score, before = work.validated(member, reached), member.score or math.inf
            if score.relative < before:
                member = replace(member, best=reached, score=score.relative)
            if stop == reached.steps == planned // 2 and work.plan.goes_on(
                state.stretch, 1 - score.relative / before
            ):
                state = replace(state, stretch=2 * state.stretch)
        member = replace(member, latest=None if reached.steps >= marks[-1] else reached)
        done = max(min(reached.steps / end, 0.99 * share), state.done)
        yield (state := replace(state, hurried=end < planned).after_round(member, score, done))


def finish(work: Work, state: LayerState, seed: int) -> Iterator[LayerState]:
    """Continues a kept stack from its search's best round, on all rows, while the learning rate falls to 0."""
    assert state.mix is not None
    (member,), rounds = state.members, _Rounds(work, seed)
    share = work.plan.search_share(member.best.steps / plan.SEARCH_SHARE)
    end = int(member.best.steps / share) if state.mix.weights[1] else 0
    while (start := member.refit or member.best).steps < (stop := int(min(end, rounds.in_time))):
        paces = rounds.pace(start.steps, end), 0.0
        member = replace(member, refit=rounds.advance(member, start, Rows(), stop, paces))
        yield (state := state.after_round(member, None, max(0.99 * start.steps / end, state.done)))
