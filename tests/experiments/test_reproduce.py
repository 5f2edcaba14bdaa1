"""The code that reproduces the paper.

The SGD baseline is checked against finite differences and scikit-learn, sigmoid networks are converted to
polynomial ones (Theorem 4), and each experiment is run with --quick.
"""

import itertools
import json

import numpy as np
import onnxruntime
import pytest
from helpers import dpoly, plain_store, quadratic, refused, two_classes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import expit
from sklearn.neural_network import MLPClassifier, MLPRegressor

from dpoly import DpolyError, from_sigmoid
from dpoly.cli.reproduce import EXPERIMENTS
from dpoly.experiments import sgd
from dpoly.experiments.sigmoid import gates
from dpoly.export.layered import Builder
from dpoly.export.sigmoid import series
from dpoly.losses.logistic import Logistic
from dpoly.losses.squared import Squared

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("activation", sgd.ACTIVATIONS)
@pytest.mark.parametrize("loss", [Logistic(), Squared()])
def test_sgds_gradient_matches_finite_differences(activation, loss):
    rng, recipe = np.random.default_rng(0), sgd.Recipe(activation, 3, decay=0.1)
    X, y, mask = rng.standard_normal((9, 4)), rng.choice([-1.0, 1.0], 9), 2.0 * (rng.random((3, 9)) < 0.5)
    weights = [rng.standard_normal(part.shape) for part in sgd.initial(recipe, 4, rng)]

    def objective():
        penalty = 0.05 * sum(np.sum(part**2) for part in weights[::2])
        return loss.evaluate(sgd.forward(recipe, weights, X, mask)[2], y[None])[0].mean() + penalty

    for part, found in zip(weights, sgd.gradient(recipe, weights, X, y, loss, mask), strict=True):
        for place in np.ndindex(part.shape):
            part[place] += 1e-6
            above = objective()
            part[place] -= 2e-6
            assert (above - objective()) / 2e-6 == pytest.approx(found[place], rel=1e-5, abs=1e-7)
            part[place] += 1e-6


def test_full_batches_follow_scikit_learn_step_for_step():
    X, y = two_classes(200)
    options = {
        "solver": "sgd",
        "alpha": 2.0,
        "learning_rate_init": 0.05,
        "warm_start": True,
        "max_iter": 1,
        "random_state": 0,
    }
    mlp = MLPClassifier(8, batch_size=200, n_iter_no_change=99, **options).fit(X, y)
    start = [mlp.coefs_[0].T, mlp.intercepts_[0][:, None], mlp.coefs_[1].T, mlp.intercepts_[1][:, None]]
    recipe = sgd.Recipe("relu", 8, rate=0.05, batch=200, decay=2.0 / 200)
    ((_, weights),) = sgd.train(recipe, X, 2.0 * y - 1, Logistic(), 30, 0, start=start)
    mlp.set_params(max_iter=30).fit(X, y)
    np.testing.assert_allclose(expit(sgd.predict(recipe, weights, X)), mlp.predict_proba(X)[:, 1], atol=1e-10)


def test_mini_batches_do_as_well_as_scikit_learn():
    (X, y), (X_test, y_test), leads = two_classes(2000), two_classes(4000, seed=1), []
    recipe = sgd.Recipe("relu", 20, rate=0.02, batch=50)
    for seed in range(4):
        mlp = MLPClassifier(
            20, solver="sgd", alpha=0, batch_size=50, learning_rate_init=0.02, max_iter=15, random_state=seed
        )
        ((_, weights),) = sgd.train(recipe, X, 2.0 * y - 1, Logistic(), 15 * 40, seed)
        leads.append(
            np.mean((sgd.predict(recipe, weights, X_test) > 0) == y_test)
            - mlp.fit(X, y).score(X_test, y_test)
        )
    assert np.mean(leads) > -0.005


@given(st.integers(2, 70))
def test_a_series_is_numpys(count):
    coefficients, x = np.random.default_rng(count).standard_normal((count, 2)), np.linspace(-1, 1, 31)
    builder = Builder(np.zeros(1))
    network = builder.finish(series(builder, builder.affine([[1], [1]]), coefficients))
    np.testing.assert_allclose(
        network(x[:, None]), np.polynomial.chebyshev.chebval(x, coefficients).T, atol=1e-11
    )
    assert network.depth <= np.ceil(np.log2(count)) + 2


@pytest.mark.parametrize("hidden", [(6,), (5, 3)])
@pytest.mark.parametrize("error", [1e-2, 1e-4])
def test_a_converted_mlp_stays_within_its_error_also_in_onnx(tmp_path, hidden, error):
    X, y = quadratic(300, 3)
    options = {
        "hidden_layer_sizes": hidden,
        "activation": "logistic",
        "solver": "lbfgs",
        "alpha": 0.1,
        "random_state": 0,
    }
    low, high = np.array([-3, -1, 0.5]), np.array([3, 4, 2])
    points = np.vstack(
        [
            np.random.default_rng(0).uniform(low, high, (3000, 3)),
            list(itertools.product(*zip(low, high, strict=True))),
        ]
    )
    regressor, classifier = MLPRegressor(**options).fit(X, y), MLPClassifier(**options).fit(X, y > 0)
    for network, expected in [
        (from_sigmoid(regressor, low, high, error), regressor.predict(points)),
        (
            from_sigmoid(classifier, low, high, error, probability=True),
            classifier.predict_proba(points)[:, 1],
        ),
    ]:
        network.to_onnx(tmp_path / "n.onnx", overwrite=True)
        for found in (
            network(points),
            onnxruntime.InferenceSession(tmp_path / "n.onnx").run(None, {"X": points})[0],
        ):
            assert np.abs(found[:, 0] - expected).max() <= error


def test_what_cannot_be_converted_is_refused():
    with pytest.raises(DpolyError, match="activation='logistic'"):
        from_sigmoid(MLPRegressor(), -1, 1, 0.1)
    with pytest.raises(DpolyError, match="Narrow the range"):
        from_sigmoid([([[1.0]], [0.0]), ([[1.0]], [0.0])], -1e9, 1e9, 0.1)


def test_the_gates_give_their_truth_tables():
    for a, b in itertools.product([0, 1], repeat=2):
        assert gates()([[a, b]])[0].tolist() == [a and b, a or b, not a, a]


# For each experiment: the number of its empirical claims, which may fail in a quick run, and the number of
# its theorems, which must hold. The experiment lists its claims in that order.
CLAIMS = {
    "pedestrians": (3, 0),
    "overspecification": (1, 1),
    "linearization": (3, 0),
    "convergence": (0, 2),
    "sigmoid": (0, 3),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_writes_its_figure_and_numbers(tmp_path, name):
    command = ["reproduce", name, "--quick", "-o", tmp_path]
    if name == "pedestrians":
        assert "Give --data" in refused(*command)
        for seed, split in enumerate(["train", "test"]):
            plain_store(tmp_path / f"{split}.zarr", *two_classes(300, seed=seed), group=np.arange(300) // 3)
        command += ["--data", tmp_path]
    claims = dpoly(*command)["claims"]
    assert json.loads((tmp_path / f"{name}.json").read_text())["claims"] == claims
    assert np.ptp(Image.open(tmp_path / f"{name}.png")) > 0
    empirical, theorems = CLAIMS[name]
    assert len(claims) == empirical + theorems
    assert [claim["held"] for claim in claims[empirical:]] == [True] * theorems
    assert "--overwrite" in refused(*command)
