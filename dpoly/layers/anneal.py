"""Training one stack on many rows, for a set number of steps whose rate ends at 0.

The search takes most of those steps. If the stack is kept, the rest are on the validation rows too. Under a time limit,
the steps are as many as the time allows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import monotonic

import numpy as np

from dpoly.blocks.block import Rows
from dpoly.layers import plan
from dpoly.layers.descent import Leg
from dpoly.layers.state import Descent, LayerState, Member
from dpoly.layers.work import Work


@dataclass
class _Schedule:
    """The descent ends at the step `end`, which is `most` unless time is short."""

    work: Work
    seed: int
    most: int
    end: int

    @classmethod
    def of(cls, work: Work, seed: int) -> "_Schedule":
        most = work.plan.most_steps(work.plan.recipes[0])
        # Until a round has been timed, the rounds are as short as they are without a limit.
        return cls(work, seed, most, min(most, work.plan.recipes[0].steps))

    def pace(self, step: int, end: int) -> float:
        """The rate is lower for a noisy target, and for a long descent."""
        falling = min(max(1 - step / end, 0) / (1 - plan.STEADY_SHARE), 1)
        return falling * self.work.noise_pace() * min(plan.USUAL_STEPS / end, 1) ** plan.LENGTH_EXPONENT

    def advance(
        self, member: Member, start: Descent, rows: Rows, stop: int, paces: tuple[float, float]
    ) -> Descent:
        """One round on the way to the step `stop`, at which the pace would have gone from the first to the second."""
        work, began = self.work, monotonic()
        steps = min(work.plan.round_steps(work.plan.recipes[0], self.end), stop - start.steps)
        easing = (paces[0] - paces[1]) / (stop - start.steps)
        reached = work.advance(
            member, start, rows, Leg(steps, work.plan.batch, paces[0], (self.seed,), easing)
        )
        left = (
            plan.TIME_SHARE * (work.problem.deadline - monotonic()) * steps / max(monotonic() - began, 1e-9)
        )
        self.end = int(min(self.most, reached.steps + max(left, 0)))
        return reached


def search(work: Work, state: LayerState, seed: int) -> Iterator[LayerState]:
    schedule, share = _Schedule.of(work, seed), plan.SEARCH_SHARE if work.plan.refits else 1.0
    if (member := state.member(0, 0)) is None:
        member = Member(0, 0, start := work.start(0, 0, np.random.default_rng(seed)), start)
    while member.latest:
        reached, score = member.latest, None
        if (stop := int(share * schedule.end)) > reached.steps:
            steady = int(plan.STEADY_SHARE * schedule.end)
            stop = steady if reached.steps < steady else stop
            paces = schedule.pace(reached.steps, schedule.end), schedule.pace(stop, schedule.end)
            reached = schedule.advance(member, reached, work.splits[0][0], stop, paces)
        is_over = reached.steps >= int(share * schedule.end)
        if is_over or (state.rounds + 1) % plan.VALIDATION_ROUNDS == 0:
            score = work.validated(member, reached)
            member = _judged(member, reached, score.relative)
        is_over |= member.misses >= plan.STALLS
        member = replace(member, latest=None if is_over else reached)
        state = replace(state, hurried=schedule.end < schedule.most and member.misses < plan.STALLS)
        yield (
            state := state.after_round(member, score, min(reached.steps / max(schedule.end, 1), 0.99 * share))
        )


def _judged(member: Member, reached: Descent, score: float) -> Member:
    if not score < (math.inf if member.score is None else member.score):
        return replace(member, misses=member.misses + 1)
    return replace(member, best=reached, score=score, misses=0)


def finish(work: Work, state: LayerState, seed: int) -> Iterator[LayerState]:
    """From the search's best round on, the rate falls to 0."""
    (member,), schedule = state.members, _Schedule.of(work, seed)
    assert state.mix is not None
    first = member.best.steps
    schedule.end = schedule.most = end = (
        int(first / plan.SEARCH_SHARE) if work.plan.refits and state.mix.weights[1] else 0
    )
    while (start := member.refit or member.best).steps < schedule.end:
        paces = schedule.pace(start.steps, end), 0.0
        member = replace(member, refit=schedule.advance(member, start, Rows(), schedule.end, paces))
        yield (state := state.after_round(member, None, 0.99 * start.steps / end))
