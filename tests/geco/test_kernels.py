"""The solver's passes over the rows, checked against dense algebra and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from helpers import problem_of, random_network, two_classes, whitened
from hypothesis import given
from hypothesis import strategies as st

from dpoly.blocks.block import Rows
from dpoly.geco.problem import Slopes
from dpoly.geco.state import Penalty
from dpoly.geco.steps import tensor
from dpoly.geco.steps.candidates import eigenvectors
from dpoly.geco.steps.descent import diagonalized, objective, pack, unpack
from dpoly.geco.steps.preconditioner import curvature_moments
from dpoly.models.network import Network


def dense_raw(network, Z):
    """The network's raw predictions (rows, outputs) on whitened rows Z, computed directly as a reference."""
    linear, squares, cubes = network.split(network.layer)
    units = np.hstack([(Z @ squares.T) ** 2, (Z @ cubes[0].T) * (Z @ cubes[1].T) * (Z @ cubes[2].T)])
    return network.intercept + Z @ linear.T + units @ network.outputs


@given(
    st.integers(2, 4),
    st.integers(0, 3),
    st.integers(0, 2),
    st.booleans(),
    st.sampled_from([0, 1e6]),
    st.integers(0, 99),
)
def test_objective_and_gradient(classes, squares, cubes, sparse, offset, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((60, 5)) * [1, 10, 0.1, 1, 1] * (rng.random((60, 5)) < 0.6) + (
        0 if sparse else offset
    )
    y, weight = np.arange(60) % classes, rng.random(60) + 0.1
    outputs = 1 if classes == 2 else classes
    network = random_network(rng, outputs, 5, squares, cubes).balanced()
    with problem_of(scipy.sparse.csr_array(X) if sparse else X, y, weight) as problem:
        problem = replace(problem, penalty=Penalty(linear=0.2, squares=0.3, cubes=0.5))
        value, gradient = objective(problem, network)
        direction = 1e-5 * rng.standard_normal(len(gradient))
        above, below = (
            objective(problem, unpack(pack(network) + s * direction, network))[0] for s in (1, -1)
        )
    logits = dense_raw(network, whitened(problem, X))
    logits = np.hstack([0 * logits, logits]) if outputs == 1 else logits
    loss = np.average(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(60), y], weights=weight)
    assert value == pytest.approx(
        loss
        + np.repeat([0.3, 0.5], [squares, cubes]) @ network.strengths()
        + 0.1 * np.sum(network.layer[:outputs] ** 2)
    )
    assert (above - below) / 2 == pytest.approx(gradient @ direction, rel=1e-4, abs=1e-11)


@pytest.mark.parametrize(
    ("method", "count", "tolerance", "rounds"),
    [("auto", 4, 1e-9, [1]), ("krylov", 10, 1e-6, [3]), ("power", 1, 2e-3, range(5, 50))],
)
def test_eigenvectors_match_a_dense_solver(method, count, tolerance, rounds):
    X, y = two_classes(9000, 30)
    X[y == 1, 0] *= 2
    with problem_of(X, y) as problem:
        start, before = np.random.default_rng(0).standard_normal((count, 30)), problem.engine.rounds
        found = eigenvectors(Slopes(problem, Network.zero(1, 30)), start, method)
        assert problem.engine.rounds - before in rounds
    Z = whitened(problem, X)
    values, vectors = np.linalg.eigh((Z.T * (0.5 - y)) @ Z / len(Z))
    expected = vectors.T[np.argsort(-np.abs(values))[:count]]
    np.testing.assert_allclose(np.abs(np.sum(found * expected, axis=1)), 1, atol=tolerance)


def test_contraction_matches_the_dense_tensor():
    X, y = two_classes(200, 4)
    factors = np.random.default_rng(0).standard_normal((2, 3, 4))
    with problem_of(X, y) as problem:
        found = Slopes(problem, Network.zero(1, 4)).contract(factors, np.ones((3, 1)))
    Z = whitened(problem, X)
    dense = np.einsum("n,ni,nj,nk->ijk", 0.5 - y, Z, Z, Z) / len(Z)
    np.testing.assert_allclose(found, np.einsum("ijk,mi,mj->mk", dense, *factors), atol=1e-12)


@pytest.mark.parametrize("width", [3, 12, 40])
@pytest.mark.parametrize("seed", range(4))
def test_tensor_steps_where_the_maximum_is_known(width, seed):
    """For orthonormal xᵢ and unit vectors w, u and v, the maximum of Σ gᵢ (w·xᵢ)(u·xᵢ)(v·xᵢ) is max |gᵢ|,
    which is 3 here.

    The default search must find that maximum. The paper's algorithm (its Figure 1) must reach the bound of
    its Lemma 3.
    """
    rng = np.random.default_rng(seed)
    X, g = (
        np.linalg.qr(rng.standard_normal((width, width)))[0],
        np.append(3 * (-1) ** seed, rng.uniform(-1, 1, width - 1)),
    )
    with problem_of(X, -g * width, task="regress", whiten=False) as problem:
        slopes, before = Slopes(problem, Network.zero(1, width)), problem.engine.rounds
        paper, _ = tensor.figure_1(
            slopes.contract, lambda m: (rng.standard_normal((m, width)), np.ones((m, 1))), width, 0.1, 0.05, 1
        )
        assert problem.engine.rounds - before <= 16
        default, _ = tensor.alternating(
            slopes.contract, lambda f: np.ones((16, 1)), rng.standard_normal((3, 16, width)), 5
        )

    def best(factors):
        np.testing.assert_allclose(np.linalg.norm(factors, axis=2), 1)
        return np.abs(np.prod(factors @ X.T, axis=0) @ g).max()

    assert 0.9 / np.sqrt(2 * width) * 3 <= best(paper) <= 3 + 1e-9
    assert best(default) == pytest.approx(3)


@given(st.integers(0, 7), st.integers(0, 2), st.integers(0, 99))
def test_rewriting_a_network_keeps_its_function(squares, cubes, seed):
    rng = np.random.default_rng(seed)
    network, other, Z = (
        random_network(rng, 1, 4, squares, cubes),
        random_network(rng, 1, 4, 2, 1),
        rng.standard_normal((9, 4)),
    )
    for same in (network.balanced(), network.normalized(), diagonalized(network)):
        np.testing.assert_allclose(dense_raw(same, Z), dense_raw(network, Z), atol=1e-10)
    np.testing.assert_allclose(
        dense_raw(network + other, Z), dense_raw(network, Z) + dense_raw(other, Z), atol=1e-10
    )
    assert diagonalized(network).strengths().sum() <= network.strengths().sum() + 1e-10


@given(st.integers(1, 3), st.integers(0, 4), st.integers(0, 99))
def test_a_shifted_network_is_the_network_at_shifted_rows(outputs, squares, seed):
    rng = np.random.default_rng(seed)
    network, shift, Z = (
        random_network(rng, outputs, 4, squares, 0),
        rng.standard_normal(4),
        rng.standard_normal((9, 4)),
    )
    np.testing.assert_allclose(
        dense_raw(network.shifted(shift), Z), dense_raw(network, Z + shift), atol=1e-10
    )


def _rows_of(block):
    """A kernel that lists a block's targets. The tests put row or group numbers there, to see which rows a
    pass visits.
    """
    return (block.y[0].round().astype(int).tolist(),)


@pytest.mark.parametrize("groups", [7, 1500])
@pytest.mark.parametrize("text", [False, True])
def test_no_group_is_on_both_sides_of_a_split(groups, text):
    group = np.arange(9000) % groups
    X = np.random.default_rng(0).standard_normal((9000, 40))
    with problem_of(
        X, group, group=group.astype(str) if text else group, task="regress", whiten=False
    ) as problem:
        folds = [set(problem.engine.reduce(_rows_of, rows=Rows((fold,)))[0]) for fold in range(5)]
    assert all(folds)
    assert sum(map(len, folds)) == len(set().union(*folds)) == groups


def test_samples_are_nested_and_come_from_all_over_a_sorted_file():
    X = np.random.default_rng(0).standard_normal((20000, 20))
    with problem_of(X, np.arange(20000), task="regress", whiten=False) as problem:
        small, large = (problem.engine.reduce(_rows_of, rows=Rows(fraction=f))[0] for f in (0.05, 0.2))
    assert set(small) < set(large)
    np.testing.assert_allclose(np.histogram(small, 5, (0, 20000))[0], 200, rtol=0.25)


def test_the_curvature_couples_the_rows_of_the_layer_as_dense_algebra_does():
    rng = np.random.default_rng(0)
    X, network = rng.standard_normal((60, 5)), random_network(rng, 3, 5, 2, 0)
    with problem_of(X, np.arange(60) % 3) as problem:
        gram, Z = curvature_moments(problem, network)[1], whitened(problem, X)
        targets = np.where(np.arange(3)[:, None] == np.arange(60) % 3, 1.0, -1.0)
        h = problem.loss.curvature(dense_raw(network, Z).T, targets)
    # `slopes` holds the derivative of each output with respect to each projection, with the shape (rows,
    # projections, outputs).
    slopes = np.hstack(
        [np.tile(np.eye(3), (60, 1, 1)), 2 * (Z @ network.layer[3:].T)[..., None] * network.outputs]
    )
    np.testing.assert_allclose(gram, np.einsum("nik,njk,kn->ij", slopes, slopes, h) / 60, atol=1e-10)
