"""The assignment of row blocks to workers, and whether real memory use stays within dpoly's projection."""

import pickle
import sys
import types
from dataclasses import replace
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from helpers import dpoly, own_store, problem_of, source_of, two_classes
from hypothesis import given
from hypothesis import strategies as st
from processes import forked_cluster

from dpoly import DpolyError
from dpoly.blocks import device
from dpoly.blocks.block import Rows
from dpoly.engine import machine, share
from dpoly.engine.local import LocalBackend
from dpoly.engine.memory import BASELINE, HEAP_OVERHEAD, KEEP_BELOW, thread_bytes, too_small
from dpoly.engine.placement import place_blocks
from dpoly.engine.protocol import Loader, Worker
from dpoly.engine.sample import Layout, copy_rows
from dpoly.engine.shelf import assign
from dpoly.geco.settings import Settings
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit
from dpoly.jobs.prepare import prepare
from dpoly.store.opening import open_store

QUICK = Settings(n_neurons=2, alpha=0.05, tol=1e-2)
some_workers = st.dictionaries(st.sampled_from("abcdefgh"), st.integers(1, 4), min_size=1)


def owners(places):
    return {number: name for name, blocks in places.items() for run in blocks for number in run}


@given(st.integers(1, 300), st.lists(some_workers, min_size=1, max_size=5))
def test_blocks_are_shared_evenly_and_move_only_where_a_share_changes(count, clusters):
    before = None
    for threads in clusters:
        places = place_blocks(count, threads, before)
        assert sorted(n for blocks in places.values() for run in blocks for n in run) == list(range(count))
        for name, blocks in places.items():
            own = {number for run in blocks for number in run}
            assert abs(len(own) - count * threads[name] / sum(threads.values())) <= threads[name]
            earlier = {number for run in (before or {}).get(name, ()) for number in run}
            assert own <= earlier or earlier <= own
        before = places


@given(st.integers(1, 400), some_workers, st.integers(1, 8), st.floats(0, 3))
def test_no_worker_is_planned_beyond_its_memory(count, threads, gigabytes, cache):
    loaders = [Loader(None, range(count), 30e6, fixed=1e5, cache=cache * 30e6, peak=60e6)]
    workers = {name: Worker(n, gigabytes * 10**9) for name, n in threads.items()}
    for assignment in assign(loaders, workers, 10**7)[1].values():
        kept = assignment.residence()
        working = BASELINE + assignment.threads * thread_bytes(loaders, 10**7)
        assert (
            working + HEAP_OVERHEAD * (kept.kept_bytes + kept.cache_bytes) <= KEEP_BELOW * gigabytes * 1e9 + 1
        )
        assert (
            kept.whole == 1 or working + HEAP_OVERHEAD * kept.kept_bytes > 0.99 * KEEP_BELOW * gigabytes * 1e9
        )


def test_a_worker_that_cannot_stream_is_told_the_figure():
    loaders = [Loader(None, range(4), 30e6, peak=90e6)]
    assert "has 390 MB, and the job needs a memory limit of 400 MB" in too_small(loaders, 0, Worker(2, 39e7))
    assert too_small(loaders, 0, Worker(2, 40e7)) is None


def test_what_a_worker_is_sent_does_not_grow_with_the_blocks(tmp_path):
    source = open_store(own_store(tmp_path / "s", *two_classes())).source()
    (loader,) = prepare(LocalBackend(), source, QUICK).loaders
    workers, sizes = {f"w{i}": Worker(2, 0) for i in range(10)}, []
    for count in (250, 250_000):
        handles = {name: replace(each, starts=range(count)) for name, each in loader.items.handles.items()}
        many = replace(loader, items=replace(loader.items, starts=range(count), handles=handles))
        sizes.append(len(pickle.dumps(assign([many], workers, 0)[1]["w3"])))
    assert sizes[1] < 1.1 * sizes[0]


def test_the_drivers_sample_carries_nothing_for_each_column_of_a_block():
    X, y = two_classes(9000, 1440)
    with problem_of(X.astype("f4"), y, dtype="float32", whiten=False) as problem:
        layout = Layout(problem.summary.mean, problem.summary.unit)
        copies = problem.engine.reduce(copy_rows, layout, rows=Rows(fraction=0.002))
    rows = sum(map(len, copies))
    assert len(copies) > 2 and len(pickle.dumps(copies)) < rows * 1444 * 4 + 1000 * len(copies)


@pytest.mark.parametrize(
    ("own", "files", "variables"),
    [
        ("0::/jobs/7/step", {"jobs/7/memory.max": "419430400", "jobs/7/step/memory.max": "max"}, {}),
        ("4:cpu:/\n3:memory:/slurm/7", {"memory/slurm/7/memory.limit_in_bytes": "419430400"}, {}),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "400"}),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "200", "SLURM_CPUS_ON_NODE": "2"}),
    ],
)
def test_the_plan_follows_a_containers_or_a_jobs_limit(tmp_path, monkeypatch, own, files, variables):
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store = own_store(tmp_path / "s", np.zeros((40_000, 400), "i1"), np.arange(40_000) % 2, chunk_rows=2048)
    (worker,) = dpoly("train", store, "--dry-run", "--dtype", "float64")["memory"]["workers"]
    assert worker["limit_mb"] == 420 and worker["streamed_mb"] > 100


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_dask_array_larger_than_the_memory_streams_in_process(processes):
    """The array has 650 MB, and the process has a Slurm memory limit of 600 MB."""
    script = """
import dask.array as da, numpy as np, dpoly
tile = np.random.default_rng(0).normal(size=(2048, 500))
X = da.map_blocks(lambda: tile.copy(), chunks=((2048,) * 80, (500,)), dtype=float)
y = np.tile(tile[:, 0] > 0, 80)
options = dict(alpha=0.01, max_iter=1, solver="greedy", whiten=False, certify=False, dtype="float32")
score = dpoly.GECOClassifier(0, **options).fit(X, y).score(tile, y[:2048])
print(score, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    process = processes.start(sys.executable, "-c", script, env={"SLURM_MEM_PER_NODE": "600"}, stdout=-1)
    score, peak = map(float, process.communicate()[0].split())
    assert score > 0.85 and peak < 600 * 1024


def test_a_dask_array_that_can_neither_fit_nor_stream_is_refused():
    X = da.ones((10**6, 1000), chunks=(10**4, 1000))
    with pytest.raises(DpolyError, match="has 8,000 MB.* cannot stream. Save it"):
        fit(LocalBackend(memory=5 * 10**8), source_of(X - X.mean(axis=0), np.arange(10**6) % 2), QUICK)


def test_every_core_works_where_no_blas_is_visible(monkeypatch):
    monkeypatch.setattr(share, "_blas", lambda: types.SimpleNamespace(info=list))
    monkeypatch.setattr(machine, "cpu_count", lambda: 7)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [worker.threads for worker in LocalBackend().workers().values()] == [7]


def test_blocks_for_a_gpu_are_planned_against_the_card(monkeypatch):
    loaders = [Loader(None, range(40), 270e6, peak=540e6, cache=0, on_gpu=True)]
    (assignment,) = assign(loaders, {"w": Worker(16, 4 * 10**9)}, 10**8)[1].values()
    assert assignment.threads == 1
    monkeypatch.setattr(device, "card_memory", lambda: 80 * 10**9)
    assert assignment.residence().whole == 1
    monkeypatch.setattr(device, "card_memory", lambda: 8 * 10**9)
    assert 3e9 < assignment.residence().kept_bytes < 0.8 * 8e9 - device.TILE_BYTES


def test_a_checkpoint_resumes_on_the_blocks_of_another_device(tmp_path):
    X, y = two_classes(9000, 24)
    source = source_of(X, y)
    for_gpu = replace(source, for_gpu=True)
    assert source.block_rows() < 9000 < for_gpu.block_rows()
    first = fit(LocalBackend(), source, QUICK, checkpoints=Checkpoints(tmp_path, QUICK))
    saved = Checkpoints(tmp_path, replace(QUICK, device="cuda"))
    saved.settings = QUICK
    assert (
        fit(LocalBackend(), for_gpu, QUICK, checkpoints=saved).resumed_at_step == first.model.result["steps"]
    )


def peak_bytes():
    """The peak resident memory of the calling process."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(("rows", "width", "options"), [(10**6, 10, []), (200_000, 10, ["--curves"])])
def test_a_workers_peak_is_within_its_projection(no_driver_copy, tmp_path, rows, width, options):
    store = own_store(tmp_path / "s", *two_classes(rows, width), chunk_rows=2**14)
    with forked_cluster(1) as (_, client, _):
        command = [
            "train",
            store,
            "--neurons",
            4,
            "--alpha",
            0.01,
            *options,
            "--scheduler",
            client.scheduler.address,
        ]
        (planned,) = dpoly(*command, "--dry-run")["memory"]["workers"]
        (idle,) = client.run(peak_bytes).values()
        dpoly(*command, "-o", tmp_path / "m")
        (peak,) = client.run(peak_bytes).values()
    # A forked worker starts smaller than a new process, because it has not touched most pages of its
    # libraries. So its growth is added to BASELINE, the assumed size of an idle worker.
    assert 0.5 < (BASELINE + peak - idle) / 1e6 / planned["peak_mb"] <= 1
