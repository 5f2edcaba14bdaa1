"""The same fit in process and on real workers."""

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from helpers import dpoly, plain_store, problem_of, source_of, two_classes
from hypothesis import given
from hypothesis import strategies as st

from dpoly import GECOClassifier, load
from dpoly.engine.local import LocalBackend
from dpoly.engine.placement import BASELINE, KEEP_BELOW, place_blocks, shares
from dpoly.engine.protocol import Loader, Worker
from dpoly.errors import ClusterError
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit


def test_any_workers_and_any_chunks_give_one_model(no_driver_copy, tmp_path):
    X, y = two_classes(16_000, 20)
    options = {"n_neurons": 6, "alpha": 0.03, "dtype": "float64", "tol": 1e-4}
    expected = GECOClassifier(**options).fit(X, y).decision_function(X)
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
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
    tight = LocalBackend(threads=1, memory=420_000_000)
    with problem_of(X, y, backend=LocalBackend(threads=1, memory=380_000_000)) as problem:
        assert 0 < min(problem.engine._kept) < 1
    models = [fit(backend, source, settings).model for backend in (LocalBackend(threads=1), tight)]
    np.testing.assert_array_equal(models[0].decision(X[:100]), models[1].decision(X[:100]))


def blocks(count, size=30_000_000):
    return [Loader(None, (), size, size)] * count


@given(st.integers(1, 200), st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(1, 8))
def test_plans_are_even_and_within_memory(count, threads, gigabytes):
    workers = {f"w{i}": Worker(n, gigabytes * 10**9) for i, n in enumerate(threads)}
    places = place_blocks(blocks(count), workers, 0)
    for name, worker in workers.items():
        mine = [place.kept for place in places if place.worker == name]
        assert len(mine) <= np.ceil(count / sum(threads)) * worker.threads
        assert BASELINE + sum(mine) * 30_000_000 <= KEEP_BELOW * worker.memory
    assert sorted(i for _, share in shares(places, workers) for i in share) == list(range(count))


def test_a_new_worker_takes_its_share_and_no_other_block_moves():
    two = {"a": Worker(1, 0), "b": Worker(1, 0)}
    before = place_blocks(blocks(30), two, 0)
    after = place_blocks(blocks(30), {**two, "c": Worker(1, 0)}, 0, before)
    assert [new.worker for old, new in zip(before, after, strict=True) if old != new] == ["c"] * 10


def test_a_job_that_cannot_fit_is_refused_with_the_figure():
    with pytest.raises(ClusterError, match="needs a memory limit of 400 MB a worker .* has 300 MB"):
        place_blocks(blocks(4), {"a": Worker(2, 300_000_000)}, 0)
