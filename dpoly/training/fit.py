"""Train a polynomial network: survey, load, whiten, and follow the solver's states."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.data.blocks import Coding
from dpoly.data.source import Source
from dpoly.data.survey import survey
from dpoly.engine.protocol import Backend, Engine
from dpoly.errors import DpolyError
from dpoly.geco.moments import fit_whitening, summarize
from dpoly.geco.problem import Problem
from dpoly.geco.schedule import Schedule, workspace
from dpoly.geco.sensitivity import sensitivity
from dpoly.geco.solve import solve, warm_state
from dpoly.geco.state import State
from dpoly.models.model import Model
from dpoly.models.network import Network
from dpoly.models.polynomial import Polynomial
from dpoly.monitor.record import Record
from dpoly.training.apply import alignment
from dpoly.training.job import Job, loaders

Observer = Callable[[Record], None]


@dataclass(frozen=True)
class Fit:
    model: Model
    history: list[Record]

    def summary(self) -> dict[str, Any]:
        """What `dpoly train --json` prints."""
        last = self.history[-1]
        loading = next((record.seconds for record in self.history if record.phase == "loaded"), 0.0)
        return {
            "task": self.model.task,
            "loss": self.model.loss,
            **self.model.result,
            "rounds": last.rounds,
            "fit_seconds": last.seconds,
            "load_seconds": loading,
        }


def fit(
    backend: Backend,
    source: Source,
    job: Job,
    *,
    validation: Source | None = None,
    warm: Model | None = None,
    observers: Sequence[Observer] = (),
) -> Fit:
    log = Log(observers)
    pieces = source.pieces(backend)
    found = survey(backend, pieces)
    job = job.settled(found)
    coding = job.coding(source, found)
    n_outputs = np.size(coding.y_mean) if coding.classes is None else len(coding.classes)
    n_outputs = 1 if coding.classes is not None and n_outputs == 2 else n_outputs
    blocks = loaders(source, pieces, coding, n_outputs)
    if validation is not None:
        if alignment(source.schema, validation.schema) is not None:
            raise DpolyError(
                "The validation store has other columns, or another order, than the training store."
            )
        survey(backend, held := validation.pieces(backend))
        blocks += loaders(validation, held, replace(coding, held_out=True), n_outputs)

    with backend.hold(blocks, workspace(job.settings, n_outputs, source.X.shape[1], source.sparse)) as engine:
        summary = summarize(engine)
        log.add(engine, "loaded")
        whitening, deviation = fit_whitening(engine, summary, job.settings.whiten, job.settings.seed)
        log.add(engine, "whitened")
        problem = Problem(engine, summary, whitening, job.loss_function())
        schedule = Schedule(job.settings, summary, n_outputs)
        state = warm and _warm_start(warm, problem, schedule, coding)
        for state in solve(problem, schedule, job.task == "classify", state):  # noqa: B020
            if state.phase != "done":
                log.add(engine, state.phase, state)
        assert state is not None
        slopes = sensitivity(problem, state.network.scaled(coding.y_scale))
        log.add(engine, "done", state)

    network = problem.to_x(state.network).scaled(coding.y_scale).normalized()
    network = replace(network, intercept=network.intercept + coding.y_mean)
    function = Polynomial(whitening.mean, network, deviation, slopes)
    flat = source.y is not None and len(source.y.shape) == 1 or coding.classes is not None
    result = _result(state, summary.rows)
    return Fit(
        Model(
            function, source.schema, str(job.task), job.loss, coding.classes, flat, job.parameters(), result
        ),
        log.records,
    )


class Log:
    """Turns states into records, and hands those to the observers."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self.records: list[Record] = []
        self._observers, self._start = observers, time.perf_counter()
        self._mark = (0.0, 0)

    def add(self, engine: Engine, phase: str, state: State | None = None) -> None:
        seconds, (before, visited) = time.perf_counter() - self._start, self._mark
        rate = (engine.rows_visited - visited) / max(seconds - before, 1e-9)
        record = Record(phase, seconds, engine.rounds, rate)
        if state is not None:
            record = replace(
                record,
                step=state.step,
                rows=state.rows,
                neurons=state.network.n_units,
                alpha=state.alpha,
                objective=state.objective,
                leading_eigenvalue=state.leading,
                validation_loss=state.validation_loss,
                validation_error=state.validation_error,
                gap=state.gap,
            )
        self._mark = (seconds, engine.rows_visited)
        self.records.append(record)
        for observer in self._observers:
            observer(record)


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
