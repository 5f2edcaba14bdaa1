"""The first plot of the paper's section 5, on classifying patches as pedestrians or background.

It compares GECO with networks that SGD trains, with squared and with ReLU activations. All have 40 neurons.
"""

import time
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from dpoly.engine.connect import Where, connect
from dpoly.errors import DpolyError
from dpoly.estimators.geco import GECOClassifier
from dpoly.experiments import sgd
from dpoly.experiments.lab import Lab, claim, timed
from dpoly.jobs.pedestrians import Recipe, build, read_splits
from dpoly.losses.logistic import Logistic
from dpoly.store.opening import is_store, open_store
from dpoly.store.rounded import GRID

# These options run a solver as the paper published it, with no penalty and no whitening. Ten iterations for each
# refit are enough, because a refit starts from the result of the previous one.
PUBLISHED: dict[str, Any] = {"alpha": 0, "whiten": False, "max_iter": 10}
SOLVERS = {"greedy": PUBLISHED, "corrective": PUBLISHED, "refined": {}}
# The values that are tried for each field of `sgd.Recipe`. The fields are tuned in this order.
CHOICES: dict[str, tuple[Any, ...]] = {
    "rate": (0.0003, 0.001, 0.003, 0.01, 0.03),
    "rule": tuple(sgd.RULES),
    "decay": (0, 0.001, 0.01, 0.03, 0.1),
    "dropout": (0, 0.2, 0.5),
    "initialisation": sgd.INITIALISATIONS,
    "momentum": (0.5, 0.9, 0.97),
    "batch": (32, 128),
}


def run(lab: Lab) -> dict[str, Any]:
    (X, y, groups), (X_test, y_test, _) = _data(lab)
    neurons, iterations, geco = lab.size(40, 3), lab.size(10_000, 30), {}
    for solver, options in SOLVERS.items():
        lab.progress.status(f"GECO, {solver}")
        model, seconds = timed(
            GECOClassifier(neurons, solver=solver, random_state=lab.seed, **options).fit, X, y, groups=groups
        )
        geco[solver] = {"error": 1 - model.score(X_test, y_test), "seconds": seconds}

    mean, scale = X.mean(axis=0), X[::10].std(axis=0).mean()
    for features in (X, X_test):
        features -= mean
        features /= scale
    signs, curves = np.where(y == y.max(), 1, -1).astype(X.dtype), dict[str, Any]()
    for activation in ("square", "relu"):
        start = sgd.Recipe(activation, neurons, rate=0.003, rule="linear", decay=0.01)
        recipe, tuning = timed(_tune, lab, start, X, signs, groups, iterations)
        points, seconds, clock = [], 0.0, time.perf_counter()
        for iteration, weights in sgd.train(recipe, X, signs, Logistic(), iterations, lab.seed, marks=25):
            seconds += time.perf_counter() - clock
            points.append(
                (
                    iteration,
                    seconds,
                    np.mean((sgd.predict(recipe, weights, X_test) > 0) != (y_test == y.max())),
                )
            )
            clock = time.perf_counter()
        curves[activation] = {"recipe": asdict(recipe), "tuning_seconds": tuning, "points": points}

    _draw(lab, geco, curves)
    (_, seconds, squares), (*_, relu) = (curve["points"][-1] for curve in curves.values())
    greedy, refined, tuning = geco["greedy"], geco["refined"], curves["square"]["tuning_seconds"]
    errors = ", ".join(f"{name} {found['error']:.2%}" for name, found in geco.items())
    times = f"greedy {greedy['seconds']:.0f} s, refined {refined['seconds']:.0f} s; "
    times += f"SGD {seconds:.0f} s, after {tuning:.0f} s of tuning"
    claims = [
        claim(
            "GECO's error is slightly below SGD's",
            greedy["error"] < min(squares, relu),
            f"{errors}; SGD {min(squares, relu):.2%}",
        ),
        claim("GECO is much faster than SGD", 2 * greedy["seconds"] < seconds, times),
        claim(
            "Squares are slightly better than ReLU", squares < relu, f"squares {squares:.2%}, ReLU {relu:.2%}"
        ),
    ]
    return {"claims": claims, "geco": geco, "sgd": curves}


def _data(lab: Lab) -> list[list[Any]]:
    """[X, y, group] of the training store and of the test store. Given photographs, it first builds the stores."""
    if (folder := lab.data) is None:
        raise DpolyError(
            "Give --data: the photographs that `dpoly pedestrians` reads, or the folder that it wrote."
        )
    if not is_store(f"{folder}/train.zarr"):
        scenes, folder = folder, f"{lab.folder}/pedestrians"
        splits = read_splits(scenes, folder, overwrite=True)
        with connect(Where()) as backend:
            build(backend, splits, folder, Recipe(lab.size(200_000, 400), lab.seed), True, lab.progress)
    groups = [open_store(f"{folder}/{name}.zarr").group for name in ("train", "test")]
    if any(GRID in group for group in groups):
        raise DpolyError(
            f"The experiment needs exact features, and those in {folder} are rounded. Make them without --dtype."
        )
    step = lab.size(1, max(groups[0]["y"].shape[0] // 400, 1))
    return [[group[name][::step] for name in ("X", "y", "group")] for group in groups]


def _tune(lab: Lab, recipe: sgd.Recipe, X: Any, signs: Any, groups: Any, iterations: int) -> sgd.Recipe:
    """Tunes SGD's hyperparameters one at a time, by full-length runs that are validated on a fifth of the photographs.

    A run's score is its mean validation error over its last third, so that one lucky iterate does not decide.
    """
    names, inverse = np.unique(groups, return_inverse=True)
    held = np.random.default_rng(lab.seed).permutation(len(names))[inverse] % 5 == 0
    training, validation, errors = (X[~held], signs[~held]), X[held], {}
    for name, values in lab.progress.track(f"tuning SGD, {recipe.activation}", CHOICES.items(), len(CHOICES)):
        for trial in (replace(recipe, **{name: value}) for value in values):
            if trial not in errors:
                marks = sgd.train(trial, *training, Logistic(), iterations, lab.seed, marks=25)
                late = [
                    sgd.predict(trial, weights, validation) for i, weights in marks if 3 * i > 2 * iterations
                ]
                errors[trial] = np.mean((np.array(late) > 0) != (signs[held] > 0))
        recipe = min(errors, key=errors.__getitem__)
    return recipe


def _draw(lab: Lab, geco: dict[str, Any], curves: dict[str, Any]) -> None:
    by_iteration, by_time = lab.figure.subplots(1, 2, sharey=True)
    for activation, curve in curves.items():
        iterations, seconds, errors = np.transpose(curve["points"])
        by_iteration.plot(iterations, 100 * errors, label=f"SGD, {activation}")
        by_time.plot(seconds, 100 * errors)
    for i, (solver, found) in enumerate(geco.items(), 2):
        by_iteration.axhline(100 * found["error"], color=f"C{i}", linestyle="--", label=f"GECO, {solver}")
        by_time.plot(found["seconds"], 100 * found["error"], "o", color=f"C{i}")
    lowest = 100 * min(found["error"] for found in geco.values())
    by_iteration.set(xlabel="SGD iterations", ylabel="test error, %", ylim=(lowest - 1, lowest + 7))
    by_iteration.legend(ncols=2)
    by_time.set(xlabel="seconds, without SGD's tuning", xscale="log")
