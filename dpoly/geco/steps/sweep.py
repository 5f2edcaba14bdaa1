"""Stochastic descent on many rows (a "sweep"), by local SGD with outer momentum.

In each round, several disjoint subsets of the rows ("shares") take many minibatch steps in parallel from the
same weights, and the driver averages the results. A share's steps are a pure function of the weights and its
rows, so work lost with a worker can be repeated. The objective, the coordinates and the preconditioner are
those of the L-BFGS descent.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, TypeVar, cast

import numpy as np

from dpoly.blocks.block import Block, Rows
from dpoly.engine.protocol import Dealer
from dpoly.geco import plan
from dpoly.geco.problem import Problem
from dpoly.geco.state import Sweep
from dpoly.geco.steps.descent import objective, pack, penalty, unpack
from dpoly.geco.steps.preconditioner import inverse_hessian
from dpoly.linalg.krylov import Floats, unit_rows
from dpoly.linalg.lbfgs import Descent
from dpoly.models.network import Network

T = TypeVar("T")


@dataclass(frozen=True)
class Position:
    """The state of a stochastic descent. Its arrays are flat vectors from `pack`.

    `velocity` is the momentum buffer, and `average` the mean of the weights over the second half of the last
    round. `value` is the mean objective of that round's minibatches. `noise` is a moving average of gᵀPg, for
    a minibatch's gradient g and the preconditioner P. Both are 0 before the first round.
    """

    weights: Floats
    velocity: Floats
    average: Floats
    value: float = 0.0
    noise: float = 0.0


@dataclass(frozen=True)
class Steps:
    """What each share of the rows needs for one round of minibatch steps.

    The base learning rate is the one at which gradient noise would raise the objective by `excess`. It is
    raised to `least_rate`, as long as the noise then adds no more than `most_excess`. Step i uses `paces[i]`
    times that rate. `like` gives the shapes for unpacking the weights.
    """

    problem: Problem
    like: Network
    precondition: Callable[[Network], Network]
    excess: float
    most_excess: float
    least_rate: float
    paces: Floats


def descend(problem: Problem, sample: Problem, network: Network, sweep: Sweep) -> tuple[Network, Descent]:
    """Runs the rounds of `sweep` from a balanced network, and stops early at the deadline.

    The smaller problem `sample` is used to build the preconditioner and to detect divergence. A round that
    diverges is undone, and later rounds use a lower learning rate.
    """
    loss, gain = loss_and_gain(sample, network)
    # With a noisy target the model gains little over a constant, so the learning rate must be lower. The last
    # of the `rates` is a floor, so that all steps together still cover several Newton steps.
    excess = (plan.STEP_NOISE if sweep.anneals else plan.STEADY_NOISE) * min(loss, gain)
    rates = excess, plan.MOST_NOISE * loss, plan.SWEEP_NEWTON_STEPS / (sweep.steps * sweep.rounds)
    alone = replace(problem, engine=cast(Dealer, None), deadline=math.inf)
    watched = replace(sample.on_at_most(plan.CURVATURE_ROWS), deadline=math.inf)
    first, x = objective(watched, network)[0], pack(network)
    position, drift, trust, done = Position(x, 0 * x, x), 0 * x, 1.0, 0
    while done < sweep.rounds and (not done or monotonic() < problem.deadline):
        network = _unpacked(position.weights, network)
        precondition = inverse_hessian(
            replace(sample, deadline=math.inf), network, penalty(problem, network)[1]
        )
        steps = Steps(alone, network, precondition, *rates, trust * sweep.paces(done))
        rows, layout = sweep.window(problem.rows, done), problem.summary.layout
        engine, done = cast(Dealer, problem.engine), done + 1
        mean = mean_of(
            engine.deal(take_steps, steps, position, rows=rows, shares=sweep.shares, layout=layout)
        )
        mean = replace(mean, weights=mean.weights + plan.round_momentum(sweep.shares) * drift)
        with np.errstate(over="ignore", invalid="ignore"):
            values = [objective(watched, unpack(each, network))[0] for each in (mean.weights, mean.average)]
        if all(value <= plan.DIVERGENCE_FACTOR * first for value in values):
            position, drift = mean, mean.weights - position.weights
        else:
            position, drift, trust = (
                replace(position, velocity=0 * x),
                0 * x,
                trust / plan.DIVERGENCE_FACTOR**2,
            )
    descent = Descent(position.average, position.value or first, 1, converged=done == sweep.rounds)
    return _unpacked(position.average, network), descent


def _unpacked(weights: Floats, like: Network) -> Network:
    network = unpack(weights, like)
    return replace(network, outputs=unit_rows(network.outputs))


def loss_and_gain(sample: Problem, network: Network) -> tuple[float, float]:
    """The network's mean loss on `sample`, and by how much that is below the loss of the best constant."""
    constant = Network.zero(network.n_outputs, network.layer.shape[1], sample.precision)
    constant = replace(constant, intercept=sample.loss.constant(sample.summary.target_mean))
    loss, baseline = (sample.loss_and_gradient(each)[0] for each in (network, constant))
    return loss, max(baseline - loss, 0.0)


def mean_of(shares: Sequence[T]) -> T:
    """An instance of the same dataclass as the `shares`, in which each field is the mean of theirs."""
    fields = zip(*(vars(share).values() for share in shares), strict=True)
    return type(shares[0])(*(sum(each) / len(shares) for each in fields))


@dataclass(frozen=True)
class _Batch:
    """A minimal engine that runs a kernel on one minibatch. It ignores the row selection, and uses all rows."""

    block: Block

    def reduce(self, kernel: Callable[..., Any], *args: Any, rows: Rows) -> Any:
        return kernel(replace(self.block, digits=rows.digits), *args)


@np.errstate(over="ignore", invalid="ignore")
def take_steps(block: Block, share: int, steps: Steps, start: Position) -> Position:
    """Cuts one share's rows into equal minibatches, and takes a preconditioned momentum (heavy-ball) step on each.

    A minibatch whose gradient overflows is skipped.
    """
    x, velocity, noise, values, later = start.weights.copy(), start.velocity.copy(), start.noise, [], []
    total = np.zeros_like(x)
    for i, index in enumerate(np.array_split(np.arange(len(block)), len(steps.paces))):
        if not len(index):
            continue
        problem = replace(steps.problem, engine=cast(Dealer, _Batch(block.take(index))))
        value, gradient = objective(problem, unpack(x, steps.like))
        direction = pack(steps.precondition(unpack(gradient, steps.like)))
        if math.isfinite(value + (size := float(gradient @ direction))):
            noise += (size - noise) * (plan.NOISE_WEIGHT if noise else 1)
            usual, most = (
                4 * steps.excess / max(noise, 1e-300),
                4 * steps.most_excess / max(noise, size, 1e-300),
            )
            rate = min(max(usual, steps.least_rate), most, plan.HIGHEST_RATE) * float(steps.paces[i])
            velocity *= plan.STEP_MOMENTUM
            velocity -= (1 - plan.STEP_MOMENTUM) * rate * direction
            x += velocity
            values.append(value)
        if 2 * i + 1 >= len(steps.paces):
            total += x
            later.append(i)
    return Position(
        x, velocity, total / len(later) if later else x, float(np.mean(values or start.value)), noise
    )
