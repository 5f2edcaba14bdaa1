"""Awkward data on which a fit with the default settings must do well, often compared with a simpler method."""

import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import dpoly, invoke, plain_store, problem_of, quadratic, two_classes
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.prepass.copies import has_copies
from dpoly.prepass.markers import sentinels
from dpoly.sources.hashes import content_numbers


def test_depth_3_is_no_worse_where_cubes_could_only_fit_noise():
    (X, y), test = two_classes(1500, 40, noise=1), two_classes(20_000, 40, seed=1, noise=1)
    squares, cubes = (GECOClassifier(10, depth=depth).fit(X, y) for depth in (2, 3))
    assert cubes.score(*test) >= squares.score(*test) - 0.002
    assert cubes.cube_alpha_ is None or cubes.cube_alpha_ > 2 * cubes.alpha_


@pytest.mark.parametrize("seed", range(2))
def test_planted_cubes_leave_room_for_a_product_of_two_features(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((8000, 12))
    y = np.prod(X @ rng.standard_normal((3, 12, 2)) / 12**0.5, axis=0).sum(axis=1) + X[:, 0] * X[:, 1]
    assert GECORegressor(7, depth=3).fit(X[:7000], y[:7000]).score(X[7000:], y[7000:]) > 0.999


def test_one_positive_in_thousands_gets_the_log_loss_of_logistic_regression():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((90_000, 8))
    truth = expit(X[:, :4].sum(axis=1) - 10)
    y = rng.random(30_000) < truth[:30_000]
    ours, peer = (
        model.fit(X[:30_000], y).predict_proba(X[30_000:])
        for model in (GECOClassifier(), LogisticRegression())
    )
    expected = [
        -np.mean(np.log(p[:, 1]) * truth[30_000:] + np.log(p[:, 0]) * (1 - truth[30_000:]))
        for p in (ours, peer)
    ]
    assert y.sum() < 15
    assert expected[0] < 1.02 * expected[1]


def test_copied_rows_do_not_reward_learning_noise():
    (X, y), (X_test, y_test) = two_classes(500, 15, noise=2), two_classes(5000, 15, seed=1, noise=2)
    rows = np.arange(500)
    once, appended, adjacent = (
        log_loss(y_test, GECOClassifier().fit(X[each], y[each]).predict_proba(X_test))
        for each in (rows, np.tile(rows, 2), rows.repeat(3))
    )
    assert appended == pytest.approx(once, rel=0.03)
    assert adjacent == pytest.approx(once, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("copies", True),
        ("sparse copies", True),
        ("different", False),
        ("discrete", False),
        ("repeated measurements", False),
    ],
)
def test_copies_are_told_from_rows_that_are_equal_by_chance(kind, expected):
    rng = np.random.default_rng(0)
    X, y = quadratic(300, 12, noise=1)
    cells = rng.integers(4, size=(900, 3))
    X, y = {
        "copies": (np.tile(X + 1e6, (3, 1)), np.tile(y, 3)),
        "sparse copies": (
            scipy.sparse.csr_array(np.tile(X * (X > 0.3), (3, 1))),
            np.tile(X[:, 0] * (X[:, 0] > 0.3), 3),
        ),
        "different": (X, y),
        "discrete": (cells, cells.prod(axis=1) / 2),
        "repeated measurements": (np.tile(X, (3, 1)), rng.standard_normal(900)),
    }[kind]
    with problem_of(X, y) as problem:
        assert has_copies(problem.engine, 1.0, problem.summary.mean, problem.summary.unit) == expected


def test_equal_rows_and_no_others_get_one_number_however_they_are_stored():
    X = np.vstack([np.eye(300), -np.eye(300), np.eye(300)[:50]])
    numbers = content_numbers(X)
    assert len(set(numbers)) == 600
    np.testing.assert_array_equal(numbers[:50], numbers[600:])
    np.testing.assert_array_equal(content_numbers(scipy.sparse.csr_array(X.astype("f4"))), numbers)


@pytest.mark.filterwarnings("ignore:.*far outside the training range")
@pytest.mark.parametrize("seed", range(3))
def test_heavy_tails_with_a_linear_target_give_least_squares(seed):
    rng = np.random.default_rng(seed)
    X = rng.pareto(1.5, (6000, 8))
    y = X @ rng.standard_normal(8) + 3 * rng.standard_normal(6000)
    ours, peer = (
        m.fit(X[:3000], y[:3000]).score(X[3000:], y[3000:]) for m in (GECORegressor(), LinearRegression())
    )
    assert ours > peer - 0.001


@pytest.mark.parametrize("width", [600, 2500])
def test_far_more_features_than_rows_match_logistic_regression(width):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((1050, width)), np.arange(1050) % 2
    X[:, :30] += 1.5 * y[:, None]
    ours, peer = (
        log_loss(y[50:], m.fit(X[:50], y[:50]).predict_proba(X[50:]))
        for m in (GECOClassifier(), LogisticRegression())
    )
    assert ours < peer


@pytest.mark.parametrize("form", ["frame", "float32"])
@pytest.mark.parametrize("code", [-999, 99999, 1e20])
def test_a_code_for_missing_values_acts_as_a_gap(form, code):
    X, y = quadratic(1000)
    found = []
    for value in (code, np.nan):
        X[[5, 500, 900], 2] = value
        given = pd.DataFrame(X).add_prefix("x") if form == "frame" else X.astype("f4")
        found.append(GECORegressor(2, alpha=0.1).fit(given, y).predict(given))
    np.testing.assert_allclose(*found, atol=1e-4)


def test_honest_columns_keep_their_extreme_values():
    rng = np.random.default_rng(0)
    columns = [
        rng.pareto(1.2, 3000),
        255 * (rng.random(3000) < 0.01),
        rng.choice([-1, 1], 3000),
        rng.normal(500, 5, 3000) * (rng.random(3000) < 0.5),
        np.minimum(rng.exponential(100, 3000), 500),
        rng.integers(0, 100, 3000),
        rng.choice([19, 29, 49, 99, 149, 199, 299, 999], 3000),
        rng.integers(2010, 2024, 3000) * (rng.random(3000) < 0.7),
    ]
    assert [sentinels(each, each.min(), each.max()) for each in columns] == [()] * len(columns)
    assert sentinels(np.append(columns[5], [-999, -9999]), -9999, 99) == (-9999, -999)


def test_rows_far_outside_the_training_range_are_counted(tmp_path):
    X, y = quadratic(500)
    GECORegressor(3, alpha=0.01).fit(X, y).save(tmp_path / "m")
    model, (new, targets) = load(tmp_path / "m"), quadratic(30_000, seed=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(new)
    new[[3, 20_000, 29_999], [1, 1, 4]] = [60, -60, 60]
    message = "2 in 'x1', 1 in 'x4'"
    for rows in (new, scipy.sparse.csr_array(new)):
        with pytest.warns(UserWarning, match=f"far outside the training range.*{message}"):
            model.predict(rows)
    store = plain_store(tmp_path / "s", new, targets)
    for command in (["evaluate"], ["predict", "-o", tmp_path / "p.csv"]):
        assert invoke(*command, tmp_path / "m", store).stderr.count(message) == 1


def test_a_small_table_on_a_cluster_takes_few_rounds(client):
    X, y = two_classes(1000, 3, noise=1)
    model = GECOClassifier().fit(da.from_array(X, 250), y)
    assert model.history_[-1]["rounds"] < 10
    np.testing.assert_allclose(model.predict_proba(X), GECOClassifier().fit(X, y).predict_proba(X), atol=1e-7)


def test_a_table_that_stays_on_the_workers_takes_under_300_rounds(no_driver_copy, tmp_path):
    store = plain_store(tmp_path / "s", *quadratic(20_000, 12, noise=0.5))
    assert 50 < dpoly("train", store, "-o", tmp_path / "m")["rounds"] < 300


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("solver", ["refined", "greedy"])
@pytest.mark.parametrize(("features", "targets"), [(1e200, 1), (1, 1e200)])
def test_arithmetic_that_overflows_is_an_error(solver, features, targets):
    X, y = quadratic(100)
    with pytest.raises(DpolyError, match="not a finite number"):
        GECORegressor(2, solver=solver, alpha=0.1, whiten=False).fit(features * X, targets * y)


@pytest.mark.parametrize("solver", ["refined", "corrective", "greedy"])
def test_running_out_of_iterations_is_reported(solver):
    reasons = [
        GECOClassifier(3, solver=solver, alpha=1e-4, max_iter=each).fit(*two_classes()).stop_reason_
        for each in (1, 1000)
    ]
    assert reasons[0] == "max_iter" != reasons[1]


@pytest.mark.parametrize("depth", [2, 3])
def test_a_warm_start_on_shifted_rows_begins_with_the_earlier_predictions(depth):
    """The targets are the earlier model's predictions, so one iteration fits them only if the fit starts from
    that model.
    """
    X, y = quadratic(500)
    model = GECORegressor(4, depth=depth, alpha=1e-3).fit(X, y + X[:, 0] * X[:, 1] * X[:, 2] * (depth == 3))
    shifted = X / 2 + 2
    earlier = model.predict(shifted)
    model.set_params(warm_start=True, max_iter=1, alpha=1e-12).fit(shifted, earlier)
    np.testing.assert_allclose(model.predict(shifted), earlier, atol=1e-6)


def test_one_gross_target_is_left_out_and_a_far_group_is_learnt():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.arange(3000) < 5, rng.standard_normal(3000)])
    assert GECORegressor(0).fit(X, y := X @ [500, 1]).score(X, y) > 0.99
    with pytest.warns(UserWarning, match="very far from all others.*1e.09"):
        model = GECORegressor(0).fit(X, np.where(np.arange(3000) == 9, 1e9, X[:, 1]))
    assert model.score(X, X[:, 1]) > 0.99


def test_a_skewed_amount_gets_no_negative_prediction_and_the_summary_names_a_better_loss(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((2000, 5))).add_prefix("c")
    table.assign(visits=rng.poisson(np.exp(table.sum(axis=1) / 2 + 1))).to_csv(
        tmp_path / "t.csv", index=False
    )
    result = dpoly("train", tmp_path / "t.csv", "--target", "visits", "-o", tmp_path / "m", "--neurons", 0)
    assert (result["task"], result["better_loss"]) == ("regress", "poisson")
    assert load(tmp_path / "m").predict(table).min() == 0


def test_noise_gives_no_worse_than_the_constant():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((2060, 8)), rng.standard_normal(2060)
    assert GECORegressor().fit(X[:60], y[:60]).score(X[60:], y[60:]) > -0.05


@pytest.mark.parametrize("name", ["rownames", "Unnamed: 0", "order_id"])
def test_a_row_counter_is_not_learnt_from_a_sorted_file(name):
    table = pd.DataFrame({name: np.arange(90), "x": np.repeat([0.0, 1, 2], 30) + np.tile([-0.1, 0, 0.1], 30)})
    model = GECOClassifier(2, alpha=0.01).fit(table, y := np.repeat(list("abc"), 30))
    assert model.score(table.assign(**{name: 1000 + np.arange(90)}), y) == 1


@pytest.mark.parametrize(("copies", "holds"), [(20, True), (1, False)])
def test_the_penalty_stops_falling_only_where_more_rows_are_near_copies(monkeypatch, copies, holds):
    for name, value in {"ROUND_WORK": 2e6, "SEARCH_CELLS": 1, "FIRST_SAMPLE_ROWS": 1500}.items():
        monkeypatch.setattr(f"dpoly.geco.plan.{name}", value)
    rng, (X, y) = np.random.default_rng(0), quadratic(20_000 // copies, 30, noise=2)
    X = np.tile(X, (copies, 1)) + 0.01 * rng.standard_normal((20_000, 30))
    model = GECORegressor(10, curves=False).fit(X, np.tile(y, copies), groups=np.arange(20_000) % len(y))
    last = [record for record in model.history_ if record["phase"] == "search"][-1]
    assert (model.alpha_ == pytest.approx(last["alpha"])) == holds


def test_a_target_of_prices_is_read_from_a_frame_as_from_a_file():
    X, y = quadratic(200)
    prices = pd.Series([f"${value:,.2f}" for value in 5000 + 1000 * y])
    model = GECORegressor(3, alpha=0.01).fit(X, prices)
    assert (
        model.score(X, prices) == pytest.approx(model.score(X, 5000 + 1000 * y))
        and model.score(X, prices) > 0.9
    )
