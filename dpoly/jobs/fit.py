"""Train a polynomial network: survey, load, whiten, and follow the solver's states."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.data.sample import SAMPLE_BYTES, with_sample
from dpoly.data.source import Source
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.geco.moments import fit_whitening, summarize
from dpoly.geco.problem import Problem
from dpoly.geco.schedule import Schedule, workspace
from dpoly.geco.search import splits
from dpoly.geco.settings import Settings
from dpoly.geco.solve import solve, warm_state
from dpoly.geco.state import State
from dpoly.geco.steps.sensitivity import sensitivity
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.holdout import holdout
from dpoly.jobs.log import Log, Observer, announced
from dpoly.jobs.prepare import prepare
from dpoly.losses.coding import TargetCoding
from dpoly.models.model import Model
from dpoly.models.network import Network
from dpoly.models.polynomial import Polynomial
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
    with (
        checkpoints.guard() if checkpoints else nullcontext(),
        announced(backend, name, settings.parameters()) as dashboard,
    ):
        log = Log([*dashboard, *observers])
        prepared = prepare(backend, source, settings, validation)
        settings, coding, blocks = prepared.settings, prepared.targets, prepared.loaders()
        room = workspace(settings, coding.n_outputs, source.X.shape[1])
        with backend.hold(blocks, room) as engine, ExitStack() as stack:
            summary = summarize(engine)
            log.add(engine, "loaded")
            schedule = Schedule(settings, summary, coding.n_outputs, prepared.loss.flat_at_good_rows)
            if settings.device == "cpu" and (fraction := _driver_share(schedule)):
                engine = stack.enter_context(with_sample(engine, fraction, summary.mean, summary.unit))
            whitening, deviation = fit_whitening(engine, summary, settings.whiten, settings.seed)
            log.add(engine, "whitened")
            problem = Problem(engine, summary, whitening, prepared.loss)
            resumed = checkpoints and checkpoints.resume(problem)
            state = _warm_start(warm, problem, schedule, coding) if warm else None
            if resumed:
                state = resumed.state
                log.insert_earlier(resumed.records)
            for state in solve(problem, schedule, settings.task == "classify", state):  # noqa: B020
                record = log.record(engine, state.phase, **_figures(state))
                if checkpoints:
                    checkpoints.offer(problem, state, log.records)
                log.tell(record)
            assert state is not None
            slopes = sensitivity(problem, state.network.scaled(coding.scale))
            scores = holdout(problem, schedule, state, prepared.coding) if score_holdout else None

    network = problem.to_x(state.network).scaled(coding.scale).normalized()
    network = replace(network, intercept=network.intercept + coding.offset)
    function = Polynomial(whitening.mean, network, deviation, slopes)
    flat = source.y is not None and len(source.y.shape) == 1 or coding.classes is not None
    result = _result(state, summary.rows)
    model = Model(
        function,
        source.schema,
        str(settings.task),
        settings.loss,
        coding.classes,
        flat,
        settings.parameters(),
        result,
    )
    return Fit(
        model, log.records, log.seconds(), log.rounds(engine), resumed.state.step if resumed else None, scores
    )


def _driver_share(schedule: Schedule) -> float:
    """The fraction of the rows that the first stage needs, or 0 if the driver should not keep them."""
    summary = schedule.summary
    training = summary.count(splits(summary)[0][0]) if splits(summary) else summary.rows
    fraction = 1.001 * schedule.sizes(training)[0] / training
    row_bytes = (len(summary.mean) + schedule.n_outputs + 3) * summary.dtype.itemsize
    return fraction if fraction < 1 and fraction * summary.rows * row_bytes <= SAMPLE_BYTES else 0


def _figures(state: State) -> dict[str, Any]:
    return {
        "step": state.step,
        "rows": state.rows,
        "neurons": state.network.n_units,
        "alpha": state.alpha,
        "objective": state.objective,
        "leading_eigenvalue": state.leading,
        "validation_loss": state.validation_loss,
        "validation_error": state.validation_error,
        "gap": state.gap,
    }


def _result(state: State, rows: int) -> dict[str, Any]:
    return {
        "rows": rows,
        "neurons": state.network.n_units,
        "alpha": state.alpha,
        "linear_alpha": state.ridge,
        "objective": state.objective,
        "gap": state.gap,
        "steps": state.step,
        "stop_reason": state.stop_reason,
    }


def _warm_start(model: Model, problem: Problem, schedule: Schedule, coding: TargetCoding) -> State:
    if model.kind != "polynomial":
        raise DpolyError("A warm start needs a polynomial network, and this is a VCA model.")
    network: Network = model.function.network
    same_classes = coding.classes is None or np.array_equal(model.classes, coding.classes)  # type: ignore[arg-type]
    if (
        not same_classes
        or network.n_outputs != schedule.n_outputs
        or model.schema.width != len(problem.summary.mean)
    ):
        raise DpolyError("A warm start needs the features and the classes or outputs of the earlier fit.")
    if network.n_units > schedule.settings.n_neurons or network.n_cubes and schedule.settings.depth == 2:
        raise DpolyError(
            f"A warm start cannot shrink the {network.n_units} neurons of the earlier fit, nor its depth."
        )
    network = replace(network, intercept=network.intercept - coding.offset).scaled(1 / coding.scale)
    return warm_state(schedule, problem.to_z(network), model.result["alpha"], model.result["linear_alpha"])
