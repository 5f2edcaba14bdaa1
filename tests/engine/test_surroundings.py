"""dpoly under the conditions of shared sites: unusual dask settings, Slurm, and several workers on one GPU."""

import re
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import dask.config
import numpy as np
import pytest
from distributed import Client, LocalCluster
from helpers import invoke, own_store, two_classes, until

from dpoly.blocks import device
from dpoly.engine import watch
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.protocol import Loader
from dpoly.engine.shelf import assign


@contextmanager
def threaded_cluster(workers, **options):
    """Yields a cluster whose workers are threads of this process, and a client of it."""
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield cluster, client


@pytest.fixture
def impatient():
    """A cluster and its client. The scheduler fails a task as soon as no worker is available for that task."""
    with dask.config.set({"distributed.scheduler.no-workers-timeout": "1ms"}), threaded_cluster(2) as both:
        yield both


def test_a_tied_task_that_dask_gives_up_on_is_sent_again(impatient, monkeypatch):
    cluster, client = impatient
    # With so long a polling interval, dask notices the lost worker before dpoly does.
    monkeypatch.setattr(watch, "POLL", 30)
    backend = ClusterBackend(client)
    backend.watch.health.silence = 300
    client.retire_workers(list(backend.workers())[:1])
    assert list(backend.map(abs, [(-i,) for i in range(4)])) == [0, 1, 2, 3]


def test_the_chunks_of_an_array_outwait_dask(impatient):
    cluster, client = impatient
    backend = ClusterBackend(client)
    cluster.scale(0)
    until(lambda: not cluster.scheduler.workers and not cluster.workers)
    chunks = backend.stage(da.arange(8, chunks=1))
    until(lambda: all(chunk.future.status == "error" for chunk in chunks))
    cluster.scale(1)
    assert np.concatenate(list(backend.map(lambda chunk: chunk(), zip(chunks)))).tolist() == list(range(8))


def test_the_demand_for_workers_outlasts_dasks_patience(impatient):
    cluster, client = impatient
    backend = ClusterBackend(client)
    backend.watch.demand(4, 1)
    wanted = until(lambda: len(cluster.scheduler.unrunnable))
    until(lambda: not cluster.scheduler.unrunnable)
    until(lambda: backend.workers(fresh=True) and len(cluster.scheduler.unrunnable) == wanted, 3)


def test_the_printed_link_has_the_dashboards_prefix(tmp_path):
    store = own_store(tmp_path / "s", *two_classes(100))
    with threaded_cluster(1, scheduler_kwargs={"http_prefix": "/team/dask"}) as (cluster, client):
        train = "train", store, "-o", tmp_path / "m", "--neurons", 0, "--alpha", 1
        (link,) = re.findall(
            r"Dashboard: (\S+)", invoke(*train, "--scheduler", cluster.scheduler_address).stderr
        )
        assert link.endswith("/team/dask/dpoly")
        with urllib.request.urlopen(link) as page:
            assert b"dpoly" in page.read()
        with dask.config.set({"distributed.dashboard.link": "/proxy/team/dask/status"}):
            assert ClusterBackend(client).dashboard == "/proxy/team/dask/status"


def test_workers_on_one_card_share_it(monkeypatch):
    monkeypatch.setattr(device, "card_memory", lambda: 16 * 10**9)
    loaders = [Loader(None, range(400), 270e6, peak=540e6, cache=0, on_gpu=True)]
    with threaded_cluster(2) as (_, client):
        together = ClusterBackend(client).workers()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
        apart = ClusterBackend(client).workers()
    workers = together | {"other": apart.popitem()[1]}
    *shared, alone = (each.residence().kept_bytes for each in assign(loaders, workers, 10**8)[1].values())
    assert 0.4 * 16e9 < sum(shared) < alone < 0.8 * 16e9


def test_a_job_that_slurm_refuses_ends_the_recipe(tmp_path, processes):
    (sbatch := tmp_path / "sbatch").write_text(
        "#!/bin/sh\necho 'sbatch: error: invalid partition' >&2\nexit 1\n"
    )
    sbatch.chmod(0o755)
    recipe = processes.start(
        *(sys.executable, Path(__file__).parents[2] / "cluster/on_slurm.py", 2, 1, "1GB"),
        *("train", own_store(tmp_path / "s", *two_classes(100)), "-o", "m"),
        env={"PATH": str(tmp_path), "DASK_JOBQUEUE__SLURM__INTERFACE": "lo", "DASK_DPOLY__TIMEOUT": "3s"},
        stderr=subprocess.PIPE,
    )
    errors = recipe.communicate(timeout=60)[1]
    assert recipe.returncode == 1 and "invalid partition" in errors
    assert "Waiting" not in errors and "Traceback" not in errors
