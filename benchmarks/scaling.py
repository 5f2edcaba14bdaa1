"""What a pass and a round cost, and how that grows.

python benchmarks/scaling.py passes | cluster OUT | scheduler | gpu OUT
"""

import pickle
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import dask
import dask.array as da
import data
import numpy as np
from distributed import Client, LocalCluster

from dpoly.data.containers import as_array
from dpoly.data.source import Source
from dpoly.data.store import open_store
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.connect import Where, connect
from dpoly.engine.local import LocalBackend
from dpoly.engine.share import one_blas_thread
from dpoly.geco.moments import fit_whitening, summarize
from dpoly.geco.problem import Problem, Slopes
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.jobs.prepare import prepare
from dpoly.models.network import Network
from dpoly.models.schema import Schema

NEURONS = 40


def median_time(function, runs=9):
    return np.median(timeit.repeat(function, number=1, repeat=runs + 1)[1:])


def planted(rows, width):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, width), dtype=np.float32)
    y = (X @ rng.standard_normal((width, 4), dtype=np.float32)) ** 2 @ [
        1,
        -1,
        1,
        -1,
    ] / width + rng.standard_normal(rows) > 0
    return X, Source(Schema(width), as_array(X), as_array(y))


@contextmanager
def held(backend, source, **options):
    """The problem on data in memory, and a network of 40 neurons."""
    prepared = prepare(backend, source, Settings(dtype="float32", **options))
    rng, width = np.random.default_rng(0), source.schema.width
    network = Network(
        np.zeros(1),
        rng.standard_normal((NEURONS + 1, width)) / width**0.5 / 3,
        rng.choice([-1.0, 1.0], (NEURONS, 1)),
        NEURONS,
    )
    with backend.hold(prepared.loaders()) as engine:
        summary = summarize(engine)
        yield (
            Problem(engine, summary, fit_whitening(engine, summary, True, 0)[0], prepared.loss),
            network,
        )


def bare_products(X):
    """The faster of whole products on two BLAS threads, and tiled ones on two threads of their own."""
    W, D = np.ones((NEURONS + 1, X.shape[1]), X.dtype), np.ones((NEURONS + 1, len(X)), X.dtype)

    def tiled(half):
        for start in range(0, len(half), 1024):
            (W @ half[start : start + 1024].T) @ half[start : start + 1024]

    whole = median_time(lambda: (W @ X.T, D @ X))
    with ThreadPoolExecutor(2) as pool, one_blas_thread():
        return min(whole, median_time(lambda: list(pool.map(tiled, np.array_split(X, 2)))))


def passes():
    print("| rows | features | pass, ms | bare products, ms | rounds a step |")
    for rows, width in [(100_000, 1440), (1_000_000, 1440), (100_000, 5760)]:
        X, source = planted(rows, width)
        with held(LocalBackend(), source) as (problem, network):
            seconds = median_time(lambda: problem.loss_and_gradient(network))  # noqa: B023
        result = fit(LocalBackend(), source, Settings(alpha=0.03))
        per_step = result.rounds / result.model.result["steps"]
        print(
            f"| {rows:,} | {width:,} | {1e3 * seconds:.0f} | {1e3 * bare_products(X):.0f} | {per_step:.1f} |",
            flush=True,
        )


def cluster(folder):
    """The pedestrians: the fit after loading, and one product M V of GECO beside plain dask.array."""
    source, settings, V = (
        open_store(f"{folder}/train.zarr").source(),
        Settings(alpha=2.0**-5),
        np.ones((14, 1440), "f4"),
    )

    def after_loading(backend):
        result = fit(backend, source, settings)
        return result.seconds - result.history[0].seconds

    with connect(Where(workers=2, dashboard_address="127.0.0.1:0")) as backend:
        turns = [(after_loading(LocalBackend(threads=2)), after_loading(backend)) for _ in range(7)]
        local, workers = np.median(turns, axis=0)
        print(f"Two threads {local:.2f} s, two workers {workers:.2f} s: {workers / local:.2f} times.")
        with held(backend, source) as (problem, network):
            slopes = Slopes(problem, network)
            ours = median_time(lambda: slopes.times(V))
        X = da.from_zarr(f"{folder}/train.zarr", "X").rechunk((12_500, -1))
        X, g = backend.client.persist([X, da.ones((len(X), 1), chunks=(12_500, 1), dtype="f4")])
        plain = median_time(lambda: backend.client.compute(X.T @ (g * (X @ V.T)), sync=True))
        print(f"A product with 14 vectors: dpoly {1e3 * ours:.0f} ms, dask.array {1e3 * plain:.0f} ms.")


def scheduler_use(client, function):
    """The tasks, state transitions and CPU seconds that the scheduler's thread counts during a call."""

    def counters(dask_scheduler):
        return np.array([dask_scheduler.n_tasks, dask_scheduler.transition_counter, time.thread_time()])

    before = client.run_on_scheduler(counters)
    function()
    return client.run_on_scheduler(counters) - before


def scheduler():
    """A pass of the pedestrians' model over tiny blocks, as worker processes are added."""
    _, source = planted(64 * 32, 1440)
    object.__setattr__(source, "block_rows", lambda: 32)
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    print("| workers | tasks | transitions | scheduler CPU, ms | bytes to the driver |")
    # dask's own monitoring of 32 idle workers would fill two cores, and its cost would count as the round's.
    quiet = {
        "worker.profile.enabled": False,
        "admin.tick.interval": "1s",
        "admin.system-monitor.interval": "60s",
    }
    with (
        dask.config.set({f"distributed.{key}": value for key, value in quiet.items()}),
        LocalCluster(n_workers=0, threads_per_worker=1, memory_limit=0, **loopback) as local,
        Client(local) as client,
    ):
        for count in (2, 4, 8, 16, 32):
            local.scale(count)
            client.wait_for_workers(count, timeout=600)
            with held(ClusterBackend(client), source) as (problem, network):
                sizes, gather = [], problem.engine._watch.gather

                def counted(*args, gather=gather, sizes=sizes, **kwargs):
                    sizes.append(len(pickle.dumps(found := gather(*args, **kwargs))))
                    return found

                problem.engine._watch.gather = counted
                one_round = partial(problem.loss_and_gradient, network)
                tasks, transitions, cpu = np.median(
                    [scheduler_use(client, one_round) for _ in range(21)], axis=0
                )
            print(
                f"| {count} | {tasks:.0f} | {transitions:.0f} | {1e3 * cpu:.0f} | {sizes[-1]:,} |", flush=True
            )


def gpu(folder):
    """Needs CuPy and a CUDA build of PyTorch."""
    import adamw
    import cupy

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    X, source = planted(2_000_000, 1440)
    with held(LocalBackend(), source, device="cuda") as (problem, network):
        ours = median_time(lambda: problem.loss_and_gradient(network))
    X, W = cupy.asarray(X), cupy.ones((NEURONS + 1, 1440), "f4")
    bare = median_time(lambda: ((W @ X.T) @ X).get())
    print(f"A pass takes {1e3 * ours:.1f} ms, and its bare products {1e3 * bare:.1f} ms.")
    split = data.pedestrians(folder)
    source = Source(Schema(1440), as_array(split.X), as_array(split.y))
    for device in ("cuda", "cuda", "cpu"):
        result = fit(LocalBackend(), source, Settings(alpha=2.0**-5, device=device))
        print(
            f"dpoly on {device}: {result.seconds:.2f} s, error {split.error(result.model.predict(split.X_test)):.2%}"
        )
    print("AdamW on cuda (seconds, error):", [adamw.train(split, device="cuda")[-1] for _ in range(2)][-1])


if __name__ == "__main__":
    {f.__name__: f for f in (passes, cluster, scheduler, gpu)}[sys.argv[1]](*sys.argv[2:])
