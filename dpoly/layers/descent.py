"""Stochastic descent on a stack's weights. The result is a pure function of the weights, the rows and a seed.

The optimiser is Adam. For a product layer with the gradient G, Adam works in the eigenvectors of the running
mean of G Gᵀ (the scatter matrix), which evens out the correlations among the entries of the layer's input.
This is one-sided SOAP (Vyas and others, 2024).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dpoly.blocks.block import Block
from dpoly.geco.plan import round_momentum
from dpoly.layers import compiled, plan
from dpoly.layers.rows import NodeRows, batches
from dpoly.layers.state import Descent
from dpoly.layers.trainee import TrainableStack
from dpoly.models.network import Array


@dataclass(frozen=True)
class Leg:
    """The schedule of one round for each parallel share: `steps` steps on batches of `batch` rows.

    The learning rate starts at `pace` times the recipe's, and `pace` falls by `easing` with each step.
    """

    steps: int
    batch: int
    pace: float
    seed: tuple[int, ...]
    easing: float = 0.0


def first_descent(trainee: TrainableStack, weights: Array) -> Descent:
    """The optimiser's state before any step: the given weights, zero moments, and identity eigenvectors."""
    axes = np.tile(np.eye(trainee.recipe.width, dtype=np.float32), (trainee.layers, 1, 1))
    return Descent(np.array([weights, weights, 0 * weights, 0 * weights]), 0 * axes, axes)


def merged(trainee: TrainableStack, before: Descent, shares: Sequence[Descent]) -> Descent:
    """Averages the optimiser states that the parallel `shares` reached in one round from the state `before`.

    With several shares, momentum from the previous round's move is added to the weights. When the scatter
    matrices' eigenvectors are due to be recomputed, Adam's moments are rotated into the new ones.
    """
    vectors, scatter = (
        np.mean([getattr(each, name) for each in shares], axis=0) if shares[1:] else getattr(shares[0], name)
        for name in ("vectors", "scatter")
    )
    mean = replace(shares[0], vectors=vectors, scatter=scatter)
    if momentum := round_momentum(len(shares)):
        vectors[0] += 0 if before.drift is None else momentum * before.drift
        mean = replace(mean, drift=vectors[0] - before.vectors[0])
    if before.steps and before.steps // plan.AXES_STEPS == mean.steps // plan.AXES_STEPS:
        return mean
    axes = np.linalg.eigh(scatter)[1]
    turn = (axes.transpose(0, 2, 1) @ mean.axes)[:, None]
    first, second = (trainee.parts(moment).factors for moment in vectors[2:])
    first[:], second[:] = turn @ first, turn**2 @ second
    return replace(mean, axes=axes)


def descend_share(block: Block, share: int, trainee: TrainableStack, start: Descent, leg: Leg) -> Descent:
    """The task of one parallel share in a round: takes the steps of `leg` on the rows of `block`."""
    rows, seed = NodeRows.of(block, trainee.basis), (*leg.seed, share)
    return descend(rows, np.arange(len(block)), trainee, start, replace(leg, seed=seed))


@np.errstate(over="ignore", invalid="ignore")
def descend(rows: NodeRows, chosen: Array, trainee: TrainableStack, start: Descent, leg: Leg) -> Descent:
    """Takes the steps of `leg` from `start`, on batches of the `chosen` rows, and returns the new state.

    Gradients are clipped to the norm 1. A step whose gradient overflows is skipped.
    """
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
    # Four groups of weights have their own learning rate and decay: the first layer's nodes, the columns'
    # gains, the output and product layers, and the bias.
    groups = [
        (
            *(each[first:end] for each in (*vectors[:2], direction)),
            recipe.rate * rate,
            np.float32(decay),
        )
        for first, end, rate, decay in (
            (edges[0], edges[1], recipe.table_rate, recipe.decay),
            (edges[1], edges[2], plan.GAIN_RATE, recipe.decay),
            (edges[2] + parts.bias.size, None, 1, recipe.decay),
            (edges[2], edges[2] + parts.bias.size, 1, 0),
        )
    ]
    scratch = trainee.scratch(batch)
    for step, arguments in enumerate(batches(rows, chosen, trainee, steps, batch, rng), start.steps + 1):
        trainee.gradient(parts, *arguments, scratch, gradient)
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
        pace = leg.pace - leg.easing * (step - start.steps - 1)
        for *arrays, rate, decay in groups:
            compiled.move(*arrays, np.float32(rate * pace), decay, recent)
    return replace(start, vectors=vectors, scatter=scatter, steps=start.steps + steps)
