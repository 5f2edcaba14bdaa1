"""Fits with dtype int8, whose features are rounded to bytes: when it is chosen, its accuracy, and stores of bytes."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import zarr
from helpers import dpoly, invoke, plain_store, quadratic, refused, source_of, two_classes

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.blocks import integers
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.local import LocalBackend
from dpoly.engine.memory import BASELINE, KEEP_BELOW, thread_bytes
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.jobs.prepare import prepare
from dpoly.models.encoding import Encoding
from dpoly.models.schema import Schema
from dpoly.sources.blocks import Coding, build_block, fetch
from dpoly.sources.pieces import Piece
from dpoly.store.opening import open_store

QUICK = {"n_neurons": 8, "alpha": 0.003, "random_state": 0}


@pytest.fixture
def int8_at_any_size(monkeypatch):
    """Makes dtype='auto' start with int8 whatever the size of the data."""
    monkeypatch.setattr("dpoly.jobs.prepared.gains_by_bytes", lambda rows, width: True)


def test_a_fit_on_bytes_ends_where_one_on_floats_does():
    (X, y), (new, truth) = two_classes(8000, 40), two_classes(8000, 40, seed=1)
    exact, rounded = (GECOClassifier(dtype=dtype, **QUICK).fit(X, y) for dtype in ("float32", "int8"))
    assert (exact.dtype_, rounded.dtype_) == ("float32", "int8")
    assert rounded.objective_ == pytest.approx(exact.objective_, rel=0.01)
    assert rounded.score(new, truth) == pytest.approx(exact.score(new, truth), abs=0.003)
    assert exact.gap_ is not None and rounded.gap_ is None
    # Prediction does not round its input, so rows that differ by about 1e-6 get different scores.
    assert np.ptp(rounded.decision_function(new[0] + 1e-6 * new[:5])) > 0


@pytest.mark.parametrize(
    "options", [{"depth": 3}, {"solver": "greedy"}, {"solver": "corrective"}, {"tol": 1e-9}]
)
def test_other_solvers_and_depths_run_on_bytes(options):
    X, y = quadratic(1500, 10, noise=0.5)
    exact, rounded = (
        GECORegressor(dtype=dtype, **QUICK, **options).fit(X, y) for dtype in ("float32", "int8")
    )
    assert rounded.objective_ == pytest.approx(exact.objective_, rel=0.01)


def test_a_tight_descent_on_pixels_loses_nothing():
    X, y = quadratic(3000, 20, noise=0.02)
    X = (128 + 25 * X).round().clip(0, 255).astype(np.uint8)
    options = {**QUICK, "alpha": 1e-5, "tol": 1e-7}
    exact, rounded = (GECORegressor(dtype=dtype, **options).fit(X, y) for dtype in ("float32", "int8"))
    assert rounded.objective_ == pytest.approx(exact.objective_, rel=1e-3)


def test_the_model_is_the_same_when_repeated_and_without_integer_instructions(monkeypatch):
    X, y = two_classes(9000, 70)
    calls = []

    def fitted(product):
        monkeypatch.setattr(integers, "fastest_product", lambda: calls.append(product) or product)
        return GECOClassifier(8, dtype="int8", random_state=0).fit(X, y).decision_function(X)

    native = integers.native_product()
    first, second, widened = map(fitted, (native, native, integers.widened_product))
    assert calls.count(native) == 2 * calls.count(integers.widened_product) > 0
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, widened)


def test_workers_give_the_model_of_one_process(client, no_driver_copy):
    X, y = two_classes(6000, 30)
    here, there = (
        fit(backend, source_of(X, y), Settings(8, alpha=0.01, dtype="int8")).model.decision(X)
        for backend in (LocalBackend(), ClusterBackend(client))
    )
    np.testing.assert_allclose(there, here, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [
        ((100_000, 1440), {}, "int8"),
        ((10_000, 4096), {}, "int8"),
        ((2000, 1440), {}, "float64"),
        ((100_000, 100), {}, "float32"),
        ((100_000, 150), {}, "float32"),
        ((100_000, 1440), {"certify": True}, "float32"),
        ((100_000, 1440), {"tol": 1e-6}, "float32"),
        ((100_000, 1440), {"solver": "greedy"}, "float32"),
        ((100_000, 1440), {"dtype": "float32"}, "float32"),
    ],
)
def test_auto_starts_with_bytes_only_for_large_dense_data(shape, options, dtype):
    source = source_of(np.broadcast_to(np.float32(0), shape), np.arange(shape[0]) % 2)
    assert prepare(LocalBackend(), source, Settings(**options)).coding.storage == dtype


def awkward_data(kind):
    """Regression data with the named property, which may make rounding to bytes inaccurate."""
    X, y = quadratic(6000, 12, noise=1e-3 if kind == "little noise" else 0.5)
    rng = np.random.default_rng(1)
    if kind == "heavy tails":
        X[:, 5] = rng.pareto(1.0, len(X))
    elif kind in ("high outlier", "low outlier"):
        X[4321, 5] = 600.5 if kind == "high outlier" else -600.5
    elif kind == "mostly zero":
        X[:, 5] = rng.exponential(size=len(X)) * (rng.random(len(X)) < 0.05)
    return X, y


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("plain", "int8"),
        ("mostly zero", "int8"),
        ("high outlier", "float32"),
        ("low outlier", "float32"),
        ("heavy tails", "float32"),
        ("little noise", "float32"),
    ],
)
def test_auto_gives_more_bits_where_rounding_would_harm(int8_at_any_size, kind, dtype):
    X, y = awkward_data(kind)
    chosen, exact = (
        GECORegressor(8, curves=False, dtype=each, random_state=0).fit(X, y) for each in ("auto", "float32")
    )
    assert chosen.dtype_ == dtype
    assert 1 - chosen.score(X, y) < 1.1 * (1 - exact.score(X, y))
    assert all(step["rows_per_second"] >= 0 for step in chosen.history_)


@pytest.mark.parametrize(
    ("kind", "message"), [("high outlier", "columns: 'x5'"), ("little noise", "limits it")]
)
def test_int8_by_request_warns_where_it_harms(kind, message):
    with pytest.warns(UserWarning, match=message):
        assert GECORegressor(8, dtype="int8", random_state=0).fit(*awkward_data(kind)).dtype_ == "int8"


def test_what_int8_cannot_do_is_refused():
    X, y = two_classes(200)
    for options, rows, message in (
        ({"curves": True}, X, "Curves"),
        ({"certify": True}, X, "no duality gap"),
        ({}, scipy.sparse.csr_array(X * (X > 1)), "sparse"),
    ):
        with pytest.raises(DpolyError, match=message):
            GECOClassifier(dtype="int8", **options).fit(rows, y)


def test_rows_of_no_weight_and_a_validation_set_go_with_bytes():
    X, y = two_classes(9000, 10)
    weight = (np.arange(9000) >= 5000) * 1.0
    X[:5000] *= 1e6
    model = GECOClassifier(8, dtype="int8").fit(X, y, weight, validation_data=two_classes(500, 10, seed=1))
    assert model.score(*two_classes(2000, 10, seed=2)) > 0.9


@pytest.fixture
def table(tmp_path):
    X, y = two_classes(3000, 8)
    frame = pd.DataFrame(X * 10.0 ** np.arange(8)).add_prefix("c")
    frame = frame.assign(
        far=1.7e9 + X[:, 0].round(2), count=np.arange(3000) % 7, site=np.where(X[:, 1] > 0, "a", "b"), y=y
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    return frame


def test_a_store_of_bytes_trains_as_it_is_and_reads_as_its_true_values(tmp_path, table):
    with warnings.catch_warnings(action="error", category=UserWarning):
        dpoly("import", tmp_path / "t.csv", tmp_path / "s", "--target", "y", "--dtype", "int8")
    group, source = zarr.open_group(tmp_path / "s"), open_store(tmp_path / "s").source()
    assert group["X"].dtype == np.int8 and group.attrs["dpoly"]["format"] == 3
    true = (
        table.drop(columns="y")
        .assign(site=source.schema.columns[-1].read(pa.array(table["site"]), str))
        .to_numpy(float)
    )
    (piece,) = source.X.cut(3000, LocalBackend())
    np.testing.assert_allclose(fetch(piece), group["X"][:] * group["grid"][0] + group["grid"][1], atol=1e-6)
    assert (np.abs(fetch(piece) - true) <= np.ptp(true, axis=0) / 500).all()
    np.testing.assert_array_equal(fetch(piece)[:, -2:], true[:, -2:])
    numbers = Coding(Encoding(Schema(source.schema.width)), np.dtype("f4"), rounded=True)
    np.testing.assert_array_equal(
        build_block(numbers, Piece(0, 3000, piece)).X, group["X"][:].astype(int) + 128
    )

    for options, dtype in (((), "int8"), (("--dtype", "float64"), "float64"), (("--curves",), "float64")):
        result = dpoly(
            "train", tmp_path / "s", "-o", tmp_path / "m", "--overwrite", "--alpha", 0.003, *options
        )
        assert result["dtype"] == load(tmp_path / "m").dtype_ == dtype
        on_store, on_file = (
            dpoly("evaluate", tmp_path / "m", tmp_path / name)["accuracy"] for name in ("s", "t.csv")
        )
        assert on_store == pytest.approx(on_file, abs=0.01) and on_file > 0.9
    assert dpoly("inspect", tmp_path / "s", "--verify")["columns"][7]["max"] == pytest.approx(
        true[:, 7].max()
    )
    assert dpoly("train", tmp_path / "s", tmp_path / "s", "--dry-run")["rows"] == 6000


def test_pixels_stay_bytes_in_the_store(tmp_path):
    X = np.random.default_rng(0).integers(0, 200, (50, 9), np.uint8)
    np.savez(tmp_path / "a.npz", X=X, y=np.arange(50) % 2)
    dpoly("import", tmp_path / "a.npz", tmp_path / "s", "--dtype", "int8")
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "s")["X"][:], X, strict=True)


def test_import_names_what_bytes_cannot_hold(tmp_path, table):
    command = "import", tmp_path / "t.csv", tmp_path / "s", "--target", "y", "--dtype", "int8"
    table.loc[7, "c2"], table.loc[9, "c0"] = np.nan, 1e5
    table.to_csv(tmp_path / "t.csv", index=False)
    assert "line 9, column 'c2'" in refused(*command) and not (tmp_path / "s").exists()
    assert "these columns: 'c0'" in invoke(*command, "--impute").stderr
    (tmp_path / "t.svm").write_text("1 1:2 9:1\n0 3:1\n")
    assert "sparse" in refused("import", tmp_path / "t.svm", tmp_path / "v", "--dtype", "int8")


def test_streamed_bytes_give_the_model_of_bytes_in_memory(tmp_path, no_driver_copy):
    store = open_store(plain_store(tmp_path / "s", *two_classes(9000, 64), chunks=(2048, 64)))
    settings = Settings(8, alpha=0.01, dtype="int8")
    prepared = prepare(LocalBackend(), store.source(), settings)
    too_little = (BASELINE + thread_bytes(prepared.loaders, prepared.workspace()) + 400_000) / KEEP_BELOW
    kept, streamed = (
        fit(LocalBackend(1, memory), store.source(), settings).model.function.network.layer
        for memory in (0, too_little)
    )
    np.testing.assert_array_equal(streamed, kept)
