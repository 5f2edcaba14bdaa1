"""Workers, schedulers and drivers that die, join, retire or fall silent in mid-fit."""

import os
import signal
import subprocess
import sys
import time

import dask.array as da
import dask.config
import numpy as np
import pytest
from helpers import blocks_held, dpoly, plain_store, refused, source_of, two_classes, until

from dpoly import DpolyError, load
from dpoly.engine.cluster import ClusterBackend
from dpoly.engine.local import LocalBackend
from dpoly.errors import ClusterError
from dpoly.geco.settings import Settings
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit
from dpoly.store.opening import open_store

OPTIONS = {"n_neurons": 6, "alpha": 0.01, "block_size": 1, "tol": 1e-4}
ARGUMENTS = ["--neurons", 6, "--alpha", 0.01, "--block-size", 1, "--tol", 1e-4]
X, Y = two_classes(16_000, 24, noise=1)


@pytest.fixture(scope="module")
def undisturbed():
    """The decision values of a fit in which nothing fails. Every disturbed fit must give the same values."""
    return fit(LocalBackend(), source_of(X, Y), Settings(**OPTIONS)).model.decision(X)


def at_steps(actions):
    """Observers that call `actions[step]` once after that step of a fit, and remove it from `actions`."""
    return [lambda record: actions.pop(record.step, lambda: None)()]


def test_a_fit_outlives_its_workers(no_driver_copy, processes, tmp_path, undisturbed):
    """Worker a is killed, a new worker joins and is given blocks, worker b freezes, and worker c is retired."""
    processes.scheduler()
    workers = [processes.worker("--name", name) for name in "abc"]
    client = processes.client(3)

    def join():
        processes.worker("--name", "new")
        client.wait_for_workers(3, timeout=90)
        time.sleep(0.6)

    def retire():
        address = {w["name"]: a for a, w in client.scheduler_info(-1)["workers"].items()}
        assert blocks_held(client, [address["new"]])[address["new"]] >= 3
        client.retire_workers([address["c"]], close_workers=True)

    actions = {
        2: workers[0].kill,
        3: join,
        4: lambda: workers[1].send_signal(signal.SIGSTOP),
        5: lambda: (workers[1].kill(), retire()),
    }
    source = open_store(plain_store(tmp_path / "s", X, Y, (1000, 24))).source()
    with dask.config.set({"dpoly.worker-silence": "4s"}):
        model = fit(ClusterBackend(client), source, Settings(**OPTIONS), observers=at_steps(actions)).model
    assert not actions
    np.testing.assert_allclose(model.decision(X), undisturbed, atol=1e-9)


def test_data_given_as_numpy_outlives_every_worker_that_held_it(no_driver_copy, processes, undisturbed):
    processes.scheduler()
    first = processes.worker()
    client, actions = processes.client(1), {3: lambda: (first.kill(), processes.worker())}
    source = source_of(da.from_array(X, (3000, 24)), Y)
    model = fit(ClusterBackend(client), source, Settings(**OPTIONS), observers=at_steps(actions)).model
    assert not actions
    np.testing.assert_allclose(model.decision(X), undisturbed, atol=1e-9)


@pytest.mark.parametrize("victim", ["scheduler", "worker"])
def test_a_lost_cluster_gives_an_error_and_a_checkpoint(
    no_driver_copy, processes, tmp_path, undisturbed, victim
):
    running = {"scheduler": processes.scheduler(), "worker": processes.worker()}
    store, settings = plain_store(tmp_path / "s", X, Y), Settings(**OPTIONS)
    with dask.config.set({"dpoly.timeout": "4s"}):
        backend = ClusterBackend(processes.client(1))
    with pytest.raises(
        ClusterError, match="Lost the scheduler" if victim == "scheduler" else "no workers for 4 s"
    ) as caught:
        checkpoints = Checkpoints(tmp_path / "saved", settings, rescue=True)
        fit(
            backend,
            open_store(store).source(),
            settings,
            checkpoints=checkpoints,
            observers=at_steps({4: running[victim].kill}),
        )
    assert f"--checkpoint {tmp_path / 'saved'}" in caught.value.__notes__[0]
    assert (
        dpoly("train", store, "-o", tmp_path / "m", "--checkpoint", tmp_path / "saved", *ARGUMENTS)[
            "resumed_at_step"
        ]
        == 4
    )
    np.testing.assert_allclose(load(tmp_path / "m").decision_function(X), undisturbed, atol=1e-9)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_stopped_driver_resumes(processes, tmp_path, undisturbed, number):
    command = [
        "train",
        plain_store(tmp_path / "s", X, Y),
        "-o",
        tmp_path / "m",
        "--checkpoint",
        tmp_path / "c",
        *ARGUMENTS,
    ]
    own_group = {
        "start_new_session": True,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    }
    # With no copy of the rows on the driver, the fit lasts long enough to be stopped.
    script = "from dpoly.geco import planner; planner._Planner.driver_share = lambda self: 0.0"
    script += "; from dpoly.cli import main; main()"
    cluster = ["--workers", 1, "--dashboard-address", "127.0.0.1:0"]
    driver = processes.start(
        sys.executable, "-c", script, *command, *cluster, stderr=subprocess.PIPE, **own_group
    )
    until((tmp_path / "c/checkpoint.dpoly").exists, 120)
    # The signal goes to the whole process group, as it does from a terminal or a job scheduler.
    os.killpg(driver.pid, number)
    errors = driver.communicate()[1]
    assert not (tmp_path / "m").exists()
    if number != signal.SIGKILL:
        assert driver.returncode == 128 + number
        assert "A checkpoint is in" in errors
        assert "Traceback" not in errors
    assert dpoly(*command)["resumed_at_step"] >= 1
    np.testing.assert_allclose(load(tmp_path / "m").decision_function(X), undisturbed, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"solver": "greedy"}, {"depth": 3, "early_stopping": True}], ids=str)
def test_a_fit_resumed_after_every_step_is_the_same(tmp_path, options):
    source, settings = (
        source_of(X[:4100, :5], X[:4100, 0] * X[:4100, 1] + Y[:4100]),
        Settings(n_neurons=3, tol=1e-5, **options),
    )
    whole = fit(LocalBackend(), source, settings)

    def stop(record):
        if record.phase in ("search", "fit"):
            raise KeyboardInterrupt

    # A fit can take more steps than its history shows: if a model without curves validates better, the fit
    # starts again, and drops the steps that it took with curves.
    for _ in range(3 * len(whole.history)):
        try:
            resumed = fit(
                LocalBackend(),
                source,
                settings,
                checkpoints=Checkpoints(tmp_path, settings),
                observers=[stop],
            )
            break
        except KeyboardInterrupt:
            continue
    assert [r.step for r in resumed.history if r.step] == [r.step for r in whole.history if r.step]
    np.testing.assert_allclose(resumed.model.decision(X[:, :5]), whole.model.decision(X[:, :5]), atol=1e-7)


def test_a_checkpoint_of_other_data_or_settings_is_refused(tmp_path):
    features = X[:500].copy()
    command = [
        "train",
        plain_store(tmp_path / "s", features, Y[:500]),
        "-o",
        tmp_path / "m",
        "--overwrite",
        "--checkpoint",
        tmp_path / "c",
    ]
    first = dpoly(*command, *ARGUMENTS)
    assert dpoly(*command, *ARGUMENTS)["objective"] == first["objective"]
    assert "seed was 0, and is 1" in refused(*command, *ARGUMENTS, "--seed", 1)
    features[77, 3] += 1e-3
    for changed in ((features, Y[:500]), (X[:500], Y[:500][::-1])):
        plain_store(tmp_path / "s", *changed)
        assert "from other data" in refused(*command, *ARGUMENTS)
    (tmp_path / "c/checkpoint.dpoly").write_bytes(b"PK")
    with pytest.raises(DpolyError, match="damaged"):
        Checkpoints(tmp_path / "c", Settings())
