"""Vanishing Component Analysis, on point sets whose vanishing polynomials are known, and against the rank of
the matrix of monomials.
"""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import dpoly, plain_store, refused, source_of
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import PolynomialFeatures

from dpoly import VCA, DpolyError, VCAClassifier, load
from dpoly.engine.local import LocalBackend
from dpoly.jobs.vanishing import fit_vca
from dpoly.vca import derived
from dpoly.vca.settings import Settings


def sphere(rows, width, seed=0):
    """Random points on the unit sphere in `width` dimensions."""
    points = np.random.default_rng(seed).standard_normal((rows, width))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


FOUR = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
# For each set: its points, the highest degree to fit, and the expected number of non-vanishing polynomials
# of each degree from 1.
SETS = {
    "circle": (sphere(200, 2), 4, [2, 2, 2, 2]),
    "two circles": (np.vstack([sphere(100, 2), 2 * sphere(100, 2, 1)]), 5, [2, 3, 4, 4, 4]),
    "sphere": (sphere(300, 3), 4, [3, 5, 7, 9]),
    "four points": (FOUR, 4, [2, 1, 0]),
    "one point": (np.full((3, 2), 7.0), 4, [0]),
}


def rings(rows, seed=0, noise=0.02):
    """Returns noisy points on three concentric circles, and the name of each point's circle as its class."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, rows)
    return sphere(rows, 2, seed) * (1 + y[:, None] / 2) + noise * rng.standard_normal((rows, 2)), np.array(
        ["in", "mid", "out"]
    )[y]


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-10, 1e-13, 0])
def test_known_sets_at_any_tolerance_scale_and_size(name, tol):
    X, degree, counts = SETS[name]
    for variant in (X, np.tile(X, (100, 1)), X * 0.01, X * 100):
        assert VCA(degree, tol=tol).fit(variant).n_nonvanishing_ == counts


@pytest.mark.parametrize("name", ["circle", "sphere"])
def test_float32_far_from_the_origin_and_in_a_larger_space(name):
    X, degree, counts = SETS[name]
    embedding = np.random.default_rng(0).standard_normal((X.shape[1], 9))
    for variant in (X.astype("f4"), X + 1e5, X @ embedding):
        assert VCA(degree).fit(variant).n_nonvanishing_ == counts
    assert VCA(degree, standardize=True).fit(X * np.logspace(-6, 6, X.shape[1])).n_nonvanishing_ == counts


@given(st.integers(2, 4), st.sampled_from(["points", "curve", "surface", "lines"]), st.integers(0, 10**6))
def test_counts_are_the_growth_in_rank_of_the_monomials(width, kind, seed):
    rng = np.random.default_rng(seed)
    if kind == "points":
        X = rng.standard_normal((rng.integers(2, 14), width))
    elif kind == "lines":
        X = np.vstack(
            [
                rng.standard_normal(width) + np.outer(rng.uniform(-2, 2, 60), sphere(1, width, seed + i))
                for i in range(2)
            ]
        )
    else:
        lifted = PolynomialFeatures(2).fit_transform(rng.uniform(-1, 1, (400, 1 if kind == "curve" else 2)))
        X = lifted @ rng.standard_normal((lifted.shape[1], width))
    white = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    # Z holds the same points in whitened coordinates, in which the matrix of monomials is well conditioned.
    Z = white.U[:, white.S > 1e-9] * np.sqrt(len(X))
    ranks = [1] + [
        np.linalg.matrix_rank(PolynomialFeatures(t).fit_transform(Z), rtol=1e-11) for t in range(1, 5)
    ]
    counts = VCA(4, tol=1e-10).fit(X).n_nonvanishing_
    assert counts + [0] * (4 - len(counts)) == np.diff(ranks).tolist()


def test_generators_vanish_on_new_points_and_none_is_zero():
    for width in (2, 3):
        model = VCA(4).fit(sphere(300, width))
        assert np.abs(model.transform(sphere(50, width, 1))).max() < 1e-12
        elsewhere = model.transform(np.random.default_rng(0).standard_normal((200, width)))
        assert np.linalg.svd(elsewhere, compute_uv=False).min() > 1e-3


def test_tol_is_a_distance():
    X = 50 * sphere(5000, 2) * (1 + 0.01 * np.random.default_rng(1).standard_normal((5000, 1)))
    assert VCA(2, tol=0.008).fit(X).n_generators_ == 0
    for rows in (X, np.tile(X, (20, 1))):
        model = VCA(4, tol=0.012).fit(rows)
        assert model.n_nonvanishing_ == [2, 2, 2, 2]
        assert model.generator_distances_[0] == pytest.approx(0.01, rel=0.05)
        assert len(model.polynomials()) == 1


def test_generators_print_in_the_columns_names():
    def printed(X, **options):
        return VCA(4, **options).fit(pd.DataFrame(X, columns=list("xyz")[: X.shape[1]])).polynomials()

    t = np.linspace(-1, 2, 50)
    assert printed(sphere(100, 2)) == ["x² + y² − 1"]
    assert printed(2 * sphere(100, 2) + [3, 0], standardize=True) == ["x² + y² − 6·x + 5"]
    assert printed(sphere(100, 2) + [2000, 0]) == ["x² + y² − 4000·x + 3999999"]
    assert printed(FOUR) == ["x² + y² − 1", "x·y"]
    assert printed(np.column_stack([t, t**3])) == ["x³ − y"]
    assert printed(np.column_stack([sphere(100, 2), np.full(100, 2)]))[0] == "z − 2"
    model = VCA(4).fit(sphere(100, 2))
    assert len(model.polynomials(minimal=False)) == model.n_generators_ > 1


def test_chunks_and_workers_change_nothing(client):
    X = sphere(70_000, 3)
    expected = VCA(3).fit(X)
    for chunks in (9000, (50_000, 2)):
        model = VCA(3).fit(da.from_array(X, chunks))
        assert model.n_nonvanishing_ == expected.n_nonvanishing_
        np.testing.assert_allclose(
            model.transform(da.from_array(2 * X[:9])).compute(), expected.transform(2 * X[:9]), atol=1e-9
        )
    X, y = rings(500)
    on_cluster = VCAClassifier(2).fit(da.from_array(X, 130), y)
    np.testing.assert_allclose(
        on_cluster.predict_proba(X), VCAClassifier(2).fit(X, y).predict_proba(X), atol=1e-6
    )


def test_a_degree_takes_one_round():
    for degree in (2, 5):
        assert (
            fit_vca(LocalBackend(), source_of(sphere(99, 3)), Settings(degree), "transform")[1]["rounds"]
            == 1 + degree
        )


def test_what_would_not_fit_is_refused_before_it_is_read():
    unread = da.zeros((10**6, 784), chunks=(10**4, 784)).map_blocks(
        lambda block: 1 / 0, dtype=float, meta=np.zeros((0, 0))
    )
    with pytest.raises(DpolyError, match="307,720 candidates at degree 2.*n_components"):
        VCA(2).fit(unread)
    X = np.random.default_rng(0).standard_normal((1000, 25))
    with pytest.raises(DpolyError, match="8,125 candidates at degree 3"):
        VCA(3).fit(X)
    wide = sphere(300, 2) @ np.random.default_rng(0).standard_normal((2, 784))
    assert VCA(3, n_components=2).fit(wide).n_nonvanishing_ == [2, 2, 2]


@pytest.mark.parametrize("kept", [0, derived.KEPT_BYTES])
def test_the_classifier_is_a_logistic_regression_on_the_generators(monkeypatch, kept):
    monkeypatch.setattr(derived, "KEPT_BYTES", kept)
    monkeypatch.setattr(derived, "PART_CELLS", 2000)
    X, y = rings(600, noise=0.25)
    model = VCAClassifier(2, tol=0.3, alpha=1e-10).fit(X, y)
    oracle = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10).fit(model.transform(X), y)
    np.testing.assert_allclose(model.predict_proba(X), oracle.predict_proba(model.transform(X)), atol=1e-3)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("degree", [2, 4])
def test_the_classifier_learns_nothing_from_rounding(dtype, degree):
    X, y = rings(300, noise=0.2)
    red = np.arange(len(X)) % 3 == 0
    X = np.column_stack([X, red, ~red, X[:, 0] + X[:, 1]]).astype(dtype)
    model, mirrored = (
        VCAClassifier(max_degree=degree, tol=0.05, alpha=0.01).fit(each, y) for each in (X, X[:, ::-1])
    )
    scores = model.decision_function(X)
    singly = np.concatenate([model.decision_function(row[None]) for row in X])
    np.testing.assert_allclose(singly, scores, atol=1e-9)
    np.testing.assert_allclose(model.decision_function(X.astype(float) + 1e-5), scores, atol=1e-2)
    np.testing.assert_allclose(mirrored.decision_function(X[:, ::-1]), scores, atol=1e-2)


def test_the_command_and_its_models(tmp_path):
    (X, y), (X_test, y_test) = rings(600), rings(300, 1)
    model, test = tmp_path / "m", plain_store(tmp_path / "test", X_test, y_test)
    fitted = dpoly("vca", plain_store(tmp_path / "s", X, y), "-o", model)
    assert dpoly("evaluate", model, test)["accuracy"] == load(model).score(X_test, y_test) > 0.99
    assert load(model).tol_ == fitted["tol"] == VCAClassifier().fit(X, y).tol_
    dpoly("predict", model, test, "-o", tmp_path / "p.csv", "--probabilities")
    assert pd.read_csv(tmp_path / "p.csv")["prediction"].tolist() == load(model).predict(X_test).tolist()
    assert list(dpoly("inspect", model)["by_class"]) == ["in", "mid", "out"]
    assert "VCA model" in refused("export", model, "-o", tmp_path / "m.onnx")

    pd.DataFrame(sphere(50, 2), columns=["x", "y"]).to_csv(circle := tmp_path / "circle.csv", index=False)
    assert dpoly("vca", circle, "-o", model, "--overwrite", "--max-degree", 4)["n_nonvanishing"] == [
        2,
        2,
        2,
        2,
    ]
    assert dpoly("inspect", model)["polynomials"] == [{"vanishes": "x² + y² − 1"}]
    assert dpoly("evaluate", model, circle)["rmse"] < 1e-12 < 0.1 < dpoly("evaluate", model, test)["rmse"]
    dpoly("predict", model, test, "-o", tmp_path / "p.parquet")
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "p.parquet"), load(model).model_.transform(X_test))
    dpoly("vca", test, "-o", model, "--overwrite", "--task", "transform")
    assert "no generators" in refused("evaluate", model, test)
