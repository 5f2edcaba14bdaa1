"""Continuing to train an earlier model's stacks in a warm start, on all rows of the new fit.

The stacks have already seen most of those rows, so no rows can validate them. They therefore keep their
mixing weights, and take a fixed fraction of the steps that their original search chose.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from time import monotonic
from typing import Any

import numpy as np

from dpoly.blocks.block import Rows
from dpoly.layers import plan
from dpoly.layers.descent import Leg, first_descent
from dpoly.layers.guide import Guide
from dpoly.layers.mixing import Mix, Mixed
from dpoly.layers.plan import coarse
from dpoly.layers.state import LayerState, Member
from dpoly.layers.trainee import TrainableStack
from dpoly.layers.work import Work
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Array
from dpoly.models.products import Stack

Note = dict[str, Any]


def note_of(work: Work, member: Member, weight: float, steps: int) -> Note:
    """What a model records about a stack, besides its weights, so that a warm start can continue training it."""
    trainee, guide = work.trainee(member.recipe), work.first_state.guides[member.recipe]
    gains = trainee.parts((member.refit or member.best).average).gains.copy()
    return {
        "recipe": asdict(trainee.recipe),
        **asdict(guide),
        "gains": gains,
        "weight": float(weight),
        "steps": steps,
    }


def first_state(
    notes: Sequence[Note], noise: float, network_weight: float, places: Any, curves: Curves | None, width: int
) -> LayerState:
    """The initial training state of a warm start, from the earlier model's `notes`. It has no members yet.

    `places` has the index of each of the earlier model's features among the `width` features of the new fit.
    """
    guides = (_guide(note, places, curves, width) for note in notes)
    weights = np.array([network_weight, *(note["weight"] for note in notes)])
    return LayerState(
        tuple(plan.Recipe(**note["recipe"]) for note in notes), tuple(guides), noise, mix=Mix(weights, 1.0)
    )


def _guide(note: Note, places: Any, curves: Curves | None, width: int) -> Guide:
    """The earlier stack's `Guide`, mapped to the features of the new fit.

    A curve keeps its earlier knots. Where its range has grown, it gets new knots at the same density,
    including one at each end. Without curves, a new feature gets the median scale.
    """
    if curves is None:
        sizes = np.full(width, np.median(note["sizes"]))
        sizes[places[places >= 0]] = note["sizes"][places >= 0]
        return Guide(sizes, note["knots"])
    knots, found = places[note["knots"]], [np.zeros(0, np.intp)]
    for first, end in zip(curves.edges, curves.edges[1:] - 2, strict=False):
        if len(own := knots[(knots >= first) & (knots <= end)]):
            step = (own[-1] - own[0] + 1) // len(own)
            found += [np.unique([*range(first, own[0], step), *own, *range(end, own[-1], -step)])]
    return Guide(note["sizes"], np.concatenate(found))


def run(
    work: Work, stacks: Sequence[Stack], notes: Sequence[Note], lost: float, seed: int
) -> Iterator[LayerState]:
    """Continues training the earlier model's stacks, and yields the state after each round.

    Each of `stacks` has the mixing weight 1, and is a function of the new fit's centred features. `lost` is
    the fraction of what the earlier model explained that it fails to explain on the new data. Each stack
    takes that fraction of a full search's steps in addition.
    """
    state = work.first_state
    for place, (stack, note) in enumerate(zip(stacks, notes, strict=True)):
        if state.member(place, 0) is None:
            trainee = work.trainee(place)
            start = first_descent(
                trainee, _weights_of(stack, trainee, note["gains"], work.problem.whitening.mean)
            )
            state = replace(state, members=(*state.members, Member(place, 0, None, start, refit=start)))
    for place, (member, note) in enumerate(zip(state.members, notes, strict=True)):
        recipe, pace = state.recipes[place], plan.ONWARD_PACE * work.noise_pace()
        whole = max(note["steps"], recipe.steps if recipe.anneals else work.plan.most_steps(recipe))
        end = max(round(plan.ONWARD_SHARE * note["steps"] + coarse(lost) * whole), 2 * plan.RISING_STEPS)
        while (start := member.refit or member.best).steps < end:
            # Adam's moment estimates are unreliable in its first steps, so the learning rate warms up from 0
            # before it falls back to 0.
            is_rising = start.steps < plan.RISING_STEPS
            stop = plan.RISING_STEPS if is_rising else end
            easing = -pace / stop if is_rising else pace / (end - plan.RISING_STEPS)
            steps = min(work.plan.round_steps(recipe, whole), stop - start.steps)
            leg = Leg(
                steps,
                work.plan.batch,
                easing * ((0 if is_rising else end) - start.steps),
                (seed, place),
                easing,
            )
            member = replace(member, refit=work.advance(member, start, Rows(), leg))
            yield (state := state.after_round(member, None, (place + 0.99 * start.steps / end) / len(notes)))
            if monotonic() >= work.problem.deadline:
                return
    yield replace(state, done=1.0)


def result(work: Work, state: LayerState, notes: Sequence[Note]) -> Mixed:
    """The stacks after their further training, with the mixing weights of the earlier model."""
    assert state.mix is not None
    (first, *weights), members = state.mix.weights.tolist(), state.members
    stacks = tuple(
        work.stack(each, refitted=True).scaled(own) for each, own in zip(members, weights, strict=True)
    )
    kept = tuple(
        note_of(work, each, note["weight"], note["steps"]) for each, note in zip(members, notes, strict=True)
    )
    return Mixed(work.constant, first, sum(weights), stacks, (), 1.0, kept, state.noise)


def _weights_of(stack: Stack, trainee: TrainableStack, gains: Array, center: Floats) -> Array:
    """The trainable weights of least norm that reproduce `stack`, given the columns' `gains`.

    This is the inverse of `TrainableStack.stack`.
    """
    basis, weights = trainee.basis, trainee.first_weights(np.random.default_rng(0))
    parts, merge = trainee.parts(weights), basis.merge.tocsc()
    parts.gains[:] = gains if len(gains) == len(parts.gains) else np.median(gains)
    # For each node that any feature maps to, one feature maps to that node alone. The stack's weights for
    # that feature therefore give the node's row of the table.
    features, values = merge.argmax(axis=0).ravel(), merge.max(axis=0).toarray().ravel()
    table = stack.layer.T[features] / np.where(values > 0, values, np.inf)[:, None]
    # No feature maps to the root node of a categorical column, so its row of the table can be chosen freely.
    # The mean of the categories' rows makes the weights smallest.
    children = np.flatnonzero(basis.parent >= 0)
    np.add.at(sums := np.zeros_like(table), basis.parent[children], table[children])
    is_root = (
        (values == 0)
        & (basis.own > 0)
        & (basis.parent < 0)
        & ~np.isin(basis.column, basis.column[basis.line >= 0])
    )
    table[is_root] = (sums / (1 + np.bincount(basis.parent[children], minlength=len(table)))[:, None])[
        is_root
    ]
    own = np.where(basis.own > 0, basis.own, np.inf)[:, None]
    steps, along = (table - np.vstack([table, 0 * table[:1]])[basis.parent]) / own, basis.along[:, None] / own
    on_line = np.flatnonzero(basis.line >= 0)
    np.add.at(lines := np.zeros_like(table), basis.line[on_line], (along * steps)[on_line])
    lines /= 1 + np.bincount(basis.line[on_line], along[on_line, 0] ** 2, len(table))[:, None]
    gain = parts.gains[basis.column, None]
    parts.nodes[:] = (lines + steps - along * lines[basis.line]) * gain / (gain**2 + 1e-12)
    parts.bias[:] = stack.bias - stack.layer @ (center - basis.origin) + basis.mean @ table
    parts.factors[:], parts.outputs[:] = stack.factors, stack.outputs
    return weights
