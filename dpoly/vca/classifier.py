"""Generators for each class, a logistic regression on their absolute values, and the search for tol."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.blocks.block import TRAINING, Rows
from dpoly.engine.protocol import Engine
from dpoly.errors import DpolyError
from dpoly.geco import settings as geco
from dpoly.geco.moments import Summary, fit_whitening, summarize
from dpoly.geco.problem import Problem
from dpoly.geco.schedule import Schedule
from dpoly.geco.search import can_search, scored, splits, validate
from dpoly.geco.solve import solve
from dpoly.geco.state import State
from dpoly.losses.logistic import Logistic
from dpoly.models.polynomial import Polynomial
from dpoly.models.vanishing import Vanishing
from dpoly.vca.degrees import fit_bases
from dpoly.vca.derived import Derived
from dpoly.vca.settings import Settings

TOLS = tuple(0.4 / 2**i for i in range(12))  # that a classifier tries, in turn
UNVALIDATED_TOL, UNVALIDATED_ALPHA = 0.1, 1e-3
PATIENCE = 3
SEARCH_ROWS = 60_000


@dataclass(frozen=True)
class Classifier:
    """`summary` describes the rows of `engine`, and `frame` holds their centre and projection."""

    engine: Engine
    summary: Summary
    frame: Vanishing
    n_classes: int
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
        return fit_bases(self.engine, self.frame, self.n_classes, self.settings, tol, rows)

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
        (state,) = deque(
            solve(problem, Schedule(settings, summary, 1 if self.n_classes == 2 else self.n_classes), True),
            maxlen=1,
        )
        return problem, state, deviation
