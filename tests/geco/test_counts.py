"""The solver on wide sparse data such as one-hot counts, checked against dense algebra, and the data sent to
workers.
"""

from contextlib import contextmanager
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from helpers import loaded, random_network, source_of
from sklearn.linear_model import RidgeCV

from dpoly import GECOClassifier, GECORegressor
from dpoly.engine import cluster
from dpoly.engine.local import LocalBackend
from dpoly.engine.parcel import Parcel, features_of
from dpoly.engine.protocol import add
from dpoly.engine.share import Round
from dpoly.geco.kernels.network import loss_and_gradient
from dpoly.geco.problem import Slopes
from dpoly.geco.settings import Settings
from dpoly.geco.state import Penalty
from dpoly.geco.steps.descent import objective, pack, unpack
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit


def planted(rows, sizes=(60, 50, 3000), seed=0):
    """Returns sparse one-hot features of categorical fields with `sizes` values each, and a target.

    The target is a rank-2 factorisation machine on the first two fields, plus noise.
    """
    rng, truth = np.random.default_rng(seed), np.random.default_rng(99).standard_normal((sum(sizes), 3))
    codes = (rng.integers(0, sizes, (rows, len(sizes))) + np.cumsum([0, *sizes[:-1]])).astype("i4")
    starts = np.arange(0, codes.size + 1, len(sizes), dtype="i4")
    X = scipy.sparse.csr_array((np.ones(codes.size), codes.ravel(), starts), (rows, sum(sizes)))
    first, second = truth[codes[:, 0]], truth[codes[:, 1]]
    return X, first[:, 0] + np.sum(first[:, 1:] * second[:, 1:], axis=1) + 0.3 * rng.standard_normal(rows)


@contextmanager
def problem_on(X, y, **options):
    with loaded(X, y, **options) as data:
        yield data.problem


@pytest.mark.parametrize(("outputs", "cubes"), [(1, 0), (2, 1)])
def test_the_gradient_matches_finite_differences(outputs, cubes):
    """The last two columns are dense: a timestamp, which must be centred, and one that is correlated with it."""
    rng, (X, y) = np.random.default_rng(0), planted(500)
    X.data *= rng.integers(1, 4, X.nnz)
    times = rng.random((500, 1))
    X = scipy.sparse.hstack([X, 1.7e9 + 1e5 * times, times + rng.random((500, 1))], "csr")
    with problem_on(X, np.c_[y, y**2][:, :outputs]) as problem:
        problem, _ = replace(problem, penalty=Penalty(0.1, 0.02, 0.03, frequency_power=0.5)).rescaled()
        network = random_network(rng, outputs, X.shape[1], 2, cubes).balanced()
        x, gradient = pack(network), objective(problem, network)[1]
        for direction in rng.standard_normal((3, len(x))):
            up, down = (objective(problem, unpack(x + h * direction, network))[0] for h in (1e-6, -1e-6))
            assert (up - down) / 2e-6 == pytest.approx(gradient @ direction, rel=1e-4)
        on_x = problem.to_x(network)
        projections = on_x.layer @ (X.toarray() - problem.whitening.mean).T
        raw = on_x.raw_prediction(projections, on_x.activations(projections)).T
        targets = np.c_[y, y**2][:, :outputs]
        squares = np.sum((raw - (targets - targets.mean(axis=0)) / targets.std(axis=0)) ** 2, axis=1)
        assert problem.loss_and_gradient(network)[0] == pytest.approx(squares.mean() / 2, rel=1e-6)


def test_a_square_is_a_factorization_machine_and_the_greedy_step_knows_it():
    rng, (X, y) = np.random.default_rng(0), planted(400)
    with problem_on(X, y) as problem:
        unit = random_network(rng, 1, X.shape[1], 1, 0).without_affine().normalized()
        unit, on_x = (
            replace(unit, outputs=np.ones((1, 1))),
            problem.to_x(replace(unit, outputs=np.ones((1, 1)))),
        )
        centred, v = X.toarray() - problem.whitening.mean, on_x.layer[1]
        pairs = (centred @ v) ** 2 - centred**2 @ v**2
        values = (centred @ v) ** 2 + centred @ on_x.layer[0]
        np.testing.assert_allclose(values - values.mean(), pairs - pairs.mean(), atol=1e-12)
        slopes, expected = Slopes(problem, unit.affine()), np.mean(-(y - y.mean()) / y.std() * pairs)
        assert slopes.score(unit)[0].item() == pytest.approx(expected)
        assert (slopes.times(unit.layer[1:]) @ unit.layer[1]).item() == pytest.approx(expected)
        np.testing.assert_allclose(problem.to_x(problem.to_z(on_x)).layer, on_x.layer, atol=1e-12)


def test_the_defaults_find_a_planted_machine_in_single_precision():
    (X, y), (X_test, y_test) = planted(8000), planted(2000, seed=1)
    model = GECORegressor().fit(X, y)
    assert RidgeCV(cv=3).fit(X, y).score(X_test, y_test) < 0.5 < 0.93 < model.score(X_test, y_test)
    assert model.history_[-1]["rounds"] < 10
    chosen = {name: getattr(model, f"{name}_") for name in ("alpha", "linear_alpha", "frequency_power")}
    assert GECORegressor(**chosen).fit(X, y).objective_ == pytest.approx(model.objective_, rel=0.05)
    assert model.set_params(warm_start=True).fit(X, y).objective_ <= model.objective_
    with problem_on(X, y) as problem:
        network = problem.to_z(model.model_.function.network).balanced()
        assert network.layer.dtype == objective(problem, network)[1].dtype == np.float32


@pytest.mark.parametrize(
    "options",
    [{"depth": 3}, {"solver": "greedy", "alpha": 0.01}, {"solver": "corrective", "alpha": 0.01}, {}],
)
def test_other_solvers_depths_and_outputs_take_counts(options):
    (X, y), (X_test, y_test) = planted(7000, (12, 10, 2100)), planted(1000, (12, 10, 2100), seed=1)
    edges = [0] if options else [-0.7, 0.7]
    model = GECOClassifier(8, max_iter=20, **options).fit(X, np.digitize(y, edges))
    assert model.score(X_test, np.digitize(y_test, edges)) > 0.75


def test_workers_that_get_only_their_features_give_the_same_model(no_driver_copy, monkeypatch, client):
    """Each worker's rows use under half of the features, so each is sent only the weights of those features."""
    X, y = planted(3000, (20, 20, 9000))
    monkeypatch.setattr("dpoly.sources.source.Source.block_rows", lambda self, features=None: 500)
    monkeypatch.setattr(cluster, "INLINE_BYTES", 0)
    model = GECORegressor(2, alpha=0.01, max_iter=4)
    expected = model.fit(X, y).predict(X)
    np.testing.assert_allclose(model.fit(da.from_array(X, (700, -1)), y).predict(X), expected, atol=1e-8)


def test_a_round_sends_and_returns_only_the_features_of_a_workers_rows(no_driver_copy, monkeypatch):
    X, y = planted(3000, (20, 20, 30_000))
    monkeypatch.setattr("dpoly.sources.source.Source.block_rows", lambda self, features=None: 500)
    with problem_on(X, y) as problem:
        blocks = problem.engine.reduce(lambda block: [block])[:2]
        point = problem.point(random_network(np.random.default_rng(0), 1, X.shape[1], 4, 0))
        whole = Parcel.of(Round(loss_and_gradient, (point,), problem.rows, add))
    cut = whole.cut_to(features_of(blocks))
    assert cut.__sizeof__() < whole.__sizeof__() / 20
    sums, expected = (parcel.opened().run(blocks)[0][3] for parcel in (cut, whole))
    assert sums.values.shape == (len(np.union1d(blocks[0].columns, blocks[1].columns)), 5)
    np.testing.assert_array_equal(sums.values, expected.values)


def test_a_fit_resumes_from_a_checkpoint_in_its_search(tmp_path):
    source, settings = source_of(*planted(5000, (20, 20, 2100))), Settings(4)

    def interrupt(record):
        if record.neurons:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(
            LocalBackend(),
            source,
            settings,
            checkpoints=Checkpoints(tmp_path, settings),
            observers=[interrupt],
        )
    resumed = fit(LocalBackend(), source, settings, checkpoints=Checkpoints(tmp_path, settings))
    X, expected = source.X.array, fit(LocalBackend(), source, settings).model
    assert resumed.resumed_at_step
    np.testing.assert_allclose(resumed.model.decision(X), expected.decision(X), atol=1e-6)
