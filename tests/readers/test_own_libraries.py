"""Files are written with each format's own library. dpoly must import the same rows as that library reads back."""

import json
import struct
import sys
import zlib

import deltalake
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from helpers import dpoly, imported, invoke, refused

ROLES = ("--target", "y", "--id", "key")


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for module in ("batches", "json_lines", "workbooks"):
        monkeypatch.setattr(f"dpoly.readers.{module}.PART_BYTES", 3000)


def varied(seed, nested=True, rows=90):
    """An Arrow table with many types of column in random order, and missing values. `nested` adds a list and
    a struct.
    """
    rng = np.random.default_rng(seed)

    def with_gaps(values):
        return pa.array(values, mask=rng.random(rows) < 0.15)

    columns = {
        "amount": with_gaps((rng.normal(size=rows) * 10.0 ** rng.integers(-3, 6, rows)).round(6)),
        "count": with_gaps(rng.integers(-50, 10**9, rows)),
        "is new": with_gaps(rng.random(rows) < 0.5),
        "town": with_gaps(rng.choice(["Zürich", 'a "b", c', "東京", "x/y=z"], rows)),
        "when": with_gaps(np.datetime64("2021", "us") + rng.integers(0, 10**8, rows).astype("m8[s]")),
        "late": pa.array(rng.random(rows).round(3), mask=np.arange(rows) < 70),
    }
    if nested:
        columns["vector"] = pa.array(rng.normal(size=(rows, 3)).round(4).tolist())
        columns["user"] = pa.array([{"age": int(n), "plan": f"p{n % 3}"} for n in rng.integers(18, 80, rows)])
    names = rng.permutation(list(columns))
    table = pa.table({name: columns[name] for name in names})
    return table.append_column("key", [[f"k{i}" for i in range(rows)]]).append_column(
        "y", [rng.random(rows).round(5)]
    )


def as_stored(folder, rows, *options):
    """Writes an Arrow table as Parquet, imports that file, and returns the store's contents."""
    pq.write_table(rows, folder / "expected.parquet")
    return imported(folder, folder / "expected.parquet", *options)


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 7)


def write_delta(table, path):
    for start in (0, 30, 60):
        deltalake.write_deltalake(path, table[start : start + 30], mode="append", partition_by="town")
    deltalake.DeltaTable(path).delete("y < 0.1")


def read_delta(path):
    query = deltalake.QueryBuilder({"datafusion.execution.target_partitions": "1"})
    rows = pa.table(query.register("t", deltalake.DeltaTable(path)).execute("select * from t").read_all())
    return rows.cast(pa.schema(deltalake.DeltaTable(path).schema().to_arrow()))


def write_json(table, path):
    path.write_text("".join(f"{json.dumps(row, default=str)}\n" for row in table.to_pylist()))


def write_sheet(engine):
    return lambda table, path: table.to_pandas().to_excel(path, index=False, engine=engine)


def read_sheet(path):
    return pa.table(pd.read_excel(path, engine="calamine"))


FORMATS = {
    "t.feather": (
        lambda t, path: pyarrow.feather.write_feather(t, path, chunksize=40),
        pyarrow.feather.read_table,
    ),
    "polars.ipc": (
        lambda t, path: pl.from_arrow(t).write_ipc(path),
        lambda path: pl.read_ipc(path).to_arrow(),
    ),
    "stream.arrow": (write_stream, lambda path: pa.ipc.open_stream(path).read_all()),
    "000000_0": (
        lambda t, path: pyarrow.orc.write_table(t, path, batch_size=16, stripe_size=1),
        pyarrow.orc.read_table,
    ),
    "t.jsonl": (
        write_json,
        lambda path: pa.Table.from_pylist(list(map(json.loads, path.read_text().splitlines()))),
    ),
    "polars.json": (
        lambda t, path: pl.from_arrow(t).write_ndjson(path),
        lambda path: pl.read_ndjson(path, infer_schema_length=None).to_arrow(),
    ),
    "delta": (write_delta, read_delta),
    "partitions": (
        lambda t, path: pq.write_to_dataset(t, path, ["town"]),
        lambda path: pyarrow.dataset.dataset(path, partitioning="hive").to_table(),
    ),
    "openpyxl.xlsx": (write_sheet("openpyxl"), read_sheet),
    "xlsxwriter.xlsx": (write_sheet("xlsxwriter"), read_sheet),
    "t.ods": (write_sheet("odf"), read_sheet),
}


@pytest.mark.filterwarnings("ignore:The default load_merged_cells")
@pytest.mark.parametrize("seed, name", list(enumerate(FORMATS)))
def test_the_store_holds_what_the_own_reader_gives(tmp_path, seed, name):
    write, read = FORMATS[name]
    write(varied(seed, nested=read is not read_sheet), path := tmp_path / name)
    found, expected = imported(tmp_path, path, *ROLES), as_stored(tmp_path, read(path), *ROLES)
    assert len(found) > 70 and {"when.hour", "town=東京", "late"} <= set(found)
    pd.testing.assert_frame_equal(
        found, expected, check_like=name in ("delta", "partitions"), check_exact=True
    )


@pytest.mark.parametrize("name", ["t.feather", "000000_0", "t.jsonl", "openpyxl.xlsx"])
def test_a_cluster_reads_a_folder_as_one_process_does(tmp_path, client, monkeypatch, name):
    monkeypatch.setattr("dpoly.ingest.segments.SMALLEST_BYTES", 100)
    for part in (1, 2):
        (folder := tmp_path / f"parts/part={part}").mkdir(parents=True)
        FORMATS[name][0](varied(part, nested=False), folder / name)
    there = imported(tmp_path, tmp_path / "parts", *ROLES, "--scheduler", client.scheduler.address)
    assert there["part"].tolist() == [1] * 90 + [2] * 90
    assert there.equals(imported(tmp_path, tmp_path / "parts/*/*", *ROLES))


def test_every_command_takes_the_formats(tmp_path):
    table, model = varied(0, nested=False), tmp_path / "m"
    files = [tmp_path / name for name in ("openpyxl.xlsx", "t.jsonl", "t.feather", "000000_0")]
    for file in files:
        FORMATS[file.name][0](table, file)
    dpoly("train", files[0], "--validation", files[1], "-o", model, *ROLES, "--alpha", 0.01, "--neurons", 1)
    dpoly("predict", model, files[2], "-o", tmp_path / "p.parquet")
    error = pd.read_parquet(tmp_path / "p.parquet")["prediction"] - table["y"].to_numpy()
    for file in files:
        assert dpoly("evaluate", model, file)["rmse"] == pytest.approx(np.sqrt(np.mean(error**2)))


def test_feather_keeps_what_pandas_noted(tmp_path):
    frame = pd.DataFrame(
        {"month": pd.period_range("2024-01", periods=6, freq="M"), "c": pd.Categorical([3, 1] * 3), "y": 0.5},
        pd.RangeIndex(10, 22, 2, name="key"),
    )
    frame.to_feather(tmp_path / "t.feather")
    found = imported(tmp_path, tmp_path / "t.feather", *ROLES)
    assert found["month.month"].tolist() == [1, 2, 3, 4, 5, 6] and found["c=3"].tolist() == [1, 0] * 3
    assert list(map(int, found["id"])) == list(frame.index)


def test_what_arrow_cannot_read_is_named(tmp_path):
    pyarrow.feather.write_feather(pa.table([[1], [2], [0]], ["a", "a", "y"]), tmp_path / "t.feather")
    pyarrow.orc.write_table(pa.table({"until": np.array(["9999"], "M8[s]"), "y": [0]}), tmp_path / "t.orc")
    for name, cause in (("t.feather", "several columns named 'a'"), ("t.orc", "after 2261")):
        assert cause in refused("import", tmp_path / name, tmp_path / "s", "--target", "y")


def test_json_lines_as_programs_write_them(tmp_path):
    """JSON lines with mixed types and absent keys must give the same store as a CSV file of the same cells."""
    rows = [
        {
            "a": i,
            "b": i / 4,
            "hash": 2**64 - 1 - i % 2,
            "at": f"2024-03-{1 + i % 28:02}T10:00:00+02:00",
            "y": i % 7,
        }
        for i in range(200)
    ]
    rows[50]["b"], rows[90]["a"], rows[91]["a"], rows[150]["y"], rows[199]["new"] = np.nan, "NA", "12", 2.5, 1
    del rows[0]["a"]
    (file := tmp_path / "t.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows, dtype=object).to_csv(tmp_path / "t.csv", index=False)
    found = imported(tmp_path, file, "--target", "y")
    pd.testing.assert_frame_equal(
        found, imported(tmp_path, tmp_path / "t.csv", "--target", "y"), check_like=True
    )
    assert found[f"hash={2**64 - 1}"].sum() == 100 and set(found["at.hour"]) == {10}
    file.write_text(file.read_text() + '\n{"a": 1, "y"')
    assert "line 400, is no whole JSON record" in refused("import", file, tmp_path / "s", "--target", "y")


def write_log(table, fields, files, features, **metadata):
    """Writes the first commit of a Delta table's log directly, as the Delta protocol specifies it.

    The deltalake library cannot write deletion vectors, which these tests need.
    """
    schema = {"type": "struct", "fields": [{"nullable": True, "metadata": {}} | each for each in fields]}
    described = {
        "id": "0",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps(schema),
    }
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    actions = [
        {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}},
        {"metaData": described | {"partitionColumns": [], "configuration": {}} | metadata},
    ]
    for file in files:
        size = (table / file["path"]).stat().st_size
        actions.append(
            {"add": {"partitionValues": {}, "modificationTime": 0, "dataChange": True, "size": size} | file}
        )
    (table / "_delta_log").mkdir()
    (table / f"_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_deletion_vector_marks_rows_of_its_own_file(tmp_path, client):
    table, files = tmp_path / "t", []
    for part in (0, 1):
        (table / f"part={part}").mkdir(parents=True)
        pq.write_table(
            pa.table({"a": 10.0 * part + np.arange(8), "y": [0.5] * 8}), table / f"part={part}/0.parquet"
        )
        files.append({"path": f"part={part}/0.parquet", "partitionValues": {"part": str(part)}})
    # The deletion vector is a roaring bitmap that marks rows 1 and 6. Its file also holds its size and
    # checksum.
    bitmap = struct.pack("<IQI IIHHI HH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 6)
    (vector := table / "deletion_vector_0.bin").write_bytes(
        b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    place = {"storageType": "p", "pathOrInlineDv": vector.as_uri(), "offset": 1}
    files[0] |= {
        "deletionVector": place | {"sizeInBytes": len(bitmap), "cardinality": 2},
        "stats": '{"numRecords":8}',
    }
    fields = [{"name": name, "type": "double"} for name in ("a", "y", "part")]
    write_log(table, fields, files, ["deletionVectors"], partitionColumns=["part"])
    for source, *where in (
        [table, "--scheduler", client.scheduler.address],
        [table / "*"],
        [table / "**/*.parquet"],
    ):
        found = imported(tmp_path, source, "--target", "y", *where)
        assert (
            sorted(found["a"]) == [0, 2, 3, 4, 5, 7, *range(10, 18)]
            and (found["part"] == found["a"] // 10).all()
        )
    assert "only as a whole" in refused("import", table / "part=0", tmp_path / "s", "--target", "y")


def test_renamed_and_dropped_columns_of_a_delta_table(tmp_path):
    (table := tmp_path / "t").joinpath("ab").mkdir(parents=True)
    pq.write_table(pa.table({"c1": [1.0, 2.0], "c2": [0.5, 1.5], "c3": [7, 8]}), table / "ab/0.parquet")
    fields = [
        {
            "name": name,
            "type": "double",
            "metadata": {"delta.columnMapping.id": i, "delta.columnMapping.physicalName": f"c{i}"},
        }
        for i, name in enumerate(['New "a.b"', "y"], 1)
    ]
    write_log(
        table,
        fields,
        [{"path": "ab/0.parquet"}],
        ["columnMapping"],
        configuration={"delta.columnMapping.mode": "name"},
    )
    for source in (table, table / "*/*.parquet"):
        assert imported(tmp_path, source, "--target", "y").to_dict("list") == {
            'New "a.b"': [1, 2],
            "y": [0.5, 1.5],
        }


def test_spark_vectors_in_a_delta_table_are_named(tmp_path):
    (table := tmp_path / "t").mkdir()
    write_log(
        table,
        [{"name": "v", "type": {"type": "udt", "class": "org.apache.spark.ml.linalg.VectorUDT"}}],
        [],
        [],
    )
    assert "Spark's vectors" in refused("import", table, tmp_path / "s", "--no-target")


def test_the_files_of_a_delta_table_give_its_current_rows(tmp_path):
    table = tmp_path / "table=t"
    for a in ([1.0, 2.0], [3.0, 4.0]):
        replaced = list(table.rglob("*.parquet"))
        deltalake.write_deltalake(
            table, pa.table({"a": a, "p": [1, 2], "y": a}), mode="overwrite", partition_by="p"
        )
    for sources, rows in (
        ([table / "*/*.parquet"], [[3, 1, 3], [4, 2, 4]]),
        (table.glob("*"), [[3, 1, 3], [4, 2, 4]]),
        ([table / "p=2"], [[4, 2, 4]]),
    ):
        assert sorted(imported(tmp_path, *sources, "--target", "y").to_numpy().tolist()) == rows
    assert "has no rows in these files" in refused("import", *replaced, tmp_path / "s", "--target", "y")


@pytest.mark.parametrize(
    "log, name", [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
def test_other_tables_with_a_log_are_refused_by_name(tmp_path, log, name):
    pq.write_to_dataset(pa.table({"a": [1], "p": [1], "y": [0]}), tmp_path / "t/data", ["p"])
    (tmp_path / "t" / log).parent.mkdir()
    (tmp_path / "t" / log).write_text("{}")
    for source in ("t", "t/data/*/*.parquet"):
        assert name in refused("import", tmp_path / source, tmp_path / "s", "--target", "y")


def test_a_folder_and_its_globs_give_the_same_columns(tmp_path):
    folder = tmp_path / "run=3/at=%ff/sales"
    pq.write_to_dataset(
        pa.table({"a": [1, 2, 3, 4], "site": ["n", "s"] * 2, "y": [0.5] * 4}), folder, ["site"]
    )
    expected = imported(tmp_path, folder, "--target", "y")
    assert list(expected) == ["a", "site=n", "site=s", "y"]
    (tmp_path / "out.zarr").rename(like := tmp_path / "like.zarr")
    files, globs = sorted(folder.glob("*/*")), ("*", "site=*/*.parquet", "**/*.parquet")
    for sources in (
        files,
        [f"file://{folder}/"],
        [f"local://{folder}"],
        *([folder / each] for each in globs),
    ):
        assert imported(tmp_path, *sources, "--target", "y").equals(expected)
    # A key=value folder above the given path becomes a column only if an option or an earlier store names
    # that key.
    assert list(imported(tmp_path, files[0], "--target", "y")) == ["a", "y"]
    assert imported(tmp_path, files[0], "--like", like)["site=n"].tolist() == [1, 1]
    assert imported(tmp_path, folder, "--target", "y", "--group", "run")["group"].tolist() == [3] * 4


def test_a_format_without_names_tells_of_a_column_that_it_leaves_out(tmp_path):
    (tmp_path / "t/day=1").mkdir(parents=True)
    (tmp_path / "t/day=1/0.svm").write_text("1 1:2\n0 2:1\n")
    for source in ("t", "t/*/*.svm"):
        result = invoke("import", tmp_path / source, tmp_path / "s", "--overwrite")
        assert result.exit_code == 0 and "the column 'day'" in result.stderr


def test_a_marker_is_found_in_float32(tmp_path):
    values = pa.array([-999.9, 1.5], pa.float32())
    table = pa.table({"a": values, "v": pa.FixedSizeListArray.from_arrays(values, 1), "y": [0, 1]})
    found = as_stored(tmp_path, table, "--target", "y", "--missing", "-999.9", "--missing", "1e300")
    np.testing.assert_array_equal(found, [[np.nan, np.nan, 0], [1.5, 1.5, 1]])


def test_an_exported_model_finds_a_marker_that_float32_has_rounded(tmp_path):
    a = np.append(-999.9, np.arange(39.0))
    pq.write_table(pa.table({"a": a, "y": np.arange(40) / 3}), file := tmp_path / "t.parquet")
    dpoly("train", file, "-o", tmp_path / "m", "--target", "y", "--missing", "-999.9", "--neurons", 0)
    dpoly("export", tmp_path / "m", "-o", tmp_path / "m.onnx", "--dtype", "float64")
    given = np.array([[np.nan], [-999.9], [np.float32(-999.9)]])
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"a": given})[0].ravel()
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    "name, module, extra", [("delta", "deltalake", "delta"), ("t.ods", "python_calamine", "excel")]
)
def test_an_absent_library_gives_its_extra(tmp_path, monkeypatch, name, module, extra):
    FORMATS[name][0](varied(0, nested=False), tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in refused("import", tmp_path / name, tmp_path / "s", *ROLES)


@pytest.mark.parametrize("absent", [{}, {"promo": None}])
def test_json_records_may_all_lack_an_optional_field(tmp_path, absent):
    events = [
        {"x": i % 7, "y": i % 7 + 0.5 * (i % 2), **({"promo": {"cut": i}} if i % 2 else absent)}
        for i in range(60)
    ]
    for name, records in (("all", events), ("some", events[::2])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    dpoly(
        "train", tmp_path / "all.jsonl", "--target", "y", "-o", tmp_path / "m", "--neurons", 0, "--workers", 0
    )
    for name in ("all", "some"):
        done = invoke(
            "predict",
            tmp_path / "m",
            tmp_path / f"{name}.jsonl",
            "-o",
            tmp_path / f"{name}.csv",
            "--workers",
            0,
        )
    assert "has 'promo.cut'" in done.stderr
    np.testing.assert_allclose(pd.read_csv(tmp_path / "some.csv"), pd.read_csv(tmp_path / "all.csv")[::2])


def two_rows(first):
    return pa.table({"a": [first + 0.5, first + 1.5], "y": [first + 0.0, first + 0.25]})


def test_every_way_of_naming_partitions_gives_each_row_once_with_its_innermost_key(tmp_path):
    root, links = tmp_path / "year=9" / "sales", []
    for year in (1, 2):
        (folder := root / f"year={year}" / "q=1").mkdir(parents=True)
        pq.write_table(two_rows(year), blob := tmp_path / f"blob{year}")
        (link := folder / "0.parquet").symlink_to(blob)
        links.append(link)
    for sources in ([root], [root / "**"], [root / "**" / "*"], links):
        assert imported(tmp_path, *sources, "--target", "y")["year"].tolist() == [1, 1, 2, 2]


def test_a_folders_column_never_shifts_positions(tmp_path):
    rows = np.random.default_rng(0).normal(size=(30, 3))
    np.savetxt(plain := tmp_path / "t.csv", rows, delimiter=",")
    for name, part in (("full", rows), ("new", rows[:, 1:])):
        for day in (1, 2):
            (folder := tmp_path / name / f"day={day}").mkdir(parents=True)
            np.savetxt(folder / "0.csv", part, delimiter=",")
    assert "ambiguous" in refused("import", tmp_path / "full", tmp_path / "s", "--no-header", "--target", -1)
    dpoly(
        "train",
        plain,
        "--no-header",
        "--target",
        0,
        "-o",
        model := tmp_path / "m",
        "--alpha",
        0.01,
        "--workers",
        0,
    )
    predict = "predict", model, "-o", (out := tmp_path / "p.csv"), "--overwrite", "--workers", 0
    assert "--drop 2" in refused(*predict, tmp_path / "new")
    found = [
        dpoly(*predict, *each) and pd.read_csv(out)[:30]
        for each in ([plain], [tmp_path / "full"], [tmp_path / "new", "--drop", 2])
    ]
    np.testing.assert_allclose(found[1:], [found[0]] * 2)


def test_delta_tables_among_partitions_and_files_beside_them(tmp_path):
    for region in "abc":
        deltalake.write_deltalake(table := tmp_path / "lake" / f"region={region}", two_rows(100))
        deltalake.write_deltalake(table, two_rows(1), mode="overwrite")
    deltalake.DeltaTable(table).delete()
    found = imported(tmp_path, tmp_path / "lake", "--target", "y")
    assert found["y"].max() == 1.25 and found["region=b"].tolist() == [0, 0, 1, 1]
    assert len(imported(tmp_path, table, "--target", "y", "--format", "parquet")) == 4
    (table / "export").mkdir()
    pq.write_table(two_rows(7), own := table / "export" / "new.parquet")
    assert imported(tmp_path, own, "--target", "y")["y"].tolist() == [7, 7.25]


@pytest.mark.parametrize("suffix", ["jsonl", "xlsx"])
def test_numbers_among_text_keep_their_value_and_their_spelling(tmp_path, suffix):
    frame = pd.DataFrame(
        {"PAR1": ["1,5", 1.125, "3,5", 2.25] * 3, "size": ["S", 7.5, "7.5", "M"] * 3, "y": 0.5}
    )
    file = tmp_path / f"t.{suffix}"
    frame.to_json(file, orient="records", lines=True) if suffix == "jsonl" else frame.to_excel(
        file, index=False
    )
    found = imported(tmp_path, file, "--target", "y")
    assert found["PAR1"][:4].tolist() == [1.5, 1.125, 3.5, 2.25] and found["size=7.5"].sum() == 6


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_whole_frame_as_json_is_refused_by_name(tmp_path, orient):
    pd.DataFrame({"x": [1, 2], "y": [3, 4]}, [5, 6]).to_json(file := tmp_path / "t.json", orient=orient)
    assert "one JSON document" in refused("import", file, tmp_path / "s", "--target", "y")
