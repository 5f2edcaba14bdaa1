"""Attributions, importances and interactions, checked against finite differences and dense algebra."""

import numpy as np
import pandas as pd
import pytest
from helpers import dpoly, random_network
from hypothesis import given
from hypothesis import strategies as st

from dpoly import GECOClassifier, GECORegressor
from dpoly.models import explain
from dpoly.models.polynomial import Polynomial


def random_function(seed, outputs, width, squares, cubes):
    rng = np.random.default_rng(seed)
    network = random_network(rng, outputs, width, squares, cubes)
    return Polynomial(rng.standard_normal(width), network, rng.random(width) ** 3)


@given(st.integers(0, 99), st.integers(1, 3), st.integers(0, 3), st.integers(0, 2))
def test_attributions_are_integrated_gradients(seed, outputs, squares, cubes):
    function = random_function(seed, outputs, 4, squares, cubes)
    X = np.random.default_rng(seed + 1).standard_normal((5, 4))
    found, away = explain.attributions(function, X), X - function.center
    np.testing.assert_allclose(found.sum(axis=1), function.raw(X), atol=1e-10)
    for j, step in enumerate(1e-5 * np.eye(4)):
        path = [function.center + t * away for t in (0, 0.5, 1)]
        slopes = [(function.raw(x + step) - function.raw(x - step)) / 2e-5 for x in path]
        # Simpson's rule is exact here, because the slope of a cubic is a quadratic.
        simpson = (slopes[0] + 4 * slopes[1] + slopes[2]) / 6
        np.testing.assert_allclose(found[:, j], away[:, j, None] * simpson, atol=1e-6)


@pytest.mark.parametrize(("width", "outputs", "squares"), [(1, 1, 2), (5, 1, 0), (7, 3, 4), (2500, 2, 3)])
def test_interactions_are_the_largest_entries_of_the_dense_matrix(width, outputs, squares):
    function = random_function(0, outputs, width, squares, 1)
    vectors = function.network.split(function.network.layer)[1] * function.deviation
    dense = np.stack([2 * (vectors.T * a) @ vectors for a in function.network.outputs[:squares].T], axis=2)
    sizes = np.sort(np.triu(np.linalg.norm(dense, axis=2), 1).ravel())[::-1][:12]
    found = explain.interactions(function, 12)
    np.testing.assert_allclose([np.linalg.norm(c) for _, _, c in found], sizes[sizes > 0])
    for i, j, coefficients in found:
        np.testing.assert_allclose(coefficients, dense[i, j])


def test_a_planted_interaction_is_found_by_name(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        rng.standard_normal((3000, 4)) * [1, 1000, 1, 0.01], columns=["dose", "mass", "noise", "age"]
    )
    model = GECORegressor(alpha=1e-5).fit(table, -3 * table.dose * table.mass / 1000 + 100 * table.age)
    best = model.interactions(2).iloc[0]
    assert (best["first"], best["second"], best["coefficient"]) == (
        "dose",
        "mass",
        pytest.approx(-3, rel=0.05),
    )
    np.testing.assert_allclose(model.feature_importances_, np.array([3, 3, 0, 1]) / 7, atol=0.02)
    model.save(tmp_path / "m")
    shown = dpoly("inspect", tmp_path / "m")
    assert (shown["interactions"][0]["second"], shown["importances"][-1]["feature"]) == ("mass", "noise")


def test_a_classifiers_attributions_sum_to_its_decision():
    X = np.random.default_rng(0).standard_normal((200, 3))
    for y in (X[:, 0] * X[:, 1] > 0, np.digitize(X[:, 0] * X[:, 1], [-0.3, 0.3])):
        model = GECOClassifier(4, alpha=0.01).fit(X, y)
        np.testing.assert_allclose(model.attributions(X).sum(axis=1), model.decision_function(X), atol=1e-10)
