"""Random tables with every kind of column give the same model and predictions from any frame, file or store."""

import datetime

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import dpoly, refused
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dpoly import GECORegressor, load

pytestmark = pytest.mark.filterwarnings("ignore:Values (that training never saw|lie far outside)")
READING = "--target", "y", "--tags", "genres", "--hash", "site", "--hash-buckets", 16
FIT = {"n_neurons": 2, "alpha": 0.03, "max_iter": 5}
FLAGS = "--neurons", 2, "--alpha", 0.03, "--max-iter", 5
DATE_FORMATS = "%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%d %b %Y %I:%M %p", "%Y/%m/%dT%H:%M"


def random_table(rng, rows, gaps, later=False):
    """Returns a random Arrow table and its target. A fraction `gaps` of each column is missing.

    With `later`, the table has wider ranges and more categories, so it has values that training never saw.
    """
    more = 1 + later
    minutes = pd.to_timedelta(rng.integers(0, 900_000 * more, rows), "min")
    columns = {
        "amount": np.round(rng.lognormal(size=rows) * more, 3),
        "count": rng.integers(0, 9 * more, rows).tolist(),
        "flag": (rng.random(rows) < 0.4).tolist(),
        "town": rng.choice(["Bern", "São Paulo", "New York", "Oslo"][: 2 + more], rows).tolist(),
        "code": [f"{i:03}" for i in rng.integers(0, 5 * more, rows)],
        "item": [f"i{i}" for i in rng.zipf(1.1, rows) % (130 * more)],
        "site": [f"s{i}.org" for i in rng.integers(0, 40 * more, rows)],
        "genres": [rng.choice(list("abcde")[: 3 + more], rng.integers(1, 3)).tolist() for _ in range(rows)],
        "when": (pd.Timestamp("2022-03-01") + minutes).to_pydatetime().tolist(),
        "at": [datetime.time(*divmod(int(i), 60)) for i in rng.integers(0, 1440, rows)],
        "vector": rng.standard_normal((rows, 2)).round(2).tolist(),
    }
    table = pa.table({name: pa.array(cells, mask=rng.random(rows) < gaps) for name, cells in columns.items()})
    y = np.log1p(columns["amount"]) * columns["flag"] + [len(town) / 4 for town in columns["town"]]
    return table, y + [when.weekday() / 3 for when in columns["when"]] + rng.standard_normal(rows) / 5


def write_csv(table, path, date_format, decimal):
    frame = table.to_pandas()
    frame["genres"] = frame["genres"].str.join("|")
    frame.to_csv(
        path, index=False, date_format=date_format, decimal=decimal, sep=";" if decimal == "," else ","
    )


def served(path, table):
    """The predictions of the ONNX model at `path` for an Arrow table."""
    session, feed = onnxruntime.InferenceSession(path), {}
    for each in session.get_inputs():
        column, cells = table[each.name], table[each.name].to_pylist()
        if each.name == "genres":
            feed[each.name] = np.array([[*(tags or ()), "", ""][:2] for tags in cells], object)
        elif each.name == "vector":
            feed[each.name] = np.array([vector or [np.nan] * 2 for vector in cells])
        elif each.type == "tensor(string)":
            feed[each.name] = np.array([[cell or ""] for cell in cells], object)
        else:
            is_time = pa.types.is_temporal(column.type)
            numbers = (
                (column.cast(pa.int64()) if is_time else column).cast(pa.float64(), safe=False).to_numpy()
            )
            feed[each.name] = numbers[:, None] / (1e6 if is_time else 1)
    return session.run(None, feed)[0]


def predicted(folder, model, *data):
    dpoly("predict", model, *data, "-o", folder / "p.parquet", "--overwrite")
    return pd.read_parquet(folder / "p.parquet")["prediction"]


given_table_options = given(
    seed=st.integers(0, 9999),
    gaps=st.sampled_from([0.0, 0.03, 0.3]),
    curves=st.booleans(),
    date_format=st.sampled_from([None, *DATE_FORMATS]),
    decimal=st.sampled_from(".,"),
)


def as_files(folder, name, table, date_format, decimal):
    """Writes the table as Parquet, and also as CSV if `date_format` is given. Returns the paths.

    CSV cannot hold a vector, so callers drop that column when they give a `date_format`.
    """
    pa.parquet.write_table(table, path := folder / f"{name}.parquet")
    if date_format is None:
        return [path]
    write_csv(table, folder / f"{name}.csv", date_format, decimal)
    return [path, folder / f"{name}.csv"]


@settings(max_examples=3)
@example(seed=0, gaps=0.1, curves=True, date_format=None, decimal=".")
@example(seed=1, gaps=0.1, curves=False, date_format=DATE_FORMATS[1], decimal=",")
@given_table_options
def test_every_way_in_gives_the_same_predictions(tmp_path_factory, seed, gaps, curves, date_format, decimal):
    folder, rng = tmp_path_factory.mktemp("ways"), np.random.default_rng(seed)
    (table, y), (new, _) = random_table(rng, 700, gaps), random_table(rng, 60, 0.15, later=True)
    table, new = (each.drop_columns(["vector"] if date_format else []) for each in (table, new))
    model = GECORegressor(**FIT, curves=curves, hashed={"site": 16}).fit(table, y)
    model.save(folder / "m")
    model.to_onnx(folder / "m.onnx")
    frame = new.to_pandas()
    found = {
        "pandas": model.predict(frame),
        "pandas in another order": model.predict(frame.iloc[:, ::-1]),
        "polars": model.predict(pl.from_arrow(new)),
        "dask": model.predict(dd.from_pandas(new.to_pandas(types_mapper=pd.ArrowDtype), 2)).compute(),
        "rows as dictionaries": model.predict(new.to_pylist()),
        "rows as lists": model.predict([list(row.values()) for row in new.to_pylist()]),
        "one row at a time": [
            *(model.predict(frame[i : i + 1])[0] for i in range(5)),
            *model.predict(frame[5:]),
        ],
        "saved": load(folder / "m").predict(new),
        "ONNX": served(folder / "m.onnx", new),
    }
    for file in as_files(folder, "new", new, date_format, decimal):
        found[file.name] = predicted(folder, folder / "m", file)
        for options in (("--like", folder / "m"), READING[2:]):
            dpoly("import", file, folder / "s", "--no-target", *options, "--overwrite")
            found[f"a store of {file.name} with {options[0]}"] = predicted(folder, folder / "m", folder / "s")
    for way, predictions in found.items():
        np.testing.assert_allclose(predictions, model.predict(new), atol=1e-8, err_msg=way)


@settings(max_examples=2)
@example(seed=2, gaps=0.1, curves=True, date_format=DATE_FORMATS[2], decimal=",")
@given_table_options
def test_parts_imported_apart_give_the_model_of_the_whole(
    tmp_path_factory, seed, gaps, curves, date_format, decimal
):
    folder, rng = tmp_path_factory.mktemp("parts"), np.random.default_rng(seed)
    parts = [random_table(rng, 500, 0), random_table(rng, int(rng.integers(3, 300)), gaps, later=True)]
    parts = [t.drop_columns(["vector"] if date_format else []).append_column("y", [y]) for t, y in parts]
    whole, flags = pa.concat_tables(parts), (*FLAGS, "--curves" if curves else "--no-curves")
    for i, part in enumerate(parts):
        reordered = part.select(part.column_names[:: -1 if i else 1])
        dpoly("import", as_files(folder, i, reordered, date_format, decimal)[-1], folder / f"s{i}", *READING)
    dpoly("train", folder / "s0", folder / "s1", "-o", folder / "parts", *flags)
    dpoly(
        "train",
        as_files(folder, "all", whole, date_format, decimal)[-1],
        *READING,
        "-o",
        folder / "file",
        *flags,
    )
    expected = GECORegressor(**FIT, curves=curves, hashed={"site": 16}).fit(
        whole.drop_columns("y"), whole["y"]
    )
    for name in ("parts", "file"):
        np.testing.assert_allclose(load(folder / name).predict(whole), expected.predict(whole), atol=1e-6)


def imported_apart(folder, *parts):
    """Imports each part, a dict of columns, into a store of its own, and returns the stores' paths."""
    for i, part in enumerate(parts):
        pd.DataFrame(part).to_csv(folder / f"{i}.csv", index=False)
        dpoly("import", folder / f"{i}.csv", folder / f"s{i}", "--target", "y")
    return [folder / f"s{i}" for i in range(len(parts))]


def test_classes_are_matched_between_stores_as_between_files(tmp_path):
    stores = imported_apart(
        tmp_path, *({"x": [1, 2] * 9, "y": y * 9} for y in (["No", "Yes"], ["no", "yes"]))
    )
    dpoly("train", *stores, "-o", tmp_path / "m", *FLAGS)
    assert load(tmp_path / "m").classes_.tolist() == ["No", "Yes"]
    assert dpoly("evaluate", tmp_path / "m", stores[1])["accuracy"] == 1


def test_numbers_are_refused_for_categories_that_differ_only_in_their_spelling(tmp_path):
    parts = ({"version": cells * 9, "y": 0.5} for cells in (["1.1", "1.10", "beta"], ["1.1", "1.10"]))
    assert "--like" in refused("train", *imported_apart(tmp_path, *parts), "-o", tmp_path / "m")


def test_a_file_after_a_store_may_show_that_numbers_are_codes(tmp_path):
    parts = (
        {"key": [f"k{i}-{j}" for j in range(24)], "c": c * 12, "y": [0.5, 1.5] * 12}
        for i, c in enumerate(([1, 2], [1, "A7"]))
    )
    first, _ = imported_apart(tmp_path, *parts)
    assert (
        dpoly("train", first, tmp_path / "1.csv", "-o", tmp_path / "m", *FLAGS)["columns"]["c"]
        == "3 categories"
    )
    dpoly("explain", tmp_path / "m", tmp_path / "1.csv", "-o", tmp_path / "e.csv", "--id", "key")
    assert pd.read_csv(tmp_path / "e.csv")["key"][0] == "k1-0"
