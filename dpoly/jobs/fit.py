"""Train a polynomial network from start to finish.

`fit` surveys the targets, loads the rows, plans the stages, runs the GECO solver through them, trains any
product layers, and scores the model.

A fit with curves (a learnt piecewise-linear function of each column) is also compared with a rival model that
has none, and starts again if the rival validates better. See `dpoly.jobs.rivals`.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any
from warnings import warn

from dpoly.engine.protocol import Backend
from dpoly.errors import UnexpectedGap
from dpoly.geco import loop
from dpoly.geco.outlook import share_done
from dpoly.geco.settings import Settings
from dpoly.geco.state import State
from dpoly.geco.steps.precision import rounding_limits_the_fit
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.constrained import balanced, warn_of_opposed_columns
from dpoly.jobs.finish import finished
from dpoly.jobs.holdout import FRESH_TWIN, Holdout, deep_twins, network_twins, trial_score, trial_validation
from dpoly.jobs.layers import Layered, train_layers
from dpoly.jobs.load import Loaded, Loading
from dpoly.jobs.log import Log, Observer, announced
from dpoly.jobs.prepare import prepare
from dpoly.jobs.prepared import Prepared
from dpoly.jobs.retraining import retraining
from dpoly.jobs.rivals import straighter_fit
from dpoly.jobs.warm_start import Warm, warm_start, with_earlier_layers
from dpoly.layers.plan import NETWORK_TIME
from dpoly.layers.state import LayerState
from dpoly.models.model import Model
from dpoly.monitor.record import Record
from dpoly.monitor.run import Run
from dpoly.sources.source import Source

_ACTIVITIES = {"search": "choosing alpha", "fit": "fitting"}
# The progress estimate assumes that product layers take this fraction of a fit's time.
LAYERS_SHARE = 0.5


@dataclass(frozen=True)
class Fit:
    """A finished fit: its model, the record of its run, its preparation, and its validation scores if it has any."""

    model: Model
    run: Run
    prepared: Prepared
    holdout: Holdout | None = None

    @property
    def history(self) -> list[Record]:
        return self.run.records

    @property
    def seconds(self) -> float:
        return self.history[-1].seconds

    @property
    def rounds(self) -> int:
        return self.history[-1].rounds

    @property
    def resumed_at_step(self) -> int | None:
        return self.summary()["resumed_at_step"]

    def summary(self) -> dict[str, Any]:
        """Return the result that `dpoly train --json` prints."""
        return dict(self.run.result or {})


def fit(
    backend: Backend,
    source: Source,
    settings: Settings,
    *,
    validation: Source | None = None,
    warm: Model | None = None,
    observers: Sequence[Observer] = (),
    name: str = "fit",
    run: Run | None = None,
    checkpoints: Checkpoints | None = None,
    may_refit: bool | None = False,
    started: float | None = None,
) -> Fit:
    """Train a model on `source`.

    `warm` is an earlier model to start from. Progress is recorded in `run`, or in a new run called `name`,
    and each record is passed to the `observers`.

    `may_refit` says whether a second fit may be run just to obtain a validation score. None allows it only if
    the driver holds all rows.

    `settings.max_seconds` counts from `started`, a time on the monotonic clock, or by default from this call.
    """
    settings = checkpoints.settings if checkpoints else settings
    deadline = (started or monotonic()) + (settings.max_seconds or float("inf"))
    with (
        nullcontext(run) if run else announced(backend, Run("train", name)) as run,
        checkpoints.guard() if checkpoints else nullcontext(),
        Loading(log := Log(observers, run), deadline) as loading,
    ):
        run.settings, run.activity = settings.parameters(), "loading the data"
        run.detail = (
            f"{source.rows:,} rows of {len(source.schema.columns or ()) or source.schema.width:,} features"
        )
        run.data = f"{run.data} ({run.detail})" if run.data else run.detail
        given = source
        source, earlier = retraining(backend, source, settings, warm) if warm else (source, None)
        saved = checkpoints.encoding if checkpoints else None
        # The first attempt assumes that pixels and embeddings have no missing values, which saves a pass over
        # the data. If loading raises UnexpectedGap, the second attempt prepares for missing values.
        for has_gaps in (False, True):
            with suppress(*[UnexpectedGap] * (not has_gaps)):
                with source.unchanged():
                    prepared = prepare(backend, source, settings, validation, saved, has_gaps, earlier)
                data = loading.load(prepared, may_refit, in_full=bool(checkpoints and checkpoints.has_layers))
                break
        data, state, start = warm_start(earlier, data) if earlier and earlier.resumes else (data, None, None)
        if resumed := checkpoints and checkpoints.resume(data):
            state = resumed.state
            log.insert_earlier(resumed.records)
        job = _Job(loading, log, checkpoints, may_refit, start, deadline)
        data, state, iterations, layered = job.train(data, state, resumed.layers if resumed else None)
        run.activity, run.detail, started = "scoring", "", monotonic()
        model, scores = job.scored_model(data, state, iterations, layered)
        if may_refit and model.function.n_layers and start and not scores and monotonic() < deadline:
            # The layers of a warm start have been trained on every row, which leaves no rows to validate on.
            # The validation score therefore comes from a separate fit from scratch with the same settings.
            loading.close()
            fresh = fit(
                backend, given, replace(data.settings, max_seconds=None), name=f"{name}, for its score"
            )
            scores = replace(fresh.holdout, method=FRESH_TWIN) if fresh.holdout else None
            run.validation = scores.validation() if scores else None
            model = replace(model, result=model.result | {"validation": run.validation})
        scoring = monotonic() - started
        figures = {"step": model.result["steps"], "layers": model.function.n_layers}
        done = log.record("done", **_figures(state) | figures)
        if checkpoints and layered.state:
            checkpoints.offer(data, state, [*run.records, done], layered.state, layered.mixed)
        log.add(done)
        # The run's record outlives the fit, so the log drops its engine, which would keep the blocks in
        # memory.
        log.follow(None)
        run.score_seconds, run.result = (
            scoring,
            _result(model, run.records, resumed.step if resumed else None),
        )
    if not state.step:
        warn(
            "max_seconds passed before the first step, so the model is a constant. Allow more time.",
            stacklevel=1,
        )
    elif settings.layers not in ("auto", model.function.n_layers):
        warn(
            "max_seconds passed before the product layers, so the model has none. Allow more time.",
            stacklevel=1,
        )
    return Fit(model, run, data.prepared, scores)


@dataclass(frozen=True)
class _Job:
    """The objects that the steps of one fit share. `warm` is the earlier model whose weights the fit starts from."""

    loading: Loading
    log: Log
    checkpoints: Checkpoints | None
    may_refit: bool | None
    warm: Warm | None
    deadline: float

    def train(
        self, data: Loaded, state: State | None, saved: LayerState | None
    ) -> tuple[Loaded, State, int, Layered]:
        """Fit the GECO network and any product layers, and start again without curves if that validates better.

        `state` and `saved` are the states from which the network and the layers continue, if any. Return the
        loaded data, the network's final state, the number of solver iterations after the search for alpha,
        and the layers.
        """
        log, checkpoints = self.log, self.checkpoints
        while True:
            begun, layer_plan = monotonic(), data.prepared.layer_plan(data.shape)
            # A fit whose rows are all on the driver is quick. Its comparison with the model without curves is
            # then postponed until the product layers are trained, so that their gain counts too.
            rival_waits = layer_plan is not None and data.plan.driver_share == 1
            if data.shape.before_stack:
                data = data.until(begun + NETWORK_TIME * (self.deadline - begun))
            data, state, iterations, rival = _follow_plan(
                self.loading,
                data,
                state,
                log,
                None if saved else checkpoints,
                layer_plan is not None,
                rival_waits,
            )
            data, layered, needed = data.until(self.deadline), Layered(), monotonic() - begun
            if layer_plan and not rival:
                layered = train_layers(
                    data, layer_plan, state, saved, iterations, self.warm, log, checkpoints
                )
                if rival_waits and layered.finished:
                    rival = _rival(data, state, needed, layered.mixed.ratio if layered.mixed else 1.0)
            if (
                data.shape.before_stack
                and state.stop_reason == "max_seconds"
                and not (layered.mixed or rival)
            ):
                # The network was stopped early to leave time for product layers, but no layers were kept. The
                # network therefore continues training for the remaining time.
                start = replace(state, stop_reason=None) if state.step else None
                data, state, iterations, rival = _follow_plan(
                    self.loading, data, start, log, None, False, False
                )
            if not rival:
                return data, state, iterations, layered
            log.run.records, log.run.validation, log.run.progress = [], None, None
            data, state, saved = self.loading.load(rival, self.may_refit), None, None

    def scored_model(
        self, data: Loaded, state: State, iterations: int, layered: Layered
    ) -> tuple[Model, Holdout | None]:
        """Return the final model, with its intervals and other additions, and its validation scores if it has any."""
        run, model, twins, warm = self.log.run, data.model(state, layered.mixed), None, self.warm
        # A warm start's weights may have been trained on any training row, so only a separate validation set
        # can give an unbiased score.
        has_seen = warm is not None and data.prepared.validation is None
        if warm and data.prepared.layer_plan(data.shape) and not layered.mixed:
            model = with_earlier_layers(model, warm)
        elif layered.mixed and not has_seen:
            mixed = replace(layered.mixed, twins=(layered.mixed.stacks,)) if warm else layered.mixed
            twins = deep_twins(state, layered.networks, mixed)
        elif not layered.mixed:
            may_refit = (
                data.may_refit(self.may_refit) or self.may_refit is None and _needs_twin(data, model, warm)
            )
            twins = network_twins(data, state, may_refit, iterations, has_seen)
        if (earlier := data.prepared.earlier) and earlier.may_leak and data.prepared.validation is None:
            twins, has_seen = None, True
        if state.step and data.settings.is_constrained:
            warn_of_opposed_columns(data, model, state.chosen.network)
            model = balanced(data, model, state.chosen.network)
        model, scores = finished(data, model, twins) if state.step else (model, None)
        run.validation = scores.validation() if scores else None if has_seen else run.validation
        reason = state.stop_reason if layered.finished else "max_seconds"
        ending = {"steps": state.step + layered.rounds, "stop_reason": reason, "validation": run.validation}
        if earlier:
            ending["drift"] = earlier.moved
        return replace(model, result=model.result | ending), scores


def _needs_twin(data: Loaded, model: Model, warm: Warm | None) -> bool:
    """Return whether to run a second fit without the validation rows, in order to calibrate prediction intervals.

    A regression needs one unless the earlier model of a warm start has intervals or the time is up. The
    second fit is run only if the search for alpha left no network that can serve instead.
    """
    return (
        model.task == "regress" and not (warm and warm.model.spread) and monotonic() < data.problem.deadline
    )


def _follow_plan(
    loading: Loading,
    data: Loaded,
    state: State | None,
    log: Log,
    checkpoints: Checkpoints | None,
    has_layers: bool,
    rival_waits: bool,
) -> tuple[Loaded, State, int, Prepared | None]:
    """Run the GECO solver through the planned stages, logging progress and saving checkpoints.

    Return the loaded data, the last state, the number of solver iterations after the search for alpha, and
    the rival. The rival is None unless a model without curves validated better, in which case this fit stops
    after its search. `rival_waits` leaves that comparison to the caller.

    The final "done" record is not logged here, because the caller logs it after scoring.
    """
    run, stages, iterations = log.run, data.plan.stages, 0

    def share(state: State) -> float:
        return share_done(data.plan, data.shape, data.settings.neurons, state) * (
            1 - LAYERS_SHARE * has_layers
        )

    since = monotonic(), share(state) if state else 0.0

    def enter(stage: int) -> None:
        run.stage = min(stage + 1, len(stages))
        run.activity = _ACTIVITIES[stages[run.stage - 1].phase]

    run.stages, run.progress = len(stages) + has_layers, since[1]
    run.detail = "on the driver's copy of the rows" if data.plan.driver_share == 1 else ""
    enter(state.stage if state else 0)
    for data, state in _states(loading, data, state):  # noqa: B020
        record = log.record(state.phase, **_figures(state))
        search_is_over = state.phase == "search" and stages[state.stage].phase != "search"
        if search_is_over and not rival_waits and (rival := _rival(data, state, monotonic() - since[0])):
            return data, state, iterations, rival
        iterations += state.latest.progress.iterations * (state.phase == "fit")
        enter(state.stage)
        run.advance(share(state), since, data.problem.deadline)
        if state.chosen.validation:
            run.validation = trial_validation(data, state.chosen.validation)
        if checkpoints:
            checkpoints.offer(data, state, [*run.records, record])
        if state.phase != "done":
            log.add(record)
    assert state is not None
    return data, state, iterations, None


def _rival(data: Loaded, state: State, needed: float, ratio: float = 1.0) -> Prepared | None:
    """Return the preparation of a fit without curves if that validates better and there is time to run it.

    `needed` is the number of seconds that this fit has taken, and at least that many must remain. `ratio` is
    the factor by which product layers have changed the validation loss.
    """

    def has_time() -> bool:
        return data.problem.deadline - monotonic() > needed

    return rival if has_time() and (rival := straighter_fit(data, state, ratio)) and has_time() else None


def _result(model: Model, records: list[Record], resumed_at_step: int | None) -> dict[str, Any]:
    """Return the model's result together with the fit's timings and its counts of rounds and passes."""
    return {
        "task": model.task,
        "loss": model.loss,
        **model.result,
        "rounds": records[-1].rounds,
        "passes": records[-1].passes,
        "fit_seconds": records[-1].seconds,
        "load_seconds": records[0].seconds,
        "resumed_at_step": resumed_at_step,
    }


def _states(loading: Loading, data: Loaded, state: State | None) -> Iterator[tuple[Loaded, State]]:
    """Yield each state that the solver reaches, together with the data on which it was reached.

    If rounding the features to int8 limits a trial's accuracy and the dtype is "auto", the rows are reloaded
    in float32, the trial is repeated, and the fit continues. If the user asked for int8, a warning is given
    instead.
    """
    dtype_is_auto = data.settings.dtype == "auto"
    for reached in loop.run(data.problem, data.plan, data.settings, state):
        in_time = monotonic() < data.problem.deadline
        if (
            in_time
            and (dtype_is_auto or reached.phase == "done")
            and rounding_limits_the_fit(data.problem, reached.latest.network)
        ):
            if dtype_is_auto:
                yield from _states(loading, loading.unrounded(data), state)
                return
            warn(
                "The fit is so close that rounding to int8 limits it. Leave dtype out, or set it to float32.",
                stacklevel=1,
            )
        yield data, (state := reached)


def _figures(state: State) -> dict[str, Any]:
    """Return the fields of a progress record for the state's latest trial."""
    trial = state.latest
    penalty = trial.penalty.times(trial.penalty_factor).finite()
    return {
        "step": state.step,
        "rows": trial.rows,
        "neurons": trial.network.n_units,
        "alpha": penalty["squares"],
        "linear_alpha": penalty["linear"],
        "cube_alpha": penalty["cubes"],
        "objective": trial.progress.objective,
        "leading_eigenvalue": trial.progress.leading,
        "validation_loss": trial.validation and trial.validation.loss,
        "validation_error": trial.validation and trial.validation.error,
        "gap": state.gap,
        "validation_score": trial.validation and trial_score(trial.validation),
        "kept": trial.network is state.chosen.network,
    }
