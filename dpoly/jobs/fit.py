"""Train a polynomial network: survey the targets, load the rows, plan, and follow the plan's states."""

from collections.abc import Sequence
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
from dpoly.geco.steps.sensitivity import sensitivity
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.holdout import holdout
from dpoly.jobs.load import load
from dpoly.jobs.log import Log, Observer, announced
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
        load(
            backend,
            source,
            settings,
            validation,
            warm,
            log := Log([*dashboard, *observers]),
            deadline,
            score_holdout,
        ) as data,
    ):
        data, state = warm_start(warm, data) if warm else (data, None)
        if resumed := checkpoints and checkpoints.resume(data):
            state = resumed.state
            log.insert_earlier(resumed.records)
        engine = data.problem.engine
        for state in run(data.problem, data.plan, data.settings, state):  # noqa: B020
            record = log.record(engine, state.phase, **_figures(state))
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
