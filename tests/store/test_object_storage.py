"""Stores, models and checkpoints on an S3 server on loopback."""

import json
from pathlib import Path

import deltalake
import fsspec
import numpy as np
import pandas as pd
import pytest
from helpers import dpoly, imported, own_store, refused, two_classes

from dpoly import DpolyError, GECOClassifier, load
from dpoly.files import atomic_write
from dpoly.models.schema import Schema
from dpoly.store.drafts import create_store


@pytest.fixture(scope="module")
def s3(moto_server):
    """Creates the bucket that all tests of this module write to."""
    fsspec.filesystem("s3").makedirs("bucket", exist_ok=True)


def test_a_whole_job_on_s3(s3, processes):
    X, y = two_classes()
    own_store("s3://bucket/job/s.zarr", X, y, chunk_rows=300)
    train = [
        "train",
        "s3://bucket/job/s.zarr",
        "-o",
        "s3://bucket/job/m",
        "--alpha",
        0.01,
        "--tol",
        1e-3,
        "--checkpoint",
        "s3://bucket/job/c",
    ]
    driver = processes.dpoly(
        *train,
        "--report",
        "s3://bucket/job/r.html",
        "--workers",
        1,
        "--dashboard-address",
        "127.0.0.1:0",
        "--json",
    )
    printed, errors = driver.communicate()
    assert driver.returncode == 0, errors
    expected = GECOClassifier(alpha=0.01, tol=1e-3).fit(X, y)
    np.testing.assert_allclose(
        load("s3://bucket/job/m").predict_proba(X), expected.predict_proba(X), atol=1e-9
    )
    assert "--overwrite" in refused(*train)
    assert dpoly(*train, "--overwrite")["resumed_at_step"] == json.loads(printed)["steps"]
    assert dpoly("evaluate", "s3://bucket/job/m", "s3://bucket/job/s.zarr")["accuracy"] == expected.score(
        X, y
    )
    dpoly("predict", "s3://bucket/job/m", "s3://bucket/job/s.zarr", "-o", "s3://bucket/job/p.csv")
    fs = fsspec.filesystem("s3")
    assert sorted(name.rpartition("/")[2] for name in fs.ls("bucket/job", refresh=True)) == [
        "c",
        "m",
        "p.csv",
        "r.html",
        "s.zarr",
    ]
    assert fs.cat("bucket/job/p.csv").split()[1:] == [b"%d" % label for label in expected.predict(X)]


def test_replacing_and_damaging_a_store_on_s3(s3):
    X, y = two_classes()
    own_store("s3://bucket/s.zarr", X, y)
    with pytest.raises(KeyboardInterrupt), create_store("s3://bucket/s.zarr", overwrite=True) as draft:
        draft.write("X", X[:5])
        raise KeyboardInterrupt
    assert dpoly("inspect", "s3://bucket/s.zarr", "--verify")["rows"] == 600
    own_store("s3://bucket/s.zarr", X[:300], y[:300], overwrite=True)
    fs = fsspec.filesystem("s3")
    fs.invalidate_cache()
    assert len(fs.find("bucket/s.zarr/X/c")) == 3
    fs.rm("bucket/s.zarr/X/c/1/0")
    assert "Chunk X/c/1/0" in refused("inspect", "s3://bucket/s.zarr")
    # Older versions of s3fs do not say that the bucket is missing, so either message is accepted.
    message = refused("inspect", "s3://no-bucket/s.zarr")
    assert "bucket does not exist" in message or "There is no s3://no-bucket/s.zarr" in message


@pytest.mark.parametrize("cut_at", ["pipe_file", "rm_file", "cp_file"])
def test_an_overwrite_that_is_cut_off_leaves_one_whole_store(s3, monkeypatch, cut_at):
    (X, y), url = two_classes(), f"s3://bucket/{cut_at}/s.zarr"
    own_store(url, X[:200], y[:200], chunk_rows=200)

    def cut(*args, **kwargs):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(fsspec.filesystem("s3"), cut_at, cut)
    with pytest.raises(KeyboardInterrupt) as caught:
        own_store(url, X[:100], y[:100], overwrite=True)
    kept = caught.value.__notes__[0].removeprefix("The result is in ").removesuffix(".")
    assert dpoly("inspect", kept, "--verify")["rows"] == 100
    assert dpoly("inspect", url, "--verify")["rows"] == (200 if cut_at == "pipe_file" else 100)
    own_store(url, X[:50], y[:50], overwrite=True)
    assert dpoly("inspect", url, "--verify")["rows"] == 50
    # If the interrupted overwrite had already redirected readers to its draft, the next overwrite removed
    # that draft.
    left = [f"s3://{name}" for name in fsspec.filesystem("s3").ls(f"bucket/{cut_at}", refresh=True)]
    assert left == ([url, kept] if cut_at == "pipe_file" else [url])


def test_two_writers_on_s3_destroy_nothing(s3, tmp_path, monkeypatch):
    (X, y), fs = two_classes(), fsspec.filesystem("s3")
    with pytest.raises(DpolyError, match="written by something else") as caught:  # noqa: SIM117
        with create_store("s3://bucket/two/s.zarr") as draft:
            draft.schema = Schema(6)
            draft.write("X", X[:50])
            own_store("s3://bucket/two/s.zarr", X[:80], y[:80])
    urls = "s3://bucket/two/s.zarr", caught.value.kept
    assert [dpoly("inspect", url, "--verify")["rows"] for url in urls] == [80, 50]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DpolyError) as caught, atomic_write("s3://bucket/two/p.csv", False) as file:
        file.write(b"later")
        fs.pipe_file("bucket/two/p.csv", b"first")
    assert [fs.cat_file("bucket/two/p.csv"), Path(caught.value.kept).read_bytes()] == [b"first", b"later"]


def test_every_spelling_of_a_folder_on_s3_gives_its_columns(s3, tmp_path):
    for year in (2023, 2024):
        pd.DataFrame({"a": [1.5], "y": [0]}).to_orc(tmp_path / "0.orc")
        fsspec.filesystem("s3").put_file(tmp_path / "0.orc", f"bucket/years/year={year}/0.orc")
    for source in ("s3://bucket/years/", "s3a://bucket/years", "s3a://bucket/years/*/*.orc"):
        assert imported(tmp_path, source, "--target", "y")["year"].tolist() == [2023, 2024]


def test_a_delta_table_on_s3(s3, tmp_path):
    table = pd.DataFrame({"a": [1.0, 2.0], "site": ["n e", "s"], "y": [0, 1]})
    for mode in ("append", "overwrite"):
        deltalake.write_deltalake(tmp_path / "t", table, mode=mode, partition_by="site")
    fsspec.filesystem("s3").put(str(tmp_path / "t"), "bucket/delta", recursive=True)
    found = imported(tmp_path, "s3://bucket/delta", "--target", "y").sort_values("a")
    assert (
        imported(tmp_path, "s3a://bucket/delta/*/*.parquet", "--target", "y").sort_values("a").equals(found)
    )
    assert found[["a", "site=n e"]].to_numpy().tolist() == [[1, 1], [2, 0]]
