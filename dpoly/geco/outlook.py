"""Estimates how much of its plan a fit has completed. The estimate is only displayed, and never affects the fit."""

import math

from dpoly.geco.plan import ROUND_WORK, Plan, Shape, Stage, row_work
from dpoly.geco.rules import Once, Walk
from dpoly.geco.state import State

# The expected number of trials in a stage. A regularisation path on the first sample takes about
# FIRST_WALK_TRIALS. Other stages of several trials start near their answer, and take about LATER_TRIALS.
FIRST_WALK_TRIALS, LATER_TRIALS = 7, 2


def share_done(plan: Plan, shape: Shape, n_neurons: int, state: State) -> float:
    """The estimated fraction of the plan's work that is done, from 0 to 1.

    The current stage is expected to need at least half as many more trials as it has already run.
    """
    if state.stage == len(plan.stages):
        return 1.0
    work = [_usual_trials(plan, stage) * _trial_work(stage, shape, n_neurons) for stage in plan.stages]
    stage = plan.stages[state.stage]
    left = max(_usual_trials(plan, stage) - state.trials, state.trials / 2)
    if stage.effort.block == 1 and not state.latest.progress.complete:
        left = max(left, n_neurons - state.latest.network.n_units)
    return (sum(work[: state.stage]) + work[state.stage] * state.trials / (state.trials + left)) / sum(work)


def _usual_trials(plan: Plan, stage: Stage) -> int:
    if isinstance(stage.rule, Once):
        return 1
    return (
        FIRST_WALK_TRIALS
        if isinstance(stage.rule, Walk) and stage.rows == plan.stages[0].rows
        else LATER_TRIALS
    )


def _trial_work(stage: Stage, shape: Shape, n_neurons: int) -> float:
    """The relative cost of one trial of the stage.

    It counts only the square root of `stage.steps`, since a trial usually ends before its last allowed step.
    """
    vectors = shape.n_outputs + n_neurons * (stage.degree - 1)
    passes = math.sqrt(stage.steps) * max(stage.folds, 1) * stage.degree**2
    return passes * (stage.rows * row_work(shape.cells_per_row, vectors) + ROUND_WORK)
