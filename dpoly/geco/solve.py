"""A whole fit, as a generator of states: start, choose alpha, step until settled, certify."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dpoly.errors import DpolyError
from dpoly.geco.moments import DENSE_WIDTH
from dpoly.geco.problem import Problem
from dpoly.geco.schedule import Schedule
from dpoly.geco.search import can_search, scored, search, splits, validate
from dpoly.geco.state import Effort, State, Trial
from dpoly.geco.steps.candidates import find_candidates
from dpoly.geco.steps.certificate import duality_gap
from dpoly.geco.steps.descent import descend
from dpoly.models.network import Network

LINEAR_SHARE = 0.5  # of alpha, for the linear weights
PATIENCE = 3  # steps without a better validation score, for early stopping
CERTIFY_WORK = 4e9  # rows x features², up to which the gap is computed unasked


def solve(
    problem: Problem, schedule: Schedule, classify: bool, state: State | None = None
) -> Iterator[State]:
    """The states that follow `state`, or those of a new fit. The last has the phase "done"."""
    _check(problem, schedule)
    if state is None:
        yield (state := _start(problem, schedule))
    if state.phase == "search":
        for state in search(problem, schedule, state, classify):  # noqa: B020
            yield state
    if state.phase == "fit":
        yield from _fit(problem, schedule, state, classify)


def warm_state(schedule: Schedule, network: Network, alpha: float, ridge: float) -> State:
    """A state that goes on from a fitted network, with its penalty unless the settings give one."""
    if schedule.settings.alpha != "auto":
        alpha, ridge = float(schedule.settings.alpha), LINEAR_SHARE * float(schedule.settings.alpha)
    ridge = ridge if schedule.settings.linear_alpha == "auto" else float(schedule.settings.linear_alpha)
    return State(network, alpha, ridge, "fit", step=1, stage=len(schedule.stages(schedule.summary.rows)) - 1)


def _check(problem: Problem, schedule: Schedule) -> None:
    settings = schedule.settings
    if settings.solver == "corrective" and schedule.n_outputs > 1:
        raise DpolyError("The corrective solver fits one output or two classes. Use refined or greedy.")
    if settings.early_stopping and not splits(problem.summary):
        raise DpolyError("Early stopping needs two groups of rows or more, or a validation set.")
    unpenalised = 0 in (settings.alpha, settings.linear_alpha)
    if settings.certify is True and (unpenalised or not schedule.convex or not problem.summary.narrow):
        raise DpolyError(
            f"A duality gap needs one output, a penalty above 0, and at most {DENSE_WIDTH} features. "
            "Leave certify out."
        )


def _start(problem: Problem, schedule: Schedule) -> State:
    """The best affine function, and for alpha="auto" the penalty at which a first unit would enter."""
    settings, summary = schedule.settings, problem.summary
    network = Network.zero(schedule.n_outputs, len(summary.mean))
    searching = settings.alpha == "auto" and can_search(summary)
    validating = searching or settings.early_stopping
    first = replace(problem, rows=splits(summary)[0][0]) if validating else problem
    if schedule.solver.revises or searching:
        first = first.on_at_most(schedule.sizes(first.n_rows)[0])
    effort = schedule.rough(first.n_rows) if schedule.solver.revises else schedule.final(first.n_rows)

    alpha = settings.alpha
    if alpha == "auto":
        constant, _ = descend(replace(first, ridge=1e6), network, 5, 1e-3)
        rng = np.random.default_rng([settings.seed, 0])
        entry = find_candidates(first, constant, settings, 4, rng).leading
        sampled = first.rows.fraction < 1  # then the rows are many, and support a unit or two at least
        # A power of 2, so that rounding in the data does not move the path.
        alpha = 2.0 ** np.ceil(np.log2(max(entry, 1e-4)) - 1e-3) / (
            16 if not searching else 4 if sampled else 1
        )
    state = replace(warm_state(schedule, network, float(alpha), LINEAR_SHARE * float(alpha)), stage=0)
    first = replace(first, alpha=state.alpha, ridge=state.ridge)
    network, descent = descend(first, network, effort.iterations, effort.tol)
    phase = "search" if searching else "fit"
    return replace(state, network=network, phase=phase, objective=descent.value, rows=round(first.n_rows))


def _fit(problem: Problem, schedule: Schedule, state: State, classify: bool) -> Iterator[State]:
    settings, summary = schedule.settings, problem.summary
    problem, held = replace(problem, alpha=state.alpha, ridge=state.ridge), None
    if settings.early_stopping or summary.held_out_rows:
        training, held = splits(summary)[0]
        problem = replace(problem, rows=training)
    stages = schedule.stages(problem.n_rows)

    while True:
        stage, last = stages[min(state.stage, len(stages) - 1)], state.stage >= len(stages) - 1
        here = replace(
            problem.on_at_most(stage.rows),
            alpha=problem.alpha * stage.boost,
            ridge=problem.ridge * stage.boost,
        )
        effort = stage.effort
        if last and schedule.solver.revises:
            effort = replace(effort, iterations=min(effort.iterations, settings.max_iter - state.count))
        rng = np.random.default_rng([settings.seed, state.step])
        step = schedule.solver.step(here, state.network, settings, effort, rng)
        count = state.count + (max(step.iterations, 1) if last else 1)
        state = replace(state.after(step, here), alpha=problem.alpha, ridge=problem.ridge, count=count)
        if held:
            state, score = scored(state, validate(here, held, step.network), classify)

        if not last:
            if step.settled or state.count >= stage.steps:
                state = replace(state, stage=state.stage + 1, count=0)
        elif settings.early_stopping and (state := _track_best(state, score)).stale >= PATIENCE:
            reason = "early_stopping"
            break
        elif step.settled:
            reason = "max_neurons" if 0 < settings.n_neurons <= step.network.n_units else "converged"
            break
        elif schedule.solver.revises and state.count >= settings.max_iter:
            reason = "max_iter"
            break
        if last and _certifies(problem, schedule) and _gap_is_cheap(problem, CERTIFY_WORK / 10):
            state = replace(state, gap=duality_gap(problem, state.network)[0])
        yield state

    if state.best is not None and state.stale:
        kept = schedule.solver.step(
            problem, state.best.networks[0], replace(settings, n_neurons=0), Effort(0, 0), rng
        )
        assert held is not None
        state, _ = scored(state.after(kept, problem), validate(problem, held, kept.network), classify)
    if _certifies(problem, schedule):
        gap, norm = duality_gap(problem, state.network)
        state = replace(state, gap=gap, leading=norm)
    intercept = problem.loss.canonical_intercept(state.network.intercept)
    state = replace(state, network=replace(state.network, intercept=intercept))
    yield replace(state, phase="done", stop_reason=reason, best=None)


def _track_best(state: State, score: float) -> State:
    if state.best is None or score < state.best.score:
        return replace(state, best=Trial(state.alpha, state.ridge, (state.network,), score), stale=0)
    return replace(state, stale=state.stale + 1)


def _certifies(problem: Problem, schedule: Schedule) -> bool:
    holds = (
        schedule.settings.solver == "refined" and schedule.convex and problem.alpha > 0 and problem.ridge > 0
    )
    if schedule.settings.certify != "auto":
        return holds and bool(schedule.settings.certify)
    return holds and _gap_is_cheap(problem, CERTIFY_WORK)


def _gap_is_cheap(problem: Problem, work: float) -> bool:
    width = len(problem.summary.mean)
    return problem.summary.narrow and max(problem.n_rows, 4 * width) * width**2 <= work
