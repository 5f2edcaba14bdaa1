"""Forecasts beyond the last training date, and validation on the latest rows when a time column is given."""

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import dpoly, refused, stored
from hypothesis import given
from hypothesis import strategies as st

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.sources.timeline import Clock, Timeline

START = pd.Timestamp("2021-01-01")


def daily(days, ahead, effect, each=2, seed=0):
    """Returns features and targets for `days` training days, then features and targets for the next `ahead` days.

    Each day has `each` rows. `effect(day, date, north)` is added to the target, and the noise has a standard
    deviation of 1.
    """
    rng = np.random.default_rng(seed)
    day = np.repeat(np.arange(days + ahead), each)
    X = pd.DataFrame({"when": START + pd.to_timedelta(day, "D"), "price": rng.normal(size=len(day))})
    X["shop"] = rng.choice(["north", "south"], len(day))
    y = 50 - 3 * X["price"] + effect(day, X["when"].dt, X["shop"] == "north") + rng.normal(size=len(day))
    return X[day < days], y[day < days].rename("sales"), X[day >= days], y[day >= days].rename("sales")


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def wave(day):
    return 10 * np.sin(2 * np.pi * day / 365.25)


@pytest.mark.parametrize(
    "days, ahead, effect, most",
    [
        (365, 60, lambda day, date, north: 80 * (date.month == 12), 2),
        (365, 60, lambda day, date, north: 80 * (date.month == 12) * north, 4),
        (365, 60, lambda day, date, north: 0.1 * day + 60 * (date.month >= 11), 3.5),
        (365, 60, lambda day, date, north: 40 * (day > 180), 2),
        (365, 60, lambda day, date, north: 0.4 * date.day, 1.5),
        (60, 30, lambda day, date, north: 0.5 * day, 2),
        (240, 90, lambda day, date, north: 0.2 * day * north, 2.5),
        (700, 30, lambda day, date, north: 0.1 * day * (2 * north - 1), 1.5),
        (1100, 365, lambda day, date, north: 0.05 * day + wave(day) + 5 * (date.day_of_week > 4), 2.5),
    ],
    ids=[
        "peak",
        "one shop's peak",
        "growth and peak",
        "new level",
        "day",
        "two months",
        "one shop's growth",
        "opposite trends",
        "years",
    ],
)
def test_a_season_is_not_taken_for_a_trend_and_a_steady_trend_goes_on(days, ahead, effect, most):
    X, y, later, truth = daily(days, ahead, effect)
    assert rmse(GECORegressor().fit(X, y), later, truth) < most


def test_a_forecast_is_the_same_in_every_form_and_leaves_the_past_as_it_was(tmp_path, automatic_layers):
    X, y, later, truth = daily(500, 1500, lambda day, date, north: (0.05 * day + wave(day)) * (1 + north))
    X.assign(sales=y).to_parquet(file := tmp_path / "t.parquet")
    options = "--target", "sales", "--layers", 2, "--checkpoint", tmp_path / "c"
    assert "slope" in dpoly("train", file, "-o", tmp_path / "m", *options)["trends"]["when"]
    model = load(tmp_path / "m")
    np.testing.assert_allclose(model.predict(X), load(tmp_path / "c").predict(X), atol=1e-3)
    assert rmse(model, later[:120], truth[:120]) < 4
    np.testing.assert_allclose(model.explain(later[::50]).sum(axis=1), model.predict(later[::50]), atol=1e-6)
    assert model.effects().curves["when.trend"].index.max() == X["when"].max()
    rows = pd.concat([X[-4:], later])
    for dtype, tolerance in (("float64", 1e-6), ("float32", 0.05)):
        model.to_onnx(graph := tmp_path / f"{dtype}.onnx", dtype=dtype)
        seconds = (rows["when"] - pd.Timestamp(0)).dt.total_seconds()
        inputs = {"when": seconds, "price": rows["price"].astype(dtype), "shop": rows["shop"].astype(object)}
        (served,) = onnxruntime.InferenceSession(graph).run(
            None, {k: v.to_numpy()[:, None] for k, v in inputs.items()}
        )
        np.testing.assert_allclose(served, model.predict(rows), atol=tolerance)


def test_the_odds_of_a_class_and_a_rate_are_forecast_too():
    X, y, later, truth = daily(300, 60, lambda day, date, north: 0.1 * day, each=10)
    rate = np.exp((y - 50) / 15)
    found = GECORegressor(loss="poisson").fit(X, np.random.default_rng(0).poisson(rate)).predict(later)
    assert found.mean() == pytest.approx(np.exp((truth - 50) / 15).mean(), rel=0.1)
    chances = GECOClassifier().fit(X, y > 78).predict_proba(later)[:, 1]
    assert chances.mean() == pytest.approx(np.mean(truth > 78), abs=0.1)


def test_a_time_column_of_numbers_keeps_its_slope():
    X, y, later, truth = daily(200, 40, lambda day, date, north: 0.3 * day)
    X, later = (each.assign(when=(each["when"] - START).dt.days) for each in (X, later))
    assert rmse(GECORegressor(time="when").fit(X, y), later, truth) < 1.5


@pytest.mark.parametrize("form", ["date", "number"])
def test_a_date_has_the_importance_of_its_whole_effect(form):
    X, y, *_ = daily(400, 0, lambda day, date, north: 3 * (day - 200) / 115.5, each=4)
    X = X if form == "date" else X.assign(when=(X["when"] - START).dt.days)
    assert GECORegressor().fit(X, y).feature_importances_ == pytest.approx([0.5, 0.5, 0], abs=0.03)


def test_time_validates_on_the_latest_rows_in_any_order_and_on_a_cluster(client):
    X, y, *_ = daily(500, 0, lambda day, date, north: np.where(day >= 400, 4 * north - 2, 0))
    order = np.random.default_rng(0).permutation(len(X))
    X, y = X.iloc[order].reset_index(drop=True), y.iloc[order].reset_index(drop=True)
    usual, timed = GECORegressor().fit(X, y), GECORegressor(time="when").fit(X, y)
    assert usual.validation_["rmse"] < 1.3 and timed.validation_["rmse"] == pytest.approx(5**0.5, rel=0.12)
    assert timed.validation_["rows"] == 200 and "latest" in timed.validation_["method"]
    # The error is low on all rows, because the final model is also trained on the latest rows.
    assert rmse(timed, X, y) < 1.5
    assert (
        rmse(
            GECORegressor(time=0, early_stopping=True).fit(X, y),
            X[X["when"] > "2022-02-05"],
            y[X["when"] > "2022-02-05"],
        )
        > 2
    )
    frame = dd.from_pandas(X.assign(sales=y), 3)
    spread = GECORegressor(time="when").fit(frame[list(X)], frame["sales"])
    np.testing.assert_allclose(spread.predict(X), timed.predict(X), atol=1e-6)


def test_time_does_not_trade_the_fit_for_what_the_latest_rows_cannot_show(automatic_layers):
    week = np.repeat(np.arange(60), 3)
    X = pd.DataFrame({"when": START + pd.to_timedelta(7 * week, "D"), "a": np.sin(np.arange(180.0))})
    assert rmse(GECORegressor(time="when").fit(X, week + X["a"]), X, week + X["a"]) < 0.3
    X, y, *_ = daily(600, 0, lambda day, date, north: 0.05 * day * north, each=3)
    is_new = (X["when"] > "2022-06") & (np.arange(len(X)) % 3 == 0)
    X, y = X.assign(shop=X["shop"].mask(is_new, "new")), y.mask(is_new, 200 - 3 * X["price"])
    assert rmse(GECORegressor(time="when").fit(X, y), X[is_new], y[is_new]) < 10


def test_time_keeps_groups_whole(client):
    X, y, *_ = daily(300, 0, lambda day, date, north: 0 * day, each=3)
    group = np.arange(len(X)) // 7
    frame = dd.from_pandas(X.assign(sales=y, order=group), 4)
    for model in (
        GECORegressor(time="when").fit(X, y, groups=group),
        GECORegressor(time="when").fit(frame[list(X)], frame["sales"], groups=frame["order"]),
    ):
        assert model.validation_["rows"] == 4 + 25 * 7


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12)), min_size=5, max_size=80),
    st.integers(1, 5),
    st.booleans(),
)
def test_the_latest_rows_follow_all_others_however_the_rows_are_cut(rows, pieces, grouped):
    times, groups = np.array([*rows, (-1, 20), (40, 21)], float).T
    clock, group = Clock("t", 0, False), groups.astype(int) if grouped else None
    cuts = np.array_split(np.arange(len(times)), pieces)
    first, *others = (Timeline.of(times[cut], group[cut] if grouped else None) for cut in cuts)
    held = sum(others, first).latest(clock, 0.25).holds(times[:, None], group)
    assert (held == Timeline.of(times, group).latest(clock, 0.25).holds(times[:, None], group)).all()
    last = pd.Series(times).groupby(groups).transform("max") if grouped else times
    assert held.any() and not held.all() and last[held].min() >= last[~held].max() + (not grouped)
    assert not grouped or not set(groups[held]) & set(groups[~held])


@pytest.mark.parametrize("where", ["here", "cluster"])
def test_import_holds_out_the_latest_rows_and_a_fit_follows_it(tmp_path, client, monkeypatch, where):
    X, y, *_ = daily(500, 0, lambda day, date, north: 0 * day)
    table = X.assign(sales=y, order=np.arange(len(X)) // 9).sample(frac=1, random_state=0)
    for part in range(3):
        table[part::3].to_csv(tmp_path / f"{part}.csv", index=False)
    for module in ("jobs.reader", "ingest.segments"):
        monkeypatch.setattr(f"dpoly.{module}.SMALLEST_BYTES", 1)
    command = ["import", tmp_path / "*.csv", store := tmp_path / "s", "--target", "sales", "--overwrite"]
    command += [
        "--test",
        test := tmp_path / "t",
        "--time",
        "When",
        *["--scheduler", client.scheduler.address] * (where == "cluster"),
    ]
    assert dpoly(*command, "--drop", "order", "--test-fraction", 0.1)["test_rows"] == 100
    assert stored(store)["when.trend"].max() < stored(test)["when.trend"].min()
    assert "latest" in dpoly("train", store, "-o", tmp_path / "m")["validation"]["method"]
    dpoly(*command, "--group", "order")
    assert stored(store)["group"].max() < stored(test)["group"].min()
    assert "no seed" in refused(*command, "--seed", 1)


@pytest.mark.parametrize(
    "time, change, message",
    [
        ("date", {}, "'date' is not among the features, which are 'when', 'price', 'shop'"),
        ("shop", {}, "must hold dates or numbers"),
        ("when", {"when": START}, "only one value"),
        (1.5, {}, "name of a column"),
    ],
)
def test_a_wrong_time_column_is_refused_by_name(time, change, message):
    X, y, *_ = daily(50, 0, lambda day, date, north: 0 * day)
    with pytest.raises(DpolyError, match=message):
        GECORegressor(time=time).fit(X.assign(**change), y)
    with pytest.raises(DpolyError, match="given too"):
        GECORegressor(time="when").fit(X, y, validation_data=(X, y))
