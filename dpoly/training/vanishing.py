"""Fit VCA: generators of all rows, or of each class with a linear classifier on their absolute values."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dpoly.data.blocks import Coding
from dpoly.data.source import Source
from dpoly.data.survey import survey
from dpoly.engine.block import TRAINING, Rows
from dpoly.engine.derived import KEPT_BYTES, Derived
from dpoly.engine.protocol import Backend, Engine
from dpoly.errors import DpolyError
from dpoly.geco import settings as geco
from dpoly.geco.moments import Summary, fit_whitening, summarize
from dpoly.geco.problem import Problem
from dpoly.geco.schedule import Schedule
from dpoly.geco.search import can_search, scored, splits, validate
from dpoly.geco.solve import solve
from dpoly.geco.state import State
from dpoly.losses import Logistic
from dpoly.models.model import Model
from dpoly.models.polynomial import Polynomial
from dpoly.models.vanishing import Vanishing
from dpoly.training.job import loaders
from dpoly.vca.degrees import fit_bases, fit_frame
from dpoly.vca.settings import Settings

TOL = 1e-6  # for all rows at once
TOLS = tuple(0.4 / 2**i for i in range(12))  # that a classifier tries, in turn
UNVALIDATED_TOL, UNVALIDATED_ALPHA = 0.1, 1e-3
PATIENCE = 3
SEARCH_ROWS = 60_000


def fit_vca(
    backend: Backend,
    source: Source,
    settings: Settings,
    task: str | None,
    status: Callable[[str, str], None] = lambda topic, detail: None,
) -> tuple[Model, dict[str, Any]]:
    """The model, and what the fit took. `task` is "classify", "transform", or None to go by y."""
    start, width = time.perf_counter(), source.X.shape[1]
    settings.check_size(width, [source.rows])
    source = replace(source, y=None) if task == "transform" else source
    pieces = source.pieces(backend)
    found = survey(backend, pieces)
    task = task or ("classify" if source.y is not None and found.guess_task() == "classify" else "transform")
    if task == "transform" and settings.alpha != "auto":
        raise DpolyError("alpha is the penalty of a classifier. Leave it out.")
    if settings.standardize is None:
        settings = replace(settings, standardize=task == "classify")
    classes = found.classes() if task == "classify" else None
    n_sets = 1 if classes is None else len(classes)
    settings.check_size(width, [-(-found.rows // n_sets)] * n_sets)
    coding = Coding(
        np.dtype(float),
        settings.seed,
        classes,
        weight_scale=found.weight / found.rows,
        group_folds=found.group_folds(settings.seed),
    )
    pieces = [replace(piece, y=None) for piece in pieces] if classes is None else pieces

    room = settings.workspace(width, n_sets) + KEPT_BYTES * (classes is not None)
    with backend.hold(loaders(source, pieces, coding), room) as engine:
        frame = fit_frame(engine, settings)
        if classes is None:
            status("finding generators", "")
            tol = TOL if settings.tol == "auto" else float(settings.tol)
            function, result = fit_bases(engine, frame, 1, settings, tol, TRAINING), dict[str, Any](tol=tol)
        else:
            function, result = _Classifier(engine, summarize(engine), frame, coding, settings).fit(status)
    result = {"rows": found.rows, "generators": function.n_generators, **result}
    loss = None if classes is None else "logistic"
    model = Model(function, source.schema, task, loss, classes, classes is not None, asdict(settings), result)
    return model, {"rounds": engine.rounds, "fit_seconds": time.perf_counter() - start}


@dataclass(frozen=True)
class _Classifier:
    engine: Engine
    summary: Summary
    frame: Vanishing
    coding: Coding
    settings: Settings

    def fit(self, status: Callable[[str, str], None]) -> tuple[Vanishing, dict[str, Any]]:
        tol = self._choose_tol(status) if self.settings.tol == "auto" else float(self.settings.tol)
        status("fitting", f"tol {tol:.3g}")
        function = self._bases(tol, TRAINING)
        while not function.n_generators and self.settings.tol == "auto":
            function = self._bases(tol := 2 * tol, TRAINING)
        if not function.n_generators:
            raise DpolyError(
                f"No polynomial vanishes on any class to within tol {tol:g}. Raise tol or max_degree."
            )
        problem, state, deviation = self._linear(function, TRAINING)
        linear = Polynomial(
            problem.whitening.mean, problem.to_x(state.network), deviation, np.zeros_like(deviation)
        )
        return replace(function, linear=linear), {
            "tol": tol,
            "alpha": state.ridge,
            "objective": state.objective,
        }

    def _choose_tol(self, status: Callable[[str, str], None]) -> float:
        """Halve it until validation has stopped improving. One that changes no count is not tried again."""
        if not can_search(self.summary):
            return UNVALIDATED_TOL
        training, held = splits(self.summary)[0]
        training = replace(training, fraction=min(SEARCH_ROWS / self.summary.rows, 1.0))
        scores: dict[float, float] = {}
        counts = None
        for tol in TOLS:
            function = self._bases(tol, training)
            if not function.n_generators:
                break
            if counts == (counts := [basis.counts for basis in function.bases]):
                continue
            problem, state, _ = self._linear(function, training)
            state, scores[tol] = scored(state, validate(problem, held, state.network), classify=True)
            status(
                "choosing tol",
                f"{tol:.3g} gives {function.n_generators} generators, error {state.validation_error:.2%}",
            )
            if min(scores, key=scores.__getitem__) in list(scores)[:-PATIENCE]:
                break
        return min(scores, key=scores.__getitem__, default=1.0)

    def _bases(self, tol: float, rows: Rows) -> Vanishing:
        assert self.coding.classes is not None
        return fit_bases(self.engine, self.frame, len(self.coding.classes), self.settings, tol, rows)

    def _linear(self, function: Vanishing, rows: Rows) -> tuple[Problem, State, Any]:
        """GECO with no neurons is a distributed logistic regression."""
        engine = Derived(self.engine, function.sizes, function.n_generators, self.summary.rows)
        summary = summarize(engine, rows.fraction)
        whitening, deviation = fit_whitening(engine, summary, True, self.settings.seed)
        problem = Problem(engine, summary, whitening, Logistic(), rows)
        alpha = self.settings.alpha
        if alpha == "auto":
            alpha = min(UNVALIDATED_ALPHA, 1 / summary.rows**1.5)
        settings = geco.Settings(
            0,
            alpha=alpha,
            linear_alpha=alpha,
            tol=1e-4 if summary.rows > 10_000 else "auto",
            certify=False,
            seed=self.settings.seed,
        )
        (state,) = deque(solve(problem, Schedule(settings, summary, self.coding.n_outputs), True), maxlen=1)
        return problem, state, deviation
