"""The tuning suite: default fits on real data sets of many kinds and sizes, in one table.

A change to the solver or its plan must hold across this table. Choose between designs with --tuning.
"""

import ast
import math
import sys
import time
from contextlib import ExitStack
from unittest import mock

import click
import numpy as np
import scipy.sparse
from data.suite import SUITE
from harness.measuring import only_option, print_headings, print_row, script, tuning_option
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dpoly import GECOClassifier, GECORegressor

main = script(__doc__)

# For constants of geco/plan.py, a value that takes the constant's effect away. The constants that apply only to
# millions of rows are not listed, because no data set of the suite is that large.
REMOVED = {
    "ROUND_WORK": 1,
    "FIRST_SAMPLE_ROWS": 100,
    "SMALL_VALIDATION_ROWS": 1,
    "SAMPLE_GROWTH": 1e3,
    "SEARCH_CELLS": 1e18,
    "DRIVER_BYTES": 0,
    "FLOAT64_CELLS": 0,
    "PENALTY_EXPONENT": 0,
    "LINEAR_SHARE": 1e3,
    "PATH_FACTOR": 8,
    "PATIENCE": 1,
    "SIGNIFICANCE": 0,
    "MARGIN": 0,
    "SAMPLE_MARGIN": 1e-3,
    "VALIDATION_ROWS": 1,
    "CONSTANT_RIDGE": 1.0,
    "FEWEST_VALIDATED_ROWS": 1,
    "RIVAL_MARGIN": 0,
    "RIVAL_SAMPLE_MARGIN": 0,
    "WIDEST": 0,
    "WIDENING_MARGIN": 0,
    "TABLE_WIDENING_MARGIN": 0,
    "COPY_EXCESS": math.inf,
    "TOLERANCE": 0,
    "TRIAL_ITERATIONS": 20,
    "HISTORY": 1,
    "FOCUS_SCALE": 0.5,
    "BLOCK": 1,
    "GROWTH_STEPS": 1000,
    "KRYLOV_DEPTH": 1,
    "SHRINKAGE": 1e-4,
    "RANGE_DEVIATIONS": 1e9,
    "ALIKE_COLUMNS": 10**9,
    "DENSE_WIDTH": 0,
    "SPECTRUM_WIDTH": 0,
    "MATRIX_WORK": 1e18,
    "SPARSE_SHRINKAGE": 1e3,
    "LEAST_CURVE_VARIANCE": 1e-12,
    "FREQUENCY_POWERS": (0.5,),
}


def score(model, split, metric):
    if metric == "auc":
        return roc_auc_score(split.y_test, model.decision_function(split.X_test))
    return (r2_score if metric == "r2" else accuracy_score)(split.y_test, model.predict(split.X_test))


def measure(entry, splits, **options):
    """The means over the splits of the score, the rounds, the passes, the seconds and the processor's seconds."""
    figures = []
    for split in splits:
        model = (GECORegressor if entry.metric == "r2" else GECOClassifier)(**options)
        start, cpu = time.perf_counter(), time.process_time()
        model.fit(split.X, split.y, groups=split.groups)
        times, last = (time.perf_counter() - start, time.process_time() - cpu), model.history_[-1]
        figures.append([score(model, split, entry.metric), last["rounds"], last.get("passes", 0), *times])
    return np.mean(figures, axis=0)


def linear_score(entry, splits):
    """scikit-learn's ridge or logistic regression on scaled columns, with a cross-validated penalty."""
    scores = []
    for split in splits:
        sparse = scipy.sparse.issparse(split.X)
        ridge = RidgeCV(np.logspace(-3, 5, 9), cv=3 if sparse else None)
        logistic = LogisticRegressionCV(Cs=np.logspace(-4, 2, 4), cv=3, scoring="neg_log_loss", max_iter=200)
        steps = [] if sparse else [StandardScaler()]
        model = make_pipeline(*steps, ridge if entry.metric == "r2" else logistic).fit(split.X, split.y)
        scores.append(score(model, split, entry.metric))
    return np.mean(scores)


@main.command("score")
@click.argument("folder")
@click.argument("names", nargs=-1, type=click.Choice(list(SUITE)))
@only_option(["dpoly", "linear"])
@tuning_option
@click.option(
    "--set", "parameters", multiple=True, metavar="PARAMETER=VALUE", help="Set a parameter of dpoly."
)
def print_scores(folder, names, methods, tuning, parameters):
    """Score dpoly, and a linear model with a tuned penalty, on the data sets NAMES or on all of them."""
    options = {name: ast.literal_eval(value) for name, value in (each.split("=") for each in parameters)}
    print_headings("data", "rows × features", "metric", "dpoly", "rounds", "passes", "seconds", "linear")
    for name in names or SUITE:
        entry, ours, linear = SUITE[name], [""] * 4, ""
        splits = [split.for_tuning() if tuning else split for split in entry.load(folder)]
        if "dpoly" in methods:
            value, rounds, passes, seconds, _ = measure(entry, splits, **options)
            ours = f"{value:.4f}", round(rounds), round(passes), f"{seconds:.1f}"
        if "linear" in methods:
            linear = f"{linear_score(entry, splits):.4f}"
        print_row(name, "{:,} × {:,}".format(*splits[0].X.shape), entry.metric, *ours, linear)


def without(constant):
    """A context in which the constant has its value from REMOVED. Constants of layers/plan.py are left alone."""
    stack = ExitStack()
    for name, module in list(sys.modules.items()):
        if name.startswith("dpoly") and name != "dpoly.layers.plan" and hasattr(module, constant):
            stack.enter_context(mock.patch.object(module, constant, REMOVED[constant]))
    return stack


@main.command()
@click.argument("folder")
@click.argument("names", nargs=-1, type=click.Choice(list(SUITE)))
@click.option(
    "--constant", "constants", multiple=True, type=click.Choice(list(REMOVED)), default=list(REMOVED)
)
def ablate(folder, names, constants):
    """Remove each constant in turn, and print where that changes the score, the rounds and the time most."""
    names = np.array(names or list(SUITE))
    suite = [(SUITE[name], [split.for_tuning() for split in SUITE[name].load(folder)]) for name in names]
    usual = np.array([measure(*each) for each in suite])
    print_headings(
        "removed", "mean score", "worst score", "best score", "most rounds", "mean time", "worst time"
    )
    for constant in constants:
        with without(constant):
            limits = 3 * usual[:, 3] + 1
            figures = np.array(
                [measure(*each, max_seconds=limit) for each, limit in zip(suite, limits, strict=True)]
            )
        points, rounds, times = 100 * (figures - usual)[:, 0], figures[:, 1], figures[:, 4] / usual[:, 4]
        print_row(
            constant,
            f"{points.mean():+.2f}",
            f"{points.min():+.2f} {names[points.argmin()]}",
            f"{points.max():+.2f} {names[points.argmax()]}",
            f"{rounds.max():.0f} {names[rounds.argmax()]}",
            f"×{np.exp(np.log(times).mean()):.2f}",
            f"×{times.max():.1f} {names[times.argmax()]}",
        )


if __name__ == "__main__":
    main()
