"""One table gives the same rows from every file format and kind of frame, and features stay aligned with targets."""

import dask.array as da
import dask.dataframe as dd
import deltalake
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse
import xarray as xr
from helpers import imported, quadratic
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

from dpoly import GECORegressor
from dpoly.engine.local import LocalBackend
from dpoly.estimators.inputs import training_source
from dpoly.models.encoding import Encoding
from dpoly.sources.rows import fetch

pytestmark = pytest.mark.filterwarnings("ignore")


def seeded_table(seed, rows=130):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "amount": rng.standard_normal(rows) * 10.0 ** rng.integers(-3, 6),
            "count": rng.integers(-5, 1000, rows),
            "site": rng.choice(["north", "süd", "a, b"], rows),
            "when": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.permutation(9000)[:rows], "h"),
            "key": [f"{i:04}" for i in range(rows)],
            "label": rng.choice(["no", "yes"], rows),
        }
    )
    return table.assign(amount=table["amount"].mask(np.arange(rows) < rng.integers(0, 40)))


FILES = {
    "csv": lambda part, path: part.to_csv(path, index=False),
    "tsv.gz": lambda part, path: part.to_csv(path, sep="\t", index=False),
    "txt": lambda part, path: part.to_csv(
        path, sep=";", decimal=",", index=False, date_format="%d.%m.%Y %H:%M"
    ),
    "parquet": lambda part, path: part.to_parquet(path),
    "pq": lambda part, path: pl.from_pandas(part).write_parquet(path, row_group_size=7),
    "delta": lambda part, path: deltalake.write_deltalake(
        path, part.reset_index(drop=True), partition_by="site"
    ),
    "zarr": lambda part, path: part.to_xarray().to_zarr(path),
}
FRAMES = {
    "pandas": lambda table: table,
    "Arrow types": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "lazy polars": lambda table: pl.from_pandas(table).lazy(),
    "Arrow": pa.table,
    "batch": pa.record_batch,
    "stream": lambda table: pa.table(table).to_reader(9),
    "dataset": lambda table: pyarrow.dataset.dataset(pa.table(table)),
    "DuckDB": lambda table: duckdb.from_arrow(pa.table(table)),
    "dask": lambda table: dd.from_pandas(table, 5),
    "records": lambda table: table.to_records(index=False),
    "xarray": lambda table: table.to_xarray(),
}


def in_parts(table, cuts, order):
    """Splits the table at the row numbers `cuts`, and returns the parts in the given order."""
    edges = [0, *sorted(cuts), len(table)]
    return [table[edges[i] : edges[i + 1]] for i in order]


@settings(max_examples=3)
@given(st.integers(0, 999), st.sets(st.integers(1, 129), min_size=2, max_size=2), st.permutations(range(3)))
def test_every_format_and_container_gives_the_same_rows(tmp_path_factory, seed, cuts, order):
    folder, table, found = tmp_path_factory.mktemp("formats"), seeded_table(seed), {}
    for suffix, write in FILES.items():
        paths = [folder / f"{i}.{suffix}" for i in range(3)]
        for i, (part, path) in enumerate(zip(in_parts(table, cuts, order), paths, strict=True)):
            write(part[list(table)[:: -1 if i else 1]], path)
        rows = imported(folder, *paths, "--target", "label", "--id", "key")
        found[suffix] = rows.sort_values("id", ignore_index=True)
    expected = found["parquet"]
    assert (
        expected["id"].tolist() == table["key"].tolist() and expected["y"].tolist() == table["label"].tolist()
    )
    np.testing.assert_array_equal(expected[["amount", "count"]], table[["amount", "count"]])
    np.testing.assert_array_equal(expected["site=süd"], table["site"] == "süd")
    for name, rows in found.items():
        pd.testing.assert_frame_equal(rows, expected, check_like=True, check_exact=True, obj=name)
    for name, container in FRAMES.items():
        X = container(table.drop(columns=["key", "label"]))
        source = training_source(GECORegressor(), X, table["count"], None, None, "regress")
        values = np.vstack([fetch(handle) for handle in source.X.cut(50, LocalBackend())])
        np.testing.assert_array_equal(Encoding(source.schema)(values), expected[source.schema.labels()], name)


@settings(max_examples=3)
@given(st.integers(0, 999), st.sets(st.integers(1, 59), min_size=2, max_size=2), st.permutations(range(3)))
def test_every_format_of_numbers_gives_the_same_rows(tmp_path_factory, seed, cuts, order):
    folder, rng = tmp_path_factory.mktemp("numbers"), np.random.default_rng(seed)
    X, y = rng.integers(1, 999, (60, 4)) / 8, rng.permutation(60)
    writers = {
        "npz": lambda i, path: np.savez(path, X=X[i].astype("f4" if 0 in i else "f8"), y=y[i]),
        "svm": lambda i, path: dump_svmlight_file(X[i], y[i], str(path)),
        "parquet": lambda i, path: pd.DataFrame({"v": list(X[i]), "y": y[i]}).to_parquet(path),
        "zarr": lambda i, path: xr.Dataset({"X": (("r", "c"), X[i]), "y": ("r", y[i])}).to_zarr(path),
    }
    for suffix, write in writers.items():
        paths = [folder / f"{i}.{suffix}" for i in range(3)]
        for part, path in zip(in_parts(np.arange(60), cuts, order), paths, strict=True):
            write(part, path)
        rows = imported(folder, *paths, *["--target", "y"] * (suffix == "parquet")).sort_values("y")
        np.testing.assert_array_equal(rows, np.column_stack([X, y])[np.argsort(y)], suffix)


LABELLED = {
    "pandas": lambda X, labels: pd.DataFrame(X, columns=labels),
    "sparse pandas": lambda X, labels: pd.DataFrame(X, columns=labels).astype(pd.SparseDtype(float, 0)),
    "dask": lambda X, labels: dd.from_pandas(pd.DataFrame(X, columns=labels), 3),
    "xarray": lambda X, labels: xr.DataArray(X, {"column": labels}, ("row", "column")),
    "lazy xarray": lambda X, labels: xr.DataArray(
        da.from_array(X, 50), {"column": labels}, ("row", "column")
    ),
}


@pytest.mark.parametrize("labels", [["a", "b", "c"], [0, 1, 2], [700, 400, 550.5]])
def test_columns_are_matched_by_labels_of_any_type(labels):
    X, y = quadratic(150, 3)
    for trained_on in ("pandas", "lazy xarray"):
        model = GECORegressor(2, alpha=0.001).fit(LABELLED[trained_on](X, labels), y)
        expected = model.predict(X)
        for name, container in LABELLED.items():
            turned = container(X[:, [2, 0, 1]], [labels[i] for i in (2, 0, 1)])
            np.testing.assert_allclose(np.asarray(model.predict(turned)), expected, err_msg=name)
            assert model.score(turned, y) > 0.95
        np.testing.assert_allclose(model.predict(pd.DataFrame(X)), expected)


def test_a_frame_with_text_is_matched_by_labels_that_are_numbers():
    X, y = quadratic(150, 3)
    frame = pd.DataFrame(X, columns=[10, 20, 30])
    frame[40] = ["p", "q"] * 75
    model = GECORegressor(2, alpha=0.001).fit(frame, y)
    np.testing.assert_allclose(model.predict(frame[[40, 30, 10, 20]]), model.predict(frame))
    with pytest.raises(ValueError, match="lacks the column '10'"):
        model.predict(frame.rename(columns={10: 11}))


def test_vectors_in_a_frame_are_the_matrix():
    X, y = quadratic(150, 3)
    plain, frame = GECORegressor(2, alpha=0.001).fit(X, y), pd.DataFrame({"v": list(X)})
    for rows in (
        frame,
        frame["v"],
        pl.DataFrame({"v": X}),
        dd.from_pandas(pd.DataFrame({"v": pd.array(list(X), pd.ArrowDtype(pa.list_(pa.float64())))}), 2),
    ):
        model = GECORegressor(2, alpha=0.001).fit(rows, y)
        np.testing.assert_allclose(np.asarray(model.predict(rows)), plain.predict(X), atol=1e-6)
    np.testing.assert_allclose(model.predict(scipy.sparse.csr_array(X)), plain.predict(frame), atol=1e-6)


@pytest.mark.parametrize(
    "shuffle",
    [lambda f: f.shuffle("k"), lambda f: f.sort_values("k"), lambda f: f.merge(f[["row"]].shuffle("row"))],
)
def test_rows_of_a_shuffled_dask_frame_stay_paired(shuffle):
    X, y = quadratic(600, 3)
    table = pd.DataFrame(X, columns=list("abc")).assign(y=y, k=np.arange(600) % 7, row=np.arange(600))
    frame, model = shuffle(dd.from_pandas(table, 6)), GECORegressor(2, alpha=0.001)
    features = frame[list("abc")]
    assert model.fit(features, frame["y"]).score(table[list("abc")], y) > 0.95
    assert model.score(features.values, frame["y"].values) > 0.95
    assert model.score(features, frame["y"].to_dask_array()) > 0.95
    parts = model.explain(frame.set_index("row").shuffle("k")[list("abc")]).compute().sort_index()
    np.testing.assert_allclose(parts.sum(axis=1), model.predict(table[list("abc")]), atol=1e-9)


def test_rows_stay_paired_through_chance_and_a_lazy_query_is_refused():
    X, y = quadratic(300, 3)
    table, model = pd.DataFrame(X, columns=list("abc")).assign(y=y, z=-y), GECORegressor(2, alpha=0.001)
    frame = dd.from_pandas(table, 3).map_partitions(lambda part: part.sample(frac=1))
    assert model.fit(frame[list("abc")], frame[["y", "z"]]).score(table, table[["z", "y"]]) > 0.95
    query = pl.from_pandas(table).lazy().unique()
    with pytest.raises(ValueError, match="Collect the query once"):
        model.fit(query.select("a", "b"), query.select("y"))
