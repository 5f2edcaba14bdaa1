"""Workers that pause, freeze, fail dpoly's checks or have not started yet. dpoly must never wait for them for ever."""

import asyncio
import os
import signal
import time
from contextlib import contextmanager

import dask.array as da
import dask.config
import joblib
import numpy as np
import psutil
import pytest
from distributed import Client
from helpers import blocks_held, plain_store, source_of, two_classes, until
from processes import forked_cluster
from sklearn.model_selection import GridSearchCV

from dpoly import GECOClassifier
from dpoly.engine import tasks
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Loader
from dpoly.errors import ClusterError
from dpoly.geco.settings import Settings
from dpoly.jobs.apply import apply, evaluate
from dpoly.jobs.fit import fit
from dpoly.jobs.prepare import prepare
from dpoly.models.novelty import Novelty
from dpoly.store.opening import open_store

SETTINGS = Settings(n_neurons=6, alpha=0.01, block_size=1, tol=1e-3)
X, Y = two_classes(16_000, 24, noise=1)
pytestmark = pytest.mark.usefixtures("no_driver_copy")


@pytest.fixture(scope="module")
def model():
    return fit(LocalBackend(), source_of(X, Y), SETTINGS).model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return open_store(plain_store(tmp_path_factory.mktemp("waiting") / "s", X, Y, (1000, 24))).source()


def fit_with(backend, source, actions):
    """Fits `source`, calling `actions[step]` after each listed step, and returns the decision values on X."""
    result = fit(backend, source, SETTINGS, observers=[lambda r: actions.pop(r.step, lambda: None)()])
    assert not actions
    return result.model.decision(X)


@contextmanager
def frozen(pid):
    """Suspends the process `pid` for the length of the block."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_paused_worker_is_left_out_and_taken_back(source, model):
    def fill(dask_worker):
        spare = 0.87 * dask_worker.memory_manager.memory_limit - psutil.Process().memory_info().rss
        dask_worker.ballast = np.ones(int(spare), np.uint8)

    def status():
        return client.run(lambda dask_worker: dask_worker.status.name, workers=[first])[first]

    def pause():
        client.run(fill, workers=[first])
        until(lambda: status() == "paused")

    def resume():
        assert blocks_held(client)[second] == 8
        client.run(lambda dask_worker: delattr(dask_worker, "ballast"), workers=[first])
        until(lambda: status() == "running" and backend.workers(fresh=True).get(first))

    def works_again():
        assert blocks_held(client) == {first: 4, second: 4}

    with forked_cluster(2, "700MB") as (backend, client, news):
        first, second = backend.workers()
        found = fit_with(backend, source, {2: pause, 3: resume, 5: works_again})
    np.testing.assert_allclose(found, model.decision(X), atol=1e-9)
    assert f"Worker {first} is paused, because its memory is nearly full. It is left out." in news
    assert f"Worker {first} has recovered, and is taken back." in news


def test_the_only_worker_gives_up_its_blocks_when_they_make_it_pause(source, model):
    def fill(dask_worker):
        spare = 0.87 * dask_worker.memory_manager.memory_limit - psutil.Process().memory_info().rss
        ((_, shelf),) = tasks._shelves.values()
        shelf.blocks()[0].ballast = np.ones(int(spare), np.uint8)

    def pause():
        client.run(fill)
        until(lambda: set(client.run(lambda dask_worker: dask_worker.status.name).values()) == {"paused"})

    with forked_cluster(1, "700MB") as (backend, client, news):
        (address,) = backend.workers()
        found = fit_with(backend, source, {2: pause})
    np.testing.assert_allclose(found, model.decision(X), atol=1e-9)
    assert f"Worker {address} has recovered, and is taken back." in news


@pytest.mark.parametrize("job", ["predict", "evaluate"])
def test_a_map_outlives_a_frozen_worker(source, model, job):
    with forked_cluster(2) as (backend, client, news):
        address, pid = min(client.run(os.getpid).items())
        if job == "predict":
            pieces = apply(backend, model, source, "decision", Novelty())
            with frozen(pid):
                found = np.concatenate(list(pieces))
            np.testing.assert_array_equal(found, model.decision(X))
        else:
            backend.workers()
            with frozen(pid):
                scores = evaluate(backend, model, source).summary()
            assert scores == evaluate(LocalBackend(), model, source).summary()
    assert f"Worker {address} has fallen silent. It is left out." in news


def test_a_wait_for_workers_is_announced_and_ends_with_its_cause(source):
    with dask.config.set({"dpoly.timeout": "2s"}), forked_cluster(1) as (backend, client, news):
        (pid,) = client.run(os.getpid).values()
        with pytest.raises(ClusterError, match="no workers for 2 s that can be used.* fallen silent"):
            try:
                fit_with(backend, source, {2: lambda: os.kill(pid, signal.SIGSTOP)})
            finally:
                os.kill(pid, signal.SIGCONT)
    assert "Waiting up to 2 s for a worker." in news


def test_a_worker_that_is_stuck_in_a_block_is_left_out():
    def kernel(piece):
        time.sleep(8 if os.getpid() == pid else 0)
        return piece

    with dask.config.set({"dpoly.stall": "2s"}), forked_cluster(2) as (backend, client, news):
        address, pid = min(client.run(os.getpid).items())
        start = time.monotonic()
        assert list(backend.map(kernel, [(i,) for i in range(6)])) == list(range(6))
        assert time.monotonic() - start < 8
    assert f"Worker {address} has not finished a block in 2 s. It is left out." in news


def test_an_adaptive_cluster_grows_by_what_the_data_needs(source, model):
    with forked_cluster(1, "1GB") as (backend, client, _):
        client.cluster.scale(0)
        until(lambda: not client.nthreads())
        client.cluster.adapt(minimum=0, maximum=8, interval="100ms")
        np.testing.assert_allclose(fit_with(backend, source, {}), model.decision(X), atol=1e-9)
        assert len(client.nthreads()) <= 2
        (loader,) = prepare(backend, source, SETTINGS).loaders
        # The blocks claim to take 40 MB each, so keeping all of them in memory needs four 1 GB workers.
        large = Loader(loader.load, list(loader.items) * 5, nbytes=40e6)
        with backend.hold([large]) as engine:
            until(lambda: engine.reduce(len) and len(backend.workers()) >= 4)
            # dask's adaptive scaling may briefly add a fifth worker for the job's running tasks.
            assert len(client.nthreads()) <= 5
        until(lambda: not client.nthreads())


def test_a_fit_goes_on_without_a_worker_that_is_too_small(source, model):
    def join():
        client.cluster.new_spec["options"]["memory_limit"] = "255MB"
        client.cluster.scale(2)
        until(lambda: backend.workers(fresh=True) and news)

    never = {f"distributed.worker.memory.{name}": False for name in ("spill", "pause", "terminate")}
    with dask.config.set(never), forked_cluster(1, "1GB") as (backend, client, news):
        np.testing.assert_allclose(fit_with(backend, source, {2: join}), model.decision(X), atol=1e-9)
    assert "has 255 MB, and the job needs a memory limit of" in news[0]


def test_one_worker_of_ten_moves_a_tenth_of_the_blocks(source):
    """When one of ten workers leaves or joins, only about a tenth of the 200 blocks are read again.

    With blocks of 40 MB, a worker can keep only some of its blocks, and reads the others in every round.
    """

    def reads_of_a_round():
        before = engine.blocks_read
        assert engine.reduce(len) == 25 * len(X)
        return engine.blocks_read - before

    def resize(count):
        client.cluster.scale(count)
        until(lambda: len(backend.workers(fresh=True)) == count)

    with forked_cluster(10, "1GB") as (backend, client, _):
        (loader,) = prepare(backend, source, SETTINGS).loaders
        items = list(loader.items) * 25
        for nbytes, streams in ((1e6, False), (40e6, True)):
            with backend.hold([Loader(loader.load, items, nbytes)]) as engine:
                assert reads_of_a_round() == 200
                for count in (9, 10):
                    resize(count)
                    changed, steady = reads_of_a_round(), reads_of_a_round()
                    assert (steady > 0) == streams
                    assert changed - steady <= 23


def test_a_check_that_raises_counts_as_failed(client):
    with pytest.raises(ClusterError, match=r"Worker tcp://.* could not be checked \(ZeroDivisionError"):
        ClusterBackend(client).require(lambda: 1 / 0)


def test_a_grid_search_under_joblib_on_a_dask_array(client):
    def scores(features):
        search = GridSearchCV(
            GECOClassifier(alpha=0.01, tol=1e-2), {"n_neurons": [0, 2]}, cv=2, n_jobs=2, error_score="raise"
        )
        return search.fit(features, Y[:300]).cv_results_["mean_test_score"]

    with joblib.parallel_config(backend="dask"):
        np.testing.assert_array_equal(scores(da.from_array(X[:300], (100, 24))), scores(X[:300]))


def test_a_threaded_client_works_and_an_asynchronous_one_is_refused(shared_cluster):
    features, model = da.from_array(X[:300], 100), GECOClassifier(2, alpha=0.01, tol=1e-2)
    expected = model.fit(X[:300], Y[:300]).decision_function(X)
    with Client(
        processes=False, protocol="tcp", n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ):
        np.testing.assert_allclose(model.fit(features, Y[:300]).decision_function(X), expected, atol=1e-9)

    async def fit_in_a_coroutine():
        async with Client(shared_cluster.scheduler_address, asynchronous=True):
            model.fit(features, Y[:300])

    with pytest.raises(ClusterError, match="asynchronous Client"):
        asyncio.run(fit_in_a_coroutine())
