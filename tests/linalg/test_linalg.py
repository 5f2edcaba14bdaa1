"""Eigensolvers, L-BFGS, the selection of units and whitening, checked against dense algebra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import rosen, rosen_der

from dpoly import DpolyError
from dpoly.geco.steps.selection import backward_elimination, forward_selection
from dpoly.linalg.krylov import block_krylov, lanczos_each
from dpoly.linalg.lbfgs import minimize
from dpoly.linalg.whitening import column_multipliers, dense_whitening, low_rank_whitening


def with_spectrum(values, seed=0):
    """Returns a random symmetric matrix with the given eigenvalues, and its eigenvectors as rows."""
    vectors = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(values),) * 2))[0].T
    return (vectors.T * values) @ vectors, vectors


def test_block_krylov_leads_by_absolute_value():
    matrix, vectors = with_spectrum([-9, 7, -5, *np.linspace(-1, 1, 57)])
    values, found = block_krylov(
        lambda V: V @ matrix, np.random.default_rng(1).standard_normal((3, 60)), depth=10
    )
    np.testing.assert_allclose(values, [-9, 7, -5], rtol=1e-9)
    np.testing.assert_allclose(np.abs(found @ vectors[:3].T), np.eye(3), atol=1e-5)


def test_one_vector_at_depth_one_is_power_iteration():
    matrix, _ = with_spectrum(np.linspace(-1, 2, 10))
    start = np.ones((1, 10))
    expected = start @ np.linalg.matrix_power(matrix, 6)
    _, found = block_krylov(lambda V: V @ matrix, start, depth=1, cycles=7)
    np.testing.assert_allclose(np.abs(found), np.abs(expected) / np.linalg.norm(expected))


@given(st.integers(1, 12), st.integers(0, 12), st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_ritz_pairs_are_orthonormal_and_never_too_large(width, rank, block, depth, seed):
    rng = np.random.default_rng(seed)
    spectrum = rng.standard_normal(width) * (np.arange(width) < rank)
    matrix, _ = with_spectrum(spectrum, seed)
    values, found = block_krylov(lambda V: V @ matrix, rng.standard_normal((block, width)), depth)
    np.testing.assert_allclose(found @ found.T, np.eye(len(found)), atol=1e-9)
    np.testing.assert_allclose(np.diag(found @ matrix @ found.T), values, atol=1e-9)
    assert abs(values[0]) <= np.abs(spectrum).max() + 1e-9


def test_lanczos_solves_many_matrices_at_once():
    spectra = [[3, 1, 0, 0, 0], [-4, 2, 1, -1, 0.5], [0, 0, 0, 0, 0]]
    matrices = np.array([with_spectrum(s, i)[0] for i, s in enumerate(spectra)])
    values, vectors = lanczos_each(lambda V: np.einsum("mij,mj->mi", matrices, V), np.ones((3, 5)), depth=9)
    np.testing.assert_allclose(values, [3, -4, 0], atol=1e-9)
    np.testing.assert_allclose(
        np.einsum("mij,mj->mi", matrices, vectors), values[:, None] * vectors, atol=1e-8
    )


def test_lbfgs_crosses_rosenbrocks_valley_and_never_ends_higher():
    def run(iterations):
        return minimize(
            lambda x: (rosen(x) + 1, rosen_der(x)),
            np.array([-1.2, 1, 0.5]),
            lambda g: g,
            iterations,
            1e-15,
            20,
            3,
        )

    assert np.all(np.diff([run(n).value for n in range(30)]) <= 0)
    assert run(500).converged
    np.testing.assert_allclose(run(500).x, 1, atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_lbfgs_refuses_an_objective_that_is_not_finite(value):
    for objective in (lambda x: (value, x), lambda x: (1.0, value * x)):
        with pytest.raises(DpolyError, match="not a finite number"):
            minimize(objective, np.ones(2), lambda g: g, 10, 1e-6, 20, 3)


@given(st.integers(0, 3), st.integers(0, 99))
def test_selection_agrees_with_trying_every_unit(present, seed):
    rng = np.random.default_rng(seed)
    activations = rng.standard_normal((8, 40))
    hessian = activations @ activations.T
    pull = hessian @ rng.uniform(0.1, 1, 8)

    def gain(units):
        return pull[units] @ np.linalg.solve(hessian[np.ix_(units, units)], pull[units])

    def rises(unit, units):
        return np.linalg.solve(hessian[np.ix_(units, units)], pull[units])[units.index(unit)] > 0

    first, everything = list(range(present)), list(range(8))
    entering = max(
        (j for j in everything[present:] if rises(j, [*first, j])), key=lambda j: gain([*first, j])
    )
    leaving = max(everything, key=lambda j: gain([i for i in everything if i != j]))
    chosen = forward_selection(hessian, pull, np.arange(8) < present, 1, 0)
    assert np.flatnonzero(chosen).tolist() == [*first, entering]
    assert np.flatnonzero(~backward_elimination(hessian, pull, np.ones(8, bool), 7)).tolist() == [leaving]


def test_whitenings_are_the_shrunk_inverse_covariance():
    spectrum = np.array([50, 20, 1, 1, 1, 1.0])
    covariance, vectors = with_spectrum(spectrum)
    expected = np.linalg.inv(covariance + 3 * spectrum.mean() * np.eye(6))
    expected /= np.trace(expected @ covariance) / 6
    for whitening in (
        dense_whitening(np.zeros(6), np.ones(6), covariance, np.float64, 3, 128),
        low_rank_whitening(np.zeros(6), np.ones(6), np.diag(covariance), spectrum[:3], vectors[:3], 3),
    ):
        P = whitening.weights_on_x(np.eye(6)).T
        np.testing.assert_allclose(P @ P.T, expected, atol=1e-12)
        np.testing.assert_allclose(whitening.gradient_on_z(np.eye(6)), P, atol=1e-12)
        np.testing.assert_allclose(whitening.weights_on_z(P.T), np.eye(6), atol=1e-12)


def test_rare_columns_are_not_blown_up_and_pixels_keep_their_sizes():
    assert column_multipliers(np.array([0.04, 1e-4, 0]), np.array([7.0, 1, 0]), 10, 32) == pytest.approx(
        [5, 1000**0.5, 0]
    )
    extent = np.linspace(200, 255, 64)
    assert np.ptp(column_multipliers(np.linspace(1e-4, 0.2, 64), extent, 10, 32) / extent) < 1e-15
