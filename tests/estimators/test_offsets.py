"""Offsets, which are known values that are added to the raw prediction, with every loss, container and model."""

import functools

import dask.array as da
import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn
from helpers import dpoly, quadratic, refused
from scipy.optimize import minimize
from sklearn.model_selection import cross_val_score

from dpoly import DpolyError, GECOClassifier, GECORegressor

NUMBERS, Y = quadratic(400, 3)
X = pd.DataFrame(NUMBERS, columns=list("abc"))
KNOWN = np.random.default_rng(5).normal(0, 2, len(Y))
QUICK = {"n_neurons": 3, "alpha": 1e-3}


@functools.cache
def fitted(named):
    """A cached model with the offset KNOWN. It is fitted to the frame X if `named`, and otherwise to the
    plain array.
    """
    return GECORegressor(**QUICK).fit(X if named else NUMBERS, Y + KNOWN, offset=KNOWN)


@pytest.mark.filterwarnings("ignore:The fit is so close")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"curves": True, "n_neurons": 4, "time": "c"},
        {"layers": 1, **QUICK},
        {"depth": 3, "dtype": "int8", **QUICK},
        {"solver": "greedy", **QUICK},
        {"solver": "corrective", **QUICK},
        {"loss": "huber", **QUICK},
        {"loss": "quantile", **QUICK},
    ],
)
def test_a_fit_learns_what_the_offset_leaves(options):
    model = GECORegressor(**options).fit(X, Y + KNOWN + 50, offset=KNOWN + 50)
    assert model.score(X, Y, offset=0) > 0.9
    np.testing.assert_allclose(model.predict(X, offset=KNOWN), model.predict(X, offset=0) + KNOWN, atol=1e-9)
    np.testing.assert_allclose(model.explain(X, offset=KNOWN)["offset"], KNOWN)
    low, high = model.predict_interval(X, offset=KNOWN).T
    assert np.mean((low < Y + KNOWN) & (high > Y + KNOWN)) > 0.8 and np.median(high - low) < 2


@pytest.mark.parametrize("loss", ["logistic", "tweedie"])
def test_a_linear_fit_has_the_greatest_likelihood(loss):
    rng, design = np.random.default_rng(0), np.column_stack([np.ones(len(Y)), NUMBERS])
    truth = NUMBERS[:, 0] + KNOWN / 2
    y = truth + rng.logistic(size=len(Y)) > 0 if loss == "logistic" else rng.poisson(np.exp(truth))

    def objective(weights):
        raw = design @ weights + KNOWN / 2
        return np.mean(
            np.logaddexp(0, raw) - y * raw if loss == "logistic" else np.exp(raw / 2) + y * np.exp(-raw / 2)
        )

    model = (GECOClassifier if loss == "logistic" else GECORegressor)(0, loss=loss, alpha=0, tol=1e-12)
    parts = model.fit(X, y, offset=KNOWN / 2).explain(X, offset=0)
    np.testing.assert_allclose(parts.sum(axis=1), design @ minimize(objective, np.zeros(4)).x, atol=1e-3)


@pytest.mark.parametrize(
    ("features", "offset"),
    [
        (lambda: NUMBERS.tolist(), list),
        (lambda: scipy.sparse.csr_matrix(NUMBERS), lambda values: values[:, None]),
        (lambda: pd.DataFrame(NUMBERS), pd.Series),
        (lambda: pl.from_pandas(X), pl.Series),
        (lambda: da.from_array(NUMBERS, (150, 2)), lambda values: da.from_array(values, 70)),
        (lambda: dd.from_pandas(X, 2), np.asarray),
    ],
)
def test_any_container_takes_an_offset(features, offset):
    model, expected = GECORegressor(**QUICK), fitted(True).predict(X, offset=KNOWN)
    model.fit(features(), Y + KNOWN, offset=offset(KNOWN))
    assert model.n_features_in_ == len(model.feature_importances_) == 3
    for each in (model, fitted(True), fitted(False)):
        np.testing.assert_allclose(each.predict(features(), offset=offset(KNOWN)), expected, atol=0.05)
    assert model.score(features(), Y + KNOWN, offset=offset(KNOWN)) > 0.99
    assert list(model.explain(features(), offset=1).columns)[-2:] == ["offset", "baseline"]


def test_the_baseline_of_a_score_has_the_offset_too():
    expected = 1 - Y.var() / (Y + KNOWN).var()
    assert fitted(True).validation_["baseline"] == pytest.approx(expected, abs=0.2) and expected > 0.3
    classifier = GECOClassifier(0).fit(X, Y + 9 * KNOWN > 0, offset=9 * KNOWN)
    assert classifier.validation_["baseline"] > 0.85


def test_labels_that_are_no_names_are_still_matched():
    frame = X.set_axis([30, 3, 10], axis=1)
    model = GECORegressor(**QUICK).fit(frame, Y + KNOWN, offset=KNOWN)
    assert model.score(frame[[10, 30, 3]], Y, offset=0) > 0.98


def test_a_wide_sparse_matrix_stays_sparse_beside_an_offset():
    matrix = scipy.sparse.random(len(Y), 300, 0.1, "csr", rng=0)
    y, model = matrix @ np.arange(300) / 100, GECORegressor(0, alpha=1e-4, warm_start=True)
    for _ in range(2):
        assert model.fit(matrix, y + KNOWN, offset=KNOWN).score(matrix, y, offset=0) > 0.98
    assert model.n_features_in_ == 300 and model.model_.schema.is_sparse


def test_cross_validation_passes_the_offset_on():
    model, frame = GECORegressor(**QUICK), X.assign(known=KNOWN)
    by_name = cross_val_score(model, frame, Y + KNOWN, cv=2, params={"offset": "known"}, scoring="r2")
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(offset=True).set_score_request(offset=True)
        routed = cross_val_score(model, X, Y + KNOWN, cv=2, params={"offset": KNOWN})
    assert by_name.min() > 0.98 and routed == pytest.approx(by_name)


@pytest.mark.parametrize("features", [X, NUMBERS])
def test_validation_rows_and_warm_starts_have_their_own_offsets(features):
    model, y = GECORegressor(3, warm_start=True, curves=False), Y + KNOWN
    first = {
        "X": features[:300],
        "y": y[:300],
        "offset": KNOWN[:300],
        "X_val": features[300:],
        "y_val": y[300:],
    }
    with pytest.raises(DpolyError, match="Give offset_val="):
        model.fit(**first)
    assert model.fit(**first, offset_val=KNOWN[300:]).validation_["score"] > 0.98
    assert model.fit(features[300:], y[300:], offset=KNOWN[300:]).score(features, Y, offset=0) > 0.95


def test_a_later_column_never_passes_for_the_offset_by_its_series_name():
    years = pd.Series(np.exp(KNOWN), name="years")
    model = GECORegressor(**QUICK).fit(X, Y + KNOWN, offset=np.log(years))
    with pytest.raises(DpolyError, match="has an offset"):
        model.predict(X.assign(years=years))
    assert model.transform(X).shape[0] == len(X) and set(model.drift(X).index) == set(X)


@pytest.mark.parametrize("named", [True, False])
def test_onnx_takes_the_offset(tmp_path, named):
    features = X if named else NUMBERS
    feed = {name: X[[name]].to_numpy() for name in X} if named else {"X": NUMBERS}

    def served(model, **options):
        model.to_onnx(tmp_path / "model.onnx", overwrite=True, **options)
        return onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
            None, feed | {"offset": KNOWN[:, None]}
        )

    model, classifier = fitted(named), GECOClassifier(**QUICK).fit(features, Y + KNOWN > 0, offset=KNOWN)
    expected = [model.predict(features, offset=KNOWN), *model.predict_interval(features, offset=KNOWN).T]
    np.testing.assert_allclose(served(model, interval=0.9), expected, atol=1e-9)
    np.testing.assert_allclose(
        served(classifier)[1], classifier.predict_proba(features, offset=KNOWN), atol=1e-9
    )


def test_the_commands_take_the_offset_from_any_column(tmp_path):
    data, other, model, output = (tmp_path / name for name in ("data.csv", "other.csv", "model", "out.csv"))
    X.assign(known=KNOWN, y=Y + KNOWN)[["a", "known", "b", "c", "y"]].to_csv(data, index=False)
    X.assign(twice=2 * KNOWN, y=Y).to_csv(other, index=False)
    dpoly("train", data, "--target", "y", "--offset", "known", "--neurons", 3, "--alpha", 1e-3, "-o", model)

    def predicted(*arguments):
        dpoly("predict", model, *arguments, "-o", output, "--overwrite")
        return pd.read_csv(output)["prediction"]

    alone = predicted(other, "--no-offset")
    np.testing.assert_allclose(predicted(data), alone + KNOWN, atol=1e-6)
    np.testing.assert_allclose(predicted(other, "--offset", "twice"), alone + 2 * KNOWN, atol=1e-6)
    assert dpoly("evaluate", model, other, "--no-offset")["r2"] > 0.98
    assert "'known'" in refused("evaluate", model, other)
    assert "'a' is a feature" in refused("evaluate", model, other, "--offset", "a")
    again = "train", data, "--target", "y", "--warm-start", model, "-o", tmp_path / "later"
    assert "another offset" in refused(*again, "--offset", "a")
    dpoly(*again)
    assert dpoly("evaluate", tmp_path / "later", other, "--no-offset")["r2"] > 0.98
    assert "no offset" in refused("export", model, "--layered", "-o", tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GECORegressor().fit(X, Y, offset=KNOWN[1:]), "each of 400 rows"),
        (lambda: GECORegressor().fit(X, Y, offset="d"), "offset 'd' is not among"),
        (lambda: GECORegressor().fit(X, Y, offset=np.append(KNOWN[1:], np.nan)), "Row 399 .* has no offset"),
        (lambda: GECORegressor(monotonic_cst={"a": 1}).fit(X, Y, offset="a"), "'a' is the offset"),
        (lambda: GECORegressor().fit(X, NUMBERS, offset=KNOWN), "3 outputs"),
        (lambda: GECOClassifier().fit(X, np.arange(400) % 3, offset=KNOWN), "3 outputs"),
        (lambda: fitted(False).predict(np.c_[NUMBERS, KNOWN]), "has an offset"),
        (lambda: fitted(False).predict(np.c_[NUMBERS, KNOWN], offset=0), "3 columns beside its offset"),
        (
            lambda: GECORegressor(0, alpha=1, warm_start=True).fit(X, Y).fit(X, Y, offset=1),
            "without an offset",
        ),
        (lambda: fitted(True).predict(X, offset=np.inf), "offset"),
        (lambda: GECORegressor(0, alpha=1).fit(X, Y).predict(X, offset=KNOWN), "without an offset"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(DpolyError, match=message):
        call()


@pytest.mark.parametrize("options", [{"loss": "huber"}, {"alpha": 0.01}, {"loss": "quantile"}], ids=str)
def test_an_offset_without_a_link_acts_as_if_it_were_subtracted_from_the_targets(options):
    known = np.where(np.arange(len(Y)) % 25, 100.0, 5000.0) * np.exp(KNOWN / 3)
    model = GECORegressor(interaction_cst=[], **options)
    expected = model.fit(X, Y).predict(X)
    found = model.fit(X, Y + known, offset=known).predict(X, offset=known) - known
    assert model.model_.result["rows"] == len(Y) and np.abs(found - expected).mean() < 0.05 * Y.std()


def test_offsets_on_the_wrong_scale_are_refused_or_named(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=600), "exposure": rng.uniform(0.1, 1, 600)})
    rows = rows.assign(n=rng.poisson(2 * rows["exposure"]), logged=np.log(rows["exposure"]))
    rows.to_csv(file := tmp_path / "rows.csv", index=False)
    train = "train", file, "--target", "n", "-o", (model := tmp_path / "m"), "--workers", 0, "--neurons", 0
    assert "--loss poisson if" in refused(*train, "--offset", "logged")
    assert "count twice" in refused(*train, "--offset", "exposure", "--exposure", "exposure")
    dpoly(*train, "--offset", "logged", "--drop", "exposure", "--loss", "poisson")
    right, wrong = (
        dpoly("evaluate", model, file, "--workers", 0, "--offset", name) for name in ("logged", "exposure")
    )
    assert right["drift"] == [] and [each["column"] for each in wrong["drift"]] == ["exposure"]
    assert right["expected"] == pytest.approx(right["actual"], 0.02) and right["actual"] == pytest.approx(
        rows["n"].mean()
    )
    with pytest.warns(UserWarning, match="If it holds exposures"):
        GECORegressor(0, loss="poisson").fit(rows[["x", "exposure"]], rows["n"], offset="exposure")
    with pytest.raises(DpolyError, match="a value for each row"):
        GECORegressor(0).fit(rows[["x"]], rows["n"], offset=2)


def test_text_targets_beside_an_offset_are_refused_as_text(tmp_path):
    (file := tmp_path / "rows.csv").write_text("x,known,y\n1,0.1,a\n2,0.2,b\n3,0.1,a\n")
    options = "--target", "y", "--task", "regress", "--offset", "known", "--workers", 0
    assert "cannot be regressed on" in refused("train", file, "-o", tmp_path / "m", *options)
