"""The same unencoded rows give the same predictions from any kind of frame, from files, and in onnxruntime."""

import pickle

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import zarr
from helpers import dpoly, invoke, raw_table, refused
from hypothesis import given
from hypothesis import strategies as st
from serving import in_onnx

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.columns.date import Date
from dpoly.columns.date_text import parse_times

pytestmark = pytest.mark.filterwarnings("ignore:Values that training never saw")
FRAMES = {
    "polars": lambda table: pl.from_pandas(table.assign(grade=table["grade"].map(str, na_action="ignore"))),
    "arrow": lambda table: pa.Table.from_pandas(table),
    "dask": lambda table: dd.from_pandas(table, npartitions=3),
    "objects": lambda table: table.astype({name: object for name in table if name != "grade"}),
    "nullable": lambda table: table.convert_dtypes(),
    "text": lambda table: table.astype(dict.fromkeys(("load", "level", "when"), "string")),
    "zoned": lambda table: table.assign(when=table["when"].dt.tz_localize("Asia/Tokyo")),
}


@pytest.fixture(scope="module")
def fitted():
    return GECORegressor(6, curves=True, alpha=0.003).fit(*raw_table())


def new_rows():
    """Rows to predict, with missing values, an unseen category, a huge number, and dates far before and after
    training.
    """
    table = raw_table(200, seed=1)[0]
    table.loc[0, "site"], table.loc[1, "load"] = "west", 1e6
    # pandas 2 stores times in nanoseconds by default, which cannot represent years after 2262.
    table["when"] = table["when"].dt.as_unit("us")
    table.loc[2:3, "when"] = np.array(["1965-02-28T23:00", "2400-02-29T00:00"], "datetime64[us]")
    return table


def test_every_kind_of_column_is_learnt(fitted):
    table, y = raw_table(seed=2)
    complete = table.drop(columns="load").notna().all(axis=1)
    assert fitted.score(table[complete], y[complete]) > 0.95
    assert fitted.feature_names_in_.tolist() == list(table)
    assert fitted.feature_importances_.shape == (fitted.n_features_in_,) == (6,)
    assert fitted.effects().curves["grade"].index.tolist() == ["10", "2", "30", None]


@pytest.mark.parametrize("kind", FRAMES)
def test_any_frame_gives_the_same_model_and_predictions(fitted, kind):
    (table, y), new = raw_table(), new_rows()
    model = GECORegressor(6, curves=True, alpha=0.003).fit(FRAMES[kind](table), y)
    np.testing.assert_allclose(model.predict(new), fitted.predict(new), atol=1e-7)
    reordered = FRAMES[kind](new[new.columns[::-1]].assign(extra="ignored"))
    np.testing.assert_allclose(np.asarray(fitted.predict(reordered)), fitted.predict(new), atol=1e-9)


@pytest.mark.parametrize("trained_in", ["python", "csv", "parquet"])
@pytest.mark.parametrize("option", ["curves", "impute"])
@pytest.mark.filterwarnings("ignore:.*far outside the training range")
def test_python_the_command_line_and_onnxruntime_agree(tmp_path, trained_in, option):
    (table, y), new, model = raw_table(600), new_rows(), tmp_path / "m"
    labels = pd.cut(y, [-9, 2, 5, 99], labels=["low", "mid", "high"]).astype(str).rename("size")
    if trained_in == "python":
        GECOClassifier(5, alpha=0.003, **{option: True}).fit(table, labels).save(model)
    else:
        getattr(table.assign(size=labels), f"to_{trained_in}")(
            file := tmp_path / f"t.{trained_in}", index=False
        )
        dpoly(
            "train",
            file,
            "--target",
            "size",
            "--text",
            "grade",
            "-o",
            model,
            f"--{option}",
            "--alpha",
            0.003,
            "--neurons",
            5,
        )
    expected, predicted = load(model).predict_proba(new), load(model).predict(new)
    for kind in ("csv", "parquet"):
        getattr(new, f"to_{kind}")(file := tmp_path / f"new.{kind}", index=False)
        assert dpoly("predict", model, file, "-o", tmp_path / f"p.{kind}.csv", "--probabilities")[
            "unseen_values"
        ] == {"site": 1}
        np.testing.assert_allclose(pd.read_csv(tmp_path / f"p.{kind}.csv").iloc[:, 1:], expected, atol=1e-9)
    dpoly("import", file, tmp_path / "encoded", "--like", model, "--no-target")
    dpoly("predict", model, tmp_path / "encoded", "-o", tmp_path / "p.csv", "--probabilities")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv").iloc[:, 1:], expected, atol=1e-9)
    assert [
        each["name"] for each in dpoly("export", model, "-o", tmp_path / "m.onnx", "--raw")["inputs"]
    ] == list(new)
    served = in_onnx(tmp_path / "m.onnx", new)
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-9)
    assert served["label"].tolist() == predicted.tolist()


@pytest.mark.parametrize(
    ("estimator", "target", "outputs"),
    [
        (GECORegressor(6, depth=3), lambda y: y, ["prediction"]),
        (GECORegressor(3, loss="poisson"), lambda y: np.c_[y.abs(), y**2], ["prediction"]),
        (GECOClassifier(3), lambda y: y > 3, ["label", "probabilities"]),
        (GECOClassifier(0, loss="squared_hinge"), lambda y: 5 * (y > 3), ["label", "scores"]),
        (GECOClassifier(3), lambda y: np.c_[y > 3, y > 5], ["label", "probabilities"]),
    ],
    ids=["cubes", "counts", "two classes", "no probabilities", "labels"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 2e-3)])
def test_onnx_gives_the_final_answer_of_any_model(tmp_path, estimator, target, outputs, dtype, tolerance):
    (table, y), new = raw_table(400), new_rows()
    model = estimator.set_params(curves=True, alpha=0.003, max_iter=10).fit(table, target(y))
    model.to_onnx(tmp_path / "m.onnx", dtype=dtype)
    served = in_onnx(tmp_path / "m.onnx", new)
    assert list(served) == outputs
    np.testing.assert_allclose(served[outputs[0]], model.predict(new), atol=tolerance, rtol=tolerance)
    if "probabilities" in served:
        np.testing.assert_allclose(served["probabilities"], model.predict_proba(new), atol=tolerance)


def test_a_model_of_an_array_is_exported_with_one_input(tmp_path):
    X = np.random.default_rng(0).standard_normal((300, 3))
    model = GECORegressor(2, curves=True, alpha=0.01).fit(X, np.abs(X).prod(axis=1))
    model.to_onnx(tmp_path / "m.onnx")
    served = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"X": 2 * X})[0]
    np.testing.assert_allclose(served, model.predict(2 * X), atol=1e-10)
    assert "--no-curves" in refused(
        "export", _saved(model, tmp_path), "--layered", "-o", tmp_path / "plain.onnx"
    )


def _saved(model, folder):
    model.save(folder / "m", overwrite=True)
    return folder / "m"


def test_an_array_of_raw_cells_is_served_and_pickles_keep_the_encoder(fitted):
    table, y = raw_table(300, gaps=False)
    model = GECORegressor(2, alpha=0.1).fit(table := table[["load", "site"]], y)
    np.testing.assert_allclose(model.predict(table.to_numpy()), model.predict(table))
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).predict(new_rows()), fitted.predict(new_rows())
    )


def test_imputing_is_filling_in_the_means():
    table, y = raw_table(400)
    table = table[["load", "level"]]
    filled = GECORegressor(2, alpha=0.1).fit(table.fillna(table.mean()), y)
    for form in (table, table.to_numpy()):
        found = GECORegressor(2, alpha=0.1, impute=True).fit(form, y).predict(form)
        np.testing.assert_allclose(found, filled.predict(table.fillna(table.mean())), atol=1e-8)


def test_unseen_values_are_counted_in_a_warning(fitted):
    with pytest.warns(UserWarning, match="never saw.*1 in 'site'"):
        fitted.predict(new_rows())


@given(st.datetimes(pd.Timestamp("1700-01-01"), pd.Timestamp("2200-01-01")))
def test_a_date_has_its_calendar_parts_however_it_is_written(moment):
    moment = pd.Timestamp(moment).floor("s")
    texts = [
        moment.isoformat(),
        f"{moment}+02:00",
        moment.strftime("%d.%m.%Y %H:%M:%S"),
        moment.strftime("%Y/%m/%d %H:%M:%S"),
    ]
    values = np.vstack([Date("d").read(pa.array(cells), str) for cells in (texts, [moment])])
    hours = (moment - moment.normalize()) / pd.Timedelta(1, "h")
    expected = [moment.timestamp() / 86400, moment.month, moment.day, moment.weekday(), hours]
    np.testing.assert_allclose(Date("d").features(values), [expected] * 5, atol=1e-6)


def test_what_is_no_date_is_not_read_as_one():
    assert np.isnan(
        parse_times(pa.array(["2023-02-29", "2024-13-01", "01/02/2024", "2024-01-01 25:00", ""]), None)[0]
    ).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t.assign(load=t["load"].astype(object).mask(t.index == 17, "heavy")),
            "Row 17 .*column 'load': 'heavy' is not a number",
        ),
        (
            lambda t: t.assign(when=t["when"].astype("string").mask(t.index == 9, "2024-02-30")),
            "Row 9 .*column 'when'.*not a date",
        ),
        (lambda t: t.assign(level=np.where(t.index == 5, np.inf, 1)), "infinity at row 5, column 1 .'level'"),
        (lambda t: t.assign(site=[{"a": 1}] * len(t)), "column 'site'"),
    ],
)
def test_a_wrong_value_is_named_by_its_row_and_column(fitted, change, message):
    table, y = raw_table(200)
    with pytest.raises(DpolyError, match=message):
        fitted.predict(change(table))
    with pytest.raises(DpolyError, match=message):
        GECORegressor(curves=True).fit(change(table), y)


def test_missing_columns_and_ambiguous_dates_are_refused_by_name(fitted):
    table, y = raw_table(300)
    with pytest.raises(DpolyError, match="lacks the column 'site'"):
        fitted.predict(table.drop(columns="site"))
    with pytest.raises(DpolyError, match="'when' has dates such as.*day or with the month"):
        GECORegressor(curves=True).fit(table.assign(when=table["when"].dt.strftime("%m/%m/%Y %H:00")), y)


def test_an_import_keeps_gaps_for_curves_or_imputing(tmp_path):
    table, y = raw_table(400)
    table.assign(amount=y).to_csv(tmp_path / "t.csv", index=False)
    result = dpoly("import", tmp_path / "t.csv", store := tmp_path / "s", "--target", "amount")
    assert result["gaps"]["load"] == table["load"].isna().sum()
    for option in ("--curves", "--impute"):
        for data, name in ((store,), "a"), ((tmp_path / "t.csv", "--target", "amount"), "b"):
            dpoly(
                "train", *data, "-o", tmp_path / name, option, "--alpha", 0.01, "--neurons", 3, "--overwrite"
            )
        np.testing.assert_allclose(
            load(tmp_path / "a").predict(table), load(tmp_path / "b").predict(table), atol=1e-6
        )


def test_a_few_dates_are_dates_unless_asked_for_as_text(tmp_path):
    pd.DataFrame({"day": ["2024-01-01", "2024-01-02"] * 3, "y": range(6)}).to_csv(
        file := tmp_path / "t.csv", index=False
    )
    assert dpoly("import", file, tmp_path / "a", "--target", "y", "--text", "day")["one_hot"] == {"day": 2}
    assert dpoly("import", file, tmp_path / "b", "--target", "y")["dates"] == ["day"]


@pytest.mark.parametrize("labels", [["1", "", "2", "NA", "3"], ["a", "", "b", "NA", "c"]])
def test_rows_without_a_target_can_be_skipped_and_are_counted(tmp_path, labels):
    (file := tmp_path / "t.csv").write_text(
        "x,y\n" + "".join(f"{i},{label}\n" for i, label in enumerate(labels))
    )
    assert "--skip-missing-target" in refused("import", file, tmp_path / "s", "--target", "y")
    result = dpoly("import", file, tmp_path / "s", "--target", "y", "--skip-missing-target")
    assert (result["rows"], result["skipped_rows"]) == (3, 2)
    assert zarr.open(tmp_path / "s/X")[:, 0].tolist() == [0, 2, 4]


def test_several_stores_train_as_one(tmp_path):
    """The later rows have their columns in another order, and a category that the earlier ones lack."""
    table, y = raw_table(900)
    table = table.assign(amount=y, site=table["site"].mask(table.index > 800, "central"))
    parts = {"old": table[:500], "new": table[500:].iloc[:, ::-1], "all": table}
    for name, part in parts.items():
        part.to_csv(tmp_path / f"{name}.csv", index=False)
        dpoly("import", tmp_path / f"{name}.csv", tmp_path / name, "--target", "amount")
    options = "--curves", "--alpha", 0.01, "--neurons", 3
    dpoly("train", tmp_path / "all", "-o", tmp_path / "one", *options)
    assert dpoly("train", tmp_path / "old", tmp_path / "new", "-o", tmp_path / "two", *options)["rows"] == 900
    np.testing.assert_allclose(
        load(tmp_path / "two").predict(table), load(tmp_path / "one").predict(table), atol=1e-9
    )
    assert (
        dpoly("train", tmp_path / "old", tmp_path / "new.csv", "-o", tmp_path / "mixed", *options)["rows"]
        == 900
    )
    dpoly("import", tmp_path / "new.csv", tmp_path / "less", "--target", "amount", "--drop", "level")
    assert (
        "'level'"
        in invoke("train", tmp_path / "old", tmp_path / "less", "-o", tmp_path / "l", *options).stderr
    )
    dpoly("import", tmp_path / "new.csv", tmp_path / "grouped", "--target", "amount", "--group", "level")
    assert "Data set 2" in refused(
        "train", tmp_path / "old", tmp_path / "grouped", "-o", tmp_path / "m", *options
    )


def test_onnx_takes_text_as_it_was_written_in_training(tmp_path):
    words = ["New  York", " Bern ", "Zu\u0308rich", "Oslo"]
    table, y = pd.DataFrame({"city": words * 30}), np.tile(np.arange(4.0), 30)
    (model := GECORegressor(0).fit(table, y)).to_onnx(tmp_path / "m.onnx")
    np.testing.assert_allclose(in_onnx(tmp_path / "m.onnx", table)["prediction"], y, atol=0.05)
    with pytest.raises(DpolyError, match="overwrite=True"):
        model.to_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize("other", [np.arange(40.0), ["u", "v"] * 20], ids=["numbers", "raw rows"])
def test_columns_are_never_matched_to_the_wrong_one(tmp_path, other):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.random(40), "A": rng.random(40), "other": other})
    model = GECORegressor(0).fit(table, table["a"] - table["A"])
    numbered = table.iloc[:, ::-1].join(pd.Series(1.0, table.index, name=7))
    np.testing.assert_allclose(model.predict(numbered), model.predict(table))
    with pytest.raises(DpolyError, match="lacks the column 'a'"):
        model.predict(table.drop(columns="a"))
    with pytest.raises(DpolyError, match="2 columns named 'a'"):
        model.predict(table[["a", "A", "other", "a"]])
    table.drop(columns="a").to_csv(tmp_path / "t.csv", index=False)
    assert "lacks the column 'a'" in refused(
        "predict", _saved(model, tmp_path), tmp_path / "t.csv", "-o", tmp_path / "p.csv"
    )


def test_lazy_frames_arrays_of_objects_and_huge_integers_are_taken():
    table, y = pd.DataFrame({"n": [2**70 * i for i in range(60)], "t": ["u", "v"] * 30}), np.arange(60) % 6
    expected = GECORegressor(0, alpha=0.1).fit(table.astype({"n": float}), y)
    lazy = pl.LazyFrame({"n": pl.Series(table["n"].tolist(), dtype=pl.Int128), "t": table["t"].tolist()})
    for form in (table, table.to_numpy(), lazy):
        np.testing.assert_allclose(
            GECORegressor(0, alpha=0.1).fit(form, y).predict(form), expected.predict(table)
        )
    with pytest.raises(DpolyError, match="One row of a frame"):
        expected.predict(table.iloc[0])


def test_explanations_keep_a_dask_index_and_every_curve_has_its_own_name():
    table, y = raw_table(200)
    table = table.assign(**{"when.month": table["level"]}).set_axis(3 * table.index)
    model = GECORegressor(2, curves=True, alpha=0.1).fit(table, y)
    pd.testing.assert_frame_equal(model.explain(FRAMES["dask"](table)).compute(), model.explain(table))
    assert {"when.month", "when.month_"} < set(model.effects().curves)


def test_wrong_targets_and_columns_of_another_kind_are_named(tmp_path):
    table, y = raw_table(200, gaps=False)
    with pytest.raises(DpolyError, match="Row 7 .*column 'amount': 'lots'"):
        GECORegressor().fit(table, y.astype(object).mask(y.index == 7, "lots"))
    table.assign(y=y, z=y.mask(y.index == 3)).to_csv(file := tmp_path / "t.csv", index=False)
    assert "line 5, column 'z'" in refused("import", file, tmp_path / "s", "--target", "y", "--target", "z")
    dpoly("import", file, tmp_path / "s", "--target", "level", "--exposure", "load", "--drop", "z")
    assert "no class" in refused("train", tmp_path / "s", "-o", tmp_path / "m", "--task", "classify")
    model = _saved(GECORegressor(0).fit(table[["new"]].assign(site=y), y), tmp_path)
    assert "column 'site'" in refused("evaluate", model, tmp_path / "s")
