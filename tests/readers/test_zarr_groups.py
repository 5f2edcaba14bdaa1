"""zarr groups as xarray and AnnData write them."""

import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from helpers import dpoly, imported, quadratic, refused

from dpoly import GECORegressor, load

X, Y = quadratic(200, 3)
QUICK = ("--alpha", 0.001, "--neurons", 2)
pytestmark = pytest.mark.filterwarnings("ignore")


def dataset(labels=("a", "b", "c")):
    return xr.Dataset({"X": (("row", "feature"), X.copy()), "y": ("row", Y)}, {"feature": list(labels)})


def predictions(model, data, *more):
    dpoly("predict", model, data, "-o", model.with_name("p.parquet"), "--overwrite", *more)
    return pd.read_parquet(model.with_name("p.parquet"))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.001, "add_offset": 2.0, "_FillValue": -32768},
        {"dtype": "int8", "scale_factor": 0.05, "add_offset": -6.0, "_FillValue": -1, "_Unsigned": "true"},
        {"_FillValue": -9999.0},
        {"dtype": "float32", "missing_value": 1e20, "_FillValue": None},
    ],
)
def test_packed_values_are_those_that_xarray_reads(tmp_path, zarr_format, encoding):
    data = dataset()
    data["X"][5, 1] = np.nan
    data["X"].encoding, data["y"].encoding = encoding, {"dtype": "int32", "scale_factor": 0.01}
    data.to_zarr(store := tmp_path / "x.zarr", zarr_format=zarr_format)
    expected, found = xr.open_zarr(store), imported(tmp_path, store)
    np.testing.assert_allclose(found[["a", "b", "c"]], expected["X"], atol=1e-6)
    np.testing.assert_allclose(found["y"], expected["y"])
    assert np.isnan(found["b"][5])
    as_array, as_read = (
        GECORegressor(0, alpha=0.01, impute=True).fit(X, Y)
        for X in (zarr.open_group(store)["X"], expected["X"].values)
    )
    np.testing.assert_allclose(
        *(each.predict(expected["X"].values) for each in (as_array, as_read)), atol=1e-5
    )


@pytest.mark.parametrize(
    "labels", [("a", "b", "c"), (450, 550, 650), (0.5, 1.0, 2.5), pd.date_range("2024", periods=3)]
)
def test_columns_are_matched_by_their_coordinate(tmp_path, labels):
    data, model = dataset(labels), tmp_path / "m"
    data.to_zarr(tmp_path / "x.zarr")
    data.isel(feature=[2, 0, 1]).transpose().to_zarr(tmp_path / "turned.zarr")
    other = "d" if labels[0] == "a" else labels[2] + (labels[1] - labels[0])
    dataset([*labels[:2], other]).to_zarr(tmp_path / "other.zarr")
    dpoly("train", tmp_path / "x.zarr", "-o", model, *QUICK)
    expected = predictions(model, tmp_path / "x.zarr")["prediction"]
    np.testing.assert_allclose(predictions(model, tmp_path / "turned.zarr")["prediction"], expected)
    np.testing.assert_allclose(load(model).predict(data["X"].isel(feature=[1, 2, 0])), expected)
    assert "lacks the column" in refused("evaluate", model, tmp_path / "other.zarr")


def test_options_name_the_arrays_and_the_model_remembers_them(tmp_path):
    data = dataset().rename(X="spectrum", y="yield").assign_coords(row=[f"r{i}" for i in range(200)])
    data.to_zarr(store := tmp_path / "x.zarr")
    assert "--features" in refused("train", store, "-o", tmp_path / "m")
    dpoly("train", store, "-o", tmp_path / "m", "--features", "spectrum", "--target", "Yield", *QUICK)
    assert dpoly("evaluate", tmp_path / "m", store)["r2"] > 0.95
    assert predictions(tmp_path / "m", store, "--id", "row")["row"].tolist() == data["row"].values.tolist()


def test_variables_along_one_axis_are_a_table(tmp_path):
    when = pd.date_range("2024", periods=200, freq="7h")
    frame = pd.DataFrame({"a": X[:, 0], "new": X[:, 1] > 0, "site": ["n", "s"] * 100, "when": when, "y": Y})
    frame.to_xarray().to_zarr(store := tmp_path / "x.zarr")
    frame.to_parquet(tmp_path / "t.parquet")
    expected = imported(tmp_path, tmp_path / "t.parquet", "--target", "y")
    assert imported(tmp_path, store, "--target", "y").equals(expected)
    dpoly("train", store, "-o", tmp_path / "m", "--target", "y", *QUICK)
    assert predictions(tmp_path / "m", store).equals(predictions(tmp_path / "m", tmp_path / "t.parquet"))


@pytest.mark.parametrize("matrix", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_anndata(tmp_path, matrix):
    anndata = pytest.importorskip("anndata")
    anndata.settings.allow_write_nullable_strings = True
    counts = np.maximum(X, 0)
    cells = pd.DataFrame(
        {"kind": pd.Categorical(np.where(Y > 0, "T", "B")), "batch": pd.Categorical([3, 1] * 100)}
    )
    cells = cells.assign(age=pd.array([None, *range(199)], "Int64")).rename(index="cell{}".format)
    data = anndata.AnnData(matrix(counts), cells, pd.DataFrame(index=["g1", "g2", "g3"]), obsm={"X_pca": X})
    data.write_zarr(store := tmp_path / "a.zarr")
    data[:, [2, 0, 1]].copy().write_zarr(tmp_path / "turned.zarr")
    found = imported(tmp_path, store, "--target", "kind", "--id", "obs_names")
    np.testing.assert_array_equal(found[["g1", "g2", "g3"]], counts)
    assert found["y"].tolist() == cells["kind"].tolist() and found["id"].tolist() == list(cells.index)

    dpoly("train", store, "-o", model := tmp_path / "m", "--target", "kind", *QUICK)
    assert predictions(model, tmp_path / "turned.zarr")["prediction"].tolist() == list(
        load(model).predict(data)
    )

    several = (
        "--target",
        "kind",
        "--features",
        "X_pca",
        "--features",
        "batch",
        "--features",
        "age",
        "--impute",
    )
    found = imported(tmp_path, store, *several)
    assert list(found) == ["X_pca[0]", "X_pca[1]", "X_pca[2]", "batch=1", "batch=3", "age", "y"]
    assert np.isnan(found["age"][0])
    dpoly("train", store, "-o", model, "--overwrite", *several, *QUICK)
    assert dpoly("evaluate", model, store)["accuracy"] > 0.85


def test_the_entries_of_a_matrix_in_a_table_are_matched_by_their_labels(tmp_path):
    cube = np.random.default_rng(0).random((200, 2, 3))
    data = dataset().assign(
        cube=(("row", "h", "w"), cube), age=("row", X[:, 0], {"units": "months since diagnosis"})
    )
    data.to_zarr(tmp_path / "x.zarr")
    data.isel(feature=[2, 0, 1]).transpose("row", "feature", "w", "h").to_zarr(tmp_path / "turned.zarr")
    both = imported(
        tmp_path, tmp_path / "x.zarr", tmp_path / "turned.zarr", "--target", "y", "--skip-missing-target"
    )
    np.testing.assert_array_equal(both[:200], both[200:])
    (tmp_path / "out.zarr").rename(tmp_path / "like.zarr")
    np.testing.assert_array_equal(
        imported(tmp_path, tmp_path / "turned.zarr", "--like", tmp_path / "like.zarr"), both[:200]
    )


def test_durations_count_in_seconds_whatever_their_unit(tmp_path):
    for unit, seconds in (("D", 86400), ("h", 3600)):
        frame = pd.DataFrame({"wait": pd.to_timedelta([1, None, 3], unit), "y": [0, 1, 0]})
        frame.to_xarray().to_zarr(store := tmp_path / f"{unit}.zarr")
        np.testing.assert_array_equal(
            imported(tmp_path, store, "--target", "y")["wait"], [seconds, np.nan, 3 * seconds]
        )


def test_a_model_remembers_which_axis_holds_the_rows(tmp_path):
    data = dataset((4, 5, 6)).transpose()
    model = GECORegressor(2, alpha=0.001).fit(data["X"], data["y"])
    np.testing.assert_allclose(model.predict(data["X"]), model.predict(X))
    model.save(tmp_path / "m")
    data.drop_vars("y").to_zarr(tmp_path / "x.zarr")
    np.testing.assert_allclose(
        predictions(tmp_path / "m", tmp_path / "x.zarr")["prediction"], model.predict(X)
    )


@pytest.mark.parametrize("calendar, zarr_format", [("standard", 2), ("noleap", 3), ("360_day", 3)])
def test_packed_times_are_those_that_xarray_reads(tmp_path, calendar, zarr_format):
    counts = np.random.default_rng(zarr_format).integers(0, 3000, 200).astype("int16")
    # The first time is missing. The second is 30 February in the calendar whose months all have 30 days.
    counts[:2] = -1, 18
    units = {"units": "days since 2021-01-01", "calendar": calendar, "scale_factor": 0.5, "add_offset": 50.0}
    data = xr.Dataset({"time": ("row", counts, units | {"missing_value": -1}), "y": ("row", Y)})
    data.to_zarr(store := tmp_path / "x.zarr", zarr_format=zarr_format)
    found, times = imported(tmp_path, store, "--target", "y"), xr.open_zarr(store, chunks=None)["time"][1:].dt
    last = pd.to_datetime({"year": times.year, "month": times.month, "day": 1}).dt.days_in_month.to_numpy()
    np.testing.assert_array_equal(
        found[["time.month", "time.day", "time.hour"]][1:].T,
        [times.month, np.minimum(times.day, last), times.hour],
    )
    assert np.isnan(found["time.trend"][0])


@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value"])
def test_a_marker_in_an_attribute_is_found_in_float32(tmp_path, attribute):
    group = zarr.create_group(tmp_path / "x.zarr", zarr_format=2)
    for name, values in {"a": [-999.9, 1.5], "y": [0, 1]}.items():
        attributes = {"_ARRAY_DIMENSIONS": ["row"], attribute: -999.9}
        group.create_array(name, data=np.float32(values), attributes=attributes, fill_value=None)
    np.testing.assert_array_equal(
        imported(tmp_path, tmp_path / "x.zarr", "--target", "y")["a"], [np.nan, 1.5]
    )


def test_only_encoded_arrays_need_their_library(tmp_path, monkeypatch):
    (data := dataset()).to_zarr(tmp_path / "plain.zarr")
    data.to_zarr(tmp_path / "packed.zarr", encoding={"y": {"dtype": "int32", "scale_factor": 0.01}})
    group = zarr.create_group(tmp_path / "cells.zarr")
    group.create_array("X", data=X)
    group.create_group("y", attributes={"encoding-type": "categorical"})
    for module in ("xarray", "anndata.io"):
        monkeypatch.setitem(sys.modules, module, None)
    np.testing.assert_array_equal(imported(tmp_path, tmp_path / "plain.zarr")["y"], Y)
    for name, extra in (("packed.zarr", "xarray"), ("cells.zarr", "anndata")):
        assert f"pip install '.[{extra}]'" in refused("import", tmp_path / name, tmp_path / "s")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_columns_of_anndata_are_those_that_it_reads(tmp_path, client, monkeypatch, zarr_format):
    anndata, rng = pytest.importorskip("anndata"), np.random.default_rng(zarr_format)
    monkeypatch.setattr("dpoly.ingest.segments.SMALLEST_BYTES", 100)
    monkeypatch.setattr("dpoly.readers.zarr_tables.PART_BYTES", 4000)
    cells = pd.DataFrame(
        {
            "kind": pd.Categorical(rng.choice(["T", "B", "NK"], 200), ["NK", "unused", "T", "B"]),
            "batch": pd.Categorical(rng.integers(1, 4, 200)),
            "age": pd.array(rng.integers(0, 90, 200), "Int64"),
            "ill": pd.array(rng.random(200) < 0.5, "boolean"),
            "site": pd.array(rng.choice(["n", "s"], 200), "string"),
        }
    )
    cells = cells.mask(rng.random(cells.shape) < 0.1).assign(y=Y).rename(index="cell{}".format)
    with anndata.settings.override(zarr_write_format=zarr_format, allow_write_nullable_strings=True):
        data = anndata.AnnData(scipy.sparse.csc_matrix(np.maximum(X, 0)), cells)
        data.write_zarr(store := tmp_path / "a.zarr", convert_strings_to_categoricals=False)
    read = anndata.read_zarr(store)
    read.obs.assign(X=list(read.X.toarray())).to_parquet(tmp_path / "t.parquet", index=False)
    options = [
        "--target",
        "y",
        *(word for name in ("X", *cells.columns[:-1]) for word in ("--features", name)),
    ]
    found = imported(tmp_path, store, *options, "--scheduler", client.scheduler.address)
    pd.testing.assert_frame_equal(found, imported(tmp_path, tmp_path / "t.parquet", *options))
