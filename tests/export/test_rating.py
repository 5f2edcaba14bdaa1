"""Rating tables and SQL, held against `predict`. The table is applied by the manual's own lines of pandas."""

import csv
import functools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from databases import in_duckdb, in_sqlite, postgres_server
from helpers import dpoly, raw_table, refused

from dpoly import DpolyError, GECOClassifier, GECORegressor

pytestmark = pytest.mark.filterwarnings("ignore:Values (that training|lie far)")
PAGE = (Path(__file__).parents[2] / "docs/reference/rating-tables.md").read_text("utf-8")
(RECIPE,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
AGE, SITE, TABLE = 'age"; DROP TABLE t; --', "=site's \\ é", 'my "rows"; --'
SITES = ["=1+1", "O'Neil'); --", "back\\", "-2+3", "@x", 'a,"b"', "Zürich", "%s ? :a $1 {x}"]


def policies(rows, seed):
    """Returns a table of policies, and the raw prediction that is planted in it.

    Two columns have names that need quoting in SQL. The other names (x0, raw, l1, o) are those that the
    generated query uses for its own intermediate values.
    """
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            AGE: rng.uniform(18, 80, rows),
            SITE: rng.choice(SITES, rows),
            "x0": rng.lognormal(size=rows),
            "raw": rng.integers(0, 11, rows).astype(np.float32) / 10,
            "l1": rng.random(rows) < 0.3,
            "o": rng.normal(0, 0.3, rows),
        }
    )
    age, size = (X[AGE] - 50) / 30, np.log(X["x0"]).clip(-2, 2)
    raw = age * (X[SITE] < "A") + 0.5 * age * size + (X["raw"] > 0.65) + 0.3 * X["l1"] + X["o"]
    X["x0"] = X["x0"].mask(rng.random(rows) < 0.03, -999)
    for name in (AGE, SITE):
        X[name] = X[name].mask(rng.random(rows) < 0.05)
    return X, raw.to_numpy() + 0.1 * rng.standard_normal(rows)


X, RAW = policies(800, 0)
NEW = policies(120, 1)[0]
NEW.loc[:9, SITE], NEW.loc[5:14, "x0"], NEW.loc[12:20, "raw"] = "unseen'", np.nan, np.nan
NEW.loc[20:25, AGE] = [-1e9, 1e9, 30, np.nextafter(30, 0), 60, 0]
PAIRED = {"interaction_cst": [[AGE, SITE], [AGE, "x0"]], "alpha": 1e-3, "n_neurons": 6}
CASES = {
    "pairs": (GECORegressor(loss="gamma", bands={"raw": [0.3, 0.7]}, **PAIRED), np.exp(RAW)),
    "classes": (
        GECOClassifier(monotonic_cst={"raw": 1}, bands={AGE: [30, 60]}, min_count=95, **PAIRED),
        np.where(RAW > 0.5, "it's", "=no"),
    ),
    "free": (GECORegressor(4, curves=True, impute=True, alpha=1e-3), np.maximum(RAW, 0)),
    "plain": (GECORegressor(4, curves=False, alpha=1e-3), RAW),
}


@functools.cache
def fitted(case):
    model, y = CASES[case]
    return model.fit(X, y, np.linspace(0.5, 2, len(y)), offset="o")


def by_table(table, frame):
    exec(RECIPE.rpartition("assert")[0], names := {"np": np, "pd": pd})
    return names["raw_prediction"](table, frame)


@pytest.fixture(scope="module", params=["duckdb", "sqlite", "postgresql"])
def database(request):
    if request.param == "postgresql":
        with postgres_server() as run:
            yield request.param, run
    else:
        yield request.param, {"duckdb": in_duckdb, "sqlite": in_sqlite}[request.param]


@pytest.mark.parametrize("case", ["pairs", "classes", "free"])
def test_a_few_lines_of_pandas_apply_the_table(case):
    model = fitted(case)
    table = model.to_table()
    raw = by_table(
        table, NEW.assign(raw=NEW["raw"].astype(float).round(7) if case == "pairs" else NEW["raw"])
    )
    raw += NEW["o"].to_numpy()
    assert ("bend" in table, "factor" in table, "floor" in set(table["kind"])) == (
        case == "free",
        case != "free",
        case == "free",
    )
    assert table["column_2"].notna().any() and {"marker", "offset"} <= set(table["kind"])
    if case == "classes":
        np.testing.assert_allclose(raw, model.decision_function(NEW), atol=1e-8)
    else:
        np.testing.assert_allclose(
            np.exp(raw) if case == "pairs" else raw.clip(0), model.predict(NEW), 1e-8, 1e-10
        )


def test_the_table_counts_the_rows_and_the_weight_of_each_level(monkeypatch):
    weight = pd.Series(np.linspace(0.5, 2, len(X)))
    band = pd.cut(X[AGE], [0, 30, 60, 99], right=False).cat.add_categories("gap").fillna("gap")
    # With this limit, the driver's sample holds only some of the rows, so the counts need a pass over the
    # blocks.
    monkeypatch.setattr("dpoly.prepass.columns.DRIVER_BYTES", 1e4)
    options = {"bands": {AGE: [30, 60]}, "interaction_cst": [[AGE, "l1"]], "alpha": 1e-5}
    model = GECOClassifier(class_weight="balanced", **options).fit(X, RAW > 1, weight)
    table = model.to_table()
    alone, cells = (
        table[(table["column"] == AGE) & (table["column_2"].isna() == each)] for each in (True, False)
    )
    assert alone["level"].tolist() == ["under 30", "30 to under 60", "60 and over", "(missing)"]
    for rows, keys in ((alone, band), (cells[cells["kind_2"] != "missing"], [band, X["l1"]])):
        expected = weight.groupby(keys, observed=False).agg(["count", "sum"])
        np.testing.assert_allclose(rows[["rows", "weight"]], expected, 1e-6)
    assert table.loc[0, ["kind", "level", "rows"]].tolist() == ["base", "log odds of True", len(X)]


@pytest.mark.parametrize("case", CASES)
def test_sql_gives_the_predictions(database, case):
    (dialect, run), model = database, fitted(case)
    frame = NEW.assign(k0=range(len(NEW)))
    frame.loc[30:31, SITE] = [" zÜrich ", "NA"]
    found = run(frame, TABLE, model.to_sql(dialect, [TABLE], keep=["k0", "raw"]))
    assert found["k0"].tolist() == frame["k0"].tolist()
    if case == "classes":
        assert found["prediction"].tolist() == model.predict(frame).tolist()
        np.testing.assert_allclose(found["probability"], model.predict_proba(frame)[:, 1], 1e-6)
    else:
        np.testing.assert_allclose(found["prediction"], model.predict(frame), 1e-6, 1e-7)


def test_sql_takes_the_offset_from_any_column_and_predicts_nothing_without_one(database):
    (dialect, run), model = database, fitted("classes")
    frame = NEW.drop(columns="o").assign(other=[np.nan, *np.ones(len(NEW) - 1)])
    other, none = (run(frame, "data", model.to_sql(dialect, offset=each)) for each in ("other", 0))
    assert other.iloc[0].isna().all()
    np.testing.assert_allclose(other["probability"][1:], model.predict_proba(frame, offset=1)[1:, 1], 1e-6)
    np.testing.assert_allclose(none["probability"], model.predict_proba(frame, offset=0)[:, 1], 1e-6)


@functools.cache
def dated():
    """Returns a cached model with a date column and a time-of-day column, and its training frame."""
    frame, y = raw_table(500)
    frame["clock"] = frame["when"].sample(frac=1, random_state=0).dt.strftime("%H:20:30").to_numpy()
    return GECORegressor(4, interaction_cst=[["site", "when"]], alpha=1e-3).fit(frame, y), frame


def test_sql_reads_dates_and_forecasts_later_ones(database):
    (dialect, run), (model, frame) = database, dated()
    frame = frame[:100].assign(
        when=frame["when"] + pd.Timedelta("300 days 90.5 s"), grade=frame["grade"].astype(float)
    )
    found = run(frame, "data", model.to_sql(dialect))
    np.testing.assert_allclose(found["prediction"], model.predict(frame), 1e-6)


def test_the_table_holds_the_parts_of_a_date():
    model, frame = dated()
    frame = frame.assign(when=frame["when"] + pd.Timedelta(days=300))
    when, clock = frame["when"].dt, pd.to_timedelta(frame["clock"]).dt.total_seconds() / 3600
    parts = {
        "when.month": when.month,
        "when.day": when.day,
        "when.weekday": when.day_of_week,
        "when.hour": when.hour,
    }
    parts["when.trend"] = (frame["when"] - pd.Timestamp(0)) / pd.Timedelta(days=1)
    raw = by_table(model.to_table(), frame.assign(**parts, clock=clock, grade=frame["grade"].astype("Int64")))
    np.testing.assert_allclose(raw, model.predict(frame), 1e-6)


def test_sqlite_takes_the_text_of_a_csv_file():
    texts = NEW.astype(object).map(str).replace("nan", "NA").assign(raw="0.5")
    found = in_sqlite(texts, "data", fitted("pairs").to_sql("sqlite"))
    np.testing.assert_allclose(found["prediction"], fitted("pairs").predict(NEW.assign(raw=0.5)), 1e-6)


def test_names_and_values_stay_text_in_a_spreadsheet(tmp_path):
    fitted("pairs").save(model := tmp_path / "model")
    for name in ("t.csv", "t.parquet"):
        dpoly("export", model, "-o", tmp_path / name)
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {f"'{SITE}", "'=1+1", "'-2+3", "'@x", 'a,"b"', AGE} <= cells
    assert np.isfinite([float(cell) for cell in cells if cell.startswith(("=", "+", "-", "@"))]).all()
    pd.testing.assert_frame_equal(
        *(
            each.astype(object).fillna("")
            for each in (pd.read_parquet(tmp_path / "t.parquet"), fitted("pairs").to_table())
        )
    )


def test_what_a_table_or_a_query_cannot_hold_is_refused(tmp_path):
    cubic = GECORegressor(3, depth=3, alpha=1e-4).fit(X[["o", "raw"]], X["o"] ** 3)
    twins = GECORegressor(0, alpha=1).fit(X[["o", "raw"]].set_axis(["a", "A"], axis=1), RAW)
    for call, message in [
        (cubic.to_table, "terms of more columns"),
        (fitted("plain").to_table, "needs curves"),
        (lambda: fitted("pairs").to_sql("oracle"), "not 'oracle'"),
        (lambda: fitted("pairs").to_sql("sqlite", keep="Prediction"), "'prediction' of its own"),
        (lambda: twins.to_sql("duckdb"), "named 'a' but for their letter case"),
    ]:
        with pytest.raises(DpolyError, match=message):
            call()
    fitted("pairs").save(model := tmp_path / "model")
    assert "--dialect does not apply" in refused(
        "export", model, "-o", tmp_path / "t.csv", "--dialect", "sqlite"
    )
    assert "--dtype does not apply" in refused(
        "export", model, "-o", tmp_path / "t.sql", "--dtype", "float32"
    )
    assert "no workbook" in refused("export", model, "-o", tmp_path / "t.xlsx")


@functools.cache
def untidy_categories():
    """Returns a cached model and its training frame, whose categories have odd white space or are numbers or
    booleans.
    """
    rng, rows = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {
            "town": rng.choice(
                ["New  York", "Le\xa0Mans", "Bern\t", "None", *"abcdefghijklmnopqrst"],
                rows,
                p=[0.2] * 4 + [0.01] * 20,
            ),
            "grade": pd.Categorical(rng.choice([1.0, 2.0, 2.5, np.nan], rows)),
            "flag": pd.Categorical(rng.random(rows) < 0.5),
            "clock": rng.choice(["8:30", "9:15", "14:00", "21:45"], rows),
        }
    )
    y = sum(np.sin(pd.factorize(column)[0] + 2.0) for _, column in frame.items())
    return GECORegressor(interaction_cst=[], alpha=1e-3, min_count=20).fit(frame, y), frame


def test_the_table_holds_categories_as_they_were_written():
    model, frame = untidy_categories()
    hours = pd.to_timedelta(frame["clock"] + ":00").dt.total_seconds() / 3600
    np.testing.assert_allclose(
        by_table(model.to_table(), frame.assign(clock=hours)), model.predict(frame), atol=1e-8
    )


def test_sql_tidies_white_space(database):
    (dialect, run), (model, frame) = database, untidy_categories()
    rows = frame[:60].astype({"grade": float, "flag": bool})
    np.testing.assert_allclose(
        run(rows, "data", model.to_sql(dialect))["prediction"], model.predict(frame[:60]), atol=1e-8
    )
