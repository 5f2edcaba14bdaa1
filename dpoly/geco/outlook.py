"""How far a fit has come through its plan. These figures only inform the user, and steer nothing."""

from dpoly.geco.plan import ROUND_WORK, Plan, Shape, Stage, row_work
from dpoly.geco.rules import Once
from dpoly.geco.state import State

USUAL_TRIALS = 4  # A stage that ends by its own rule takes about this many trials.
PASS_WORK = ROUND_WORK / 20  # A pass on few rows costs about as much as this many multiplications.


def share_done(plan: Plan, shape: Shape, n_neurons: int, state: State) -> float:
    """The estimated share of the plan's work. A long stage is expected to go on for half as long again."""
    work = [_work(stage, shape, n_neurons) for stage in plan.stages]
    if state.stage == len(work):
        return 1.0
    left = max(USUAL_TRIALS - state.trials, state.trials / 2)
    if plan.stages[state.stage].effort.block == 1 and not state.latest.progress.complete:
        left = max(left, n_neurons - state.latest.network.n_units)
    return (sum(work[: state.stage]) + work[state.stage] * state.trials / (state.trials + left)) / sum(work)


def _work(stage: Stage, shape: Shape, n_neurons: int) -> float:
    vectors = shape.n_outputs + n_neurons * (stage.degree - 1)
    trials = 1 if isinstance(stage.rule, Once) else USUAL_TRIALS
    passes = trials * stage.steps * max(stage.folds, 1) * min(stage.effort.iterations, 10) * stage.degree
    return passes * (stage.rows * row_work(shape.cells_per_row, vectors) + PASS_WORK)
