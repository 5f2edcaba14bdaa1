"""Train a polynomial network: survey, load, whiten, and follow the solver's states."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.blocks.device import missing_gpu
from dpoly.data.blocks import Coding
from dpoly.data.sample import SAMPLE_BYTES, with_sample
from dpoly.data.source import Source
from dpoly.data.survey import survey
from dpoly.encoding.alignment import alignment
from dpoly.engine.protocol import Backend, Loader
from dpoly.errors import DpolyError
from dpoly.geco.moments import fit_whitening, summarize
from dpoly.geco.problem import Problem
from dpoly.geco.schedule import Schedule, workspace
from dpoly.geco.search import splits
from dpoly.geco.solve import solve, warm_state
from dpoly.geco.state import State
from dpoly.geco.steps.sensitivity import sensitivity
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.holdout import holdout
from dpoly.jobs.job import Job, loaders
from dpoly.jobs.log import Log, Observer, announced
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
    job: Job,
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
        announced(backend, name, job.parameters()) as dashboard,
    ):
        log = Log([*dashboard, *observers])
        job, coding, blocks = prepare(backend, source, job, validation)
        room = workspace(job.settings, coding.n_outputs, source.X.shape[1])
        with backend.hold(blocks, room) as engine, ExitStack() as stack:
            summary = summarize(engine)
            log.add(engine, "loaded")
            schedule = Schedule(
                job.settings, summary, coding.n_outputs, job.loss in ("logistic", "squared_hinge")
            )
            if job.device == "cpu" and (fraction := _driver_share(schedule)):
                engine = stack.enter_context(with_sample(engine, fraction, summary.mean, summary.unit))
            whitening, deviation = fit_whitening(engine, summary, job.settings.whiten, job.settings.seed)
            log.add(engine, "whitened")
            problem = Problem(engine, summary, whitening, job.loss_function())
            resumed = checkpoints and checkpoints.resume(problem)
            state = _warm_start(warm, problem, schedule, coding) if warm else None
            if resumed:
                state = resumed.state
                log.insert_earlier(resumed.records)
            for state in solve(problem, schedule, job.task == "classify", state):  # noqa: B020
                record = log.record(engine, state.phase, **_figures(state))
                if checkpoints:
                    checkpoints.offer(problem, state, log.records)
                log.tell(record)
            assert state is not None
            slopes = sensitivity(problem, state.network.scaled(coding.y_scale))
            scores = holdout(problem, schedule, state, coding) if score_holdout else None

    network = problem.to_x(state.network).scaled(coding.y_scale).normalized()
    network = replace(network, intercept=network.intercept + coding.y_mean)
    function = Polynomial(whitening.mean, network, deviation, slopes)
    flat = source.y is not None and len(source.y.shape) == 1 or coding.classes is not None
    result = _result(state, summary.rows)
    model = Model(
        function, source.schema, str(job.task), job.loss, coding.classes, flat, job.parameters(), result
    )
    return Fit(
        model, log.records, log.seconds(), log.rounds(engine), resumed.state.step if resumed else None, scores
    )


def prepare(
    backend: Backend, source: Source, job: Job, validation: Source | None
) -> tuple[Job, Coding, list[Loader]]:
    """Survey the targets, settle the job by them, and say how to load each block."""
    if job.device == "cuda":
        backend.require(missing_gpu)
        source = replace(source, for_gpu=True)
    pieces = source.pieces(backend)
    found = survey(backend, pieces)
    job = job.settled(found)
    coding = job.coding(source, found)
    blocks = loaders(source, pieces, coding)
    if validation is not None:
        if alignment(source.schema, validation.schema) is not None:
            raise DpolyError(
                "The validation store has other columns, or another order, than the training store. "
                "Import it with --like."
            )
        survey(backend, held := validation.pieces(backend))
        blocks += loaders(validation, held, replace(coding, held_out=True))
    return job, coding, blocks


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


def _warm_start(model: Model, problem: Problem, schedule: Schedule, coding: Coding) -> State:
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
    network = replace(network, intercept=network.intercept - coding.y_mean).scaled(1 / coding.y_scale)
    return warm_state(schedule, problem.to_z(network), model.result["alpha"], model.result["linear_alpha"])
