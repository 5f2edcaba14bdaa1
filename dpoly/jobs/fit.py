"""Train a polynomial network: survey the targets, load the rows, plan, and follow the plan's states."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any
from warnings import warn

from dpoly.data.source import Source
from dpoly.engine.protocol import Backend
from dpoly.geco.loop import run
from dpoly.geco.settings import Settings
from dpoly.geco.state import State
from dpoly.geco.steps.precision import limits_the_fit
from dpoly.geco.steps.sensitivity import sensitivity
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.holdout import holdout
from dpoly.jobs.load import Loaded, Loading
from dpoly.jobs.log import Log, Observer, announced
from dpoly.jobs.prepare import prepare
from dpoly.jobs.warm_start import warm_start
from dpoly.models.model import Model
from dpoly.monitor.record import Record
from dpoly.scores import Scores


@dataclass(frozen=True)
class Fit:
    model: Model
    history: list[Record]
    seconds: float
    rounds: int
    resumed_at_step: int | None = None
    holdout: tuple[Scores, str] | None = None

    def summary(self) -> dict[str, Any]:
        """What `dpoly train --json` prints."""
        return {
            "task": self.model.task,
            "loss": self.model.loss,
            **self.model.result,
            "rounds": self.rounds,
            "passes": self.history[-1].passes,
            "fit_seconds": self.seconds,
            "load_seconds": self.history[0].seconds,
            "resumed_at_step": self.resumed_at_step,
        }


def fit(
    backend: Backend,
    source: Source,
    settings: Settings,
    *,
    validation: Source | None = None,
    warm: Model | None = None,
    observers: Sequence[Observer] = (),
    name: str = "fit",
    checkpoints: Checkpoints | None = None,
    score_holdout: bool = False,
) -> Fit:
    """`name` is the run's on the dashboard. `score_holdout` may cost a second, smaller fit."""
    deadline = monotonic() + (settings.max_seconds or float("inf"))
    with (
        checkpoints.guard() if checkpoints else nullcontext(),
        announced(backend, name, settings.parameters()) as dashboard,
        Loading(backend, log := Log([*dashboard, *observers]), deadline) as loading,
    ):
        with source.unchanged():
            prepared = prepare(backend, source, settings, validation, warm)
        data = loading.load(prepared, score_holdout)
        data, state = warm_start(warm, data) if warm else (data, None)
        if resumed := checkpoints and checkpoints.resume(data):
            state = resumed.state
            log.insert_earlier(resumed.records)
        for data, state in _states(loading, data, state):  # noqa: B020
            record = log.record(engine := data.problem.engine, state.phase, **_figures(state))
            if checkpoints:
                checkpoints.offer(data, state, log.records)
            log.tell(record)
        assert state is not None
        network = state.chosen.network.scaled(data.targets.scale)
        model = data.model(state, None if settings.curves else sensitivity(data.problem, network))
        scores = holdout(data, state) if score_holdout else None
    if not state.step:
        warn(
            "max_seconds passed before the first step, so the model is a constant. Allow more time.",
            stacklevel=1,
        )
    return Fit(
        model, log.records, log.seconds(), log.rounds(engine), resumed.state.step if resumed else None, scores
    )


def _states(loading: Loading, data: Loaded, state: State | None) -> Iterator[tuple[Loaded, State]]:
    """The plan's states. A trial that bytes were too coarse for is taken again, and the fit goes on, in float32."""
    free = data.settings.dtype == "auto"
    for reached in run(data.problem, data.plan, data.settings, state):
        in_time = monotonic() < data.problem.deadline
        if (
            in_time
            and (free or reached.phase == "done")
            and limits_the_fit(data.problem, reached.latest.network)
        ):
            if free:
                yield from _states(loading, loading.unrounded(data), state)
                return
            warn(
                "The fit is so close that rounding to int8 limits it. Leave dtype out, or set it to float32.",
                stacklevel=1,
            )
        yield data, (state := reached)


def _figures(state: State) -> dict[str, Any]:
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
    }
