"""Columns with many distinct values: rare values pooled, values hashed, and lists of tags, from files to ONNX."""

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import dpoly, invoke, refused, stored_features
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file
from sklearn.utils import murmurhash3_32

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.columns import counting
from dpoly.columns.counting import ValueCounts
from dpoly.columns.hashed import Hashed

pytestmark = pytest.mark.filterwarnings("ignore:Values that training never saw")
QUICK = {"n_neurons": 3, "alpha": 0.03, "max_iter": 8}
ARGUMENTS = "--neurons", 3, "--alpha", 0.03, "--max-iter", 8
READING = "--target", "y", "--tags", "genres", "--hash", "site", "--hash-buckets", 32


def ratings(rows=1500, seed=0):
    """Returns a table of users, items and genres, and its target.

    The column of tags comes first, since that position is the harder case for the encoder.
    """
    rng = np.random.default_rng(seed)
    user, item = (rng.zipf(1.2, rows) % 400 for _ in range(2))
    genres = [rng.choice(list("abcdef"), rng.integers(0, 4)).tolist() for _ in range(rows)]
    table = pd.DataFrame(
        {
            "genres": pd.Series(genres, dtype=object),
            "user": [f"u{i}" for i in user],
            "age": rng.uniform(18, 80, rows),
            "item": [f"the item {i}" for i in item],
            "site": rng.choice(["x.org", "y.org", "é.org", None], rows),
            "device": rng.choice(["phone", "desk"], rows),
        }
    )
    y = (
        np.sin(user) * np.cos(item)
        + table["genres"].map(lambda tags: 3 * tags.count("a"))
        + table["age"] / 50
    )
    table.loc[::17, "age"], table.loc[::23, "user"] = np.nan, None
    return table, y.rename("y")


def to_csv(table, path):
    table.assign(genres=table["genres"].str.join("|")).to_csv(path, index=False)
    return path


def as_dict(values, counts):
    return dict(zip(values.to_pylist(), counts, strict=True))


def served(path, table):
    feed = {name: table[[name]].fillna("").to_numpy(object) for name in table.columns.drop(["age", "genres"])}
    feed |= {"age": table[["age"]].to_numpy(), "genres": pd.DataFrame(table["genres"].tolist()).fillna("")}
    return onnxruntime.InferenceSession(path).run(None, feed | {"genres": feed["genres"].to_numpy(object)})[0]


def test_an_accent_hashes_as_one_character_however_it_is_written():
    codes = Hashed("site", buckets=32).read(pa.array(["\u00e9.org", "e\u0301.org"]), str)[:, 0]
    assert codes.tolist() == [murmurhash3_32("\u00e9.org", positive=True) % 32] * 2


def test_a_store_keeps_rare_values_and_a_fit_pools_them_with_unseen_ones(tmp_path):
    values = [f"v{i}" for i in range(150)] * 2 + ["v7", "rare", "rarer", ""]
    pd.DataFrame({"a": values, "y": np.arange(304) / 7}).to_csv(tmp_path / "t.csv", index=False)
    dpoly("import", tmp_path / "t.csv", tmp_path / "s", "--target", "y")
    assert sorted(stored_features(tmp_path / "s").sum(axis=0))[-152:] == [1, 1] + [2] * 149 + [3]
    for options, features in [
        (("--min-count", 1), 153),
        (("--min-count", 3), 2),
        (("--max-categories", 9), 10),
        ((), 151),
    ]:
        dpoly("train", tmp_path / "s", "-o", tmp_path / "m", *ARGUMENTS, "--overwrite", *options)
        assert load(tmp_path / "m").model_.schema.n_features == features
    (tmp_path / "new.csv").write_text("a,y\n v7 ,1\nnew,1\nrare,1\nNA,1\n")
    result = dpoly("predict", tmp_path / "m", tmp_path / "new.csv", "-o", tmp_path / "p.csv")
    known, new, rare, gap = pd.read_csv(tmp_path / "p.csv")["prediction"]
    assert result["unseen_values"] == {"a": 2} and new == rare not in (known, gap)


def test_a_column_of_different_values_is_unused_unless_a_limit_holds_them_all():
    table = pd.DataFrame({"a": [f"v{i:03}" for i in range(300)], "b": np.arange(300) / 7})
    fitted = [GECORegressor(**QUICK, **more).fit(table, table["b"]) for more in ({}, {"max_categories": 300})]
    assert [each.model_.schema.n_features for each in fitted] == [1, 301]


@given(st.lists(st.lists(st.sampled_from("abcdefgh"), max_size=30), max_size=8))
def test_counts_do_not_depend_on_the_parts(parts):
    counts = ValueCounts()
    for part in parts:
        counts += ValueCounts.of(pa.array(part, pa.string()), np.ones(len(part), int))
    expected = pd.Series(sum(parts, []), dtype=object).value_counts().to_dict()
    assert (
        list(as_dict(*counts.most_frequent(3)).items())
        == sorted(expected.items(), key=lambda p: (-p[1], p[0]))[:3]
    )


def test_counting_is_bounded_and_keeps_the_frequent_values(monkeypatch):
    monkeypatch.setattr(counting, "MAX_VALUES", 200)
    values, counts = np.random.default_rng(0).zipf(1.1, 40_000).astype(str), ValueCounts()
    for part in np.split(values, 100):
        counts.add(pa.array(part), np.ones(len(part), int))
        assert len(counts.arrays()[0]) <= 400
    assert as_dict(*counts.most_frequent(20)) == pytest.approx(
        pd.Series(values).value_counts()[:20].to_dict(), abs=2
    )
    assert counts.arrays()[1].sum() + counts.forgotten == len(values)
    table = pd.DataFrame({"a": np.char.add("v", values)})
    with pytest.raises(DpolyError, match="more than 400 different values.*hash"):
        GECORegressor(0, alpha=1).fit(table, values == "1")
    assert (
        GECORegressor(0, alpha=1, max_categories=50).fit(table, values == "1").model_.schema.n_features == 51
    )


@pytest.mark.parametrize("option", ["curves", "impute"])
def test_files_frames_and_onnxruntime_agree_and_explanations_add_up(tmp_path, option):
    (table, y), new = ratings(), ratings(300, 1)[0]
    new.at[0, "genres"] = ["unheard of", "a", "a"]
    model = GECORegressor(**QUICK, hashed={"site": 32}, **{option: True}).fit(table, y)
    expected = model.predict(new)
    assert model.feature_names_in_.tolist() == list(table)
    assert model.feature_importances_.argmax() == 0
    np.testing.assert_allclose(model.explain(new).sum(axis=1), expected, atol=1e-9)
    assert model.effects().curves["genres"]["effect"].idxmax() == "a"
    assert "(other)" in model.effects().curves["user"].index

    table.assign(y=y).to_parquet(tmp_path / "t.parquet")
    for file in (to_csv(table.assign(y=y), tmp_path / "t.csv"), tmp_path / "t.parquet"):
        dpoly("train", file, *READING, *ARGUMENTS, f"--{option}", "-o", tmp_path / "m", "--overwrite")
        np.testing.assert_allclose(load(tmp_path / "m").predict(new), expected, atol=1e-6)
    dpoly("predict", tmp_path / "m", to_csv(new, tmp_path / "new.csv"), "-o", tmp_path / "p.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["prediction"], expected, atol=1e-6)
    dpoly("explain", tmp_path / "m", tmp_path / "new.csv", "-o", tmp_path / "e.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "e.csv"), model.explain(new), atol=1e-6)
    dpoly("export", tmp_path / "m", "--raw", "-o", tmp_path / "m.onnx")
    np.testing.assert_allclose(served(tmp_path / "m.onnx", new), expected, atol=1e-6)


def test_every_kind_of_frame_gives_the_same_model(client):
    table, y = ratings()
    table = table.drop(columns="age").fillna({"site": "none"})
    forms = [pl.from_pandas(table), table.astype({"user": "category"})]
    listed = table.astype({"genres": pd.ArrowDtype(pa.list_(pa.string()))})
    expected = GECORegressor(**QUICK).fit(table, y).predict(table)
    for form in (*forms, dd.from_pandas(listed, npartitions=3)):
        found = GECORegressor(**QUICK).fit(form, y).predict(form)
        np.testing.assert_allclose(np.asarray(found), expected, atol=1e-7)


def test_stores_with_their_own_vocabularies_train_as_one(tmp_path):
    table, y = ratings(3000)
    table = table.assign(y=y)
    for name, part in {"old": table[:2000], "new": table[2000:], "all": table}.items():
        file = to_csv(part, tmp_path / f"{name}.csv")
        dpoly("import", file, tmp_path / name, *READING, "--min-count", 1)
    options = "--impute", "--neurons", 0, "--alpha", 0.001, "--tol", 1e-12
    dpoly("train", tmp_path / "all", "-o", tmp_path / "one", *options)
    dpoly("train", tmp_path / "old", tmp_path / "new", "-o", tmp_path / "two", *options)
    one, two = (load(tmp_path / name).predict(table) for name in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-4)
    scores = [dpoly("evaluate", tmp_path / "one", tmp_path / name)["r2"] for name in ("new", "new.csv")]
    assert scores[0] == pytest.approx(scores[1])


def test_a_report_and_inspect_go_by_column(tmp_path):
    table, y = ratings()
    file = to_csv(table.assign(y=y), tmp_path / "t.csv")
    dpoly(
        "train", file, *READING, *ARGUMENTS, "--impute", "-o", tmp_path / "m", "--report", tmp_path / "r.html"
    )
    assert "the item 1" in (tmp_path / "r.html").read_text()
    described = dpoly("inspect", tmp_path / "m")
    assert {each["feature"] for each in described["importances"]} == set(table)
    assert {described["interactions"][0]["first"], described["interactions"][0]["second"]} <= set(table)


@pytest.mark.parametrize("source", ["libsvm", "scipy"])
def test_a_wide_sparse_model_is_served_from_indices_and_values(tmp_path, source):
    rng = np.random.default_rng(0)
    indices, values = np.sort(rng.choice(3000, (400, 4)), axis=1), rng.random((400, 4))
    X = scipy.sparse.csr_array((values.ravel(), indices.ravel().astype("i4"), np.arange(0, 1601, 4, "i4")))
    X.sum_duplicates()
    y, base = values[:, 0] > 0.5, int(source == "libsvm")
    if source == "libsvm":
        dump_svmlight_file(X, y, str(tmp_path / "t.svm"), zero_based=False)
        dpoly("train", tmp_path / "t.svm", "-o", tmp_path / "m", *ARGUMENTS)
    model = load(tmp_path / "m") if base else GECOClassifier(**QUICK).fit(X.copy(), y)
    model.to_onnx(tmp_path / "m.onnx")
    rows = X[:50].tolil()
    feed = {"indices": pd.DataFrame(rows.rows.tolist()).fillna(10**6).to_numpy("i8") + base}
    feed["values"] = pd.DataFrame(rows.data.tolist()).fillna(5).to_numpy()
    feed = {name: np.pad(each, ((0, 0), (0, 1)), constant_values=10**7) for name, each in feed.items()}
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probabilities"], feed)[0]
    np.testing.assert_allclose(found, model.predict_proba(X[:50]), atol=1e-9)
    np.testing.assert_allclose(model.explain(X[:5]).sum(axis=1), model.decision_function(X[:5]), atol=1e-9)


def test_options_that_cannot_apply_and_doubtful_columns_are_named(tmp_path):
    table = pd.DataFrame({"user_id": np.arange(400) % 200, "tags": ["a,b", "c,d"] * 200, "y": 1})
    table.to_csv(file := tmp_path / "t.csv", index=False)
    command = "import", file, tmp_path / "s", "--target", "y", "--overwrite"
    assert "--tag-separator" in refused(*command, "--tags", "tags")
    assert dpoly(*command, "--tags", "tags", "--tag-separator", ",")["one_hot"] == {"tags": 4}
    assert "needs them in --hash" in refused(*command, "--hash-buckets", 8)
    assert "another role" in refused(*command, "--hash", "y")
    for form in (table[["user_id"]], table[["user_id"]].astype(str)):
        assert GECORegressor(**QUICK).fit(form, np.sin(table["user_id"])).model_.schema.columns[0].is_coded
    colours = pd.DataFrame({"colour": ["Red", "red"] * 200})
    for case, features in ((None, 1), ("keep", 2)):
        assert (
            GECORegressor(0, letter_case=case).fit(colours, table.index).model_.schema.n_features == features
        )
    for options, X in (
        ({"min_count": 2}, np.eye(400)),
        ({"hashed": {"b": 4}}, table),
        ({"frequency_power": 1}, table[["tags"]]),
    ):
        with pytest.raises(DpolyError, match=next(iter(options))):
            GECORegressor(**options).fit(X, table.index)


def test_a_row_of_totals_is_left_out_and_years_of_two_digits_are_read(tmp_path):
    days = pd.date_range("2024-01-01", periods=150).strftime("%d %b %y").tolist() * 2
    table = pd.DataFrame({"shop": ["a"] * 300 + ["Total"], "day": [*days, ""], "y": 1})
    table.to_csv(tmp_path / "t.csv", index=False)
    command = "import", tmp_path / "t.csv", tmp_path / "s", "--target", "y"
    assert "holds totals" in invoke(*command).stderr
    result = dpoly(*command, "--overwrite")
    assert (result["rows"], result["dates"]) == (300, ["day"])
