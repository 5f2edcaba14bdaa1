"""Whole fits against independent solvers and the paper's guarantees."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from helpers import problem_of, quadratic, two_classes, whitened
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import PolynomialFeatures

from dpoly import DpolyError, GECOClassifier, GECORegressor

# These options give the algorithm as the paper states it: no penalty, no whitening and no tolerance.
PUBLISHED = {"alpha": 0, "whiten": False, "tol": 0}


def convex_optimum(X, y, weight, loss, alpha, task):
    """The minimum of dpoly's depth-2 objective, which cvxpy finds by solving it as a convex trace-norm problem."""
    with problem_of(X, y, weight, task=task) as problem:
        Z = whitened(problem, X)
    mean = np.average(y, weights=weight)
    y = 2 * y - 1 if task == "classify" else (y - mean) / np.sqrt(np.average((y - mean) ** 2, weights=weight))
    width = X.shape[1]
    b, w = cp.Variable(), cp.Variable(width)
    plus, minus = (cp.Variable((width, width), PSD=True) for _ in range(2))
    f = b + Z @ w + cp.sum(cp.multiply(Z @ (plus - minus), Z), axis=1)
    losses = {
        "logistic": cp.logistic(-cp.multiply(y, f)),
        "squared_hinge": cp.square(cp.pos(1 - cp.multiply(y, f))) / 2,
        "squared": cp.square(f - y) / 2,
        "huber": cp.huber(f - y, 0.25) / 2,
    }
    total = (
        weight / weight.sum() @ losses[loss] + alpha * cp.trace(plus + minus) + alpha / 4 * cp.sum_squares(w)
    )
    return cp.Problem(cp.Minimize(total)).solve(solver=cp.CLARABEL)


@pytest.mark.parametrize("alpha", [0.1, 0.003])
@pytest.mark.parametrize(
    ("estimator", "loss"),
    [
        (GECOClassifier, "logistic"),
        (GECOClassifier, "squared_hinge"),
        (GECORegressor, "squared"),
        (GECORegressor, "huber"),
    ],
)
def test_refined_reaches_the_convex_optimum_and_its_gap_is_a_bound(estimator, loss, alpha):
    X, y = two_classes(200, 5, noise=1) if estimator is GECOClassifier else quadratic(200, 5, noise=0.5)
    X, weight = X * [1, 100, 0.01, 1, 3] + 7, np.random.default_rng(1).uniform(0.5, 2, 200)
    best = convex_optimum(X, y, weight, loss, alpha, estimator._task)
    model = estimator(alpha=alpha, loss=loss, certify=True).fit(X, y, weight)
    assert model.objective_ == pytest.approx(best, rel=1e-5)
    assert model.stop_reason_ == "converged"
    assert model.gap_ < 1e-4
    assert estimator(alpha=alpha, loss=loss).fit(X, y, weight).objective_ == pytest.approx(best, rel=2e-3)
    for handicap in (
        {"max_iter": 1},
        {"max_iter": 3},
        {"n_neurons": 1},
        {"n_neurons": 0},
        {"dtype": "float32"},
    ):
        early = estimator(alpha=alpha, loss=loss, **handicap).fit(X, y, weight)
        assert early.gap_ >= early.objective_ - best - 1e-7


@pytest.mark.parametrize("options", [{"depth": 3}, {"solver": "greedy"}, {"alpha": 0}, {"certify": False}])
def test_no_gap_is_reported_where_none_holds(options):
    assert GECORegressor(3, **{"alpha": 0.1, **options}).fit(*quadratic(100)).gap_ is None


def test_the_objective_never_rises():
    model = GECOClassifier(10, alpha=0.002, block_size=1).fit(*two_classes(500, 12))
    assert len(model.history_) > 5
    assert np.all(np.diff([record["objective"] for record in model.history_]) <= 1e-9)


@pytest.mark.parametrize("eigensolver", ["auto", "power"])
def test_greedy_meets_theorem_6(eigensolver):
    """A step lowers the excess ε over k unit squares with |a| ≤ 1 by at least ε² / (2 β k²).

    So 1/ε grows by 1 / (2 β k²) a step, which implies the theorem's ε ≤ 2 β k² / r. β bounds the
    curvature of the loss along a unit, mean (v·x)⁴, which is 3 / (d (d + 2)) = 0.0375 on this sphere.
    """
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1500, 8))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    planted = np.linalg.qr(rng.standard_normal((8, 2)))[0]
    clean = (X @ planted) ** 2 @ [1, -1] + 0.3 * X[:, 0]
    y = clean + 0.01 * rng.standard_normal(1500)
    model = GECORegressor(15, solver="greedy", eigensolver=eigensolver, **PUBLISHED).fit(X, y)
    reference = np.mean((clean - y) ** 2) / 2
    affine, *steps = (record["objective"] - reference for record in model.history_)
    bounds = 1 / (1 / affine + np.arange(1, len(steps) + 1) / (2 * 0.05 * 2**2))
    assert len(steps) >= 2
    np.testing.assert_array_less(steps, bounds)
    assert model.objective_ == pytest.approx(np.mean((model.predict(X) - y) ** 2) / 2)
    assert model.objective_ < 1.05 * reference < 0.01 * model.history_[0]["objective"]


def test_greedy_is_the_papers_loop():
    X, y = quadratic(300, 5)
    features = np.column_stack([np.ones(300), X])
    for _ in range(4):
        residual = features @ np.linalg.lstsq(features, y)[0] - y
        values, vectors = np.linalg.eigh((X.T * residual) @ X)
        features = np.column_stack([features, (X @ vectors[:, np.abs(values).argmax()]) ** 2])
    model = GECORegressor(4, solver="greedy", **PUBLISHED).fit(X, y)
    np.testing.assert_allclose(model.predict(X), features @ np.linalg.lstsq(features, y)[0], atol=1e-4)


def test_corrective_over_the_whole_space_is_regression_on_all_monomials():
    X, y = quadratic(300, 4)
    monomials = PolynomialFeatures(2).fit_transform(X)
    model = GECORegressor(10, solver="corrective", **PUBLISHED).fit(X, y)
    assert model.n_neurons_ == 4
    np.testing.assert_allclose(
        model.predict(X), LinearRegression().fit(monomials, y).predict(monomials), atol=1e-5
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_no_neurons_is_logistic_regression(classes):
    X, y = quadratic(400, 5, noise=2)
    y = np.searchsorted(np.quantile(y, np.arange(1, classes) / classes), y)
    model = GECOClassifier(0, alpha=0.02, whiten=False, tol=0).fit(X, y)
    peer = LogisticRegression(C=1 / (400 * 0.01), tol=1e-12, max_iter=1000).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("solver", ["refined", "corrective", "greedy"])
def test_auto_alpha_follows_the_noise(solver):
    fits = [GECORegressor(8, solver=solver).fit(*quadratic(300, 8, noise)) for noise in (0.01, 3)]
    assert fits[0].alpha_ < fits[1].alpha_ / 8
    assert fits[0].score(*quadratic(500, 8, 0, seed=1)) > 0.99


def test_auto_alpha_is_not_fooled_by_near_copies_within_groups():
    rng = np.random.default_rng(0)
    X, y = np.repeat(rng.standard_normal((60, 15)), 8, axis=0), np.repeat(rng.standard_normal(60), 8)
    X += 0.01 * rng.standard_normal(X.shape)
    by_group = GECORegressor(15, curves=False).fit(X, y, groups=np.repeat(np.arange(60), 8))
    assert by_group.score(X, y) < 0.6 < GECORegressor(15, curves=False).fit(X, y).score(X, y)


def test_sampled_stages_end_where_all_rows_would():
    X, y = two_classes(60_000, 300)
    model = GECOClassifier(40, alpha=0.05, certify=True).fit(X.astype("f4"), y)
    assert model.history_[1]["rows"] < 30_000 < model.history_[-1]["rows"] == 60_000
    assert model.history_[-1]["rounds"] <= 150
    assert model.gap_ < 0.1 * model.objective_


@pytest.mark.parametrize("options", [{}, {"tensor_step": "paper"}, {"solver": "greedy", "n_neurons": 30}])
@pytest.mark.parametrize("outputs", [1, 3])
def test_depth_3_learns_planted_cubes(options, outputs):
    rng = np.random.default_rng(0)
    X, factors = rng.standard_normal((3000, 6)), rng.standard_normal((3, 6, 2))
    y = (np.prod(X @ factors, axis=0) @ rng.standard_normal((2, outputs)) + X[:, :1] ** 2).squeeze()
    model = GECORegressor(**{"n_neurons": 10, "depth": 3, "alpha": 2e-3, "max_iter": 300, **options}).fit(
        X[:2000], y[:2000]
    )
    assert model.score(X[2000:], y[2000:]) > (0.97 if "solver" in options else 0.999)
    assert model.model_.function.network.n_cubes >= 2


def test_a_full_network_exchanges_its_weak_unit():
    """The network's only neuron starts along the weaker of two directions.

    That is a local minimum which descent cannot leave, so the solver must replace the neuron.
    """
    X = np.array(list(itertools.product([-2.0, -1, 0, 1, 2], repeat=4)))
    model = GECORegressor(1, alpha=0.01, warm_start=True).fit(X, X[:, 0] ** 2)
    y = X[:, 0] ** 2 - 5 * X[:, 1] ** 2
    assert model.fit(X, y).score(X, y) == pytest.approx(25 / 26, abs=0.002)
    assert (model.n_neurons_, model.stop_reason_) == (1, "max_neurons")


def test_cubes_pay_their_own_penalty():
    X, y = quadratic(1000)
    y = y + X[:, 0] * X[:, 1] * X[:, 2]
    cheap, dear = (GECORegressor(6, depth=3, alpha=0.01, cube_alpha=each).fit(X, y) for each in ("auto", 100))
    assert (cheap.cube_alpha_, dear.cube_alpha_) == (0.01, 100)
    assert cheap.model_.function.network.n_cubes > dear.model_.function.network.n_cubes == 0


@pytest.mark.parametrize("solver", ["refined", "greedy"])
def test_outputs_share_their_neurons(solver):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, 10))
    Y = (X @ rng.standard_normal((10, 3))) ** 2 @ rng.standard_normal((3, 6)) * [1, 1, 1, 1, 1e4, 1e-4]
    model = GECORegressor(3 if solver == "refined" else 12, solver=solver, alpha=1e-5).fit(X[:1500], Y[:1500])
    assert model.score(X[1500:], Y[1500:]) > (0.9999 if solver == "refined" else 0.98)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "corrective", "depth": 3}, "depth 2 only"),
        ({"solver": "corrective"}, "two classes"),
        ({"alpha": -1}, "alpha must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"n_neurons": 2.5}, "whole number"),
        ({"loss": "huber"}, "logistic"),
        ({"cube_alpha": 1}, "depth to 3"),
        ({"max_seconds": 0}, "max_seconds must be"),
        ({"tau": 0.5}, "tensor_step"),
        ({"certify": True}, "one output"),
        ({"class_weight": {"z": 2}}, "the classes are"),
    ],
)
def test_settings_that_cannot_apply_are_refused(options, message):
    with pytest.raises(DpolyError, match=message):
        GECOClassifier(**options).fit(quadratic(60)[0], np.arange(60) % 3)
