"""Stochastic descent on a stack's weights. Its steps are a pure function of the weights, the rows and a seed.

The steps are Adam's. For the product layers, Adam works in the eigenvectors of the gradients' scatter over each
layer's inputs, which evens out the correlations within h (one-sided SOAP; Vyas and others, 2024).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.layers import compiled, plan
from dpoly.layers.rows import Gathered, joined
from dpoly.layers.state import Descent
from dpoly.layers.trainee import Trainee, csr_arrays
from dpoly.models.network import Array

POOL_SURPLUS = 8192  # Random masks are windows into a pool that has this many more values than one mask.


@dataclass(frozen=True)
class Leg:
    """What a share does in one round: `steps` steps on batches of `batch` rows, at `pace` times the recipe's rate."""

    steps: int
    batch: int
    pace: float
    seed: tuple[int, ...]


def first_descent(trainee: Trainee, rng: np.random.Generator) -> Descent:
    weights = trainee.first_weights(rng)
    axes = np.tile(np.eye(trainee.recipe.width, dtype=np.float32), (trainee.layers, 1, 1))
    return Descent(np.array([weights, weights, 0 * weights, 0 * weights]), 0 * axes, axes)


def merged(trainee: Trainee, before: Descent, shares: Sequence[Descent]) -> Descent:
    """The mean of the descents that went on from `before`, in new axes if those are due."""
    vectors, scatter = (
        np.mean([getattr(each, name) for each in shares], axis=0) if shares[1:] else getattr(shares[0], name)
        for name in ("vectors", "scatter")
    )
    mean = replace(shares[0], vectors=vectors, scatter=scatter)
    if before.steps and before.steps // plan.AXES_STEPS == mean.steps // plan.AXES_STEPS:
        return mean
    axes = np.linalg.eigh(scatter)[1]
    turn = (axes.transpose(0, 2, 1) @ mean.axes)[:, None]
    first, second = (trainee.parts(moment).factors for moment in vectors[2:])
    first[:], second[:] = turn @ first, turn**2 @ second
    return replace(mean, axes=axes)


def descend_share(
    parts: Sequence[Gathered], share: int, trainee: Trainee, start: Descent, leg: Leg
) -> Descent:
    rows = joined(parts)
    return descend(rows, np.arange(len(rows)), trainee, start, replace(leg, seed=(*leg.seed, share)))


@np.errstate(over="ignore", invalid="ignore")
def descend(rows: Gathered, chosen: Array, trainee: Trainee, start: Descent, leg: Leg) -> Descent:
    """The steps of a leg, on batches of the `chosen` rows. A step whose gradient overflows is left out."""
    steps, batch = leg.steps, leg.batch
    if not len(chosen):
        return replace(start, vectors=start.vectors.copy(), steps=start.steps + steps)
    rng, vectors, scatter = (
        np.random.default_rng([*leg.seed, start.steps]),
        start.vectors.copy(),
        start.scatter.copy(),
    )
    recipe, direction = trainee.recipe, np.empty_like(vectors[0])
    parts, gradient = trainee.parts(vectors[0]), trainee.parts(direction)
    axes, to_axes = start.axes[:, None], start.axes.transpose(0, 2, 1).copy()[:, None]
    edges = np.cumsum([0, parts.nodes.size, parts.gains.size])
    groups = [
        (
            *(each[first:end] for each in (*vectors[:2], direction)),
            np.float32(recipe.rate * leg.pace * rate),
            np.float32(decay),
        )
        for first, end, rate, decay in (
            (edges[0], edges[1], recipe.table_rate, recipe.decay),
            (edges[1], edges[2], plan.GAIN_RATE, recipe.decay),
            (edges[2] + parts.bias.size, None, 1, recipe.decay),
            (edges[2], edges[2] + parts.bias.size, 1, 0),
        )
    ]
    for step, arguments in enumerate(_batches(rows, chosen, trainee, steps, batch, rng), start.steps + 1):
        trainee.gradient(parts, *arguments, gradient)
        if not math.isfinite(length := math.sqrt(direction @ direction)):
            continue
        clip = 1 / max(length, 1)
        if step % plan.SCATTER_STEPS == 1:
            clipped = clip * gradient.factors
            scatter += plan.SCATTER_WEIGHT * ((clipped @ clipped.swapaxes(2, 3)).sum(axis=1) - scatter)
        gradient.factors[:] = to_axes @ gradient.factors
        size = math.sqrt(1 - plan.SECOND_MOMENTUM**step) / (1 - plan.MOMENTUM**step)
        factors = np.array([clip, 1 - plan.MOMENTUM, 1 - plan.SECOND_MOMENTUM, size], np.float32)
        compiled.adam_direction(direction, vectors[2], vectors[3], factors)
        gradient.factors[:] = axes @ gradient.factors
        recent = np.float32(1 / (1 + plan.AVERAGE_SHARE * (step - 1)))
        for group in groups:
            compiled.move(*group, recent)
    return replace(start, vectors=vectors, scatter=scatter, steps=start.steps + steps)


def _batches(
    rows: Gathered, chosen: Array, trainee: Trainee, steps: int, batch: int, rng: np.random.Generator
) -> Iterator[tuple[Any, list[tuple[Array, Array]], list[Array]]]:
    """For each step, the rows' values after any swaps, their targets and weights, and each layer's dropout mask."""
    basis, recipe = trainee.basis, trainee.recipe
    weight = rows.weight / (batch * rows.weight[chosen].mean())
    passes = [rng.permutation(chosen) for _ in range(math.ceil(steps * batch / len(chosen)))]
    order = np.concatenate(passes)[: steps * batch].reshape(steps, batch)

    def windows(chances: Array, each: int, value: Any) -> Iterator[list[Array]]:
        surplus = max(POOL_SURPLUS // len(chances), batch // 4)
        pool = (rng.random((batch + surplus, len(chances)), np.float32) < chances) * value
        return ([pool[i : i + batch] for i in starts] for starts in rng.integers(surplus, size=(steps, each)))

    kept = 1 - recipe.dropout
    masks = windows(np.append(np.full(recipe.width - 1, kept), 0), trainee.layers, np.float32(1 / kept))
    swaps = windows(basis.swaps, 1, True) if basis.swaps.any() else None
    if not basis.dense:
        matrix = csr_arrays(rows.X)
        room = 2 * np.diff(matrix[2])[order].sum(axis=1).max() + 1
        X = np.empty(room, np.float32), np.empty(room, np.uint32), np.zeros(batch + 1, np.uint32)
    for taken in order:
        swapped = next(swaps)[0] if swaps else np.zeros((0, 0), bool)
        targets = [(rows.y[:, taken], weight[taken])]
        if basis.dense:
            X, share = rows.X[taken], np.float32(recipe.blend * rng.random() ** 2)
            X += (swapped * (1 - share) + share if swaps else share) * (np.roll(X, 1, axis=0) - X)
            if share:
                others = np.roll(taken, 1)
                targets = [
                    (targets[0][0], (1 - share) * weight[taken]),
                    (rows.y[:, others], share * weight[others]),
                ]
        else:
            compiled.take_rows(matrix, taken, basis.column.view(np.uint32), swapped, X)
        yield X, targets, next(masks)
