"""Curves, the piecewise-linear functions of single columns: their knots, features, whitening and accuracy."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from helpers import loaded, plain_store, raw_table, refused, source_of
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.engine.local import LocalBackend
from dpoly.geco.settings import Settings
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit
from dpoly.models.curves import Curves, Input
from dpoly.prepass.knots import knots_of


def stepped(rows, seed=0, draw=lambda rng, size: rng.standard_normal(size)):
    """Returns four features, and a target with a step, a sine wave and an interaction.

    The target depends only on the features' ranks, so `draw` can give the features any distribution.
    """
    rng = np.random.default_rng(seed)
    X = draw(rng, (rows, 4))
    ranks = X.argsort(axis=0).argsort(axis=0) / rows
    y = (ranks[:, 0] > 0.6) + np.sin(6 * ranks[:, 1]) + 2 * ranks[:, 2] * (ranks[:, 3] > 0.5)
    return X, y + 0.2 * rng.standard_normal(rows)


@given(st.integers(0, 99), st.integers(1, 9))
def test_levels_interpolate_between_knots_and_are_flat_beyond(seed, count):
    rng = np.random.default_rng(seed)
    knots, values, common = (
        np.sort(rng.standard_normal(count)),
        rng.standard_normal(count + 1),
        rng.integers(count + 1),
    )
    x = np.concatenate([3 * rng.standard_normal(20), knots, [np.nan, -1e300, 1e300]])
    levels = Curves((Input(1, knots, common),)).expand([x], np.float64)
    expected = np.where(np.isnan(x), values[-1], np.interp(x, knots, values[:-1]))
    np.testing.assert_allclose(levels @ (values - values[common]) + values[common], expected, atol=1e-9)
    assert np.diff(levels.indptr).max() <= 2


def test_knots_keep_a_spike_and_the_rare_values_around_it_apart():
    values = np.concatenate([np.zeros(9000), np.arange(1.0, 1001)])
    knots = knots_of(values, np.ones(10_000), -5, 1000, 40, np.zeros((1, 10_000)))
    assert {-5, 0, 1000} <= set(knots) and len(knots) <= 40
    assert np.diff(knots[1:]).max() < 55
    assert knots_of(np.array([3, 1, np.nan, 3]), np.ones(4), 1, 3, 40, np.zeros((1, 4))).tolist() == [1, 3]


@pytest.mark.parametrize("kind", [GECORegressor, GECOClassifier])
def test_both_sides_of_a_jump_in_the_target_get_a_knot(kind):
    X = np.random.default_rng(0).random((3000, 2))
    is_above = X[:, 0] > 0.4321
    model = kind(0, alpha=1e-3, curves=True).fit(
        X, is_above if kind is GECOClassifier else is_above + X[:, 1] / 3
    )
    stepped, smooth = (each.knots for each in model.model_.curves.inputs)
    assert {X[~is_above, 0].max(), X[is_above, 0].min()} <= set(stepped)
    assert len(smooth) <= 77


def test_the_coordinates_are_uncorrelated_invertible_and_have_the_right_transpose():
    X, y = stepped(3000)
    X[:, 1] += X[:, 0]
    X[::20, 2], X[:, 3] = np.nan, 7
    with loaded(X, y, curves=True) as data:
        whitening, levels = data.problem.whitening, data.prepared.coding.encoding(X).toarray()
    P = whitening.weights_on_x(np.eye(levels.shape[1]))
    rng = np.random.default_rng(0)
    u, g = rng.standard_normal((2, 3, len(P))) * (whitening.multipliers > 0)
    np.testing.assert_allclose(whitening.gradient_on_z(g), g @ P.T, atol=1e-10)
    np.testing.assert_allclose(whitening.weights_on_z(u @ P), u, atol=1e-8)
    covariance = np.cov((levels @ P.T).T, bias=True)
    assert np.linalg.norm(covariance - np.diag(whitening.variances), 2) < 0.02 * whitening.variances.max()


@pytest.mark.parametrize("kind", ["normal", "pareto", "lognormal", "sentinel"])
def test_odd_features_are_fitted_as_well_as_by_boosted_trees(kind):
    draw = {
        "pareto": lambda rng, size: rng.pareto(1.2, size),
        "lognormal": lambda rng, size: rng.lognormal(0, 2, size),
    }
    X, y = stepped(9000, draw=draw.get(kind, lambda rng, size: rng.standard_normal(size)))
    if kind == "sentinel":
        X[np.random.default_rng(1).random(X.shape) < 0.001] = -999
    ours = GECORegressor(8, curves=True).fit(X[:7000], y[:7000])
    # One thread is faster here, because OpenMP's threads wait for each other while other tests use the cores.
    with threadpool_limits(1):
        peer = HistGradientBoostingRegressor(max_iter=50).fit(X[:7000], y[:7000]).score(X[7000:], y[7000:])
    assert ours.score(X[7000:], y[7000:]) > peer - 0.02
    far = ours.predict(np.vstack([X[7000:], 1e9 * X[7000:], -1e9 * X[7000:]]))
    assert y.min() - 1 < far.min() and far.max() < y.max() + 1


def test_a_rare_flag_is_not_magnified_and_keeps_its_effect():
    X, y = stepped(5000)
    X = np.column_stack([X, np.arange(5000) == 7, np.arange(5000) % 200 == 0])
    y += 2 * X[:, 5]
    with loaded(X, y, curves=True) as data:
        whitening, levels = data.problem.whitening, data.prepared.coding.encoding(X).toarray()
    z = (levels - whitening.mean) @ whitening.weights_on_x(np.eye(levels.shape[1])).T
    lengths = np.linalg.norm(z, axis=1)
    assert lengths.max() < 3 * np.median(lengths)
    model, flagged = GECORegressor(8, curves=True).fit(X, y), X[X[:, 5] == 1]
    effect = model.predict(flagged) - model.predict(flagged * [1, 1, 1, 1, 1, 0])
    assert effect.mean() == pytest.approx(2, abs=0.2)


def test_one_spiky_column_leaves_the_other_curves_smooth():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(80, size=12_000), rng.random((12_000, 5))])
    y = rng.standard_normal(80)[X[:, 0].astype(int)] + X[:, 1] + rng.standard_normal(12_000)
    effects = GECORegressor(0, curves=True).fit(X, y).effects().curves
    assert effects["x0"]["effect"].std() > 0.8
    assert effects["x2"]["effect"].std() < 0.06


def test_a_gap_is_a_value_of_its_own_and_an_unforeseen_one_is_average():
    (X, y), (new, _) = stepped(2000), stepped(500, seed=1)
    X[::10, 0], y[::10] = np.nan, y[::10] + 5
    model = GECORegressor(0, curves=True).fit(X, y)
    without_first, without_second = new.copy(), new.copy()
    without_first[:, 0] = without_second[:, 1] = np.nan
    assert np.mean(model.predict(without_first) - model.predict(new)) == pytest.approx(5, abs=0.2)
    np.testing.assert_allclose(model.explain(without_second)["x1"], 0, atol=1e-3)


def test_chunks_workers_and_sparsity_change_no_result(client, no_driver_copy):
    X, y = stepped(1200)
    X[np.abs(X) < 1] = 0
    forms = X, scipy.sparse.csr_array(X), da.from_array(X, (170, 3))
    models = [GECORegressor(3, curves=True, alpha=0.03).fit(each, y) for each in forms]
    for model, form in zip(models[1:], forms[1:], strict=True):
        np.testing.assert_allclose(np.asarray(model.predict(form)), models[0].predict(X), atol=1e-7)


def test_three_way_steps_need_depth_3():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((9000, 3))
    y = np.sign(X).prod(axis=1) > 0
    scores = [
        GECOClassifier(4, curves=True, depth=depth).fit(X[:7000], y[:7000]).score(X[7000:], y[7000:])
        for depth in (2, 3)
    ]
    assert scores[0] < 0.7 and scores[1] > 0.97


@pytest.mark.parametrize(
    "options",
    [{"loss": "huber"}, {"solver": "greedy"}, {"solver": "corrective"}, {"early_stopping": True}],
    ids=str,
)
def test_curves_work_with_other_settings(options):
    X, y = stepped(1500)
    assert (
        GECORegressor(4, curves=True, alpha=0.003, **options)
        .fit(X[:1000], y[:1000])
        .score(X[1000:], y[1000:])
        > 0.85
    )


def test_the_duality_gap_bounds_what_further_descent_gains():
    rough, exact = (
        GECORegressor(curves=True, alpha=0.05, tol=tol, certify=True).fit(*stepped(300)) for tol in (0.05, 0)
    )
    assert 0 < rough.objective_ - exact.objective_ <= rough.gap_
    assert exact.gap_ < 1e-6


def test_a_warm_start_keeps_the_knots_and_begins_with_the_earlier_predictions():
    (X, y), (more, _) = raw_table(800), raw_table(3000, seed=1)
    model = GECORegressor(4, curves=True, alpha=0.01).fit(X, y)
    earlier = model.predict(more := more[~(more["when"] > X["when"].max())])
    model.set_params(warm_start=True, max_iter=1, alpha=1e-12).fit(more, earlier)
    np.testing.assert_allclose(model.predict(more), earlier, atol=1e-6)
    assert not model.set_params(curves=False, impute=True).fit(X, y).curves_


def test_an_interrupted_fit_resumes_to_the_same_model(tmp_path):
    (X, y), settings = stepped(7000), Settings(4, curves=True, dtype="float64")

    def interrupt(record):
        if record.neurons:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(
            LocalBackend(),
            source_of(X, y),
            settings,
            observers=[interrupt],
            checkpoints=Checkpoints(tmp_path, settings),
        )
    assert load(tmp_path).score(X, y) > 0.8
    resumed = fit(LocalBackend(), source_of(X, y), settings, checkpoints=Checkpoints(tmp_path, settings))
    assert resumed.resumed_at_step > 1
    np.testing.assert_allclose(
        resumed.model.predict(X), fit(LocalBackend(), source_of(X, y), settings).model.predict(X), atol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "gaps", "expected"),
    [
        ({}, False, True),
        ({"n_neurons": 3}, False, True),
        ({"n_neurons": 0}, False, False),
        ({"curves": False}, True, False),
        ({"alpha": 0.1}, False, False),
        ({"depth": 2}, False, False),
        ({"solver": "greedy", "alpha": 0.1}, True, True),
    ],
    ids=str,
)
def test_a_table_gets_curves_unless_a_particular_network_is_asked_for(options, gaps, expected):
    assert GECORegressor(**options).fit(*raw_table(400, gaps=gaps)).curves_ is expected


def test_a_table_whose_categories_were_encoded_by_the_user_gets_curves():
    X, y = stepped(600)
    one_hot = np.eye(300)[np.random.default_rng(0).integers(300, size=600)]
    assert GECORegressor(2).fit(np.hstack([X, one_hot]), y).curves_


def test_a_linear_target_and_an_embedding_get_no_curves():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 200))
    assert not GECORegressor().fit(X[:, :5], X[:, :5].sum(axis=1) + 0.1 * X[:, 5]).curves_
    assert not GECOClassifier().fit(X, X[:, 0] > 0).curves_


def test_what_curves_cannot_do_is_refused(tmp_path):
    X, y = stepped(100)
    assert "4,096 columns" in refused(
        "train", plain_store(tmp_path / "s", np.eye(5, 4097), y[:5]), "-o", tmp_path / "m", "--curves"
    )
    with pytest.raises(DpolyError, match="cannot do without"):
        GECORegressor(curves=True, whiten=False).fit(X, y)
    with pytest.raises(DpolyError, match="without --layered"):
        GECORegressor(1, curves=True, alpha=0.1).fit(X, y).to_layered()
    X[7, 2] = np.inf
    with pytest.raises(DpolyError, match="infinity at row 7, column 2"):
        GECORegressor(curves=True).fit(X, y)
