"""Checks the paper's claims about what networks with squared activations can express.

Theorem 4 bounds the depth and size that such a network needs to approximate a sigmoid network. Appendix A.2 builds
Boolean gates from squares.
"""

import itertools
from typing import Any

import numpy as np
from sklearn.neural_network import MLPRegressor

from dpoly.experiments.lab import Lab, claim
from dpoly.export.layered import Builder, LayeredNetwork
from dpoly.export.sigmoid import from_sigmoid

# Each gate's expected outputs for the inputs (a, b) = (0, 0), (0, 1), (1, 0) and (1, 1). NOT and identity act on a.
TRUTH = {"AND": [0, 0, 0, 1], "OR": [0, 1, 1, 1], "NOT": [1, 1, 0, 0], "identity": [0, 0, 1, 1]}
# The sigmoid networks have this many input features.
WIDTH = 4


def gates() -> LayeredNetwork:
    """A network with one layer of squares that maps the bits (a, b) to (a AND b, a OR b, NOT a, a)."""
    builder = Builder(np.zeros(2))
    a, b = builder.affine([[1, 0]]), builder.affine([[0, 1]])
    both, a, b = builder.multiply((a, b), (a, None), (b, None))
    return builder.finish(builder.stack(both, a + b - both, builder.constant([1]) - a, a))


def run(lab: Lab) -> dict[str, Any]:
    rng, asked = np.random.default_rng(lab.seed), 10.0 ** -np.arange(1, lab.size(9, 4))
    X = rng.uniform(-1, 1, (lab.size(3000, 200), WIDTH))
    y = np.sin(3 * X[:, 0]) * X[:, 1] + X[:, 2] * X[:, 3]
    points = np.vstack(
        [rng.uniform(-1, 1, (lab.size(20_000, 200), WIDTH)), list(itertools.product([-1, 1], repeat=WIDTH))]
    )
    found = {}
    for hidden in lab.size([[20], [20, 10]], [[5]]):
        lab.progress.status(f"converting an MLP with hidden layers {hidden}")
        mlp = MLPRegressor(
            hidden_layer_sizes=hidden,
            activation="logistic",
            solver="lbfgs",
            alpha=0.1,
            tol=1e-4,
            max_iter=5000,
            random_state=lab.seed,
        ).fit(X, y)
        networks = [from_sigmoid(mlp, -1, 1, error) for error in asked]
        found[" and ".join(map(str, hidden)) + " sigmoids"] = {
            "largest error": [
                np.abs(network(points)[:, 0] - mlp.predict(points)).max() for network in networks
            ],
            "depth": [network.depth for network in networks],
            "squares": [network.size for network in networks],
        }

    for axes, measure in zip(lab.figure.subplots(1, 3), ("largest error", "depth", "squares"), strict=True):
        for name, results in found.items():
            axes.semilogx(asked, results[measure], "o-", label=name)
        axes.set(xlabel="error asked for", title=measure, xlim=(asked[0] * 3, asked[-1] / 3), ylim=(0, None))
    lab.figure.axes[0].set(yscale="log", ylim=(asked[-1] / 1e4, 1))
    lab.figure.axes[0].plot(asked, asked, "k--", label="asked for")
    lab.figure.axes[0].legend()

    worst = max(np.max(results["largest error"] / asked) for results in found.values())
    first, growth = next(iter(found.values())), np.log(asked[-1]) / np.log(asked[0])
    table = gates()(list(itertools.product([0, 1], repeat=2))).T
    claims = [
        claim(
            "Squares approximate a sigmoid network to any error",
            worst <= 1,
            f"the error is at most {worst:.2f} of that asked for",
        ),
        claim(
            "Depth grows as log log 1/error, and size at most as log 1/error",
            first["depth"][-1] - first["depth"][0] <= np.log2(growth) + 1
            and first["squares"][-1] <= growth * first["squares"][0],
            f"from {asked[0]:g} to {asked[-1]:g}: depth {first['depth'][0]} to {first['depth'][-1]}, "
            f"squares {first['squares'][0]:,} to {first['squares'][-1]:,}",
        ),
        claim(
            "Squares compute AND, OR, NOT and identity",
            np.array_equal(table, list(TRUTH.values())),
            f"{gates().size} squares give all four",
        ),
    ]
    return {"claims": claims, "errors_asked": asked, **found, "gates": dict(zip(TRUTH, table, strict=True))}
