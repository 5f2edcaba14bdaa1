"""Saving, exporting and explaining models with product layers.

The layers have random weights, and each result is checked against the model's own predictions.
"""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import raw_table
from hypothesis import given
from hypothesis import strategies as st
from serving import in_onnx

from dpoly import GECOClassifier, GECORegressor, load
from dpoly.models.deep import Deep
from dpoly.models.effects import Decomposition
from dpoly.models.products import Stack
from dpoly.models.sampled_effects import Sampled

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4)) * [1, 10, 0.1, 1] + [0, 100, 0, 5]
Y = X[:, 0] * X[:, 3] + X[:, 1] / 10


def random_stack(rng, scales, outputs, width, layers, limit):
    layer = rng.normal(size=(width + outputs, len(scales))) * scales
    factors, bias = (
        rng.normal(0, 0.4 / np.sqrt(width), (layers, 2, width, width)),
        rng.normal(size=len(layer)),
    )
    limits = np.outer([-limit, limit], np.ones(outputs))
    return Stack(layer, bias, factors.astype(np.float32), rng.normal(size=(width, outputs)), limits)


def with_stacks(estimator, layers=3, limit=1e3, seed=0):
    """A copy of a fitted estimator, to which two random stacks of product layers are added. `limit` bounds
    their outputs.
    """
    rng, own = np.random.default_rng(seed), estimator.model_.function
    scales = 0.5 / np.where(own.deviation > 0, own.deviation * np.sqrt(len(own.center)), 2)
    stacks = tuple(random_stack(rng, scales, own.n_outputs, width, layers, limit) for width in (5, 3))
    model = replace(estimator.model_, function=Deep(own.center, own.network, own.deviation, 0.6, stacks))
    return pickle.loads(pickle.dumps(estimator))._adopt(model)


@pytest.fixture(scope="module")
def plain():
    return GECORegressor(3, alpha=0.01, depth=3).fit(X, np.column_stack([Y, X[:, 2]]))


@pytest.fixture(scope="module")
def curved():
    frame, y = raw_table(600)
    return frame, GECOClassifier(3, alpha=0.01, curves=True).fit(frame, pd.qcut(y, 3, labels=False))


@pytest.mark.parametrize("limit", [1e3, 1])
def test_files_pickles_and_onnx_predict_alike(curved, tmp_path, limit):
    frame, model = curved[0], with_stacks(curved[1], limit=limit)
    expected = model.predict_proba(frame)
    assert np.abs(expected - curved[1].predict_proba(frame)).max() > 0.1
    model.save(tmp_path / "model")
    for again in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert again.layers_ == 3
        np.testing.assert_array_equal(again.predict_proba(frame), expected)
    model.to_onnx(tmp_path / "m.onnx")
    np.testing.assert_allclose(in_onnx(tmp_path / "m.onnx", frame)["probabilities"], expected, atol=1e-9)
    np.testing.assert_allclose(model.transform(frame), curved[1].transform(frame), atol=1e-10)


@pytest.mark.filterwarnings("ignore:.*outside the training range")
def test_a_stack_that_overflows_stays_within_its_limits(plain, tmp_path):
    model = with_stacks(plain, layers=8, limit=2)
    model._adopt(replace(model.model_, encoding=replace(model.model_.encoding, limits=None)))
    function, far = model.model_.function, 1e4 * X
    assert np.abs(function.raw(far) - function.shallow.raw(far)).max() <= 4.01
    np.testing.assert_allclose(model.attributions(far).sum(axis=1), model.predict(far), rtol=1e-6)
    model.to_onnx(tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"X": far})
    np.testing.assert_allclose(found, model.predict(far), rtol=1e-9, atol=8)


@pytest.mark.parametrize("layers", [1, 3])
def test_the_layered_form_is_the_same_polynomial(plain, layers):
    model = with_stacks(plain, layers)
    with pytest.warns(UserWarning, match="lacks the limits"):
        network = model.to_layered()
    assert network.depth == max(layers + 1, 2 + (model.model_.function.network.n_cubes > 0))
    np.testing.assert_allclose(network(X), model.predict(X), rtol=1e-7, atol=1e-7)


@given(st.integers(0, 99), st.integers(1, 4))
def test_attributions_are_the_integrated_gradients(plain, seed, layers):
    model = with_stacks(plain, layers, limit=1e9, seed=seed)
    function, row = model.model_.function, X[seed]
    path = function.center + np.outer((np.arange(2000) + 0.5) / 2000, row - function.center)
    steps = 1e-5 * np.diag(row - function.center)
    integrals = [
        (function.raw(path + step) - function.raw(path - step)).mean(axis=0) / 2e-5 for step in steps
    ]
    expected = np.vstack([*integrals, function.raw(function.center[None])])
    np.testing.assert_allclose(model.attributions(row[None])[0], expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("limit", [1e3, 1])
def test_explanations_sum_to_the_prediction_from_one_baseline(curved, limit):
    frame, model = curved[0], with_stacks(curved[1], limit=limit)
    explained = model.explain(frame)
    for k in range(3):
        np.testing.assert_allclose(explained[k].sum(axis=1), model.decision_function(frame)[:, k], atol=1e-9)
        assert np.ptp(explained[k, "baseline"]) < 1e-9


def test_sampled_effects_of_a_quadratic_are_those_of_the_closed_form(curved):
    model = curved[1].model_
    exact, sampled = (kind(model.function, model.encoding, model.ranges) for kind in (Decomposition, Sampled))
    for j in range(len(exact.axes)):
        np.testing.assert_allclose(sampled.curve(j), exact.curve(j), atol=1e-9)
    np.testing.assert_allclose(sampled.importances(), exact.importances(), atol=0.03)
    i, j, strength = exact.strongest_pairs(1)[0]
    assert sampled.strongest_pairs(1) == [(i, j, pytest.approx(strength, rel=0.15))]
    everything = [np.arange(len(exact.axes[n].values)) for n in (i, j)]
    np.testing.assert_allclose(sampled.surface(i, j, *everything), exact.surface(i, j), atol=1e-9)
    assert sampled.left_out(list(itertools.combinations(range(len(exact.axes)), 2))) < 1e-6


def test_effects_say_how_much_three_columns_add_together():
    """The model is a + bc + 2abc on independent signs, whose three terms have the variances 1, 1 and 4."""
    signs = pd.DataFrame(list(itertools.product([-1.0, 1.0], repeat=4)) * 10, columns=list("abcd"))
    model = GECORegressor(0, alpha=1.0, curves=True).fit(signs, signs["d"])
    own, features = model.model_.function, model.model_.encoding(signs.to_numpy()).toarray()
    columns = np.linalg.lstsq(features - own.center, signs.to_numpy()[:, :3])[0].T
    factors = np.zeros((2, 2, 5, 5))
    factors[0, 0, 1, 3] = factors[0, 1, 2, 3] = factors[1, 0, 0, 4] = factors[1, 1, 3, 4] = 1
    weights = np.array([[1.0], [0], [0], [1], [2]])
    stack = Stack(np.pad(columns, ((0, 3), (0, 0))), np.zeros(6), factors, weights, np.array([[-9.0], [9]]))
    model._adopt(replace(model.model_, function=Deep(own.center, own.network, own.deviation, 0.0, (stack,))))
    np.testing.assert_allclose(model.predict(signs), signs.eval("a + b * c + 2 * a * b * c"), atol=1e-9)
    effects = model.effects(3)
    assert effects.left_out == pytest.approx(4 / 6, abs=0.05)
    np.testing.assert_allclose(effects.curves["a"]["effect"], [-1, 1], atol=0.1)
    np.testing.assert_allclose(effects.pairs["b", "c"], [[1, -1], [-1, 1]], atol=0.01)
    shares = np.sqrt([5, 5, 5, 0])
    np.testing.assert_allclose(model.feature_importances_, shares / shares.sum(), atol=0.02)


def test_importances_of_many_numbers_agree_with_those_of_each_alone(monkeypatch):
    wide = np.random.default_rng(0).normal(size=(300, 40))
    model = with_stacks(
        GECORegressor(2, alpha=0.01).fit(wide, wide[:, 0] + wide[:, 1] * wide[:, 2]), layers=2
    )
    one_by_one = model.model_.importances()
    monkeypatch.setattr("dpoly.models.deep_effects.MANY_NUMBERS", 10)
    np.testing.assert_allclose(model.model_.importances(), one_by_one, rtol=0.2)
