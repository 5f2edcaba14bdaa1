"""Quantiles and prediction intervals, in Python, the commands and ONNX."""

import dask.array as da
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import dpoly, refused
from scipy.stats import norm
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss

from dpoly import DpolyError, GECORegressor, load


def noisy(rows, seed):
    """Returns a table, its target, and the target's true mean and standard deviation in each row.

    The standard deviation depends on the number b and on the category kind.
    """
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "a": rng.uniform(-2, 2, rows),
            "b": rng.uniform(0, 1, rows),
            "kind": rng.choice(["calm", "wild"], rows),
        }
    )
    mean, deviation = 30 + np.sin(2 * X["a"]), (0.2 + X["b"]) * np.where(X["kind"] == "wild", 1.5, 0.5)
    return (
        X,
        (mean + deviation * rng.standard_normal(rows)).rename("y"),
        mean.to_numpy(),
        deviation.to_numpy(),
    )


X, Y, *_ = noisy(3000, 0)
NEW, TRUTH, MEAN, DEVIATION = noisy(6000, 1)


def covered(ends, y):
    """The fraction of the targets y that lie within their intervals, whose bounds are the last axis of `ends`."""
    return np.mean((ends[..., 0] <= np.asarray(y)) & (np.asarray(y) <= ends[..., 1]), axis=0)


def served(model, folder, rows, **options):
    """Exports the model to ONNX with `options`, and returns onnxruntime's outputs for `rows` by name."""
    model.to_onnx(folder / "m.onnx", overwrite=True, **options)
    session = onnxruntime.InferenceSession(folder / "m.onnx")
    inputs = {name: rows[name].to_numpy(object if name == "kind" else float)[:, None] for name in rows}
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layers": 2},
        {"curves": False},
        {"alpha": 0.01, "curves": True},
        {"loss": "huber"},
        {"loss": "gamma"},
        {"loss": "quantile", "quantile": [0.1, 0.9]},
    ],
    ids=str,
)
def test_intervals_cover_their_share_and_are_narrow_where_the_target_is_quiet(tmp_path, options):
    model = GECORegressor(**options).fit(X, Y)
    ends = model.predict_interval(NEW)
    assert ends.shape == (len(NEW), 2) and covered(ends, TRUTH) == pytest.approx(0.9, abs=0.02)
    assert covered(model.predict_interval(NEW, coverage=0.5), TRUTH) == pytest.approx(0.5, abs=0.035)
    if options.get("curves", True):
        assert np.corrcoef(np.diff(ends)[:, 0], DEVIATION)[0, 1] > 0.93
        assert covered(ends[DEVIATION > 1.2], TRUTH[DEVIATION > 1.2]) > 0.84
    graph = served(model, tmp_path, NEW[:200], interval=0.9)
    np.testing.assert_allclose(np.column_stack([graph["lower"], graph["upper"]]), ends[:200], rtol=1e-9)
    np.testing.assert_allclose(graph["prediction"], model.predict(NEW[:200]), rtol=1e-9)


def test_small_tables_are_covered_on_average():
    found = [
        covered(GECORegressor().fit(*noisy(80, seed)[:2]).predict_interval(NEW), TRUTH)
        for seed in range(2, 14)
    ]
    assert np.mean(found) == pytest.approx(0.9, abs=0.03)


def test_several_targets_weights_and_lazy_rows():
    numbers, new = X[["a", "b"]].to_numpy(), NEW[["a", "b"]].to_numpy()
    model = GECORegressor().fit(numbers, np.column_stack([Y, -10 * Y]))
    ends = model.predict_interval(new, 0.8)
    assert covered(ends, np.column_stack([TRUTH, -10 * TRUTH])) == pytest.approx([0.8, 0.8], abs=0.03)
    np.testing.assert_allclose(model.predict_interval(da.from_array(new, (1000, 2)), 0.8).compute(), ends)
    # With sample weights, the coverage holds for the weighted rows, which here are almost all of the kind
    # "wild".
    is_wild = (NEW["kind"] == "wild").to_numpy()
    model = GECORegressor().fit(numbers, Y, sample_weight=np.where(X["kind"] == "wild", 100, 1))
    assert covered(model.predict_interval(new)[is_wild], TRUTH[is_wild]) == pytest.approx(0.9, abs=0.035)


def test_no_interval_of_counts_reaches_below_zero():
    counts = np.random.default_rng(0).poisson(np.exp(X["a"]))
    for loss in ("squared", "poisson"):
        assert GECORegressor(loss=loss).fit(X, counts).predict_interval(NEW).min() == 0


def test_quantiles_are_near_the_true_ones_and_never_cross(tmp_path):
    levels = [0.05, 0.5, 0.51, 0.95]
    model = GECORegressor(loss="quantile", quantile=np.array(levels)).fit(X, Y)
    found, true = model.predict(NEW), MEAN[:, None] + DEVIATION[:, None] * norm.ppf(levels)
    for i, level in enumerate(levels):
        assert mean_pinball_loss(TRUTH, found[:, i], alpha=level) < 1.1 * mean_pinball_loss(
            TRUTH, true[:, i], alpha=level
        )
    assert np.mean(TRUTH.to_numpy()[:, None] < found, axis=0) == pytest.approx(levels, abs=0.03)
    assert (
        model.validation_["metric"] == "pinball"
        and model.validation_["score"] < model.validation_["baseline"]
    )
    assert model.score(NEW, TRUTH) > 0.3
    odd = NEW[:300].assign(a=np.linspace(-50, 50, 300), b=np.tile([np.nan, -9, 0.5], 100))
    with pytest.warns(UserWarning, match="far outside"):
        found, parts = model.predict(odd), model.explain(odd)
    assert (np.diff(found) >= 0).all()
    np.testing.assert_allclose(parts.T.groupby(level=0).sum().T, found, rtol=1e-9)
    np.testing.assert_allclose(served(model, tmp_path, odd)["prediction"], found, rtol=1e-9)


def test_a_linear_quantile_matches_linear_programming():
    numbers = X[["a", "b"]].to_numpy()
    model = GECORegressor(0, loss="quantile", quantile=0.8, alpha=1e-9, tol=1e-9).fit(numbers, Y)
    exact = QuantileRegressor(quantile=0.8, alpha=0).fit(numbers, Y)
    losses = [mean_pinball_loss(Y, each.predict(numbers), alpha=0.8) for each in (model, exact)]
    assert losses[1] <= losses[0] < 1.003 * losses[1]


def test_the_commands_give_intervals_quantiles_and_their_scores(tmp_path):
    X.assign(y=Y).to_csv(file := tmp_path / "t.csv", index=False)
    NEW.assign(y=TRUTH).to_csv(new := tmp_path / "new.csv", index=False)
    options = "--target", "y", "--report", tmp_path / "r.html"
    assert (
        dpoly("train", file, "-o", model := tmp_path / "m", "--quantile", 0.9, "--quantile", 0.1, *options)[
            "loss"
        ]
        == "quantile"
    )
    dpoly("predict", model, new, "-o", out := tmp_path / "p.csv", "--interval", 0.8)
    found = pd.read_csv(out)
    assert list(found) == ["prediction_0.1", "prediction_0.9", "lower", "upper"]
    np.testing.assert_allclose(found[["lower", "upper"]], ends := load(model).predict_interval(NEW, 0.8))
    scores = dpoly("evaluate", model, new, "--interval", 0.8)
    losses = [mean_pinball_loss(TRUTH, found[f"prediction_{q}"], alpha=q) for q in (0.1, 0.9)]
    expected = [0.8, np.mean(losses), covered(ends, TRUTH), np.diff(ends).mean()]
    assert [scores[key] for key in ("interval", "pinball", "coverage", "width")] == pytest.approx(expected)
    assert [
        each["name"] for each in dpoly("export", model, "-o", tmp_path / "g", "--interval", 0.8)["outputs"]
    ] == ["prediction", "lower", "upper"]

    dpoly("train", file, "-o", model, "--target", "y", "--overwrite")
    scores, ends = dpoly("evaluate", model, new), load(model).predict_interval(NEW)
    losses = [mean_pinball_loss(TRUTH, end, alpha=q) for end, q in zip(ends.T, (0.05, 0.95), strict=True)]
    assert [scores["interval"], scores["pinball"]] == pytest.approx([0.9, np.mean(losses)])
    dpoly("train", file, "-o", model, "--target", "kind", "--overwrite")
    assert "Only a regression" in refused("predict", model, new, "-o", tmp_path / "q.csv", "--interval", 0.9)


def test_what_cannot_be_given_is_refused():
    model = GECORegressor().fit(X[:30], Y[:30])
    for coverage, message in (
        (90, "between 0 and 1"),
        ("high", "between 0 and 1"),
        (0.99, "coverage of up to 0.93"),
    ):
        with pytest.raises(DpolyError, match=message):
            model.predict_interval(NEW, coverage)
    with pytest.raises(DpolyError, match="no intervals"):
        GECORegressor().fit(X[:5], Y[:5]).predict_interval(NEW)
    for options, message in (
        ({"quantile": 0.9}, "Set loss to 'quantile'"),
        ({"loss": "quantile", "quantile": 90}, "between 0 and 1"),
        ({"loss": "quantile", "quantile": [0.9, 0.1]}, "rising order"),
    ):
        with pytest.raises(DpolyError, match=message):
            GECORegressor(**options).fit(X, Y)
    with pytest.raises(DpolyError, match="for one target"):
        GECORegressor(loss="quantile", quantile=[0.1, 0.9]).fit(X, np.column_stack([Y, Y]))
