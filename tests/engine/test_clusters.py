"""Fits on clusters that users set up themselves, and the tasks and memory that a fit leaves on a cluster."""

import gc
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import dask.config
import numpy as np
import psutil
import pytest
from distributed import get_task_stream
from helpers import dpoly, plain_store, problem_of, random_network, refused, two_classes, until
from processes import free_port, listening

from dpoly import GECOClassifier, __version__, load
from dpoly.blocks.block import Block
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.connect import Where, connect
from dpoly.engine.protocol import Loader

RECIPES = Path(__file__).parents[2] / "cluster"
QUICK = ("--alpha", 0.05, "--neurons", 2, "--tol", 1e-3)


def other_dpoly(folder, version):
    """Environment variables under which a new process finds dpoly at `version`, or cannot import dpoly if
    that is None.
    """
    (folder / "other").mkdir(exist_ok=True)
    stand_in = (
        f"types.ModuleType('dpoly'); sys.modules['dpoly'].__version__ = '{version}'" if version else "None"
    )
    spec = "; sys.modules['dpoly'].__spec__ = types.SimpleNamespace(_initializing=False)" if version else ""
    (folder / "other/sitecustomize.py").write_text(
        f"import sys, types; sys.modules['dpoly'] = {stand_in}{spec}"
    )
    return {"PYTHONPATH": str(folder / "other")}


@pytest.mark.parametrize(("host", "version"), [("The scheduler", None), ("Worker", "0.0.1")])
def test_a_host_without_this_dpoly_is_named(processes, tmp_path, host, version):
    other = other_dpoly(tmp_path, version)
    processes.scheduler(env=other if host != "Worker" else None)
    processes.worker(env=other if host == "Worker" else None)
    processes.client(1)
    message = refused(
        "train",
        plain_store(tmp_path / "s", *two_classes()),
        "-o",
        tmp_path / "m",
        "--scheduler",
        processes.address,
    )
    assert f"{host} tcp://127.0.0.1:" in message
    assert ("has dpoly 0.0.1" if version else "does not have dpoly") in message
    assert __version__ in message


def test_threaded_workers_without_a_nanny_found_through_configuration(processes, tmp_path):
    processes.scheduler()
    processes.worker("--nthreads", 3)
    client = processes.client(1)

    def two_blas_threads():
        import scipy.linalg  # noqa: F401
        from threadpoolctl import threadpool_limits

        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpool_limits, 2)

    client.run(two_blas_threads)

    def blas_threads(block=None):
        from threadpoolctl import threadpool_info

        return max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")

    with (
        problem_of(*two_classes(16_000, 24), backend=ClusterBackend(client)) as problem,
        get_task_stream(client) as stream,
    ):
        assert problem.engine.reduce(blas_threads, combine=max) == 1
    assert [task["key"][0].startswith("dpoly-blas-threads-") for task in stream.data] == [True] * 3
    assert list(client.run(blas_threads).values()) == [2]

    store = plain_store(tmp_path / "s", *two_classes())
    dpoly("train", store, "-o", tmp_path / "m", *QUICK, "--scheduler-file", processes.scheduler_file)
    with dask.config.set({"scheduler-address": processes.address}), connect(Where()) as backend:
        assert backend.client.scheduler.address == processes.address


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_data_several_times_the_memory_streams(processes, tmp_path):
    """The data takes 1.3 GB as float64, and the only worker has a memory limit of 500 MB."""
    X = np.tile(np.round(two_classes(4096, 16)[0] * 20).astype("i1"), 32)
    y = X[:, 0] > X[:, 1]
    store = plain_store(tmp_path / "s", np.tile(X, (80, 1)), np.tile(y.astype("i1"), 80), (4096, 512))
    processes.scheduler()
    # `env` gives the worker a new interpreter. A forked worker would count fewer pages of its libraries.
    worker = processes.worker("--memory-limit", "500MB", env={})
    processes.client(1)
    options = ["--neurons", 0, "--alpha", 0.01, "--max-iter", 1, "--solver", "greedy", "--no-whiten"]
    options += ["--dtype", "float64"]
    assert (
        dpoly("train", store, "-o", tmp_path / "m", *options, "--scheduler", processes.address)["rows"]
        == 327_680
    )
    peak = 1024 * int(Path(f"/proc/{worker.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    assert worker.poll() is None
    assert peak < 0.8 * 500e6
    assert load(tmp_path / "m").score(X, y) > 0.85


def test_workers_without_validation_rows_stop_together(no_driver_copy, client):
    X, y = two_classes(16_000, 24, noise=2)
    # With these groups, every validation row is in the first block, so only one worker has any.
    groups = np.minimum(np.arange(16_000) // 300, 4)
    model = GECOClassifier(20, solver="greedy", alpha=0, early_stopping=True, tol=1e-3, random_state=1)
    expected = model.fit(X, y, groups=groups).decision_function(X)
    assert model.fit(da.from_array(X, 4000), y, groups=groups).stop_reason_ == "early_stopping"
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-8)


def test_a_large_model_is_shipped_once(client):
    model = GECOClassifier(0, alpha=1, whiten=False).fit(np.eye(2, 25_000), [0, 1])
    function = model.model_.function
    object.__setattr__(function, "network", random_network(np.random.default_rng(0), 1, 25_000, 100, 0))
    X = da.random.default_rng(0).random((200, 25_000), chunks=(1, 25_000))
    block = Block(np.zeros((1, 1)), np.zeros((1, 1)), np.ones(1), np.zeros(1), np.zeros(1, int), 0, 0, 0)
    loaders = [Loader(lambda *_: block, range(200))]

    with (
        warnings.catch_warnings(),
        get_task_stream(client) as stream,
        ClusterBackend(client).hold(loaders) as engine,
    ):
        warnings.simplefilter("error")
        assert engine.reduce(lambda block, network: network.n_units, function.network) == 200 * 100
        assert model.predict(X).compute().shape == (200,)
    names = [dask.utils.key_split(task["key"]) for task in stream.data]
    assert names.count("dpoly-parameters") == names.count("dpoly-model") == 1


def test_many_fits_leave_nothing_behind(client):
    X, y = two_classes(5000, 200)
    source, model = (
        da.from_array(X),
        GECOClassifier(0, alpha=0.1, max_iter=1, certify=False, solver="greedy", whiten=False),
    )

    def memory_after(fits):
        for _ in range(fits):
            model.fit(source, y)
        gc.collect()
        until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
        return sum(client.run(lambda: __import__("psutil").Process().memory_info().rss).values())

    assert -memory_after(4) + memory_after(20) < 20 * X.nbytes / 3
    assert (
        len(
            client.run_on_scheduler(
                lambda dask_scheduler: list(dask_scheduler.plugins["dpoly-dashboard"].runs)
            )
        )
        <= 21
    )


def test_a_local_cluster_listens_on_loopback_only():
    script = "from dpoly.engine.connect import *\nwith connect(Where(workers=1)): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as driver:
        driver.stdout.readline()
        family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
        hosts = [c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"]
        driver.communicate(b"\n")
    assert len(hosts) >= 4
    assert set(hosts) == {"127.0.0.1"}


def test_the_tls_recipe_admits_only_a_certificate(processes, tmp_path):
    keys, port = tmp_path / "keys", free_port()
    for folder in (keys, tmp_path / "strangers"):
        subprocess.run(["sh", RECIPES / "certificates.sh", folder], check=True)
    processes.start(
        "sh",
        RECIPES / "scheduler.sh",
        keys,
        "127.0.0.1",
        "--port",
        port,
        "--dashboard-address",
        "127.0.0.1:0",
    )
    processes.start("sh", RECIPES / "worker.sh", keys, f"tls://127.0.0.1:{port}", "--no-nanny")
    until(lambda: listening(port))
    command = [
        "train",
        plain_store(tmp_path / "s", *two_classes()),
        "-o",
        tmp_path / "m",
        *QUICK,
        "--scheduler",
        f"tls://127.0.0.1:{port}",
    ]

    def holding(folder):
        return [
            "--tls-ca-file",
            keys / "ca.pem",
            "--tls-cert",
            folder / "client.pem",
            "--tls-key",
            folder / "client.key",
        ]

    with dask.config.set({"distributed.comm.timeouts.connect": "3s"}):
        assert "Cannot connect" in refused(*command)
        assert "Cannot connect" in refused(*command, *holding(tmp_path / "strangers"))
    assert dpoly(*command, *holding(keys))["neurons"] == 2


def test_many_shares_merge_through_a_tree_in_a_fixed_order(processes):
    processes.scheduler()
    processes.worker("--nthreads", 70)
    client = processes.client(1)
    blocks = [
        Block(np.zeros((1, 1)), np.full((1, 1), i), np.ones(1), np.zeros(1), np.zeros(1, int), 0, 0, 0)
        for i in range(70)
    ]
    loaders = [Loader(lambda block, _: block, blocks)]
    with get_task_stream(client) as stream, ClusterBackend(client).hold(loaders) as engine:
        assert engine.reduce(lambda block: [int(block.y[0, 0])]) == list(range(70))
    assert sum(dask.utils.key_split(task["key"]) == "dpoly-merge" for task in stream.data) == 9 + 2


@pytest.mark.parametrize("protocol", ["tcp", "tls", "nonsense"])
def test_a_wrong_address_ends_the_process_with_one_message(processes, tmp_path, protocol):
    command = [
        "inspect",
        plain_store(tmp_path / "s", *two_classes()),
        "-q",
        "--scheduler",
        f"{protocol}://127.0.0.1:{free_port()}",
    ]
    (message,) = (
        processes.dpoly(*command, env={"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"})
        .communicate()[1]
        .splitlines()
    )
    assert message.startswith("Error: Cannot connect")
