"""The VCA classifier: a logistic regression on the absolute values of each class's vanishing polynomials."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dpoly.blocks.block import FOLDS, TRAINING, Rows
from dpoly.engine.protocol import Engine
from dpoly.errors import DpolyError
from dpoly.geco import settings as geco
from dpoly.geco.loop import run
from dpoly.geco.moments import Summary, fit_whitening, summarize
from dpoly.geco.plan import VALIDATION_ROWS, Residency, Shape
from dpoly.geco.planner import plan
from dpoly.geco.problem import Problem
from dpoly.geco.state import Trial
from dpoly.geco.validation import splits, validate
from dpoly.losses.logistic import Logistic
from dpoly.models.polynomial import Polynomial
from dpoly.models.vanishing import Vanishing
from dpoly.vca.degrees import fit_bases
from dpoly.vca.derived import Derived
from dpoly.vca.settings import Settings

# The tolerances that the search for `tol` tries, from the largest to the smallest.
TOLS = tuple(0.4 / 2**i for i in range(12))
# The tolerance for data with too few rows to validate on, and the largest ridge penalty under alpha="auto".
UNVALIDATED_TOL, UNVALIDATED_ALPHA = 0.1, 1e-3
# The logistic regression's convergence tolerance, except in the final fit on few rows.
LOGISTIC_TOL = 1e-4
# On up to this many rows, the final logistic regression is solved to full precision.
EXACT_ROWS = 10_000
# The search stops once this many further tolerances have failed to beat the best one.
PATIENCE = 3
# The search for the tolerance trains on a sample of at most about this many rows.
SEARCH_ROWS = 60_000


@dataclass(frozen=True)
class Classifier:
    """Fits a VCA classifier to the rows that `engine` holds.

    `summary` has the statistics of those rows. `frame` holds the centre and the projection that map the
    features to the coordinates in which the polynomials are written.
    """

    engine: Engine
    summary: Summary
    frame: Vanishing
    n_classes: int
    settings: Settings

    def fit(self, status: Callable[[str, str], None]) -> tuple[Vanishing, dict[str, Any]]:
        """Return the fitted function, and its tolerance, ridge penalty and objective. `status` reports progress."""
        tol = self._choose_tol(status) if self.settings.tol == "auto" else float(self.settings.tol)
        status("fitting", f"tol {tol:.3g}")
        function = self._bases(tol, TRAINING)
        while not function.n_generators and self.settings.tol == "auto":
            function = self._bases(tol := 2 * tol, TRAINING)
        if not function.n_generators:
            raise DpolyError(
                f"No polynomial vanishes on any class to within tol {tol:g}. Raise tol or max_degree."
            )
        problem, trial, deviation = self._linear(function, TRAINING)
        linear = Polynomial(problem.whitening.mean, problem.to_x(trial.network), deviation)
        return replace(function, linear=linear), {
            "tol": tol,
            "alpha": trial.penalty.linear,
            "objective": trial.progress.objective,
        }

    def _choose_tol(self, status: Callable[[str, str], None]) -> float:
        """Halve the tolerance until the validation score stops improving, and return the best one.

        A tolerance is skipped if it gives the same numbers of non-vanishing polynomials as the previous one.
        """
        if not splits(self.summary) or self.summary.rows < VALIDATION_ROWS:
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
            problem, trial, _ = self._linear(function, training)
            validation = validate([(problem, held, trial.network, None)])
            scores[tol] = validation.score
            status(
                "choosing tol",
                f"{tol:.3g} gives {function.n_generators} generators, error {validation.error:.2%}",
            )
            if min(scores, key=scores.__getitem__) in list(scores)[:-PATIENCE]:
                break
        return min(scores, key=scores.__getitem__, default=1.0)

    def _bases(self, tol: float, rows: Rows) -> Vanishing:
        return fit_bases(self.engine, self.frame, self.n_classes, self.settings, tol, rows)

    def _linear(self, function: Vanishing, rows: Rows) -> tuple[Problem, Trial, Any]:
        """Fit the logistic regression on the generators' absolute values, by running GECO with no neurons.

        It returns the problem, the solution, and the standard deviation of each of the regression's features.
        """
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
            tol=0.0 if rows is TRAINING and summary.rows <= EXACT_ROWS else LOGISTIC_TOL,
            certify=False,
            seed=self.settings.seed,
        )
        width, outputs = len(summary.mean), len(summary.target_mean)
        shape = Shape(round(problem.n_rows), width, width, outputs, summary.dtype.itemsize, folds=FOLDS)
        (state,) = deque(run(problem, plan(shape, settings, Residency()), settings), maxlen=1)
        network = state.chosen.network
        network = replace(network, intercept=problem.loss.canonical_intercept(network.intercept))
        return problem, replace(state.chosen, networks=(network,)), deviation
