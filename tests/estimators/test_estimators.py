"""The estimators follow scikit-learn's conventions, and accept NumPy, pandas, SciPy, dask and zarr inputs."""

import pickle
import re
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from helpers import quadratic, two_classes
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from dpoly import VCA, DpolyError, GECOClassifier, GECORegressor, VCAClassifier, load

# The search for alpha could affect these checks of scikit-learn's: those of accuracy, weights, repeatability,
# fitted attributes and degenerate data. The others vary the input's container or the method that is called, and
# refit the same rows many times, so they run with QUICK_SETTINGS.
CHECKS_OF_THE_SEARCH = re.compile(
    r"_train\]|weight|idempotent|n_iter|fit2d_1|one_label|pickle\]|overwrite|dict_unchanged|regressors_int"
)
QUICK_SETTINGS = {
    GECOClassifier: {"alpha": 0.03, "max_iter": 10},
    GECORegressor: {"alpha": 0.03, "max_iter": 10},
    VCA: {},
    VCAClassifier: {"alpha": 0.03, "tol": 0.1},
}


@parametrize_with_checks(
    [
        GECOClassifier(curves=False),
        GECORegressor(curves=False),
        GECORegressor(4, curves=True, alpha=0.001),
        VCA(),
        VCAClassifier(),
    ]
)
def test_scikit_learns_checks(estimator, check, request):
    if re.search(r"sparse_matrix|train\(readonly_memmap=True\)", request.node.name):
        pytest.skip("Another check does the same with sparse arrays, or with read-only float32.")
    if not CHECKS_OF_THE_SEARCH.search(request.node.name):
        estimator = clone(estimator).set_params(**QUICK_SETTINGS[type(estimator)])
    check(estimator)


def frame_of(X):
    return pd.DataFrame(X).add_prefix("c")


def test_every_kind_of_array_gives_the_same_model(tmp_path, client):
    X, y = two_classes(400)
    y = np.array(["no", "yes"])[y]
    model = GECOClassifier(2, alpha=0.01, tol=1e-3, certify=False)
    expected = clone(model).fit(X, y).predict_proba(X)
    lazy = dd.from_pandas(frame_of(X).assign(y=y), npartitions=3)
    inputs = [
        (frame_of(X), pd.Series(y, dtype="category")),
        (X.tolist(), y.tolist()),
        (da.from_array(X, (200, 4)), da.from_array(y, ((204, 196),))),
        (da.from_array(X, 150), y),
        (lazy.drop(columns="y"), lazy["y"]),
        (zarr.create_array(tmp_path / "X", data=X, chunks=(77, 5)), y),
        (zarr.array(X), y),
    ]
    for features, labels in inputs:
        fitted = clone(model).fit(features, labels)
        np.testing.assert_allclose(np.asarray(fitted.predict_proba(features)), expected, atol=1e-8)
        assert fitted.score(features, labels) == pytest.approx(
            np.mean(fitted.classes_[expected.argmax(axis=1)] == y)
        )


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_filtered_frame_with_empty_partitions(request, on_cluster):
    if on_cluster:
        request.getfixturevalue("client")
    X, y = two_classes(900)
    table = frame_of(X).assign(y=y, row=np.arange(900))
    lazy = dd.from_pandas(table, npartitions=6)
    lazy, table = lazy[(lazy.row > 310) & (lazy.c0 < 1)], table[(table.row > 310) & (table.c0 < 1)]
    names = list(frame_of(X))
    model = GECOClassifier(alpha=0.01).fit(lazy[names], lazy["y"])
    expected = clone(model).fit(table[names], table["y"])
    for method in ("predict", "predict_proba", "decision_function", "attributions"):
        result = getattr(model, method)(lazy)
        assert isinstance(result, da.Array)
        np.testing.assert_allclose(result.compute(), getattr(expected, method)(table), atol=1e-8)
    assert model.score(lazy, lazy["y"]) == pytest.approx(expected.score(table, table["y"]))


def test_predictions_on_dask_input_compute_nothing_until_asked():
    def explode(block):
        raise RuntimeError("computed")

    X, y = quadratic(100)
    lazy = GECORegressor(alpha=0.1).fit(X, y).predict(da.from_array(X, 30).map_blocks(explode, meta=X[:0]))
    assert lazy.shape == (100,)
    with pytest.raises(RuntimeError, match="computed"):
        lazy.compute()


def test_columns_are_matched_by_name(tmp_path):
    X, y = quadratic(200)
    GECORegressor(alpha=0.1).fit(frame_of(X), y).save(tmp_path / "m")
    model = load(tmp_path / "m")
    np.testing.assert_array_equal(
        model.predict(frame_of(X).iloc[:, ::-1].assign(note="x")), model.predict(frame_of(X))
    )
    with pytest.raises(DpolyError, match="lacks the column 'c3'"):
        model.predict(frame_of(X).drop(columns="c3"))


def test_scikit_learns_tools_work_with_a_live_client(client):
    X, y = two_classes(300)
    model = GECOClassifier(4, alpha=0.01).fit(da.from_array(X, 100), y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    assert clone(model).get_params() == model.get_params()
    grid = GridSearchCV(make_pipeline(StandardScaler(), model), {"gecoclassifier__n_neurons": [0, 4]}, cv=2)
    assert grid.fit(X, y).best_params_ == {"gecoclassifier__n_neurons": 4}
    on_dask = GridSearchCV(model, {"n_neurons": [0, 4]}, cv=2).fit(da.from_array(X, 100), y)
    assert on_dask.best_params_ == {"n_neurons": 4}


@pytest.mark.parametrize("solver", ["refined", "corrective", "greedy"])
def test_a_warm_start_goes_on_from_a_saved_model(tmp_path, solver):
    X, y = quadratic(500, 8)
    small = GECORegressor(1, alpha=0.001, solver=solver).fit(X, 100 + 7 * y)
    small.save(tmp_path / "m")
    model = load(tmp_path / "m").set_params(warm_start=True, n_neurons=4).fit(X, 100 + 7 * y)
    assert model.history_[0]["neurons"] > 1
    assert model.history_[0]["objective"] < small.objective_
    assert model.score(X, 100 + 7 * y) > 0.98 > small.score(X, 100 + 7 * y)
    with pytest.raises(DpolyError, match="cannot shrink"):
        model.set_params(n_neurons=1).fit(X, y)


def test_early_stopping_keeps_the_step_that_validated_best():
    (X, y), held = quadratic(120, 12, noise=1), quadratic(400, 12, noise=1, seed=1)
    options = {"solver": "greedy", "alpha": 0, "n_neurons": 60}
    model = GECORegressor(early_stopping=True, **options).fit(X, y, validation_data=held)
    losses = [record["validation_loss"] for record in model.history_ if record["validation_loss"]]
    assert model.stop_reason_ == "early_stopping"
    assert np.mean((model.predict(held[0]) - held[1]) ** 2) / 2 / y.var() == pytest.approx(min(losses))
    assert model.score(*held) > GECORegressor(**options).fit(X, y).score(*held)


def test_a_validation_set_chooses_alpha_and_is_not_trained_on():
    (X, y), (X_held, y_held) = quadratic(300), quadratic(300, seed=1)
    honest, contrary = (GECORegressor().fit(X, y, validation_data=(X_held, s * y_held)) for s in (1, -1))
    assert honest.alpha_ < contrary.alpha_ / 10
    same = GECORegressor(alpha=0.01)
    np.testing.assert_allclose(
        clone(same).fit(X, y, validation_data=(9 * X_held, -y_held)).predict(X), same.fit(X, y).predict(X)
    )


def test_transform_gives_activations_that_the_prediction_is_linear_in():
    X, y = quadratic(200)
    model = GECORegressor(5, depth=3, alpha=0.01).fit(X, y)
    design = np.column_stack([np.ones(200), X, model.transform(X)])
    assert design.shape[1] == 7 + model.n_neurons_ == 7 + len(model.get_feature_names_out())
    np.testing.assert_allclose(
        design @ np.linalg.lstsq(design, model.predict(X))[0], model.predict(X), atol=1e-9
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_wide_data_forms_no_square_matrix(sparse):
    rng, width = np.random.default_rng(0), 20_000 if sparse else 5000
    X = scipy.sparse.random_array((1500, width), density=0.001, rng=rng, format="csr")
    signal = 30 * rng.standard_normal((1500, 1))
    X = scipy.sparse.hstack([np.tile(signal, 40), X], format="csr")
    X = X if sparse else X.toarray().astype("f4")
    tracemalloc.start()
    model = GECOClassifier(3, alpha=1, max_iter=20).fit(X, np.abs(signal[:, 0]) > 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (1500 * width * 4 if sparse else width**2 * 4)
    assert model.score(X, np.abs(signal[:, 0]) > 20) > 0.9


@pytest.mark.parametrize("threshold", [0.5, 1.2])
def test_narrow_sparse_data_gives_the_dense_model(client, threshold):
    X, y = two_classes(400)
    X = X * (np.abs(X) > threshold)
    model = GECOClassifier(alpha=0.01)
    expected = clone(model).fit(X, y).decision_function(X)
    lazy = da.from_array(X, (150, 6)).map_blocks(scipy.sparse.csr_array)
    for given in (scipy.sparse.csc_matrix(X), lazy):
        np.testing.assert_allclose(
            np.asarray(clone(model).fit(given, y).decision_function(given)), expected, atol=1e-7
        )
