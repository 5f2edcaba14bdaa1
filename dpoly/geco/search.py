"""alpha="auto": walk a warm-started path of penalties, and keep the one that validates best.

The path starts where the first neuron enters and halves alpha until the score stops improving.
On large data it starts on a sample, and goes on down each time the sample grows. On small data
every row validates once, and the linear weights then get a penalty of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dpoly.blocks.block import FOLDS, HELD_OUT, Rows
from dpoly.engine.protocol import Engine
from dpoly.geco.kernels import network as kernels
from dpoly.geco.moments import Summary
from dpoly.geco.problem import Problem
from dpoly.geco.schedule import Schedule
from dpoly.geco.state import State, Trial
from dpoly.models.network import Network

FEWEST_ROWS = 40  # below this, a validation score is noise
CROSS_VALIDATION_ROWS, CROSS_VALIDATION_WORK = 4000, 2e7
DELEGATE_WORK = 4e7  # a pass this cheap takes less time than a round trip through the scheduler
SEARCH_CELLS = 1.5e8  # the most data that the search trains on
VALIDATION_ROWS = 20_000  # at least, where there are that many
TIE = 0.02  # of the score: where the last trial comes this near the best, the fit goes between the two
LOWEST_ALPHA, PERFECT = 1e-10, 1e-9


@dataclass(frozen=True)
class Leg:
    """Multiply alpha and the ridge by these, from the best trial so far, until `patience` misses."""

    rows: float
    alpha: float
    ridge: float
    patience: int
    gain: float  # the share of the score that a trial must gain not to be a miss


def splits(summary: Summary) -> list[tuple[Rows, Rows]]:
    """The ways to split the rows into training and validation. Empty if there is none."""
    if summary.held_out_rows:
        return [(Rows(), Rows((HELD_OUT,)))]
    folds = [fold for fold in range(FOLDS) if 0 < summary.fold_rows[fold] < summary.rows]
    folds.sort(key=lambda fold: abs(summary.fold_rows[fold] / summary.rows - 1 / FOLDS) > 0.1)
    return [(Rows(tuple(f for f in range(FOLDS) if f != fold)), Rows((fold,))) for fold in folds]


def can_search(summary: Summary) -> bool:
    return bool(splits(summary)) and (summary.rows >= FEWEST_ROWS or summary.held_out_rows > 0)


def validate(problem: Problem, rows: Rows, network: Network) -> np.ndarray:
    """The weight of the validation rows, and the sums of `kernels.validate`."""
    held = replace(problem, rows=rows)
    held = held.on_at_most(max(VALIDATION_ROWS, held.n_rows * problem.rows.fraction))
    return np.array(
        problem.engine.reduce(kernels.validate, problem.point(network), rows=held.rows), dtype=float
    )


def scored(state: State, sums: np.ndarray, classify: bool) -> tuple[State, float]:
    """The state with its validation figures, and the one score that choices are made by.

    For classes that is the error rate plus the squared error of the probabilities (of the margins,
    for other losses). The log loss would let a few confident mistakes decide.
    """
    loss, squared, error = (float(total) for total in sums[1:] / (sums[0] or 1.0))
    state = replace(state, validation_loss=loss, validation_error=error if classify else None)
    return state, error + squared if classify else loss


def search(problem: Problem, schedule: Schedule, state: State, classify: bool) -> Iterator[State]:
    """A state after each trial. The last one has the chosen penalty and starts the fit."""
    summary = problem.summary
    small = summary.rows <= CROSS_VALIDATION_ROWS and schedule.work(summary.rows) <= CROSS_VALIDATION_WORK
    folds = splits(summary)[: FOLDS if small else 1]
    available = replace(problem, rows=folds[0][0]).n_rows
    most = min(available, SEARCH_CELLS / summary.cells_per_row) if summary.cells_per_row else available
    if not schedule.solver.revises:  # each of its trials is a whole fit
        most = schedule.sizes(most)[:2][-1]
    legs = _legs(schedule, most, summary.rows <= CROSS_VALIDATION_ROWS)

    while state.stage < len(legs):
        leg, chosen = legs[state.stage], state.chosen
        start = (state.latest if state.count else chosen) or Trial(
            state.alpha, state.ridge, (state.network,) * len(folds), np.inf
        )
        stride = 1 if schedule.solver.revises else 2
        ridge = leg.ridge if schedule.settings.linear_alpha == "auto" else 1.0
        trial = replace(start, alpha=start.alpha * leg.alpha**stride, ridge=start.ridge * ridge**stride)
        bare = replace(problem, engine=None)  # type: ignore[arg-type]
        arguments = (bare, schedule, state, trial, folds, leg.rows / available, classify)
        if schedule.work(leg.rows) <= DELEGATE_WORK:
            state, trial = problem.engine.delegate(_try_penalty, *arguments)
        else:
            state, trial = _try_penalty(problem.engine, *arguments)

        fresh = leg.alpha == leg.ridge == 1  # new rows, so that earlier scores do not compare
        better = fresh or chosen is None or trial.score < chosen.score * (1 - leg.gain)
        state = replace(
            state, latest=trial, chosen=trial if better else chosen, count=0 if better else state.count + 1
        )
        if fresh or state.count >= leg.patience or trial.alpha < LOWEST_ALPHA or trial.score < PERFECT:
            state = replace(state, stage=state.stage + 1, count=0)
        yield state

    chosen, latest = state.chosen, state.latest
    assert chosen is not None and latest is not None
    # More rows need less penalty: as 1/√rows if they are independent, and not at all if they repeat.
    shrink = (most / available) ** 0.25
    if len(folds) == 1 and latest.alpha == chosen.alpha / 2 and latest.score < chosen.score * (1 + TIE):
        shrink /= np.sqrt(2)
    network = chosen.networks[0]
    yield replace(
        state,
        phase="fit",
        network=network if schedule.solver.revises else network.affine(),
        validation_loss=None,
        validation_error=None,
        alpha=float(chosen.alpha * shrink),
        ridge=float(chosen.ridge * (shrink if schedule.settings.linear_alpha == "auto" else 1)),
        stage=schedule.stage_after(most),
        latest=None,
    )


def _legs(schedule: Schedule, rows: float, small: bool) -> list[Leg]:
    """A trial that is cut short gains from its extra iterations as well as from its penalty. So the
    less a trial converges, the more it must gain; and on a sample, later stages can still go lower."""
    sizes, legs = schedule.sizes(rows) if schedule.solver.revises else [rows], []
    for size in sizes:
        cheap = schedule.work(size) < 1e8 and schedule.solver.revises
        gain = 0.06 if size < rows else 0.005 if cheap else 0.02
        patience = 3 if cheap else 2 if len(sizes) == 1 else 1
        legs += [Leg(size, 1, 1, 1, gain), Leg(size, 1 / 2, 1 / 2, patience, gain)]
    moves = [(2.0, 2.0, 1)]
    if schedule.settings.linear_alpha == "auto":
        moves += [(1, 1 / 4, 2), (2, 1, 2), (1, 4, 1), (1 / 2, 1, 1)]
    return legs + [Leg(rows, *move, gain=0.01) for move in moves if small]


def _try_penalty(
    engine: Engine,
    problem: Problem,
    schedule: Schedule,
    state: State,
    trial: Trial,
    folds: list[tuple[Rows, Rows]],
    fraction: float,
    classify: bool,
) -> tuple[State, Trial]:
    """Fit each fold's network with the trial's penalty, and score them together."""
    settings, networks, sums = schedule.settings, [], np.zeros(4)
    if not schedule.solver.revises:  # grown anew for each penalty, in a few large steps
        settings = replace(settings, block_size=max(-(-settings.n_neurons // 4), 1))
    for fold, ((training, held), network) in enumerate(zip(folds, trial.networks, strict=True)):
        rows = replace(training, fraction=min(fraction, 1.0))
        here = replace(problem, engine=engine, rows=rows, alpha=trial.alpha, ridge=trial.ridge)
        if not schedule.solver.revises:
            network = network.affine()
        cheap = schedule.work(here.n_rows) < 1e8
        rng = np.random.default_rng([settings.seed, state.step, fold])
        for _ in range(4 if not schedule.solver.revises else 3 if cheap else 1 if schedule.convex else 2):
            effort = schedule.rough(here.n_rows, focus=network.n_units > 0)
            step = schedule.solver.step(here, network, settings, effort, rng)
            network = step.network
            if step.settled:
                break
        networks.append(network)
        sums += validate(here, held, network)
    state, score = scored(state.after(step, here), sums, classify)
    return state, replace(trial, networks=tuple(networks), score=score)
