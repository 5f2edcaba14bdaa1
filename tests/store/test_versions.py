"""Storage that changes, fails or fills up during a job, and two commands that write to the same place."""

import itertools
import os
import resource
import signal
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import zarr
from helpers import dpoly, own_store, plain_store, refused, two_classes, until
from processes import listening

from dpoly import DpolyError, load
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.local import LocalBackend
from dpoly.engine.memory import BASELINE, RUN_BELOW, thread_bytes
from dpoly.errors import StorageError
from dpoly.geco.settings import Settings
from dpoly.jobs.apply import apply
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit
from dpoly.jobs.prepare import prepare
from dpoly.models.model import load_model
from dpoly.models.novelty import Novelty
from dpoly.models.schema import Schema
from dpoly.readers.locate import expand
from dpoly.store import versions
from dpoly.store.drafts import create_store
from dpoly.store.opening import open_store
from dpoly.store.zarr_arrays import require_visible

SETTINGS = Settings(n_neurons=3, alpha=0.01, block_size=1, tol=1e-3)
ARGUMENTS = ["--neurons", 3, "--alpha", 0.01, "--block-size", 1, "--tol", 1e-3]
X, Y = two_classes(9000, 24, noise=1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A store, and the file of its model."""
    folder = tmp_path_factory.mktemp("versions")
    dpoly("train", store := own_store(folder / "s", X, Y, chunk_rows=2048), "-o", folder / "m", *ARGUMENTS)
    return store, folder / "m"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("dpoly.files.RETRY_SECONDS", (0,))


def streaming(source):
    """A backend with too little memory to keep any block, so that every pass reads the store again."""
    prepared = prepare(LocalBackend(), source, SETTINGS)
    return LocalBackend(
        1, int((BASELINE + thread_bytes(prepared.loaders, prepared.workspace())) / RUN_BELOW) + 9
    )


def after_step(step, action):
    """Observers that call `action` after the given step of a fit."""
    return [lambda record: record.step == step and action()]


CHANGES = {
    "replaced": lambda path: own_store(path, -X, Y, overwrite=True, chunk_rows=2048),
    "narrower": lambda path: own_store(path, X[:, :5], Y, overwrite=True),
    "by zarr": lambda path: plain_store(path, -X, Y, (2048, 24)),
    "one value": lambda path: zarr.open_group(path)["X"].set_basic_selection((8999, 0), 7.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_store_that_changes_under_a_job_is_an_error(no_driver_copy, tmp_path, client, trained, change):
    source = open_store(own_store(path := tmp_path / "a", X, Y, chunk_rows=2048)).source()
    with pytest.raises(DpolyError, match="replaced or changed while it was being read"):
        fit(streaming(source), source, SETTINGS, observers=after_step(2, partial(CHANGES[change], path)))
    source = open_store(own_store(path := tmp_path / "b", X, Y, chunk_rows=2048)).source()
    pieces = apply(ClusterBackend(client), load_model(trained[1]), source, "decision", Novelty())
    next(pieces)
    CHANGES[change](path)
    with pytest.raises(DpolyError, match="replaced or changed while it was being read"):
        list(pieces)


def test_a_round_that_fails_while_streaming_leaves_no_reader_behind(trained):
    source = open_store(trained[0]).source()
    prepared = prepare(LocalBackend(), source, SETTINGS)
    with streaming(source).hold(prepared.loaders, prepared.workspace()) as engine:
        # `kept` holds the traceback, so the failed round's frames are not garbage-collected before the check.
        with pytest.raises(ZeroDivisionError) as kept:
            engine.reduce(lambda block: 1 / 0)
        assert kept.traceback
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("dpoly-read")]


def test_a_fit_that_holds_its_rows_does_not_mind(no_driver_copy, tmp_path, trained):
    source = open_store(own_store(path := tmp_path / "s", X, Y)).source()
    result = fit(
        LocalBackend(), source, SETTINGS, observers=after_step(2, partial(CHANGES["replaced"], path))
    )
    np.testing.assert_allclose(result.model.decision(X), load(trained[1]).decision_function(X), atol=1e-9)


def test_a_store_trains_on_a_mount_whose_inode_numbers_change(tmp_path, monkeypatch, trained):
    numbers, stamp = itertools.count(), versions._stamp

    def renumbered(status):
        kept = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return stamp(SimpleNamespace(**kept | {"st_ino": next(numbers)}))

    monkeypatch.setattr(versions, "_stamp", renumbered)
    assert dpoly("train", trained[0], "-o", tmp_path / "m", "--neurons", 0, "--alpha", 1)["rows"] == 9000
    assert next(numbers) > 10


@pytest.mark.parametrize("exchange", [True, False])
def test_a_reader_finds_a_whole_store_while_it_is_replaced(tmp_path, monkeypatch, exchange):
    """Without an atomic swap of two folders, the store is replaced by two renames, and the test reads it after each."""
    seen, rename = [], os.rename

    def rename_and_look(*names):
        rename(*names)
        seen.append(dpoly("inspect", tmp_path / "s", "--verify")["rows"])

    own_store(tmp_path / "s", X[:300], Y[:300])
    monkeypatch.setattr(os, "rename", rename_and_look)
    if not exchange:
        monkeypatch.setattr("dpoly.store.replacing._exchanged", lambda *_: False)
    own_store(tmp_path / "s", X[:200], Y[:200], overwrite=True)
    assert seen == ([] if exchange else [300, 200])
    assert open_store(tmp_path / "s").source().rows == 200
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


def test_the_later_of_two_commands_is_refused_and_its_model_is_kept(processes, tmp_path, trained):
    """The first command waits for a worker, while the second writes the same file."""
    processes.scheduler()
    until(lambda: listening(processes.port))
    slow = processes.dpoly(
        "train", trained[0], "-o", tmp_path / "m.dpoly", *ARGUMENTS, "--scheduler", processes.address
    )
    until(lambda: "Waiting up to" in slow.stderr.readline())
    dpoly("train", trained[0], "-o", tmp_path / "m.dpoly", "--neurons", 0)
    processes.worker()
    errors = slow.communicate()[1]
    (kept,) = tmp_path.glob("m-kept-*.dpoly")
    assert slow.returncode == 1 and f"The result is in {kept}" in errors
    assert (load(tmp_path / "m.dpoly").n_neurons_, load(kept).n_neurons_) == (0, 3)


def test_the_later_of_two_stores_is_kept_beside_the_first(tmp_path):
    with pytest.raises(DpolyError, match="s-kept-"), create_store(tmp_path / "s.zarr") as draft:
        draft.schema = Schema(24)
        draft.write("X", X[:50])
        own_store(tmp_path / "s.zarr", X[:80], Y[:80])
    rows = [open_store(path).source(need_y=False).rows for path in sorted(tmp_path.iterdir())]
    assert rows == [50, 80]


class Files(SimpleHTTPRequestHandler):
    """Serves a folder over HTTP.

    Unless `server.listing` is 200, it is the error status for folders and for absent files. While
    `server.down` is true, every request gets a 503. So does the request for which the iterator `server.fails`
    gives true.
    """

    def log_message(self, *_):
        pass

    def send_head(self):
        if self.server.down or next(self.server.fails, False):
            return self.send_error(503)
        if self.server.listing != 200 and not os.path.isfile(self.translate_path(self.path)):  # noqa: PTH113
            return self.send_error(self.server.listing)
        return super().send_head()


@pytest.fixture
def web(trained):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=trained[0].parent)) as server:
        server.listing, server.down, server.url = 200, False, f"http://127.0.0.1:{server.server_port}/s"
        server.fails = iter(())
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("listing", [200, 403, 404])
def test_a_store_on_a_web_server_trains(tmp_path, client, trained, web, listing):
    web.listing = listing
    dpoly("train", web.url, "-o", tmp_path / "m", *ARGUMENTS, "--scheduler", client.scheduler.address)
    expected = load(trained[1]).decision_function(X)
    np.testing.assert_allclose(load(tmp_path / "m").decision_function(X), expected, atol=1e-9)
    assert dpoly("inspect", web.url + "/", "--verify")["rows"] == 9000
    assert "nothing" in refused("train", web.url + "-nothing", "-o", tmp_path / "other")


def test_one_failed_request_is_not_taken_for_a_missing_file(monkeypatch, web):
    """Each request fails in turn, while the driver and a worker compare their views of the store."""
    monkeypatch.setattr("dpoly.files.RETRY_SECONDS", (0,))
    array = open_store(web.url).group["X"]
    for turn in itertools.count():
        web.fails = iter([False] * turn + [True])
        require_visible(array, LocalBackend(), web.url)
        if any(web.fails):
            break
    assert turn >= 8
    web.fails = iter([True])
    assert len(expand([f"{web.url}/zarr.json"])) == 1


def test_a_file_on_a_failing_web_server_is_not_called_missing(monkeypatch, tmp_path, web):
    monkeypatch.setattr("dpoly.files.RETRY_SECONDS", ())
    web.down = True
    assert "503" in refused("import", f"{web.url}.csv", tmp_path / "s", "--target", "y")


def test_storage_that_fails_in_mid_fit_leaves_a_checkpoint(
    no_driver_copy, monkeypatch, tmp_path, client, trained, web
):
    monkeypatch.setattr("dpoly.engine.memory.KEEP_BELOW", 0)
    source, checkpoints = open_store(web.url).source(), Checkpoints(tmp_path / "c", SETTINGS, rescue=True)
    with pytest.raises(StorageError, match="503") as caught:
        failing = after_step(2, partial(setattr, web, "down", True))
        fit(ClusterBackend(client), source, SETTINGS, checkpoints=checkpoints, observers=failing)
    assert "A checkpoint is in" in caught.value.__notes__[0]
    resumed = dpoly("train", trained[0], "-o", tmp_path / "m", "--checkpoint", tmp_path / "c", *ARGUMENTS)
    assert resumed["resumed_at_step"] == 2
    assert "503" in refused("train", web.url, "-o", tmp_path / "other")


@pytest.mark.parametrize("output", ["model", "p.csv", "p.parquet", "p.zarr"])
def test_a_full_disk_is_named_and_nothing_is_left(tmp_path, monkeypatch, trained, output):
    """A limit of 1,000 bytes on the size of files simulates a full disk."""
    store, model = trained
    # Under the size limit, Python would write truncated .pyc files for any module that it imports.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    command = (
        ["train", store, *ARGUMENTS] if output == "model" else ["predict", model, store, "--probabilities"]
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = refused(*command, "-o", tmp_path / output, "-q")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"Error: Cannot write {tmp_path / output}") and message.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("moment", ["start", "writing"])
def test_ctrl_c_gives_one_message_and_leaves_nothing(processes, tmp_path, trained, moment):
    (folder := tmp_path / "out").mkdir()
    slowly = "import time, dpoly.store.drafts as d; d.Appender.close = lambda self: time.sleep(60)"
    driver = processes.start(
        *(sys.executable, "-c", f"{slowly}; from dpoly.cli import main; main()"),
        *("predict", trained[1], trained[0], "-o", folder / "p.zarr"),
        *(["--workers", 2, "--dashboard-address", "127.0.0.1:0"] if moment == "start" else ["--workers", 0]),
        stderr=-1,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    if moment == "start":
        until(lambda: len(psutil.Process(driver.pid).children(recursive=True)) > 2)
    else:
        until(lambda: list(folder.glob("*/prediction")))
    family = psutil.Process(driver.pid).children(recursive=True)
    os.killpg(driver.pid, signal.SIGINT)
    errors = driver.communicate()[1]
    assert driver.returncode == 130 and errors.endswith("Interrupted.\n") and "Traceback" not in errors
    assert not list(folder.iterdir())
    until(lambda: not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE], 10)
