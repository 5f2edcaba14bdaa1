"""The outer loop of a fit: runs the stages of a plan, and yields the state after each trial.

For each trial, the stage's rule proposes a penalty and a starting network, the solver takes its steps, the
result is validated, and the rule keeps or rejects it. A solver step is one iteration of the paper's loop: add
the best units, and refit (see `solvers/greedy.py`). `plan.py` defines stages and trials.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dpoly.blocks.block import Rows
from dpoly.errors import OutOfTime
from dpoly.geco import plan as constants
from dpoly.geco.plan import Plan, Stage
from dpoly.geco.problem import Problem
from dpoly.geco.settings import SOLVERS, Settings
from dpoly.geco.state import Penalty, State, Step, Trial
from dpoly.geco.steps.candidates import find_candidates, gain_on_other_rows
from dpoly.geco.steps.certificate import duality_gap
from dpoly.geco.steps.precision import fewest_digits
from dpoly.geco.steps.preconditioner import curvature_moments
from dpoly.geco.validation import splits, validate
from dpoly.models.network import Network


def run(problem: Problem, plan: Plan, settings: Settings, state: State | None = None) -> Iterator[State]:
    """Yields the state after each trial, resuming from `state` if given. The last state has the phase "done"."""
    starting, state = state is None, state or constant_state(problem)
    try:
        if starting:
            state = _on_stage_features(
                _with_first_penalty, _Trials(problem, plan.stages[0], settings, 0), state
            )
        while state.stage < len(plan.stages):
            stage = plan.stages[state.stage]
            if stage.rule.applies(state):
                state = stage.rule.judge(
                    _on_stage_features(_Trials.next, _Trials(problem, stage, settings, state.step), state)
                )
            # Stages with nothing to try are skipped before yielding, so that `state.stage` is the next one to
            # run.
            while state.stage < len(plan.stages) and not plan.stages[state.stage].rule.applies(state):
                state = state.next_stage()
            if stage.phase == "search":
                if plan.stages[state.stage].phase != "search":
                    state = _constant_if_better(problem, settings, state)
                state = replace(state, searched=state.chosen)
            yield state
        if plan.certify:
            state = _with_duality_gap(_Trials(problem, plan.stages[-1], settings, state.step), state)
    except OutOfTime:
        state = replace(state, stop_reason=state.stop_reason or "max_seconds")
    yield replace(state, phase="done", latest=state.chosen)


def _on_stage_features(work: Callable[["_Trials", State], State], trials: "_Trials", state: State) -> State:
    """Returns `work(trials, state)`, computed on only the frequent features where that is possible.

    It is possible if the stage's rows all lie within the sample `problem.frequent`. The networks are then
    restricted to that sample's features, and the latest trial's are expanded to all features afterwards.
    """
    problem = trials.problem
    if not (frequent := problem.frequent) or problem.rows.fraction * trials.stage.share > frequent.fraction:
        return work(trials, state)
    reached = work(replace(trials, problem=frequent.problem(problem)), state.with_networks(frequent.narrowed))
    empty = constant_state(problem).chosen.network
    networks = tuple(frequent.widened(network, empty) for network in reached.latest.networks)
    chosen = replace(reached.chosen, networks=state.chosen.networks)
    return replace(
        reached, chosen=chosen, latest=replace(reached.latest, networks=networks), searched=state.searched
    )


def constant_state(problem: Problem) -> State:
    """The state before any trial. Its network predicts the best constant."""
    intercept = problem.loss.constant(problem.summary.target_mean)
    network = replace(
        Network.zero(len(intercept), len(problem.summary.mean), problem.precision), intercept=intercept
    )
    trial = Trial(Penalty(math.inf, math.inf, math.inf), (network,))
    return State(trial, trial)


def _constant_if_better(problem: Problem, settings: Settings, state: State) -> State:
    """Replaces the search's chosen model by the constant model, if the constant validates better.

    The penalty is then set to admit no units and to hold the linear weights near 0, so that later stages keep
    the constant. A ridge that the user gave is respected, and the state is then returned unchanged.
    """
    found = state.chosen.validation
    if found is None or found.score <= found.constant_score or settings.linear_alpha != "auto":
        return state
    penalty = replace(state.chosen.penalty, linear=constants.CONSTANT_RIDGE).up_to(1)
    trial = replace(state.chosen, penalty=penalty, networks=constant_state(problem).chosen.networks)
    return replace(state, chosen=replace(trial, validation=replace(found, score=found.constant_score)))


def warm_state(plan: Plan, settings: Settings, network: Network, penalty: Penalty) -> State:
    """The state for a warm start, which continues from `network` in the plan's last stage.

    It keeps the earlier fit's `penalty`, except for the terms that the settings give.
    """
    trial = Trial(given_penalty(settings, penalty), (network,), room=max(settings.neurons, network.n_units))
    return State(trial, trial, step=1, stage=len(plan.stages) - 1)


def given_penalty(settings: Settings, penalty: Penalty) -> Penalty:
    """`penalty`, with each term that the user has set replaced by the user's value.

    A given alpha also sets the defaults of the ridge and of the penalty on cubes.
    """
    if settings.alpha != "auto":
        penalty = replace(_penalty_from_alpha(float(settings.alpha)), frequency_power=penalty.frequency_power)
    given = {
        "linear": settings.linear_alpha,
        "cubes": settings.cube_alpha,
        "frequency_power": settings.frequency_power,
    }
    numbers = {term: float(value) for term, value in given.items() if value != "auto"}
    return replace(penalty, **numbers).up_to(settings.degree)


def _penalty_from_alpha(alpha: float) -> Penalty:
    """The penalty with `alpha` on squares and cubes, and a fixed fraction of `alpha` as the ridge."""
    return Penalty(constants.LINEAR_SHARE * alpha, alpha, alpha)


def _with_first_penalty(trials: "_Trials", state: State) -> State:
    """The initial state with the penalty of the first trial.

    A search starts from a ridge so strong that it holds the linear weights near 0. Without a search, the
    penalty is the user's, or else is derived from the alpha at which the first square would enter.
    """
    settings, penalty = trials.settings, Penalty()
    power = (
        constants.FREQUENCY_POWERS[0]
        if settings.frequency_power == "auto"
        else float(settings.frequency_power)
    )
    trial = replace(state.chosen, penalty=replace(state.chosen.penalty, frequency_power=power))
    if trials.stage.phase == "search":
        problem = trials.problems(penalty)[0][0]
        curvature = curvature_moments(problem, trial.network)[0].mean() * problem.whitening.typical_variance
        counts = problem.whitening.counts
        width = 2 * len(counts.whole.counted) if counts and counts.whole else len(problem.summary.mean)
        ridge = curvature * (1 + width / problem.n_rows) / trials.stage.penalty_factor
        penalty = replace(trial.penalty, linear=_power_of_two(ridge))
    elif settings.alpha == "auto":
        # There are no rows to validate on. So alpha is the value at which the first square enters, lowered by
        # as many steps as a search would try without a gain before stopping.
        penalty = _penalty_from_alpha(
            constants.PATH_FACTOR**-constants.PATIENCE * trials.entry(trial, "squares").squares
        )
    return replace(
        state, chosen=replace(trial, penalty=given_penalty(settings, replace(penalty, frequency_power=power)))
    )


def _power_of_two(value: float) -> float:
    """The nearest power of 2. Snapping to it keeps rounding errors in the data from changing the penalties tried."""
    return 2.0 ** round(math.log2(max(value, 1e-10)))


def _with_duality_gap(trials: "_Trials", state: State) -> State:
    """The state with the duality gap of its chosen network. It is unchanged if a penalty is 0, which has no bound."""
    penalty = replace(state.chosen.penalty, squares=reported_alpha(state))
    if not 0 < min(penalty.linear, penalty.squares) < math.inf:
        return state
    gap, norm = duality_gap(trials.problems(penalty)[0][0], state.chosen.network)
    return replace(
        state, gap=gap, chosen=replace(state.chosen, progress=replace(state.chosen.progress, leading=norm))
    )


def reported_alpha(state: State) -> float:
    """The finite value of alpha that is reported for a fit.

    If the chosen penalty admits no squares, its alpha is infinite. The result is then the alpha at which the
    first square would enter or, if that is unknown, the alpha that corresponds to the chosen ridge.
    """
    penalty = state.chosen.penalty
    if math.isfinite(penalty.squares):
        return penalty.squares
    return state.entry_alpha or penalty.linear / constants.LINEAR_SHARE


@dataclass(frozen=True)
class _Trials:
    """Runs the trials of one stage. `step` is the number of trials so far in the fit, and seeds the random draws."""

    problem: Problem
    stage: Stage
    settings: Settings
    step: int

    def problems(self, penalty: Penalty) -> list[tuple[Problem, Rows | None]]:
        """For each of the stage's validation splits, the problem on its training rows, and its validation
        rows or None.
        """
        stage = self.stage
        problem = replace(self.problem, penalty=penalty.up_to(stage.degree).times(stage.penalty_factor))
        each: Sequence[tuple[Rows, Rows | None]] = splits(problem.summary)[: stage.folds] or [
            (problem.rows, None)
        ]
        return [
            (replace(problem, rows=replace(rows, fraction=rows.fraction * stage.share)), held)
            for rows, held in each
        ]

    def entry(self, trial: Trial, term: str) -> Penalty:
        """The trial's penalty, with `term` ("squares" or "cubes") set to the value at which the first such unit enters.

        That value is the score of the best candidate unit. For squares on sparse counts, this also chooses
        the frequency power whose candidates would gain most on the validation rows.
        """
        held, powers = self.problems(trial.penalty)[0][1], [trial.penalty.frequency_power]
        if (
            term == "squares"
            and held
            and self.problem.whitening.counts
            and self.settings.frequency_power == "auto"
        ):
            powers = list(constants.FREQUENCY_POWERS)

        def attempt(power: float) -> tuple[float, Penalty]:
            only = replace(Penalty(math.inf, math.inf, math.inf, power), **{term: 0.0})
            problem, scales = replace(self.problems(only)[0][0], penalty=only).rescaled()
            network = replace(trial.network, layer=trial.network.layer / scales)
            rng = np.random.default_rng([self.settings.seed, self.step])
            count = constants.block_size(self.settings.neurons, len(problem.summary.mean))
            found = find_candidates(problem, network, self.settings, count, rng)
            gain = (
                gain_on_other_rows(replace(problem, rows=held), network, found)
                if held and powers[1:]
                else 0.0
            )
            value = _power_of_two(found.leading / problem.alpha_unit / self.stage.penalty_factor)
            return gain, replace(trial.penalty, frequency_power=power, **{term: value})

        return max(map(attempt, powers), key=lambda each: each[0])[1]

    def next(self, state: State) -> State:
        """Runs one more trial, and returns the state with that trial as its `latest`. The rule has not yet
        judged it.
        """
        stage, start = self.stage, self.stage.rule.propose(state, self.entry)
        problems, room = self.problems(start.penalty), start.room or self.settings.neurons
        # A validation split that has no network from an earlier trial starts from the constant model.
        constant = constant_state(self.problem).chosen.network
        networks = [*start.networks, *[constant] * len(problems)]
        if stage.effort.integers:
            digits = fewest_digits(problems[0][0], networks[0], stage.effort.tol)
            problems = [
                (replace(each, rows=replace(each.rows, digits=digits)), held) for each, held in problems
            ]
        steps = [
            self._steps(problem, networks[fold], fold, stage.rule.iterations_left(state), room)
            for fold, (problem, _) in enumerate(problems)
        ]
        fitted = tuple(network for network, _ in steps)
        rivals = [*state.chosen.networks, *[None] * len(problems)]
        # After stochastic descent, only a sample is scored. Scoring all validation rows would take as long as
        # the trial.
        most = stage.effort.sweep.scored_rows if stage.effort.sweep else math.inf
        held = [(each, rows, fitted[i], rivals[i]) for i, (each, rows) in enumerate(problems) if rows]
        rows, progress = round(problems[0][0].n_rows), steps[0][1]
        validation, costs = (
            validate(held, state.chosen.score, most) if held else None,
            self._costs(start.penalty, fitted[0]),
        )
        trial = Trial(start.penalty, fitted, stage.penalty_factor, rows, progress, validation, costs, room)
        opened = (
            math.isinf(state.chosen.penalty.squares)
            and math.isfinite(trial.penalty.squares)
            and not state.trials
        )
        return replace(
            state,
            latest=trial,
            phase=stage.phase,
            step=state.step + 1,
            trials=state.trials + 1,
            iterations=state.iterations + max(progress.iterations, 1),
            entry_alpha=constants.PATH_FACTOR * trial.penalty.squares if opened else state.entry_alpha,
        )

    def _costs(self, penalty: Penalty, network: Network) -> dict[str, float]:
        """What each term of `penalty` adds to the objective of `network` in this stage."""
        problem, scales = self.problems(penalty)[0][0].rescaled()
        return problem.penalty.costs(network, scales)

    def _steps(self, problem: Problem, network: Network, fold: int, iterations: int, room: int) -> Step:
        """Takes the trial's solver steps on one validation split. `room` is the limit on the number of units."""
        effort = replace(self.stage.effort, iterations=min(self.stage.effort.iterations, iterations))
        # If the limit on units has been raised, each step adds proportionally more units, so that the network
        # still fills in the same number of steps.
        effort = replace(
            effort, block=self.settings.block(effort.block * max(room // (self.settings.neurons or 1), 1))
        )
        settings, rng = (
            replace(self.settings, n_neurons=room),
            np.random.default_rng([self.settings.seed, self.step, fold]),
        )
        problem, scales = problem.rescaled()
        network = network.affine() if effort.restart else network
        network = replace(network, layer=network.layer / scales)
        # This is GECO's loop: each solver step adds the best new units, and then refits the weights.
        for _ in range(self.stage.steps):
            network, progress = SOLVERS[self.settings.method].step(problem, network, settings, effort, rng)
            if progress.complete or network.n_units >= room:
                break
        leading = progress.leading and progress.leading / problem.alpha_unit
        return replace(network, layer=network.layer * scales), replace(progress, leading=leading)
