"""Passes over a subset of the rows: the sample that is copied to the driver, and importance samples of hard
rows (focus).
"""

from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from helpers import problem_of, random_network, source_of, two_classes
from sklearn.base import clone

from dpoly import GECOClassifier
from dpoly.blocks.block import Rows
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.local import LocalBackend
from dpoly.engine.sample import Layout, with_sample
from dpoly.geco import plan
from dpoly.geco.kernels.network import total_weight
from dpoly.geco.settings import Settings
from dpoly.geco.steps.descent import descend, pack
from dpoly.geco.steps.focus import focused
from dpoly.jobs import fit as fitting
from dpoly.models.network import Network


@pytest.mark.parametrize("form", ["dense", "far", "sparse", "constant column"])
def test_the_drivers_sample_gives_the_blocks_sums_in_no_round(form):
    rng, (X, y) = np.random.default_rng(0), two_classes(20_000, 30)
    forms = {"far": X + 1e6, "sparse": scipy.sparse.csr_array(X * (X > 1)), "constant column": X * range(30)}
    network = random_network(rng, 1, 30, 3, 1)
    with (
        problem_of(forms.get(form, X), y, rng.integers(0, 3, len(y))) as problem,
        with_sample(problem.engine, 0.2, Layout(problem.summary.mean, problem.summary.unit)) as engine,
    ):
        for rows, rounds in [(Rows(fraction=0.2), 0), (Rows((1, 3), 0.05), 0), (Rows(fraction=0.21), 1)]:
            for direct in (replace(problem, rows=rows), focused(replace(problem, rows=rows), network, rng)):
                expected, before = direct.loss_and_gradient(network), engine.rounds
                loss, gradient = replace(direct, engine=engine).loss_and_gradient(network)
                assert engine.rounds - before == rounds
                np.testing.assert_allclose(
                    [loss, *pack(gradient)], [expected[0], *pack(expected[1])], atol=1e-8
                )


def test_the_drivers_sample_saves_rounds_and_changes_no_model(monkeypatch, client):
    X, y = two_classes(20_000, 30, noise=1)
    monkeypatch.setattr(plan, "ROUND_WORK", 1)
    source, settings = source_of(X, y), Settings(n_neurons=4, curves=False)
    fits = [fitting.fit(backend, source, settings) for backend in (LocalBackend(3), ClusterBackend(client))]
    monkeypatch.setattr(plan, "DRIVER_BYTES", 0)
    without = fitting.fit(LocalBackend(), source, settings)
    assert fits[0].rounds == fits[1].rounds < 0.7 * without.rounds
    for each in fits:
        np.testing.assert_allclose(each.model.decision(X), without.model.decision(X), atol=1e-6)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_small_table_is_fitted_on_the_driver_to_the_same_model(monkeypatch, sparse):
    X, y = two_classes(300)
    noise = scipy.sparse.random_array((300, 3000), density=0.002, rng=np.random.default_rng(0))
    source = source_of(scipy.sparse.hstack([X, noise], format="csr") if sparse else X, y)
    copied = fitting.fit(LocalBackend(), source, Settings(n_neurons=3, alpha=0.05))
    monkeypatch.setattr(plan, "DRIVER_BYTES", 0)
    in_blocks = fitting.fit(LocalBackend(), source, Settings(n_neurons=3, alpha=0.05))
    assert copied.rounds == 2
    assert copied.history[-1].passes == in_blocks.history[-1].passes + 1 > 20
    np.testing.assert_allclose(
        copied.model.decision(source.X.array), in_blocks.model.decision(source.X.array), atol=1e-7
    )


def test_thinned_rows_keep_the_expectation_and_fade_smoothly(monkeypatch):
    X, y = two_classes(40_000, 4)
    with problem_of(X, y) as problem:
        start = random_network(np.random.default_rng(0), 1, 4, 4, 0).balanced()
        network, _ = descend(problem, start, 30, 1e-6)
        exact, visited = problem.loss_and_gradient(network)[0], problem.engine.rows_visited
        thinned = []
        for scale in (3, 3 + 3e-7):
            monkeypatch.setattr(plan, "FOCUS_SCALE", scale)
            thinned.append(focused(problem, network, np.random.default_rng(0)))
        assert problem.engine.reduce(total_weight, rows=thinned[0].rows) == pytest.approx(len(y), rel=0.05)
        assert problem.engine.rows_visited - visited < 0.35 * len(y)
        losses = [each.loss_and_gradient(network)[0] for each in thinned]
    assert losses[0] == pytest.approx(exact, rel=0.05)
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


def test_each_focus_draws_rows_apart_from_earlier_ones_and_from_the_samples():
    """Each importance sample must be drawn independently of earlier samples.

    Rows that were already trained on have too low a loss, so reusing them would bias the estimate for the
    other rows.
    """
    rng = np.random.default_rng(0)
    X = rng.choice([-1.0, 1.0], (40_000, 1))
    with problem_of(X, X[:, 0] > 0) as problem:
        network = problem.to_z(Network(np.zeros(1), np.full((1, 1), 99.0), np.zeros((0, 1)), 0))
        # This network classifies every row with certainty, so every row has the minimum probability of being
        # drawn.
        draws = [focused(problem, network, rng).rows for _ in range(2)]
        first, second = (set(problem.engine.reduce(lambda b: list(b.key), rows=rows)) for rows in draws)
    assert len(first) == pytest.approx(40_000 * 1.1 / plan.FOCUS_SCALE**2, rel=0.1)
    assert len(first & second) < 0.1 * len(first)
    assert np.mean(list(first)) == pytest.approx(0.5, abs=0.03)


def test_focused_steps_end_at_the_same_optimum(monkeypatch, client):
    X, y = two_classes(30_000, 8)
    model = GECOClassifier(alpha=0.003, tol=1e-10)
    expected = clone(model).fit(X, y).decision_function(X)
    monkeypatch.setattr(plan, "ROUND_WORK", 1)
    np.testing.assert_allclose(
        clone(model).fit(da.from_array(X), y).decision_function(X), expected, atol=2e-3
    )
