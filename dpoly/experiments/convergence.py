"""Checks the bounds of the paper's Theorems 6 and 7 on the excess loss after r greedy steps.

The rows are drawn from the unit ball, and their targets come from a known ("planted") polynomial network.
"""

from typing import Any

import numpy as np

from dpoly.estimators.geco import GECORegressor
from dpoly.experiments.lab import Lab, claim
from dpoly.linalg.krylov import unit_rows

# PLANTED is the number of neurons in the network that generates the targets. TAU is the relative eigenvalue error
# that the paper's tensor step is allowed at depth 3.
PLANTED, TAU = 5, 0.1
# The bounds depend on the loss's second derivative, which is 1 for the squared loss (f - y)² / 2.
SMOOTHNESS = 1
# For each depth, the ways of finding a new neuron and their estimator options. The theorem is checked on the first.
STEPS: dict[int, dict[str, dict[str, Any]]] = {
    2: {"power iteration": {"eigensolver": "power"}},
    3: {"Figure 1": {"tensor_step": "paper", "tau": TAU}, "alternating": {}},
}


def run(lab: Lab) -> dict[str, Any]:
    width, count, claims, losses = lab.size(10, 4), lab.size(60, 5), [], {}
    steps = np.arange(1, count + 1)
    bounds = {
        2: 2 * SMOOTHNESS * PLANTED**2 / steps,
        3: 4 * width * SMOOTHNESS * PLANTED**2 / (steps * (1 - TAU) ** 2),
    }
    for axes, (depth, methods) in zip(lab.figure.subplots(1, 2, sharey=True), STEPS.items(), strict=True):
        for colour, (name, options) in enumerate(methods.items()):
            lab.progress.status(f"depth {depth}, {name}")
            seeds = range(lab.seed, lab.seed + lab.size(5, 1))
            losses[name] = np.array(
                [_excess(lab.size(5000, 200), width, depth, count, seed, options) for seed in seeds]
            )
            axes.loglog(steps, losses[name].T, color=f"C{colour}", linewidth=1)[0].set_label(name)
        axes.loglog(steps, bounds[depth], "k--", label=f"Theorem {depth + 4}")
        axes.set(xlabel="greedy steps", ylabel="excess loss", title=f"depth {depth}", ylim=(1e-14, 1e4))
        axes.legend(loc="lower left")
        worst = np.max(losses[next(iter(methods))] / bounds[depth])
        claims.append(
            claim(
                f"Theorem {depth + 4}'s bound holds at every step",
                worst <= 1,
                f"the loss is at most {worst:.1g} of the bound",
            )
        )
    return {"claims": claims, "excess_loss": losses, "bounds": bounds}


def _excess(rows: int, width: int, depth: int, count: int, seed: int, options: dict[str, Any]) -> Any:
    """The excess loss after each of `count` greedy steps. It equals the loss, since the planted network's loss is 0."""
    rng = np.random.default_rng(seed)
    X = unit_rows(rng.standard_normal((rows, width))) * rng.random((rows, 1)) ** (1 / width)
    projections = unit_rows(rng.standard_normal((3, PLANTED, width))) @ X.T
    y = rng.choice([-1.0, 1.0], PLANTED) @ (projections[0] ** 2 if depth == 2 else projections.prod(axis=0))
    model = GECORegressor(
        count, depth=depth, solver="greedy", alpha=0, whiten=False, tol=1e-12, random_state=seed, **options
    )
    found = [record["objective"] for record in model.fit(X, y).history_[1:]]
    return np.pad(found, (0, count - len(found)), mode="edge")
