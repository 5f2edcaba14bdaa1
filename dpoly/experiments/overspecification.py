"""Checks the paper's two claims about over-specified networks, which have more neurons than the target needs.

Section 5, second plot: when a student network learns the outputs of a fixed teacher network, SGD converges faster if
the student is wider. Section 2: a network with at least as many neurons as rows can fit any targets exactly.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from dpoly.experiments import sgd
from dpoly.experiments.lab import Lab, claim
from dpoly.losses.squared import Squared

# The rows have WIDTH features and the teacher has TEACHER neurons. A student is wider by one of the FACTORS.
WIDTH, TEACHER, FACTORS = 150, 60, (1, 2, 4, 8)
# Each student's learning rate is chosen among these values.
RATES = (0.01, 0.03, 0.1, 0.3)


def run(lab: Lab) -> dict[str, Any]:
    left, right = lab.figure.subplots(1, 2)
    seeds, students = range(lab.seed + 1, lab.seed + lab.size(6, 3)), {}
    for factor in lab.progress.track("training students", FACTORS, len(FACTORS)):
        recipe = sgd.Recipe("relu", factor * TEACHER, batch=64, rule="linear")
        # The learning rate is tuned on a separate teacher, whose seed the measured runs do not use.
        rate = min(RATES, key=lambda rate: _curve(lab, replace(recipe, rate=rate), lab.seed)[-1, 1])  # noqa: B023
        runs = [_curve(lab, replace(recipe, rate=rate), seed) for seed in seeds]
        iterations, errors = runs[0][:, 0], np.array([np.interp(runs[0][:, 0], *each.T) for each in runs])
        students[factor] = {"rate": rate, "iterations": iterations, "errors": errors}
        left.plot(iterations, np.median(errors, axis=0), label=f"{factor} × {TEACHER} neurons")
        left.fill_between(iterations, errors.min(axis=0), errors.max(axis=0), alpha=0.2)
    left.set(
        xlabel="SGD iterations",
        ylabel="test error / variance",
        yscale="log",
        title="Students of a ReLU teacher",
    )
    left.legend()

    rows = lab.size(400, 40)
    counts = np.unique(np.linspace(rows // 20, 1.5 * rows, 30).astype(int).tolist() + [rows])
    losses = np.array([_random_features(rows, count, lab.seed) for count in counts])
    right.semilogy(counts / rows, losses, "o-", markersize=3)
    right.set(
        xlabel="neurons / examples", ylabel="training loss", title="Random hidden weights, random labels"
    )

    goal = np.median(students[1]["errors"][:, -1])
    curves = {factor: np.median(student["errors"], axis=0) for factor, student in students.items()}
    needed = {f: iterations[curve <= goal].min(initial=np.inf) for f, curve in curves.items()}
    ends = ", ".join(f"{curve[-1]:.2g}" for curve in curves.values())
    steps = ", ".join(f"{count:,.0f}" for count in needed.values())
    below, above = losses[counts < rows].min(), losses[counts >= rows].max()
    claims = [
        claim(
            "SGD converges much faster when over-specified",
            2 * needed[8] <= needed[1],
            f"final errors {ends}; the narrowest's is reached after {steps} iterations",
        ),
        claim(
            "With as many neurons as examples, the loss falls to 0",
            above < 1e-15,
            f"at least {below:.1g} with fewer, and at most {above:.1g} from there on",
        ),
    ]
    return {
        "claims": claims,
        "students": students,
        "random_features": {"examples": rows, "neurons": counts, "losses": losses},
    }


def _curve(lab: Lab, recipe: sgd.Recipe, seed: int) -> Any:
    """Trains a student on a random ReLU teacher, and returns its learning curve as rows of (iteration, test error)."""
    rng, held = np.random.default_rng(seed), lab.size(5000, 200)
    X = rng.standard_normal((lab.size(200_000, 2000) + held, WIDTH), dtype=np.float32)
    y = (
        np.maximum(X @ rng.standard_normal((WIDTH, TEACHER), dtype=np.float32), 0)
        @ rng.standard_normal(TEACHER)
    ).astype(X.dtype)
    y = (y - y.mean()) / y.std()
    marks = sgd.train(recipe, X[held:], y[held:], Squared(), lab.size(40_000, 40), seed + 1000, marks=30)
    with np.errstate(over="ignore"):
        curve = [
            (i, np.mean((sgd.predict(recipe, weights, X[:held]) - y[:held]) ** 2)) for i, weights in marks
        ]
    return np.nan_to_num(curve, nan=1e9, posinf=1e9)


def _random_features(rows: int, neurons: int, seed: int) -> float:
    """The training loss of a least-squares fit of random targets on `neurons` ReLU units with random weights."""
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((rows, WIDTH)), rng.standard_normal(rows)
    hidden = np.maximum(X @ rng.standard_normal((neurons, WIDTH)).T, 0)
    return float(np.mean((hidden @ np.linalg.lstsq(hidden, y)[0] - y) ** 2) / 2)
