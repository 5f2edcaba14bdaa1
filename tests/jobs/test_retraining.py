"""Warm starts on later rows: what the model learns from them, what it retains, and how much sooner the fit ends."""

import copy
import functools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import dpoly, raw_table, refused
from sklearn.base import clone

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.estimators.inputs import values_for

pytestmark = pytest.mark.filterwarnings("ignore:Values", "ignore:The earlier model does not hold")
SHOPS = {"oslo": 0, "rome": 1, "bern": -1, "lima": 6, "kiev": -6, "baku": 3}
OLD, NEW = list(SHOPS)[:3], list(SHOPS)[3:]


def sales(rows, shops, seed, low=0, high=3):
    """Returns a table of sales in the given shops, with sizes between `low` and `high`, and its target."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"shop": rng.choice(shops, rows), "size": rng.uniform(low, high, rows), "z": rng.normal(size=rows)}
    )
    return X, (X["shop"].map(SHOPS) + 2 * np.sin(2 * X["size"]) + X["z"] + rng.normal(0, 0.2, rows)).rename(
        "y"
    )


def together(*parts):
    """Concatenates several (X, y) pairs into one."""
    return [pd.concat(each, ignore_index=True) for each in zip(*parts, strict=True)]


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def searched(model, steps_before):
    """Whether the model searched for alpha after the first `steps_before` steps of its history."""
    return any(step["phase"] == "search" for step in model.history_[steps_before:])


OPTIONS = {
    "default": {},
    "layers": {"layers": 2},
    "hashed": {"hashed": {"shop": 4096}},
    "quantile": {"loss": "quantile"},
}


@functools.cache
def _fitted_to_old_shops(rows, case):
    return GECORegressor(warm_start=True, **OPTIONS[case]).fit(*sales(rows, OLD, 0))


def earlier_model(rows, case="default"):
    """A model fitted to `rows` sales of the old shops. It is a copy, so a test may fit it again."""
    return copy.deepcopy(_fitted_to_old_shops(rows, case))


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("max_seconds", [None, 600], ids=["searching", "resuming"])
def test_new_rows_alone_add_shops_and_ranges_and_keep_the_earlier_ones(case, max_seconds):
    """The earlier model predicts the new rows badly, so the warm start repeats the search for alpha unless it
    has a time limit.
    """
    model = earlier_model(1500, case)
    steps = len(model.history_)
    model.set_params(max_seconds=max_seconds).fit(*sales(900, NEW, 1, 2, 5))
    assert not (max_seconds and searched(model, steps)) and model.model_.result["rows"] == 900
    assert rmse(model, *sales(1000, OLD, 2)) < 0.3 and rmse(model, *sales(1000, NEW, 3, 2, 5)) < 0.3
    assert (
        not model.drift(sales(1000, OLD + NEW, 4, 0.1, 4.9)[0])
        .loc[["shop", "size"], ["unseen", "out_of_range"]]
        .any(axis=None)
    )


def test_new_rows_are_followed_where_they_speak_and_a_few_do_not_undo_the_model():
    first = earlier_model(2000)
    X, y = sales(600, ["oslo"], 1)
    changed = clone(first)._adopt(first.model_).fit(X, y + 2)
    test, truth = sales(1000, OLD, 2)
    assert rmse(changed, test, truth + 2 * (test["shop"] == "oslo")) < 0.35
    assert rmse(first.fit(*sales(30, OLD, 3)), test, truth) < 0.22


def test_a_month_alone_keeps_the_seasons():
    day = pd.Series(pd.date_range("2022-01-01", "2024-12-31").repeat(2))
    X = pd.DataFrame({"day": day, "z": np.random.default_rng(0).normal(size=len(day))})
    y = X["z"] + 20 * (day.dt.month == 12) + np.random.default_rng(1).normal(0, 0.5, len(day))
    model = GECORegressor(warm_start=True, time="day").fit(X[day < "2024"], y[day < "2024"])
    for month in ("2024-01", "2024-02"):
        model.fit(X[day.dt.to_period("M") == month], y[day.dt.to_period("M") == month])
    assert rmse(model, X[day >= "2024-03"], y[day >= "2024-03"]) < 1.5


def test_all_rows_together_are_as_good_as_a_fresh_fit_in_fewer_steps(automatic_layers):
    (X, y), test = raw_table(7500), raw_table(3000, seed=1)
    y, truth = (
        each + 2 * np.sin(rows["level"] * (1 + rows["new"])) * (rows["load"] > 1)
        for rows, each in ((X, y), test)
    )
    warm = GECORegressor(warm_start=True).fit(X[:6500], y[:6500])
    warm, fresh = warm.fit(X, y), GECORegressor().fit(X, y)
    assert warm.layers_ == 4 and warm.n_iter_ < fresh.n_iter_ / 2 and warm.model_.lineage["rows"] == 7500
    assert rmse(warm, test[0], truth) < 1.03 * rmse(fresh, test[0], truth)
    lower, upper = warm.predict_interval(test[0]).T
    assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("options", [{"curves": True}, {"curves": False}], ids=str)
def test_the_stacks_begin_where_they_ended(monkeypatch, options):
    (X, y), (more, _) = raw_table(900), raw_table(1200, seed=1)
    model = GECORegressor(2, alpha=0.03, layers=2, warm_start=True, **options).fit(X, y)
    before, features = model.model_, X[:200]
    monkeypatch.setattr("dpoly.layers.plan.ONWARD_PACE", 0.0)
    more = more.assign(site=more["site"].replace("east", "west"), load=2 * more["load"])
    after = model.set_params(max_seconds=600).fit(*together((X, y), (more[:400], y[:400]))).model_

    def of_stacks(model):
        values = model.encoding(values_for(model.schema, features)[0])
        return model.function.raw(values) - model.function.shallow.raw(values)

    assert np.std(of_stacks(after) - of_stacks(before)) < 1e-3 * np.std(of_stacks(before))


def test_many_more_rows_or_another_loss_start_the_search_again():
    for rows, options in ((2000, {}), (500, {"loss": "huber"})):
        model = earlier_model(500)
        steps = len(model.history_)
        assert searched(model.set_params(**options).fit(*sales(rows, OLD, 0)), steps)


def test_new_classes_are_taken_up_and_absent_ones_are_kept():
    def labelled(low, high, seed):
        X = sales(900, OLD, seed, low, high)[0]
        return X, np.array(list("abcd"))[X["size"].astype(int)]

    model = GECOClassifier(warm_start=True).fit(*labelled(0, 3, 0)).fit(*labelled(1, 4, 1))
    assert list(model.classes_) == list("abcd") and model.score(*labelled(0, 4, 2)) > 0.96
    assert model.fit(*labelled(3, 4, 3)).score(*labelled(0, 4, 2)) > 0.95
    pixels = np.random.default_rng(0).normal(size=(300, 300))
    model = GECOClassifier(0, warm_start=True).fit(pixels, np.arange(300) % 3)
    with pytest.raises(DpolyError, match="No row has the class 2"):
        model.fit(pixels, np.arange(300) % 2)


def test_a_new_column_is_taken_up_and_a_lost_one_is_refused_by_name(client):
    model = earlier_model(1500)

    def promoted(shops, seed):
        X, y = sales(800, shops, seed)
        return X.assign(offer=(offer := np.arange(800) % 2))[
            ["offer", "z", "size", "shop"]
        ], y + 3 * offer - 1.5

    frame = dd.from_pandas(pd.concat(promoted(NEW, 1), axis=1), 3)
    with pytest.warns(UserWarning, match="takes up the new column 'offer'"):
        model.fit(frame.drop(columns="y"), frame["y"])
    assert list(model.feature_names_in_) == ["shop", "size", "z", "offer"]
    assert rmse(model, *promoted(NEW, 2)) < 0.3 and rmse(model, *promoted(OLD, 2)) < 1
    with pytest.raises(DpolyError, match="lacks the column 'offer'"):
        model.fit(*sales(100, OLD, 3))


@pytest.mark.parametrize("form", ["file", "store"])
def test_the_command_keeps_the_loss_the_settings_and_the_roles(tmp_path, form):
    def written(name, shops, seed, **more):
        X, y = sales(700, shops, seed)
        X.assign(y=np.exp(y / 4), note=np.arange(700) % 3, **more).to_csv(
            file := tmp_path / f"{name}.csv", index=False
        )
        return file

    def data(file, *options):
        if form == "file":
            return file, *options
        dpoly("import", file, store := file.with_suffix(".zarr"), "--target", "y", "--drop", "note", *options)
        return (store,)

    options = "--loss", "tweedie", "--tweedie-power", 1.7, "--neurons", 7, "--seed", 3
    dpoly("train", written("a", OLD, 0), "-o", tmp_path / "a", "--target", "y", "--drop", "note", *options)
    warm = "--warm-start", tmp_path / "a"
    result = dpoly("train", *data(written("b", NEW, 1)), "-o", tmp_path / "b", *warm)
    assert list(result["columns"]) == ["shop", "size", "z"] and result["columns"]["shop"] == "6 categories"
    assert load(tmp_path / "b").get_params() == load(tmp_path / "a").get_params()
    assert dpoly("evaluate", tmp_path / "b", written("c", OLD + NEW, 2))["r2"] > 0.95
    assert dpoly("train", tmp_path / "a.csv", "--dry-run", *warm)["plan"][0]["phase"] == "fit"
    wider = data(written("d", OLD, 3, extra=np.arange(700) % 5))
    result = dpoly("train", *wider, "-o", tmp_path / "d", *warm, "--loss", "gamma")
    assert result["loss"] == "gamma" and "extra" in result["columns"] and load(tmp_path / "d").n_neurons == 7
    assert "the task and the targets" in refused(
        "train", *wider, "-o", tmp_path / "e", *warm, "--task", "classify"
    )


def test_a_warm_start_with_layers_resumes_from_a_checkpoint_and_can_be_scored(tmp_path):
    pd.concat(sales(900, OLD, 0), axis=1).to_csv(tmp_path / "a.csv", index=False)
    pd.concat(sales(400, ["oslo", "rome"], 1), axis=1).to_csv(tmp_path / "b.csv", index=False)
    dpoly("train", tmp_path / "a.csv", "-o", tmp_path / "a", "--target", "y", "--layers", 2)
    command = "train", tmp_path / "b.csv", "--warm-start", tmp_path / "a", "--checkpoint", tmp_path / "c"
    assert dpoly(*command, "-o", tmp_path / "b")["validation"] is None
    again = dpoly(*command, "-o", tmp_path / "again", "--score")
    assert again["resumed_at_step"] and again["validation"]["score"] > 0.97
    X = sales(100, OLD, 2)[0]
    np.testing.assert_allclose(
        load(tmp_path / "again").predict(X), load(tmp_path / "b").predict(X), atol=1e-6
    )


def coverage(model, X, y):
    lower, upper = model.predict_interval(X).T
    return np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize("rows, shops", [(20, OLD), (300, NEW)])
def test_intervals_hold_after_new_rows_alone(rows, shops):
    model = earlier_model(2000).fit(*sales(rows, shops, 1))
    for each in (OLD, shops):
        assert coverage(model, *sales(3000, each, 2)) == pytest.approx(0.9, abs=0.04)


def test_rows_that_the_earlier_model_has_seen_give_no_flattering_score():
    def noisy(rows, seed):
        rng = np.random.default_rng(seed)
        code, z = rng.integers(0, 250, rows), rng.normal(size=rows)
        return pd.DataFrame({"shop": [f"s{each}" for each in code], "z": z}), z + 2 * np.sin(
            code
        ) + rng.normal(size=rows)

    X, y = noisy(900, 0)
    model = GECORegressor(warm_start=True).fit(X, y).set_params(loss="huber").fit(X[:400], y[:400])
    assert model.validation_ is None and coverage(model, *noisy(3000, 1)) == pytest.approx(0.9, abs=0.05)


def test_a_changed_unit_is_named_and_an_empty_column_is_not_new(recwarn):
    X, y = sales(600, OLD, 0)
    model = GECORegressor(2, alpha=0.01, curves=True, warm_start=True)
    model.fit(X.assign(unused=np.nan), y).fit(X.assign(unused=np.nan), y)
    assert not recwarn and model.model_.result["drift"] == {}
    with pytest.warns(UserWarning, match="have moved in 'z'"):
        model.fit(X.assign(unused=np.nan, z=100 * X["z"]), y)
    with pytest.warns(UserWarning, match="new column 'unused'"):
        model.fit(X.assign(unused=np.arange(600) % 7 / 2), y)


def test_a_model_with_a_time_column_takes_the_rows_of_one_day():
    X, y = sales(900, OLD, 0)
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(900) // 30, "D")
    model = GECORegressor(warm_start=True, time="day").fit(X[:870], y[:870]).fit(X[870:], y[870:])
    assert rmse(model, X, y) < 0.25 and coverage(model, X, y) > 0.85


def test_stores_give_their_time_column_in_any_order(tmp_path):
    for name, options in (("a", []), ("b", ["--time", "size"]), ("c", ["--time", "z"])):
        pd.concat(sales(150, OLD, 0), axis=1).to_csv(file := tmp_path / f"{name}.csv", index=False)
        dpoly("import", file, tmp_path / name, "--target", "y", *options)
    assert (
        "latest"
        in dpoly("train", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "m")["validation"]["method"]
    )
    assert "different time columns" in refused("train", tmp_path / "b", tmp_path / "c", "-o", tmp_path / "n")


@pytest.mark.parametrize(
    "options",
    [{"max_categories": 2}, {"min_count": 9}, {"letter_case": "keep"}, {"hashed": {"shop": 64}}],
    ids=str,
)
def test_another_reading_of_text_columns_is_refused(options):
    model = GECORegressor(0, alpha=0.1, warm_start=True).fit(*sales(200, OLD, 0))
    with pytest.raises(DpolyError, match=f"{next(iter(options))} has changed"):
        model.set_params(**options).fit(*sales(200, OLD, 1))
    model.set_params(warm_start=False).fit(*sales(200, OLD, 1))
    assert model.set_params(warm_start=True).fit(*sales(300, OLD, 2)).model_.result["rows"] == 300
