"""Stochastic descent on large data, in which the rows are split into shares that take their steps in parallel.

The planner's thresholds are lowered, so that 30,000 rows count as large.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import loaded, plain_store, source_of

from dpoly import DpolyError, GECOClassifier, GECORegressor
from dpoly.blocks.block import Block, Rows
from dpoly.blocks.compact import FeatureWeights
from dpoly.blocks.copies import Layout
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.local import LocalBackend
from dpoly.engine.memory import BASELINE, HEAP_OVERHEAD, KEEP_BELOW
from dpoly.engine.protocol import Loader
from dpoly.geco.kernels import counts
from dpoly.geco.settings import Settings
from dpoly.geco.steps import count_sweep
from dpoly.geco.steps.descent import objective
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit
from dpoly.layers.work import Work
from dpoly.losses import make_loss
from dpoly.store.opening import open_store

ROWS = 30_000


@pytest.fixture(autouse=True)
def many_rows(monkeypatch):
    """Lowers the planner's thresholds, so that this module's small data is trained as large data is."""
    lowered = {
        "ROUND_WORK": 1e6,
        "SAMPLE_ROWS": 6000,
        "STEP_WORK": 1e5,
        "SWEEP_FACTOR": 170,
        "MATRIX_WORK": 1e5,
    }
    for name, value in (lowered | {"COUNT_CELLS": 1e4, "COUNT_BATCH": 256, "DRIVER_BYTES": 6e5}).items():
        monkeypatch.setattr(f"dpoly.geco.plan.{name}", value)
    monkeypatch.setattr("dpoly.jobs.load.FREQUENT_FEATURES", 300)
    monkeypatch.setattr("dpoly.layers.plan.MANY_ROWS", 20_000)
    monkeypatch.setattr("dpoly.layers.plan.ROWS_FACTOR", 1000)
    monkeypatch.setattr("dpoly.layers.plan.MOST_STRETCH", 2)


def table(rows, seed=0, noise=0.3, triple=True):
    """Returns five features, and a target with a sine wave, a product of two features and, with `triple`, one
    of three.
    """
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (rows, 5))
    y = np.sin(3 * X[:, 0]) + 2 * X[:, 1] * X[:, 2] + 3 * triple * X[:, :3].prod(axis=1)
    return X, y + noise * rng.standard_normal(rows)


X, Y = table(ROWS)
NEW, TRUTH = table(2000, seed=1, noise=0)
STACKED = Settings(n_neurons=4, curves=True, layers=2)


def error(model):
    """The model's root mean squared error on noise-free test rows."""
    return np.sqrt(np.mean((model.predict(NEW) - TRUTH) ** 2))


def numbered_blocks(reads):
    """A loader of six blocks of 2,000 rows, whose only feature and target are the row's number.

    Many rows have the same sampling key. The number of each block that is read is appended to `reads`.
    """

    def load(number, earlier):
        reads.append(number)
        rows = 2000 * number + np.arange(2000.0)
        key = np.random.default_rng(number).integers(4096, size=2000).astype("f4") / 4096
        return Block(
            rows[:, None],
            rows[None],
            np.ones(2000),
            key,
            (rows % 5).astype("i1"),
            rows[:1],
            rows[-1:],
            7919 * number,
        )

    return Loader(load, range(6), nbytes=60_000, cache=0)


def numbers_of(block, share):
    return block.all_features()[:, 0], block.y[0], block.key


def test_each_row_goes_to_one_share_in_an_order_that_no_backend_changes(client):
    rows, layout, results = Rows((0, 1, 2)).window(0.25, 0.5), Layout(np.zeros(1), np.ones(1)), []
    for backend in LocalBackend(1), LocalBackend(4), ClusterBackend(client):
        with backend.hold([numbered_blocks([])]) as engine:
            results.append(engine.deal(numbers_of, rows=rows, shares=9, layout=layout))
            whole = engine.fetch(rows, layout)
    assert whole.key.min() >= 0.25 and whole.key.max() < 0.75 and set(whole.fold) == {0, 1, 2}
    for shares in results:
        features, y, keys = map(np.concatenate, zip(*shares, strict=True))
        np.testing.assert_array_equal([features, y], [whole.y[0]] * 2)
        assert (np.diff(keys) >= 0).all()
        assert all(set(own // 2000) == set(range(6)) for own, *_ in shares)


def test_a_worker_that_streams_reads_its_blocks_once_for_several_windows():
    loader, layout = numbered_blocks(reads := []), Layout(np.zeros(1), np.ones(1))
    memory = int((BASELINE + loader.nbytes + HEAP_OVERHEAD * 0.26 * 6 * loader.nbytes) / KEEP_BELOW)
    with LocalBackend(1, memory).hold([loader]) as engine:
        parts = [engine.fetch(Rows().window(turn / 20, 1 / 20), layout).y[0] for turn in range(20)]
    np.testing.assert_array_equal(np.sort(np.concatenate(parts)), np.arange(12_000))
    assert 6 < len(reads) <= 5 * 6


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({"curves": True}, lambda y: y),
        ({"curves": False, "depth": 3}, lambda y: y),
        ({"curves": False, "dtype": "int8", "shares": 5}, lambda y: y),
        ({"curves": True, "loss": "poisson"}, lambda y: np.random.default_rng(0).poisson(np.exp(y / 3))),
        ({"curves": True, "task": "classify"}, lambda y: np.digitize(y, [-0.5, 0.5])),
    ],
)
def test_one_pass_of_small_steps_predicts_nearly_as_well_as_exact_passes(monkeypatch, options, target):
    monkeypatch.setattr("dpoly.geco.plan.STEP_WORK", 3e4)
    X, y = table(2 * ROWS, triple=options.get("depth") == 3)
    X, y, settings = (
        X.round(1),
        target(y),
        Settings(**{"task": "regress", "n_neurons": 6, "alpha": 0.002} | options),
    )
    swept, exact = (
        fit(LocalBackend(), source_of(X[:ROWS], y[:ROWS]), replace(settings, tol=tol))
        for tol in ("auto", 1e-4)
    )
    assert swept.model.result["shares"] == options.get("shares", 2)
    assert swept.rounds < exact.rounds and swept.model.result["stop_reason"] in ("converged", "max_neurons")
    loss, X, y = make_loss(settings.task, swept.model.loss, settings.parameters()), X[ROWS:], y[ROWS:]
    coded = np.where(np.arange(3)[:, None] == y, 1.0, -1.0) if settings.task == "classify" else y[None] * 1.0
    raws = (each.model.function.raw(each.model.encoding(X)).T for each in (swept, exact))
    ours, best = (loss.evaluate(raw, coded)[0].mean() for raw in raws)
    assert ours < (1.25 if settings.degree == 3 else 1.06) * best
    assert swept.model.result["objective"] == pytest.approx(exact.model.result["objective"], rel=0.25)


def clicks(rows, seed):
    """Returns a frame of four Zipf-distributed categorical columns and one number, and noisy logits.

    The logits come from a factorisation machine on the categories, plus a sine wave in the number.
    """
    model, rng = np.random.default_rng(9), np.random.default_rng(seed)
    values = (np.array([30, 100, 400, 3000]) ** rng.random((rows, 4))).astype(int)
    factors = model.normal(0, 0.6, (4, 3000, 2))[np.arange(4), values]
    raw = (factors.sum(axis=1) ** 2 - (factors**2).sum(axis=1)).sum(axis=1) / 2
    frame = pd.DataFrame(np.char.add("v", values.astype(str)), columns=list("abcd")).assign(
        size=rng.uniform(10, 12, rows)
    )
    return frame, raw + np.sin(3 * frame["size"].to_numpy()) + rng.logistic(size=rows)


@pytest.mark.filterwarnings("ignore:Values that training never saw")
@pytest.mark.parametrize(("columns", "edges"), [(4, [0]), (5, [0]), (4, [-1, 1])])
def test_steps_on_counts_predict_as_well_as_exact_passes(monkeypatch, columns, edges):
    (X, y), (new, truth) = (
        (frame.iloc[:, :columns], np.digitize(raw, edges)) for frame, raw in map(clicks, (ROWS, 8000), (0, 1))
    )
    swept = GECOClassifier(6, layers=0).fit(X, y)
    monkeypatch.setattr("dpoly.geco.plan.COUNT_CELLS", 1e9)
    exact = GECOClassifier(6, layers=0).fit(X, y)
    assert (swept.shares_, exact.shares_) == (2, None)
    ours, best = (
        -np.log(each.predict_proba(new)[np.arange(len(truth)), truth]).mean() for each in (swept, exact)
    )
    constant = -np.log(np.bincount(truth) / len(truth))[truth].mean()
    assert ours < best + 0.25 * (constant - best)


def test_a_small_step_on_counts_follows_the_gradient_and_touches_only_the_features_in_use():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((500, 3000), density=0.002, rng=0, format="csr").astype(bool).astype("f4")
    with loaded(X, rng.random(500) < 0.5, task="classify", dtype="float32") as data:
        problem, block = data.problem, data.problem.engine.fetch(Rows(), Layout())
        weights, outputs = rng.normal(0, 0.3, (3, 3000)).astype("f4"), np.array([[1.0], [-1.0]])
        network = problem.whitening.weights_on_z(weights)
        network = count_sweep.Network(np.zeros(1), network, outputs, 2)
        gradient = objective(problem, network)[1][1:-2].reshape(3, -1)
    figures = np.zeros((3000, 6), "f4")
    figures[:, [counts.LINEAR_RATE, counts.SQUARE_RATE]], figures[:, counts.SELF_SLOPE] = (
        1,
        problem.self_terms.slopes,
    )
    table, head = (
        FeatureWeights.of(weights, problem.summary.mean),
        count_sweep.Head(np.zeros(1), outputs, np.ones(2)),
    )
    arguments = table, FeatureWeights(figures, np.zeros(6)), head, problem.loss, np.array([1e-3])
    _, columns, change = count_sweep.take_steps(block, 0, *arguments)
    np.testing.assert_array_equal(columns, np.unique(X.indices))
    expected = -1e-3 * 500 * gradient[:, columns] / problem.whitening.multipliers[columns]
    np.testing.assert_allclose(change.T, expected, atol=0.01 * np.abs(expected).max())


def test_a_sorted_store_gives_as_good_a_model_and_the_same_one_streamed_or_on_a_failing_cluster(
    processes, tmp_path, monkeypatch
):
    shuffled = fit(LocalBackend(), source_of(X, Y), STACKED).model
    order = np.argsort(Y)
    source = open_store(plain_store(tmp_path / "sorted", X[order], Y[order], (2000, 5))).source()
    here = fit(LocalBackend(), source, STACKED).model
    assert error(here) < 1.3 * error(shuffled) < 0.2
    assert (here.result["shares"], here.result["layers"]) == (2, 2)

    processes.scheduler()
    workers, phases = [processes.worker() for _ in range(2)], []

    def kill_one(record):
        phases.append(record.phase)
        if phases.count("layers") == 3:
            workers[0].kill()

    there = fit(ClusterBackend(processes.client(2)), source, STACKED, observers=[kill_one]).model
    assert workers[0].poll() is not None
    monkeypatch.setattr("dpoly.engine.memory.KEEP_BELOW", 0)
    for model in there, fit(LocalBackend(3), source, STACKED).model:
        np.testing.assert_allclose(model.predict(NEW), here.predict(NEW), atol=1e-5)


def test_a_fit_that_is_cut_off_resumes_with_its_shares_to_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr("dpoly.geco.plan.SHARE_ROWS", 1000)
    source = source_of(X, Y)
    whole = fit(LocalBackend(3), source, STACKED)
    steps = [record.step for record in whole.history if record.phase == "layers"]
    for threads, step in (3, steps[0] - 1), (1, steps[3]), (5, steps[-1]):

        def cut_off(record, step=step):
            if record.step == step:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            checkpoints = Checkpoints(tmp_path, STACKED)
            fit(LocalBackend(threads), source, STACKED, observers=[cut_off], checkpoints=checkpoints)
    resumed = fit(LocalBackend(2), source, STACKED, checkpoints=Checkpoints(tmp_path, STACKED)).model
    assert resumed.result["shares"] == 3
    np.testing.assert_allclose(resumed.predict(NEW), whole.model.predict(NEW), atol=1e-6)


def set_clock(monkeypatch, now):
    """Makes every module that watches the time limit read the time from `now[0]`."""
    for module in (
        "jobs.fit",
        "jobs.load",
        "jobs.layers",
        "geco.problem",
        "geco.steps.sweep",
        "layers.loop",
        "layers.anneal",
    ):
        monkeypatch.setattr(f"dpoly.{module}.monotonic", lambda: now[0])


def test_a_stack_takes_the_steps_that_max_seconds_allows_and_goes_on_from_a_checkpoint(tmp_path, monkeypatch):
    """The clock is simulated: each training step of the product layers takes a second, and nothing else takes
    any time.
    """
    now, advance = [0], Work.advance

    def counting(self, member, start, rows, leg):
        now[0] += leg.steps
        return advance(self, member, start, rows, leg)

    monkeypatch.setattr(Work, "advance", counting)
    monkeypatch.setattr("dpoly.layers.plan.WIDENING_BATCHES", ())
    set_clock(monkeypatch, now)
    models = []
    for seconds in 60, 150:
        start, settings = now[0], replace(STACKED, max_seconds=seconds)
        models.append(
            fit(LocalBackend(), source_of(X, Y), settings, checkpoints=Checkpoints(tmp_path, settings)).model
        )
        assert 0.85 * seconds < now[0] - start <= seconds
        assert (models[-1].result["stop_reason"], models[-1].result["layers"]) == ("max_seconds", 2)
    assert error(models[1]) < 0.8 * error(models[0])


def test_a_validation_set_scores_the_saved_stack(automatic_layers):
    model = GECORegressor().fit(X, Y, X_val=NEW, y_val=TRUTH)
    assert model.layers_ == 4
    assert model.validation_["r2"] == pytest.approx(model.score(NEW, TRUTH), abs=1e-4)


def test_a_round_that_overruns_the_limit_loses_no_steps(monkeypatch):
    now, advance = [0], Work.advance

    def stalling(self, member, start, rows, leg):
        now[0] += leg.steps + 1000 * (start.steps > 30)
        return advance(self, member, start, rows, leg)

    monkeypatch.setattr(Work, "advance", stalling)
    set_clock(monkeypatch, now)
    assert error(fit(LocalBackend(), source_of(X, Y), replace(STACKED, max_seconds=70)).model) < 0.2


def test_a_stack_covers_the_range_of_groups_that_it_was_not_validated_on():
    groups = np.arange(ROWS) % 5
    wide = np.abs(X) * (1 + groups[:, None]) / 2
    model = GECORegressor(0, curves=True, layers=2).fit(wide, y := wide[:, :3].prod(axis=1), groups=groups)
    assert model.predict(wide).max() > 0.8 * y.max()


def test_a_sweep_on_counts_fits_the_curves_beside_them():
    frame = clicks(ROWS, 0)[0]
    y = 3 * np.sin(3 * frame["size"]) + (frame["a"] == "v1")
    model = GECORegressor(2, layers=0).fit(frame, y)
    assert model.shares_ == 2
    assert model.score(frame, y) > 0.999


def test_uneven_weights_keep_exact_passes_and_shares_that_cannot_apply_are_refused():
    weight = np.where(np.arange(ROWS) % 200, 1, 1e4)
    assert GECORegressor(2, alpha=0.01).fit(X, Y, weight).shares_ is None
    with pytest.raises(DpolyError, match="this fit has none"):
        GECORegressor(2, solver="greedy", shares=4).fit(X, Y)
