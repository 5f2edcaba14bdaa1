"""The training loop of product layers, as a generator of states.

It has three phases. Each stack is trained with early stopping on validation rows (its search), the mixing
weights of the stacks and GECO's network are fitted, and the stacks that are kept are refitted on all rows.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic

import numpy as np

from dpoly.blocks.block import Rows
from dpoly.layers import anneal, plan
from dpoly.layers.descent import Leg
from dpoly.layers.mixing import Mix, Mixed, mix
from dpoly.layers.onward import note_of
from dpoly.layers.state import Descent, LayerState, Member
from dpoly.layers.work import Work


def run(work: Work, seed: int) -> Iterator[LayerState]:
    """Yields the state after each round, starting from `work.first_state`, until the end or the deadline.

    The last state has `done` equal to 1 only if the training finished.
    """
    state = work.first_state
    search, refit = (anneal.search, anneal.finish) if work.plan.anneals else (_searches, _refits)
    for phase in search, _mixing, refit:
        for state in phase(work, state, seed):  # noqa: B020
            yield state
            if monotonic() >= work.problem.deadline:
                return
    yield replace(state, score=None, done=1.0)


def result(work: Work, state: LayerState) -> Mixed | None:
    """The trained stacks with their mixing weights, or None if no stack is kept.

    If time ran out before the mixing weights were fitted, they are fitted here for the stacks as they stand.
    """
    found, stacks, twins, notes = state.mix or _mix(work, state), [], [], []
    for recipe in np.flatnonzero(found.weights[1:]):
        members, weight = (
            [each for each in _mixed_members(work, state) if each.recipe == recipe],
            found.weights[1 + recipe],
        )
        twins.append([work.stack(each, refitted=False).scaled(weight) for each in members])
        stacks += [work.stack(each, refitted=True).scaled(weight / len(members)) for each in members]
        notes += [note_of(work, each, weight / len(members), each.best.steps) for each in members]
    weights = float(found.weights[0]), float(found.weights[1:].sum())
    by_fold = tuple(zip(*twins, strict=True))
    return (
        Mixed(work.constant, *weights, tuple(stacks), by_fold, found.ratio, tuple(notes), state.noise)
        if stacks
        else None
    )


def _searches(work: Work, state: LayerState, seed: int) -> Iterator[LayerState]:
    """Trains each recipe on each validation split with early stopping, and yields the state after each round."""
    pairs = list(itertools.product(range(len(work.splits)), range(len(work.plan.recipes))))
    for turn, (fold, recipe) in enumerate(pairs):
        if state.mix or fold and _is_hopeless(work, state, recipe):
            continue
        if (member := state.member(recipe, fold)) is None:
            start = work.start(recipe, fold, np.random.default_rng([seed, fold, recipe]))
            member = Member(recipe, fold, start, start)
        most = work.plan.most_steps(work.plan.recipes[recipe])
        earlier = (each.score for each in state.members if each.fold == fold and each.recipe < recipe)
        earlier_score = min((score for score in earlier if score is not None), default=math.inf)
        while member.latest:
            leg = _leg(work, member, member.latest, most, seed)
            reached = work.advance(member, member.latest, work.splits[fold][0], leg)
            score = work.validated(member, reached)
            member = _after_validation(member, reached, score.relative, most, earlier_score)
            done = (turn + (reached.steps / most if member.latest else 1)) / len(pairs)
            yield (state := state.after_round(member, score, plan.SEARCH_SHARE * done))


def _after_validation(
    member: Member, reached: Descent, score: float, most_steps: int, earlier_score: float
) -> Member:
    """Applies early stopping after a round of a search, and returns the updated member.

    The round ended in the optimiser state `reached`, with the validation `score`. `earlier_score` is the best
    score of the earlier recipes on the same split.
    """
    before = math.inf if member.score is None else member.score
    is_starting = reached.steps < plan.FIRST_STEPS and min(score, before) > 1 - plan.LEAST_EARLY_GAIN
    misses = 0 if is_starting or score < before * (1 - plan.PROGRESS) else member.misses + 1
    is_over = misses >= plan.PATIENCE or reached.steps >= most_steps
    if score < before:
        rounds_left = (most_steps - reached.steps) / (reached.steps - member.best.steps)
        is_over |= (
            not is_starting and score * (score / before) ** rounds_left > plan.TRAILING_RATIO * earlier_score
        )
        member = replace(member, best=reached, score=score)
    slowings = member.slowings + (misses > 0 and misses % plan.SLOWING_ROUNDS == 0)
    return replace(member, latest=None if is_over else reached, misses=misses, slowings=slowings)


def _mixing(work: Work, state: LayerState, seed: int) -> Iterator[LayerState]:
    if state.mix is None:
        yield replace(state, mix=_mix(work, state), score=None)


def _refits(work: Work, state: LayerState, seed: int) -> Iterator[LayerState]:
    """Continues each kept stack from its best round on all rows, and yields the state after each round."""
    assert state.mix is not None
    for place, member in enumerate(state.members):
        is_kept = work.plan.refits and state.mix.weights[1 + member.recipe] > 0
        share = plan.LATEST_REFIT_SHARE if work.problem.summary.by_time else plan.REFIT_SHARE
        end = int(member.best.steps * (1 + share * is_kept))
        while (start := member.refit or member.best).steps < end:
            member = replace(
                member, refit=work.advance(member, start, Rows(), _leg(work, member, start, end, seed))
            )
            done = plan.SEARCH_SHARE + (1 - plan.SEARCH_SHARE) * place / len(state.members)
            yield (state := state.after_round(member, None, done))


def _leg(work: Work, member: Member, start: Descent, end: int, seed: int) -> Leg:
    """The steps and learning rate of a member's next round, which stops by the step number `end`."""
    # A refit continues from the search's best round, so it ignores the cuts of the learning rate that came
    # after that round.
    pace = plan.SLOWING ** (member.slowings - (0 if member.latest else member.misses // plan.SLOWING_ROUNDS))
    if start.steps >= plan.FIRST_STEPS:
        pace *= work.noise_pace(member.score)
    recipe = work.plan.recipes[member.recipe]
    steps = min(work.plan.round_steps(recipe, work.plan.most_steps(recipe)), end - start.steps)
    return Leg(steps, work.plan.batch, pace, (seed, member.fold, member.recipe))


def _is_hopeless(work: Work, state: LayerState, recipe: int) -> bool:
    """Whether the recipe has no score on the first split, or one far worse than that of GECO's network."""
    first = state.member(recipe, 0)
    return (
        first is None or first.score is None or first.score > plan.HOPELESS_RATIO * work.held(0).first_score()
    )


def _mixed_members(work: Work, state: LayerState) -> list[Member]:
    """The stacks that take part in the mix.

    These are the stacks of the first validation split, and of each later split on which all searches have
    ended. Recipes that validate far worse than GECO's network are left out, unless all of them do.
    """
    recipes = [each.recipe for each in state.members if each.fold == 0]
    recipes = [recipe for recipe in recipes if not _is_hopeless(work, state, recipe)] or recipes
    members = [each for each in state.members if each.recipe in recipes and not (each.fold and each.latest)]
    folds = Counter(each.fold for each in members)
    return [each for each in members if folds[each.fold] == len(recipes)]


def _mix(work: Work, state: LayerState) -> Mix:
    """Fits the mixing weights of GECO's network and each recipe, on the validation rows of all usable splits."""
    parts = []
    for fold, members in itertools.groupby(_mixed_members(work, state), lambda each: each.fold):
        outputs = np.pad(work.held(fold).outputs, ((0, len(work.plan.recipes)), (0, 0), (0, 0)))
        for member in members:
            outputs[1 + member.recipe] = (
                work.stack(member, refitted=False).limited(work.outputs(member, member.best).T).T
            )
        parts.append((outputs, work.held(fold).y, work.held(fold).weight))
    outputs, y, weight = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
    return mix(replace(work.held(0), outputs=outputs, y=y, weight=weight), work.plan.optional)
