"""The cost of one pass over the rows and of one round on a cluster, and how each grows.

STORES is the folder that `dpoly pedestrians` wrote.
"""

import pickle
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import click
import cloudpickle
import dask
import dask.array as da
import numpy as np
import zarr
from data import arrays, stores
from distributed import Client, LocalCluster
from harness.measuring import median_seconds, print_headings, print_row, script
from harness.running import two_workers

from dpoly.blocks.block import Block
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Loader, Worker
from dpoly.engine.share import one_blas_thread
from dpoly.engine.shelf import assign
from dpoly.estimators.arrays import as_array
from dpoly.geco.moments import fit_whitening, summarize
from dpoly.geco.problem import Problem, Slopes
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.jobs.prepare import prepare
from dpoly.models.encoding import Encoding
from dpoly.models.network import Network
from dpoly.models.schema import Schema
from dpoly.sources.blocks import Coding
from dpoly.sources.loaders import loader_of
from dpoly.sources.source import Source
from dpoly.store.opening import open_store

NEURONS = 40
# These settings turn dask's own monitoring down. For 32 idle workers it would fill two cores, and its cost would be
# counted as the cost of a round.
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "60s",
    "distributed.admin.system-monitor.gil.enabled": False,
}
main = script(__doc__)


def planted_source(rows, width):
    """The features of `stores.planted` as one array, and a source of them with their classes."""
    X, y, end = np.empty((rows, width), np.float32), np.empty(rows, bool), 0
    for part in stores.planted(rows, width):
        start, end = end, end + len(part["y"])
        X[start:end], y[start:end] = part["X"], part["y"]
    return X, Source(Schema(width), as_array(X), as_array(y))


@contextmanager
def held(backend, source, **options):
    """Load the source's rows, and yield the training problem on them with a random network of 40 neurons."""
    prepared = prepare(backend, source, Settings(**{"dtype": "float32", **options}))
    rng, width = np.random.default_rng(0), source.schema.width
    network = Network(
        np.zeros(1),
        rng.standard_normal((NEURONS + 1, width)) / width**0.5 / 3,
        rng.choice([-1.0, 1.0], (NEURONS, 1)),
        NEURONS,
    )
    with backend.hold(prepared.loaders) as engine:
        summary = summarize(engine)
        yield (
            Problem(engine, summary, fit_whitening(engine, summary, True, 0)[0], prepared.loss),
            network,
        )


def bare_products(X):
    """The seconds of the two matrix products of a pass in plain NumPy.

    They are timed whole on two BLAS threads, and in tiles on two Python threads. The lower time is returned.
    """
    W, D = np.ones((NEURONS + 1, X.shape[1]), X.dtype), np.ones((NEURONS + 1, len(X)), X.dtype)

    def tiled(half):
        for start in range(0, len(half), 1024):
            (W @ half[start : start + 1024].T) @ half[start : start + 1024]

    whole = median_seconds(lambda: (W @ X.T, D @ X))
    with ThreadPoolExecutor(2) as pool, one_blas_thread():
        return min(whole, median_seconds(lambda: list(pool.map(tiled, np.array_split(X, 2)))))


@main.command()
def passes():
    """Time one pass for the loss and gradient of 40 neurons, beside its two bare matrix products."""
    print_headings("rows", "features", "pass, ms", "bare products, ms")
    for rows, width in [(100_000, 1440), (1_000_000, 1440), (100_000, 5760)]:
        X, source = planted_source(rows, width)
        with held(LocalBackend(), source) as (problem, network):
            seconds = median_seconds(lambda: problem.loss_and_gradient(network))  # noqa: B023
        print_row(f"{rows:,}", f"{width:,}", f"{1e3 * seconds:.0f}", f"{1e3 * bare_products(X):.0f}")


@main.command()
@click.argument("folder", metavar="STORES")
def eight_bits(folder):
    """Time a pass over the pedestrians in float32 and in int8, and then default fits with three seeds."""
    split = arrays.pedestrians(folder)
    source = Source(Schema(1440), as_array(split.X), as_array(split.y), None, as_array(split.groups))
    with (
        held(LocalBackend(), source) as (exact, network),
        held(LocalBackend(), source, dtype="int8") as (rounded, _),
    ):
        problems = exact, replace(rounded, rows=replace(rounded.rows, digits=1))
        turns = [
            [median_seconds(partial(p.loss_and_gradient, network), 3) for p in problems] for _ in range(7)
        ]
    slow, fast = 1e3 * np.median(turns, axis=0)
    print(f"A pass takes {slow:.0f} ms in float32 and {fast:.0f} ms in int8: {slow / fast:.2f} times.")
    for seed in range(3):
        for dtype in ("float32", "auto"):
            result = fit(LocalBackend(), source, Settings(seed=seed, dtype=dtype))
            error = split.error(result.model.predict(split.X_test))
            print(
                f"seed {seed}, {result.model.result['dtype']}: {error:.2%} in {result.seconds:.1f} s",
                flush=True,
            )


@main.command()
@click.argument("folder", metavar="STORES")
def cluster(folder):
    """Time the pedestrian fit on two threads and on two workers, and one of GECO's products beside dask.array."""
    source, settings, V = (
        open_store(f"{folder}/train.zarr").source(),
        Settings(alpha=2.0**-5),
        np.ones((14, 1440), "f4"),
    )

    def after_loading(backend):
        result = fit(backend, source, settings)
        return result.seconds - result.history[0].seconds

    with two_workers() as backend:
        turns = [(after_loading(LocalBackend(threads=2)), after_loading(backend)) for _ in range(3)]
        local, workers = np.median(turns, axis=0)
        print(f"Two threads {local:.2f} s, two workers {workers:.2f} s: {workers / local:.2f} times.")
        with held(backend, source) as (problem, network):
            slopes = Slopes(problem, network)
            ours = median_seconds(lambda: slopes.times(V))
        X = da.from_zarr(f"{folder}/train.zarr", "X").rechunk((12_500, -1))
        X, g = backend.client.persist([X, da.ones((len(X), 1), chunks=(12_500, 1), dtype="f4")])
        plain = median_seconds(lambda: backend.client.compute(X.T @ (g * (X @ V.T)), sync=True))
        print(f"A product with 14 vectors: dpoly {1e3 * ours:.0f} ms, dask.array {1e3 * plain:.0f} ms.")


def scheduler_use(client, function):
    """The tasks, state transitions and CPU seconds that the scheduler's thread counts during a call."""

    def counters(dask_scheduler):
        return np.array([dask_scheduler.n_tasks, dask_scheduler.transition_counter, time.thread_time()])

    before = client.run_on_scheduler(counters)
    function()
    return client.run_on_scheduler(counters) - before


@main.command()
def scheduler():
    """Measure the scheduler's work in one round over tiny blocks, as worker processes are added."""
    _, source = planted_source(64 * 32, 1440)
    object.__setattr__(source, "block_rows", lambda *_: 32)
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    print_headings("workers", "tasks", "transitions", "scheduler CPU, ms", "bytes to the driver")
    with (
        dask.config.set(QUIET),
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
            print_row(f"{count}", f"{tasks:.0f}", f"{transitions:.0f}", f"{1e3 * cpu:.0f}", f"{sizes[-1]:,}")


def tiny_block(number, earlier):
    one = np.ones(1, "f4")
    return Block(one[None], one[None], one, 0 * one, np.zeros(1, "i1"), one, one, one)


@main.command()
def blocks():
    """Measure a round over few and many blocks, in this process, which runs the driver and the scheduler."""
    print_headings("blocks", "seconds a round", "tasks", "CPU, ms", "of which idle, ms")
    with dask.config.set(QUIET), two_workers() as backend:
        scheduler = backend.client.cluster.scheduler

        def use(function):
            before = time.perf_counter(), scheduler.n_tasks, time.process_time()
            function()
            return np.subtract((time.perf_counter(), scheduler.n_tasks, time.process_time()), before)

        for count in (250, 250_000):
            loaders = [Loader(tiny_block, range(count), nbytes=2000)]
            with backend.hold(loaders) as engine:
                assert engine.reduce(len) == count
                seconds, tasks, cpu = np.median([use(partial(engine.reduce, len)) for _ in range(15)], axis=0)
                idle = use(partial(time.sleep, 10))[2] / 10 * seconds
            print_row(f"{count:,}", f"{seconds:.2f}", f"{tasks:.0f}", f"{1e3 * cpu:.1f}", f"{1e3 * idle:.1f}")


@main.command()
def planning():
    """Time the division of a store of a billion rows among 1,000 workers. The store has only its metadata."""
    workers = {f"worker-{i}": Worker(4, 16 * 10**9) for i in range(1000)}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        zarr.open_group(folder).create_array(
            "X", shape=(4096 * 250_000, 1440), chunks=(4096, 1440), dtype="f4"
        )
        start = time.perf_counter()
        source = open_store(folder).source(need_y=False)
        loader = loader_of(LocalBackend(), source, Coding(Encoding(source.schema), np.dtype("f4")), 1, 1440)
        print(
            f"Cutting the store into {len(loader.items):,} blocks takes {time.perf_counter() - start:.2f} s."
        )
    seconds = median_seconds(
        lambda: list(map(cloudpickle.dumps, assign([loader], workers, 0)[1].values())), 3
    )
    print(f"Planning them for {len(workers):,} workers takes {seconds:.2f} s.")


@main.command()
@click.argument("folder", metavar="STORES")
def gpu(folder):
    """Time a pass and a fit on a GPU, beside AdamW. This needs CuPy and a CUDA build of PyTorch."""
    import cupy
    from methods import adamw

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    X, source = planted_source(2_000_000, 1440)
    with held(LocalBackend(), source, device="cuda") as (problem, network):
        ours = median_seconds(lambda: problem.loss_and_gradient(network))
    X, W = cupy.asarray(X), cupy.ones((NEURONS + 1, 1440), "f4")
    bare = median_seconds(lambda: ((W @ X.T) @ X).get())
    print(f"A pass takes {1e3 * ours:.1f} ms, and its bare products {1e3 * bare:.1f} ms.")
    split = arrays.pedestrians(folder)
    source = Source(Schema(1440), as_array(split.X), as_array(split.y))
    for device in ("cuda", "cuda", "cpu"):
        result = fit(LocalBackend(), source, Settings(alpha=2.0**-5, device=device))
        print(
            f"dpoly on {device}: {result.seconds:.2f} s, error {split.error(result.model.predict(split.X_test)):.2%}"
        )
    print("AdamW on cuda (seconds, error):", [adamw.train(split, device="cuda")[-1] for _ in range(2)][-1])


if __name__ == "__main__":
    main()
