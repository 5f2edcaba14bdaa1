"""Storage in which a call fails. Any earlier output must stay intact, and finished work must not be lost: it
is either at its destination, or at a place that the error message names.

By default, a subset of the cases runs. With EVERY_CALL=1 in the environment, every call of every case fails
in turn, on moto's S3 server too, which takes many minutes.
"""

import errno
import os
import re
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from helpers import dpoly, invoke, own_store, quadratic, refused, source_of

from dpoly import load
from dpoly.engine.local import LocalBackend
from dpoly.errors import ClusterError
from dpoly.files import atomic_write, write_file
from dpoly.geco.settings import Settings
from dpoly.jobs import fit as fitting
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.store.drafts import Draft
from dpoly.store.opening import open_store

X, Y = quadratic(40, 3)
QUICK = ("--neurons", 0, "--alpha", 1, "--no-curves", "--no-score")
EVERY_CALL = bool(os.environ.get("EVERY_CALL"))
# When one write fails while zarr creates an array, zarr never awaits its other writes, and Python warns of
# that.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    """Runs each test in a folder that holds a store, an .npz file and a model, with an empty temporary folder."""
    for name in ("here", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr("dpoly.files.RETRY_SECONDS", ())
    np.savez("rows.npz", X=X, y=Y)
    dpoly("train", own_store("rows", X, Y), "-o", "model", *QUICK)


def content(location):
    """Reads an output back, and returns its contents, or None if it does not exist.

    A damaged output either raises an error or gives contents that differ from the expected ones.
    """
    fs, path = fsspec.url_to_fs(location)
    fs.invalidate_cache()
    if not (fs.exists(path) or fs.exists(f"{path}.replaced")):
        return None
    if ".zarr" not in location:
        return load(location).predict(X).tolist() if ".dpoly" in location else fs.cat_file(path)
    group = open_store(location).group
    return {name: array[...].tolist() for name, array in group.arrays()}


def kept_locations(message):
    """The locations where an error message says that finished work was kept.

    If the message tells the user to copy a file somewhere, the file is copied first.
    """
    for place, mark in re.findall(r"Cannot write (\S+) .* Copy (\S+) there", message):
        write_file(place, Path(mark).read_bytes(), overwrite=True)
    return re.findall(r"(?:result|store for \S+) is in (\S+)\.", message)


# For each output: the command that writes it, then an object and the name of its function. Once that function
# has returned, the command's work counts as finished.
JOBS = {
    "m.dpoly": (("train", "{}/rows" if EVERY_CALL else "rows", *QUICK, "-o"), fitting, "fit"),
    "p.csv": (("predict", "{}/model", "rows", "-o"), os, "fsync"),
    "s.zarr": (("import", "{}/rows.npz"), Draft, "final_metadata"),
    "p.zarr": (("predict", "model", "rows", "-o"), Draft, "final_metadata"),
}
USUAL = {"m.dpoly": ("disk", "moto"), "p.csv": ("disk", "moto"), "s.zarr": ("disk", "quick_s3")}
CASES = [
    (storage, name, replaces, lasting)
    for storage in ("disk", "quick_s3", "moto")
    for name in JOBS
    for replaces in (True, False)
    for lasting in (False, True)
    if EVERY_CALL or replaces != lasting and storage in USUAL.get(name, ())
]


@pytest.mark.parametrize(("storage", "name", "replaces", "lasting"), CASES)
def test_each_call_fails_in_turn(request, monkeypatch, faults, storage, name, replaces, lasting):
    """Runs a command once for each of its storage calls, from the last to the first, and makes that call fail.

    With `lasting`, all later calls fail too. With `replaces`, an earlier output exists.
    """
    root, (command, owner, last), finished = request.getfixturevalue(storage), JOBS[name], []
    fs = fsspec.url_to_fs(root, auto_mkdir=True)[0] if storage == "disk" else fsspec.filesystem("s3")
    for source in (word.removeprefix("{}/") for word in map(str, command) if "{}" in word):
        fs.put(source, f"{root}/{source}", recursive=True)
    command = [str(word).format(root) for word in command]
    dpoly(*command, f"new-{name}")
    if name == "m.dpoly":
        dpoly("train", "rows", "-o", name, *QUICK, "--alpha", 9)
    elif name == "p.csv":
        Path(name).write_text("earlier")
    else:
        own_store(name, X[:5], Y[:5])
    new, earlier, work = content(f"new-{name}"), content(name) if replaces else None, getattr(owner, last)
    assert new and new != earlier
    monkeypatch.setattr(owner, last, lambda *a, **k: (work(*a, **k), finished.append(True))[0])

    def run(turn):
        output = f"{root}/{turn}/{name}"
        if replaces:
            fs.put(name, output, recursive=True)
        finished.clear()
        with faults.failing(lambda number, _: number == turn or lasting and number > turn) as calls:
            result = invoke(*command, output, *["--overwrite"] * replaces)
        case, was_finished = f"{calls[turn : turn + 1]}: {result.stderr}", bool(finished)
        kept, found = kept_locations(result.stderr), content(output)
        assert found in (earlier, new), case
        assert all(content(each) == new for each in kept), case
        assert found == new if result.exit_code == 0 else kept or not was_finished, case
        return len(calls), was_finished, kept

    count, *_ = run(10**6)
    assert [path.rpartition("/")[2] for path in fs.ls(f"{root}/{10**6}", refresh=True)] == [name]
    assert not list(Path(tempfile.gettempdir()).iterdir())
    all_kept = []
    for turn in reversed(range(count)):
        _, was_finished, kept = run(turn)
        all_kept += kept
        if lasting and not was_finished and not EVERY_CALL:
            break
    # On a disk, dpoly recovers from a single failure to link a new file, so in that case no work needs to be
    # kept.
    assert all_kept or not (replaces or lasting)


@pytest.mark.parametrize("name", ["m.dpoly", "s.zarr"])
def test_a_server_without_conditional_writes_takes_the_output(faults, moto, name):
    command = ("train", "rows", *QUICK, "-o") if name == "m.dpoly" else ("import", "rows.npz")
    with faults.failing(lambda _, call: call.endswith("if absent") and "NotImplemented") as calls:
        dpoly(*command, f"{moto}/{name}")
    assert any(call.endswith("if absent") for call in calls)
    dpoly(*command, name)
    assert content(f"{moto}/{name}") == content(name)


def test_a_server_that_cannot_copy_takes_a_model_and_keeps_a_store(faults, quick_s3):
    with faults.failing(lambda _, call: call.startswith("CopyObject") and "NotImplemented"):
        dpoly("train", "rows", *QUICK, "-o", f"{quick_s3}/m.dpoly", "--overwrite")
        (kept,) = kept_locations(refused("import", "rows.npz", f"{quick_s3}/s.zarr"))
    assert content(f"{quick_s3}/m.dpoly") == load("model").predict(X).tolist()
    assert content(kept) == content(f"{quick_s3}/s.zarr") and len(content(kept)["y"]) == 40


def test_a_model_goes_to_an_ftp_server_or_is_kept(faults, ftp, tmp_path):
    train, expected = ("train", "rows", *QUICK, "-o", f"{ftp}/new/m.dpoly"), load("model").predict(X).tolist()
    dpoly(*train, "--alpha", 9)
    earlier = content(stored := str(tmp_path / "ftp/new/m.dpoly"))
    for command in ("STOR", "RNTO"):
        with faults.failing(lambda _, call, command=command: call == command):
            (kept,) = kept_locations(refused(*train, "--overwrite"))
        assert (content(stored), content(kept)) == (earlier, expected) and Path(kept).parent == Path.cwd()
    dpoly(*train, "--overwrite")
    assert content(stored) == expected != earlier
    assert [path.name for path in Path(stored).parent.iterdir()] == ["m.dpoly"]


@pytest.mark.parametrize("refusing", [r"train.zarr.partial-\w+/zarr.json", "train.zarr/", "test.zarr/"])
def test_both_stores_of_a_split_are_kept(faults, quick_s3, monkeypatch, refusing):
    work, finished = Draft.final_metadata, []
    monkeypatch.setattr(Draft, "final_metadata", lambda draft: finished.append(True) or work(draft))
    with faults.failing(lambda _, call: finished and re.match(f"PutObject {refusing}", call)):
        message = refused("import", "rows.npz", f"{quick_s3}/train.zarr", "--test", f"{quick_s3}/test.zarr")
    stores = kept_locations(message) + [f"{quick_s3}/train.zarr"] * (refusing == "test.zarr/")
    assert sorted(value for store in stores for value in content(store)["y"]) == pytest.approx(sorted(Y))


def test_a_report_and_an_export_are_kept(faults, disk):
    with faults.failing(lambda _, call: call.startswith("open") and re.search(r"\.(html|sql|onnx)", call)):
        message = refused("train", "rows", "-o", f"{disk}/m", "--neurons", 0, "--report", f"{disk}/r.html")
        exports = [
            kept_locations(refused("export", "model", "-o", f"{disk}/m.{kind}")) for kind in ("sql", "onnx")
        ]
    assert f"The model is in {disk}/m." in message and b"</html>" in content(*kept_locations(message))
    for kind, (kept,) in zip(("sql", "onnx"), exports, strict=True):
        dpoly("export", "model", "-o", f"m.{kind}")
        assert content(kept) == content(f"m.{kind}")


def test_a_disk_without_fsync_or_hard_links_takes_the_output(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "fsync", unsupported)
    monkeypatch.setattr(os, "link", unsupported)
    write_file("p.csv", b"whole", overwrite=False)
    assert [path.read_bytes() for path in Path().glob("p.csv*")] == [b"whole"]


def test_other_users_cannot_read_what_waits_to_be_uploaded():
    with atomic_write("memory://waiting.csv", overwrite=True):
        (draft,) = Path(tempfile.gettempdir()).iterdir()
        assert draft.stat().st_mode & 0o077 == 0


def test_ctrl_c_during_an_upload_keeps_the_model(faults, quick_s3, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(fsspec.filesystem("s3"), "put_file", interrupt)
    (kept,) = kept_locations(refused("train", "rows", *QUICK, "-o", f"{quick_s3}/m.dpoly"))
    assert content(kept) == load("model").predict(X).tolist()


def test_checkpoints_that_cannot_be_saved_do_not_end_the_fit(faults, quick_s3):
    before = set(Path().iterdir())
    with faults.failing(lambda _, call: call.startswith("PutObject c/")):
        result = invoke(
            "train", "rows", "--neurons", 2, "--alpha", 0.1, "-o", "m", "--checkpoint", f"{quick_s3}/c"
        )
    assert result.exit_code == 0 and result.stderr.count("The fit goes on") == 1
    assert set(Path().iterdir()) - before == {Path("m")}


def test_the_checkpoint_of_a_fit_that_is_cut_off_is_kept(faults, quick_s3):
    def cut(record):
        if record.step == 2:
            raise ClusterError("The cluster is gone.")

    settings = Settings(n_neurons=3, alpha=0.01, block_size=1)
    checkpoints = Checkpoints(f"{quick_s3}/c", settings, rescue=True)
    with faults.failing(lambda *_: True), pytest.raises(ClusterError) as caught:
        fitting.fit(LocalBackend(), source_of(X, Y), settings, checkpoints=checkpoints, observers=[cut])
    Path(re.search(r"A checkpoint is in (\S+)\.", caught.value.__notes__[0])[1]).rename("checkpoint.dpoly")
    assert Checkpoints(".", settings).saved.state.step >= 1


@pytest.mark.parametrize("command", [("train", "rows", "-o"), ("import", "rows.npz")])
def test_a_web_address_is_refused_before_the_work(command):
    assert "can only read" in refused(*command, "http://127.0.0.1:1/out")
