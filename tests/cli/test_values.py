"""Labels, weights and awkward numbers, through the command line and through Python."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from helpers import dpoly, plain_store, quadratic, refused, two_classes

from dpoly import DpolyError, GECOClassifier, GECORegressor, load


@pytest.mark.parametrize("names", [["cat", "émeu"], [False, True], [3, 4, 5], [-1.0, 1.0]], ids=str)
def test_labels_come_back_the_same(tmp_path, names):
    X, y = quadratic(300)
    y = np.array(names)[np.searchsorted(np.quantile(y, np.arange(1, len(names)) / len(names)), y)]
    store = plain_store(tmp_path / "s", X, y)
    assert dpoly("train", store, "-o", tmp_path / "cli", "--alpha", 0.01)["task"] == "classify"
    model = GECOClassifier(alpha=0.01).fit(X, y)
    model.save(tmp_path / "api")
    expected = model.predict(X)
    assert expected.dtype == y.dtype
    assert np.mean(expected == y) > 0.9
    assert model.predict_proba(X).shape == (300, len(names))
    for name in ("cli", "api"):
        assert load(tmp_path / name).predict(X).tolist() == expected.tolist()
    for suffix, read in [("csv", pd.read_csv), ("parquet", pd.read_parquet), ("zarr", zarr.open_group)]:
        dpoly("predict", tmp_path / "cli", store, "-o", tmp_path / f"out.{suffix}")
        found = read(tmp_path / f"out.{suffix}")["prediction"][:].tolist()
        assert found == expected.tolist()
        assert type(found[0]) is type(names[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("depth", [2, 3])
def test_far_constant_and_duplicated_columns(dtype, depth):
    Z, y = quadratic(1500, 4, noise=0)
    y = y + (depth == 3) * Z[:, 0] * Z[:, 1] * Z[:, 2]
    X = np.column_stack([Z[:, :2] + 1e6, Z[:, 2] * 1e-25, Z[:, 3] * 1e25, np.full(1500, 0.1), Z[:, 0] + 1e6])
    model = GECORegressor(10, depth=depth, alpha=1e-4, dtype=dtype, max_iter=200).fit(
        X[:1000], y[:1000] + 1e6
    )
    assert model.score(X[1000:], y[1000:] + 1e6) > 0.999


def test_data_with_nothing_to_learn_gives_a_constant():
    X, y = quadratic(100)
    np.testing.assert_allclose(
        GECORegressor().fit(np.ones((100, 3)), y).predict(X[:, :3]), y.mean(), atol=1e-3
    )
    np.testing.assert_allclose(GECORegressor(depth=3).fit(X, np.full(100, 0.3)).predict(X), 0.3)


def test_an_infinite_value_is_located(tmp_path):
    X, y = quadratic(9000, 20)
    good = GECORegressor(2, alpha=0.1).fit(X, y)
    good.save(tmp_path / "good")
    X[7001, 13] = -np.inf
    store, place = plain_store(tmp_path / "s", X, y), "infinity at row 7001, column 13"
    assert place in refused("train", store, "-o", tmp_path / "m")
    assert place in refused("evaluate", tmp_path / "good", store)
    assert place in refused("predict", tmp_path / "good", store, "-o", tmp_path / "out.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good", "s"]
    for given in (X, scipy.sparse.csr_array(X)):
        with pytest.raises(DpolyError, match=place):
            GECORegressor().fit(given, y)
    with pytest.raises(DpolyError, match=r"column 13 \('c13'\)"):
        GECORegressor().fit(pd.DataFrame(X).add_prefix("c"), y)


@pytest.mark.parametrize(
    ("name", "value"), [("y", np.nan), ("weight", np.inf), ("weight", -1), ("group", np.nan)]
)
def test_a_bad_target_weight_or_group_is_located(tmp_path, name, value):
    X, y = quadratic(100)
    arrays = {"y": y, "weight": np.ones(100), "group": np.arange(100.0)}
    arrays[name][42] = value
    message = refused("train", plain_store(tmp_path / "s", X, **arrays), "-o", tmp_path / "m")
    assert name in message
    assert "row 42" in message.lower()


def test_a_model_with_nan_is_never_saved(tmp_path):
    model = GECORegressor(2, alpha=0.1).fit(*quadratic(100))
    model.model_.function.network.layer[0, 0] = np.nan
    with pytest.raises(DpolyError, match="not finite"):
        model.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("solver", ["refined", "corrective", "greedy"])
@pytest.mark.parametrize("make", [quadratic, two_classes])
def test_a_weight_is_so_many_copies(tmp_path, make, solver):
    X, y = make(300)
    weight = np.random.default_rng(0).integers(0, 4, 300)
    weighted = plain_store(tmp_path / "weighted", X, y, weight=weight)
    copied = plain_store(tmp_path / "copied", X.repeat(weight, axis=0), y.repeat(weight))
    for store in (weighted, copied):
        dpoly("train", store, "-o", f"{store}.dpoly", "--alpha", 0.01, "--neurons", 6, "--solver", solver)
    first, second = (load(f"{store}.dpoly").model_.decision(X) for store in (weighted, copied))
    np.testing.assert_allclose(first, second, atol=1e-7)


def test_class_weights_are_row_weights():
    X, y = quadratic(400, noise=1)
    y = np.where(y > 2, "rare", "common")
    share = np.mean(y == "rare")
    for class_weight, (rare, common) in [
        ({"rare": 5}, (5, 1)),
        ("balanced", (0.5 / share, 0.5 / (1 - share))),
    ]:
        by_class = GECOClassifier(alpha=0.01, class_weight=class_weight).fit(X, y)
        by_row = GECOClassifier(alpha=0.01).fit(X, y, np.where(y == "rare", rare, common))
        np.testing.assert_allclose(by_class.predict_proba(X), by_row.predict_proba(X), atol=1e-7)


def test_huber_shrugs_off_outliers():
    X, y = quadratic(1000, noise=0.05)
    y[::25] += 30
    test = quadratic(500, noise=0, seed=1)
    scores = [GECORegressor(alpha=1e-3, loss=loss).fit(X, y).score(*test) for loss in ("squared", "huber")]
    assert scores[0] < 0.8 < 0.98 < scores[1]
