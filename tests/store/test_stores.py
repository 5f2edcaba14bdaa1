"""zarr stores in the layouts that users write, and stores that are damaged, incomplete or out of a worker's reach."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import zarr
from helpers import dpoly, invoke, own_store, plain_store, quadratic, refused, two_classes
from numcodecs import Blosc

from dpoly import DpolyError, GECOClassifier, load
from dpoly.engine.local import LocalBackend
from dpoly.sources.rows import fetch
from dpoly.store.opening import open_store

QUICK = ("--alpha", 0.01, "--neurons", 4)


def test_every_layout_gives_the_same_model(tmp_path):
    X, y = two_classes(500)
    X = np.round(X * 20)
    expected = GECOClassifier(4, alpha=0.01).fit(X, y).decision_function(X)
    layouts = {
        "blosc": (2, X, {"chunks": (128, 6), "compressors": Blosc("zstd")}),
        "sharded": (3, X, {"chunks": (32, 3), "shards": (128, 6)}),
        "integer": (3, X.astype("i2"), {"chunks": (250, 6)}),
        "half": (3, X.astype("f2"), {"chunks": (500, 1)}),
        "fortran": (2, X.astype(">f4"), {"chunks": (99, 4), "order": "F"}),
    }
    stores = []
    for name, (zarr_format, values, options) in layouts.items():
        group = zarr.open_group(tmp_path / name, mode="w", zarr_format=zarr_format)
        group.create_array("X", data=values, **options)
        group.create_array(
            "y", data=y[:, None] if name == "half" else y, chunks=(255, 1) if name == "half" else (255,)
        )
        stores.append(tmp_path / name)
    stores.append(shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "sharded"))
    for store in stores:
        dpoly("train", store, "-o", tmp_path / "m", "--overwrite", *QUICK)
        np.testing.assert_allclose(
            load(tmp_path / "m").decision_function(X), expected, atol=1e-9, err_msg=str(store)
        )


def test_unequal_totals_are_both_given(tmp_path):
    X, y = two_classes(100)
    assert "X has 100 rows and y has 99" in refused(
        "train", plain_store(tmp_path / "s", X, y[:99]), "-o", tmp_path / "m"
    )


@pytest.mark.parametrize("damage", ["gone", "cut", "flipped"])
@pytest.mark.parametrize("command", ["train", "inspect"])
def test_a_bad_chunk_of_our_store_is_named(tmp_path, damage, command):
    chunk = own_store(tmp_path / "s", *two_classes(500)) / "X/c/3/0"
    data = chunk.read_bytes()
    chunk.unlink()
    if damage != "gone":
        chunk.write_bytes(
            data[: len(data) // 2] if damage == "cut" else data[:99] + bytes([data[99] ^ 1]) + data[100:]
        )
    arguments = ["-o", tmp_path / "m"] if command == "train" else ["--verify"]
    assert "Chunk X/c/3/0 of" in refused(command, tmp_path / "s", *arguments)
    assert not (tmp_path / "m").exists()


def test_a_chunk_that_goes_after_the_first_check_is_named(tmp_path):
    (piece,) = open_store(own_store(tmp_path / "s", *two_classes(500))).source().pieces(LocalBackend())
    (tmp_path / "s/X/c/1/0").unlink()
    with pytest.raises(DpolyError, match="X/c/1/0 .* missing"):
        fetch(piece.X)


@pytest.mark.parametrize("compressor", [Blosc("lz4"), Blosc(clevel=0), None])
def test_a_cut_chunk_of_another_store_is_named(tmp_path, compressor):
    X, y = two_classes(500)
    group = zarr.open_group(tmp_path / "s", mode="w", zarr_format=2)
    group.create_array("X", data=X, chunks=(100, 6), compressors=compressor)
    group.create_array("y", data=y)
    (tmp_path / "s/X/2.0").write_bytes((tmp_path / "s/X/2.0").read_bytes()[:-50])
    assert "Chunk X/2.0 of" in refused("train", tmp_path / "s", "-o", tmp_path / "m")


def test_absent_chunks_of_another_store_are_counted(tmp_path):
    X, y = two_classes(500)
    X[100:300] = 0
    result = invoke("train", plain_store(tmp_path / "s", X, y, (100, 6)), "-o", tmp_path / "m", *QUICK)
    assert result.exit_code == 0
    assert "2 of the 5 chunks of X" in result.stderr


@pytest.mark.parametrize("existed", [False, True])
def test_a_killed_writer_leaves_what_was_there(tmp_path, existed):
    if existed:
        own_store(tmp_path / "s", *two_classes(200))
    script = (
        "import os, sys, numpy as np; from dpoly.store.drafts import create_store\n"
        "with create_store(sys.argv[1], True) as draft:\n"
        "    draft.write('X', np.ones((5, 2))); draft.write('y', np.ones(5)); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "s"]).returncode == -signal.SIGKILL
    (partial,) = tmp_path.glob("s.partial-*")
    assert "incomplete" in refused("inspect", partial)
    if existed:
        assert dpoly("inspect", tmp_path / "s", "--verify")["rows"] == 200
    else:
        assert "incomplete" in refused("train", tmp_path / "s", "-o", tmp_path / "m")


def test_only_a_store_is_ever_replaced_and_only_when_asked(tmp_path):
    X, y = two_classes(200)
    own_store(tmp_path / "s", X, y)
    with pytest.raises(DpolyError, match="--overwrite"):
        own_store(tmp_path / "s", X[:50], y[:50])
    own_store(tmp_path / "s", X[:50], y[:50], overwrite=True)
    assert open_store(tmp_path / "s").source().rows == 50
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    with pytest.raises(DpolyError, match="not a store"):
        own_store(tmp_path, X, y, overwrite=True)


def test_a_newer_store_format_is_refused(tmp_path):
    metadata = own_store(tmp_path / "s", *two_classes(100)) / "zarr.json"
    document = json.loads(metadata.read_text())
    document["attributes"]["dpoly"]["format"] = 99
    metadata.write_text(json.dumps(document))
    assert "Upgrade dpoly" in refused("inspect", tmp_path / "s")


def test_relative_paths_work_on_workers_elsewhere(tmp_path, monkeypatch, client):
    X, y = two_classes(300)
    monkeypatch.chdir(tmp_path)
    plain_store("s.zarr", X, y)
    dpoly("train", "s.zarr", "-o", "m", *QUICK, "--scheduler", client.scheduler.address)
    group = zarr.open_group("s.zarr")
    for model in (load("m"), GECOClassifier(4, alpha=0.01).fit(group["X"], group["y"])):
        assert model.score(X, y) > 0.9


def test_a_worker_that_cannot_see_the_store_is_named(tmp_path, monkeypatch, client):
    import dask.array as da

    X, y = two_classes(300)
    monkeypatch.chdir(tmp_path)
    plain_store("only-here.zarr", X, y)
    with pytest.raises(DpolyError, match=r"Worker tcp://127.0.0.1:\d+ cannot see the store .*only-here.zarr"):
        GECOClassifier().fit(da.from_zarr(zarr.open_group("only-here.zarr")["X"]), y)


def test_rows_sorted_by_label_are_as_good_as_shuffled(tmp_path):
    X, y = quadratic(30_000, 300)
    X, y = X.astype("f4"), y > np.quantile(y, 0.9)
    scores = []
    for name, order in (("sorted", np.argsort(y[:24_000], kind="stable")), ("shuffled", np.arange(24_000))):
        store = plain_store(tmp_path / name, X[order], y[order], (3000, 300))
        dpoly("train", store, "-o", tmp_path / "m", "--overwrite", "--neurons", 40)
        scores.append(load(tmp_path / "m").score(X[24_000:], y[24_000:]))
    assert scores[0] == pytest.approx(scores[1], abs=0.007)
    assert min(scores) > 0.94
