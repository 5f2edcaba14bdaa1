"""Parquet and Delta as pandas, polars, DuckDB, pyarrow and deltalake write them."""

import datetime
import decimal
import uuid

import deltalake
import duckdb
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from helpers import dpoly, imported, refused, two_classes

from dpoly import GECOClassifier, load
from dpoly.columns.lists import SPARK_VECTOR, as_lists

X, Y = two_classes(120, 4)
QUICK = ("--alpha", 0.01, "--neurons", 2)
VECTORS = {
    "list": lambda: pa.array(list(X)),
    "large list": lambda: pa.array(list(X), pa.large_list(pa.float64())),
    "fixed size": lambda: pl.Series(X).to_arrow(),
    "tensor": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(-1, 2, 2)),
    "nested": lambda: pa.array(X.reshape(-1, 2, 2).tolist()),
    "Spark dense": lambda: pa.array([{"type": 1, "values": row} for row in X], SPARK_VECTOR),
    "Spark sparse": lambda: as_lists(scipy.sparse.csr_array(X)),
}


def parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=50)
    return path


@pytest.mark.parametrize("kind", VECTORS)
def test_vectors_of_any_kind_stand_beside_other_columns(tmp_path, kind):
    file = parquet(
        tmp_path / "t.parquet", a=X[:, 0], v=VECTORS[kind](), c=["p", "q"] * 60, w=list(-X[:, :2]), y=Y
    )
    found = imported(tmp_path, file, "--target", "y")
    assert list(found) == ["a", "v[0]", "v[1]", "v[2]", "v[3]", "c=p", "c=q", "w[0]", "w[1]", "y"]
    np.testing.assert_array_equal(found.filter(like="["), np.hstack([X, -X[:, :2]]))


def test_a_model_of_vectors_is_applied_explained_and_served(tmp_path):
    file = parquet(
        tmp_path / "t.parquet", v=list(X.astype(np.float32)), c=["p", "q"] * 60, note=["n"] * 120, y=Y
    )
    dpoly("train", file, "-o", tmp_path / "m", "--target", "y", "--features", "v", "--features", "c", *QUICK)
    dpoly("predict", tmp_path / "m", file, "-o", tmp_path / "p.parquet", "--probabilities")
    model, frame = load(tmp_path / "m"), pd.read_parquet(file)
    expected = pd.read_parquet(tmp_path / "p.parquet")["probability_1"]
    np.testing.assert_allclose(model.predict_proba(pl.read_parquet(file))[:, 1], expected, atol=1e-9)
    parts = model.explain(frame)
    assert list(parts) == ["v", "c", "baseline"]
    np.testing.assert_allclose(parts.sum(axis=1), model.decision_function(frame), atol=1e-9)
    dpoly("export", tmp_path / "m", "-o", tmp_path / "m.onnx", "--raw")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    inputs = {"v": np.stack(frame["v"]).astype(float), "c": frame[["c"]].to_numpy(object)}
    np.testing.assert_allclose(session.run(None, inputs)[1][:, 1], expected, atol=1e-6)


def test_vectors_and_matrices_stand_in_for_each_other(tmp_path):
    file = parquet(tmp_path / "t.parquet", v=list(X), y=Y)
    np.savez(tmp_path / "t.npz", X=X, y=Y)
    dpoly("train", file, "-o", tmp_path / "vectors", "--target", "y", *QUICK)
    dpoly("train", tmp_path / "t.npz", "-o", tmp_path / "matrix", *QUICK)
    scores = [
        dpoly("evaluate", tmp_path / "vectors", tmp_path / "t.npz"),
        dpoly("evaluate", tmp_path / "matrix", file, "--target", "y"),
    ]
    assert scores[0]["log_loss"] == pytest.approx(scores[1]["log_loss"], rel=1e-3)


def test_spark_vectors_that_are_mostly_zeros_stay_sparse(tmp_path):
    wide = scipy.sparse.random_array((120, 5000), density=0.002, format="csr", rng=0)
    found = imported(tmp_path, parquet(tmp_path / "t.parquet", v=as_lists(wide), y=Y), "--target", "y")
    np.testing.assert_array_equal(found.drop(columns="y"), wide.toarray())
    assert (tmp_path / "out.zarr/X/indptr").exists()


def test_a_missing_vector_is_a_gap_and_a_ragged_one_is_refused(tmp_path):
    file = parquet(tmp_path / "t.parquet", v=[None, [1.0, 2.0], [], [3.0, 6.0]], y=[0, 1, 0, 1])
    np.testing.assert_array_equal(imported(tmp_path, file, "--target", "y")["v[1]"], [np.nan, 2, np.nan, 6])
    file = parquet(tmp_path / "t.parquet", v=[[1.0, 2.0], [1.0, 2.0, 3.0]], y=[0, 1])
    message = refused("import", file, tmp_path / "s", "--target", "y")
    assert "row 1" in message and "ragged vectors" in message and "Pad or pool" in message


IDS = {
    "int64": pa.array([2**62 + 1, -5, 7]),
    "uint64": pa.array([2**64 - 1, 0, 7], pa.uint64()),
    "int16 with a null": pa.array([1, None, 7], pa.int16()),
    "float": pa.array([1.0, 2.0, 3.0]),
    "text": pa.array(["007", " a ", "=1"]),
    "date": pa.array([datetime.date(2024, 11, day) for day in (1, 2, 3)]),
    "time": pa.array([1, 2, 10**18], pa.timestamp("ns", "Europe/Berlin")),
    "decimal": pa.array([decimal.Decimal(text) for text in ("1.10", "2.00", "-0.05")]),
    "binary": pa.array([b"\xff\x00", b"a", b"b"]),
    "uuid": pa.array([uuid.UUID(int=i).bytes for i in (1, 2, 2**127)], pa.uuid()),
}


def test_ids_come_out_with_their_type(tmp_path):
    dpoly(
        "train",
        parquet(tmp_path / "t.parquet", a=X[:, 0], y=Y),
        "-o",
        tmp_path / "m",
        "--target",
        "y",
        *QUICK,
    )
    for name, ids in IDS.items():
        file = parquet(tmp_path / "new.parquet", key=ids, a=[1.0, 2.0, 3.0])
        dpoly("predict", tmp_path / "m", file, "-o", tmp_path / "p.parquet", "--id", "key", "--overwrite")
        assert pq.read_table(tmp_path / "p.parquet")["key"].combine_chunks().equals(ids), name


def test_large_whole_labels_and_groups_are_exact(tmp_path):
    large = [2**60 + 1, 2**60 + 2]
    found = imported(
        tmp_path, parquet(tmp_path / "t.parquet", a=[1, 2], y=large, g=large), "--target", "y", "--group", "g"
    )
    assert found["y"].tolist() == found["group"].tolist() == large


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("way", ["frame", "csv", "parquet", "feather", "jsonl"])
def test_codes_that_float64_would_merge_stay_apart_with_either_sign(tmp_path, way, sign):
    which = np.arange(90) % 3
    X, y = pd.DataFrame({"key": np.array([sign * (2**60 + 1), sign * (2**60 + 2), 7])[which]}), which == 1
    if way == "frame":
        model = GECOClassifier(0, alpha=0.01).fit(X, y)
    else:
        options = {"csv": {"index": False}, "jsonl": {"orient": "records", "lines": True}}.get(way, {})
        getattr(X.assign(y=y), f"to_{way.removesuffix('l')}")(file := tmp_path / f"t.{way}", **options)
        dpoly("train", file, "--target", "y", "--neurons", 0, "--alpha", 0.01, "-o", tmp_path / "m")
        model = load(tmp_path / "m")
    assert model.score(X, y) == 1


def test_categories_of_numbers_keep_their_kind_under_any_spelling(tmp_path):
    frame = pd.DataFrame({"grade": pd.Categorical([10, 2, 30] * 40), "new": [True, False] * 60, "y": Y})
    frame.to_parquet(tmp_path / "t.parquet")
    expected = imported(tmp_path, tmp_path / "t.parquet", "--target", "y")
    assert sorted(expected.filter(like="grade")) == ["grade=10", "grade=2", "grade=30"]
    (tmp_path / "out.zarr").rename(tmp_path / "like.zarr")
    frame.astype({"grade": float, "new": int}).to_csv(tmp_path / "t.csv", index=False)
    assert imported(tmp_path, tmp_path / "t.csv", "--like", tmp_path / "like.zarr").equals(expected)


@pytest.mark.parametrize(
    "index",
    [pd.RangeIndex(5, 245, 2), pd.Index(np.arange(120) ** 2), pd.Index([f"c{i}" for i in range(120)])],
)
def test_pandas_index_is_no_feature_and_can_be_the_id(tmp_path, index):
    pd.DataFrame({"a": X[:, 0], "y": Y}, index.rename("customer")).to_parquet(tmp_path / "t.parquet")
    assert list(imported(tmp_path, tmp_path / "t.parquet", "--target", "y")) == ["a", "y"]
    assert imported(tmp_path, tmp_path / "t.parquet", "--target", "y", "--id", "customer")[
        "id"
    ].tolist() == list(index)


def partitioned_table():
    return pd.DataFrame(
        {"a": np.arange(8.0), "site": ["n/e", "s w"] * 4, "year": [2023] * 4 + [2024] * 4, "y": [0, 1] * 4}
    )


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb", "duckdb csv", "delta"])
def test_folders_names_are_columns(tmp_path, writer):
    table, folder, keys = partitioned_table(), tmp_path / "t [1]", ["site", "year"]
    if writer == "pandas":
        table.to_parquet(folder, partition_cols=keys)
    elif writer == "polars":
        pl.from_pandas(table).write_parquet(folder, partition_by=keys)
    elif writer == "delta":
        deltalake.write_deltalake(folder := tmp_path / "t 1", table, partition_by=keys)
    else:
        kind = "csv" if "csv" in writer else "parquet"
        connection = duckdb.connect()
        connection.register("t", pa.table(table))
        connection.sql(f"copy t to '{folder}' (format {kind}, partition_by (site, year))")
    found = imported(tmp_path, folder, "--target", "y").sort_values("a")
    assert found["year"].tolist() == table["year"].tolist()
    assert found["site=n/e"].tolist() == [1, 0] * 4 and found["site=s w"].tolist() == [0, 1] * 4


def test_a_delta_table_gives_what_deltalake_reads(tmp_path):
    folder, table = tmp_path / "t", partitioned_table().drop(columns="site")
    deltalake.write_deltalake(folder, table.assign(a=-1.0))
    deltalake.write_deltalake(folder, table, mode="overwrite")
    deltalake.DeltaTable(folder).delete("a < 2")
    deltalake.DeltaTable(folder).update({"year": "1999"}, predicate="a = 7")
    deltalake.DeltaTable(folder).create_checkpoint()
    deltalake.write_deltalake(folder, table[:1].assign(a=9.0, b=0.5), mode="append", schema_mode="merge")
    expected = deltalake.DeltaTable(folder).to_pandas().sort_values("a", ignore_index=True)
    found = imported(tmp_path, folder, "--target", "y").sort_values("a", ignore_index=True)
    pd.testing.assert_frame_equal(found[list(expected)], expected, check_dtype=False)
    assert (
        imported(tmp_path, folder / "*.parquet", "--target", "y")
        .sort_values("a", ignore_index=True)
        .equals(found)
    )


@pytest.mark.parametrize("order", [1, -1])
def test_no_part_decides_for_the_others(tmp_path, order):
    parts = [
        parquet(tmp_path / "0.parquet", n=[1, 2], c=pa.nulls(2), v=pa.nulls(2), y=[0, 1]),
        parquet(tmp_path / "1.parquet", y=[0.5, 2], v=[[1.0, 2.0], [3.0, 4.0]], c=["p", "q"], N=[0.25, 4]),
        parquet(tmp_path / "2.parquet", n=pa.array([], pa.string())),
        tmp_path / "3.parquet",
    ]
    parts[-1].touch()
    found = imported(tmp_path, *parts[::order], "--target", "y").rename(columns=str.lower).sort_values("y")
    assert found[["n", "c=q", "y"]].to_numpy().tolist() == [[1, 0, 0], [0.25, 0, 0.5], [2, 0, 1], [4, 1, 2]]
    np.testing.assert_array_equal(found["v[1]"], [np.nan, 2, np.nan, 4])


def test_the_fields_of_a_struct_are_columns(tmp_path):
    file = parquet(tmp_path / "t.parquet", user=[{"age": 3, "taste": [0.5, 1.0]}] * 2, y=[0, 1])
    assert list(imported(tmp_path, file, "--target", "y")) == [
        "user.age",
        "user.taste[0]",
        "user.taste[1]",
        "y",
    ]


@pytest.mark.parametrize("name", ["a[1]", "b*", "c?", "d::e", "{f}"])
def test_only_what_is_typed_is_a_pattern(tmp_path, name):
    folder = tmp_path / name
    for place, value in (
        (folder, 1.0),
        (tmp_path / "a1", 2.0),
        (tmp_path / "bb", 2.0),
        (tmp_path / "cc", 2.0),
    ):
        parquet(place / "part[0].parquet", a=[value, value], y=[0, 1])
    for source in (folder, folder / "*.parquet", folder / "part[0].parquet"):
        assert imported(folder.with_name(f"out{name}"), source, "--target", "y")["a"].tolist() == [1, 1]


def test_a_struct_that_is_all_null_in_one_part_has_gaps_there(tmp_path):
    parquet(tmp_path / "t/0.parquet", a=[1], c=pa.nulls(1), y=[0])
    parquet(tmp_path / "t/1.parquet", a=[2], c=[{"u": 5.0}], y=[1])
    np.testing.assert_array_equal(
        imported(tmp_path, tmp_path / "t", "--target", "y"), [[1, np.nan, 0], [2, 5, 1]]
    )


def test_far_times_of_spark_and_periods_of_pandas(tmp_path):
    table = pa.table(pd.DataFrame({"month": pd.period_range("2024-01", periods=2, freq="M"), "y": [0, 1]}))
    table = table.append_column("until", pa.array([datetime.datetime(9999, 12, 31)] * 2))
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    found = imported(tmp_path, tmp_path / "t.parquet", "--target", "y", "--date", "until")
    assert found["month.month"].tolist() == [1, 2] and found["until.trend"][0] == 2_932_896


def test_a_categorical_target_has_classes_however_many(tmp_path):
    pd.DataFrame({"a": X[:, 0], "y": pd.Categorical(np.arange(120) % 30)}).to_parquet(tmp_path / "t.parquet")
    assert (
        dpoly("train", tmp_path / "t.parquet", "-o", tmp_path / "m", "--target", "y", *QUICK)["task"]
        == "classify"
    )
