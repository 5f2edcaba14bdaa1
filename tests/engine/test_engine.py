"""A fit gives the same model in one process and on real workers, and limits BLAS's threads only while it runs."""

import threading
import time

import dask.array as da
import numpy as np
from distributed import Client
from helpers import dpoly, plain_store, problem_of, source_of, two_classes, until
from processes import forked_workers, users_cluster
from threadpoolctl import threadpool_info

from dpoly import GECOClassifier, load
from dpoly.engine.local import LocalBackend
from dpoly.engine.memory import BASELINE, KEEP_BELOW, thread_bytes
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.jobs.prepare import prepare


def test_any_workers_and_any_chunks_give_one_model(no_driver_copy, tmp_path):
    X, y = two_classes(16_000, 20)
    options = {"n_neurons": 6, "alpha": 0.03, "dtype": "float64", "tol": 1e-4}
    expected = GECOClassifier(**options).fit(X, y).decision_function(X)
    with forked_workers(), users_cluster(1) as cluster, Client(cluster) as client:
        for workers, chunks in [(1, (16_000, 20)), (2, (777, 7)), (3, (5000, 20))]:
            cluster.scale(workers)
            client.wait_for_workers(workers)
            store = plain_store(tmp_path / f"{workers}.zarr", X, y, chunks)
            arguments = ["--neurons", 6, "--alpha", 0.03, "--dtype", "float64", "--tol", 1e-4]
            dpoly(
                "train",
                store,
                "-o",
                tmp_path / f"{workers}",
                *arguments,
                "--scheduler",
                cluster.scheduler_address,
            )
            np.testing.assert_allclose(
                load(tmp_path / f"{workers}").decision_function(X), expected, atol=1e-7
            )
        on_dask = GECOClassifier(**options).fit(da.from_array(X, (3001, 11)), da.from_array(y, 7000))
    np.testing.assert_allclose(on_dask.decision_function(X), expected, atol=1e-7)


def test_a_repeated_run_writes_the_same_file(no_driver_copy, tmp_path, client):
    store = plain_store(tmp_path / "s.zarr", *two_classes(9000, 24))
    for name in "ab":
        dpoly(
            "train",
            store,
            "-o",
            tmp_path / name,
            "--neurons",
            4,
            "--alpha",
            0.01,
            "--dtype",
            "float32",
            "--scheduler",
            client.scheduler.address,
        )
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def _blas_threads(block):
    from threadpoolctl import threadpool_info

    return max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")


def test_kernels_run_on_one_blas_thread_and_the_setting_comes_back():
    before = _blas_threads(None)
    with problem_of(*two_classes(9000, 24)) as problem:
        assert problem.engine.reduce(_blas_threads, combine=max) == 1
    assert _blas_threads(None) == before


def test_streaming_changes_no_result():
    X, y = two_classes(40_000, 250)
    source, settings = source_of(X.astype("f4"), y), Settings(n_neurons=30, alpha=0.05)
    prepared = prepare(LocalBackend(), source, settings)
    tight = LocalBackend(
        1, (BASELINE + thread_bytes(prepared.loaders, prepared.workspace()) + 5e6) / KEEP_BELOW
    )
    with tight.hold(prepared.loaders, prepared.workspace()) as engine:
        assert 0 < engine.shelf.residence.whole < 1 and 0 < engine.shelf.residence.head < 1
    models = [fit(backend, source, settings).model for backend in (LocalBackend(threads=1), tight)]
    np.testing.assert_array_equal(models[0].decision(X[:100]), models[1].decision(X[:100]))


def test_a_map_that_is_left_unfinished_waits_for_nothing_and_holds_no_limit():
    """Closing an unfinished map must not block.

    The garbage collector may close it on any thread, including one that holds a lock which the running calls
    need.
    """
    before, release = threadpool_info(), threading.Event()
    results = LocalBackend(2).map(lambda blocked: blocked and release.wait(5), [(False,), (True,), (True,)])
    assert next(results) is False
    start = time.monotonic()
    results.close()
    assert time.monotonic() - start < 4
    release.set()
    until(lambda: threadpool_info() == before)
    unfinished = LocalBackend(2).map(int, [(1,), (2,)])
    assert next(unfinished) == 1
    until(lambda: threadpool_info() == before)
