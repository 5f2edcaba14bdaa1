"""Seeded trials of train, predict and vca on real workers that are killed, frozen, paused and added, while the
storage fails. Each must end within its limit, with the undisturbed result or a clear error and a checkpoint.

The commands run in this process, and all trials share one cluster. The store is on a web server that fails on demand.
The job "descend" is a fit by stochastic descent, first of GECO's network and then of product layers.
"""

import faulthandler
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import click
import dask.config
import numpy as np
import pandas as pd
import psutil
from click.testing import CliRunner
from harness.running import two_workers

from dpoly import load
from dpoly.cli import main as dpoly
from dpoly.geco import plan
from dpoly.models.schema import Schema
from dpoly.store.drafts import create_store

LIMIT_SECONDS, WORKERS, ROWS = 180, 2, 65_536
FAULTS = ("kill", "freeze", "pause", "join", "brief storage errors", "storage outage")
CHANCES = (0.22, 0.22, 0.18, 0.15, 0.16, 0.07)
SETTINGS = {
    "dpoly.worker-silence": "3s",
    "dpoly.timeout": "20s",
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
}
COMMANDS = {
    "train": ["--neurons", 3, "--alpha", 0.01, "--block-size", 1, "--tol", 1e-2],
    "descend": ["--neurons", 3, "--curves", "--layers", 2],
    "predict": ["--probabilities"],
    "vca": ["--task", "transform", "--max-degree", 3, "--tol", 0.05],
}
# With these constants of geco/plan.py, the small store is trained by the stochastic descent that many rows get.
MANY_ROWS = {"ROUND_WORK": 1e6, "SAMPLE_ROWS": 6000, "STEP_WORK": 1e5, "BRIEF_SHARE": 1}


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self):
        return self.send_error(503) if time.monotonic() < self.server.down_until else super().send_head()


class Server(ThreadingHTTPServer):
    down_until, request_queue_size = 0.0, 128

    def handle_error(self, *_):
        """Ignore the broken connections that a killed worker leaves."""


def fill_memory(seconds, dask_worker):
    """Take so much of the worker's memory, for some seconds, that dask pauses the worker."""
    spare = 0.85 * dask_worker.memory_manager.memory_limit - psutil.Process().memory_info().rss
    dask_worker.loop.call_later(seconds, [np.ones(max(int(spare), 0), np.uint8)].clear)


def send(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


class Faults:
    """Causes faults while a command runs, and restores the cluster afterwards."""

    def __init__(self, client, server):
        self.client, self.server, self.thaws = client, server, []

    def bring_about(self, fault, rng):
        nanny = rng.choice(list(self.client.cluster.workers.values()))
        pid, seconds = nanny.pid, rng.choice([1, 4, 8])
        if fault == "join":
            self.client.cluster.scale(len(self.client.cluster.workers) + 1)
        elif "storage" in fault:
            self.server.down_until = time.monotonic() + (0.5 if "brief" in fault else LIMIT_SECONDS)
        elif pid is None:  # The worker has been killed, and its nanny is starting another.
            return False
        elif fault == "kill":
            send(pid, signal.SIGKILL)
        elif fault == "freeze":
            send(pid, signal.SIGSTOP)
            self.thaws.append(threading.Timer(seconds, send, (pid, signal.SIGCONT)))
            self.thaws[-1].start()
        else:
            run = partial(self.client.run, workers=[nanny.worker_address], on_error="ignore")
            self.client.loop.add_callback(run, fill_memory, seconds)
        return True

    @contextmanager
    def during(self, seconds, rng):
        """Cause one to three faults within `seconds`, and yield a list that collects the faults that took place."""
        done, met = threading.Event(), []

        def disturb():
            for pause in np.diff([0, *np.sort(rng.uniform(0, 0.8 * seconds, rng.integers(1, 4)))]):
                if not done.wait(pause) and self.bring_about(
                    fault := str(rng.choice(FAULTS, p=CHANCES)), rng
                ):
                    met.append(fault)

        (thread := threading.Thread(target=disturb)).start()
        try:
            yield met
        finally:
            done.set()
            thread.join()
            self.server.down_until = 0
            while self.thaws:
                (thaw := self.thaws.pop()).cancel()
                send(*thaw.args)
            self.client.cluster.scale(WORKERS)


class Trials:
    def __init__(self, folder, url, address, X):
        self.folder, self.url, self.address, self.X = folder, url, address, X

    def run(self, command, streams, name, *more):
        """Run a job with every pass on the workers. With `streams`, they read each block again in every pass."""
        model = [self.folder / "train-False"] if command == "predict" else []
        arguments = [
            "train" if command == "descend" else command,
            *model,
            self.url,
            "-o",
            self.output(command, name),
            *COMMANDS[command],
            *more,
        ]
        with (
            mock.patch("dpoly.geco.planner._Planner.driver_share", lambda self: 0.0),
            mock.patch.dict(vars(plan), MANY_ROWS if command == "descend" else {}),
            mock.patch("dpoly.engine.memory.KEEP_BELOW", 0 if streams else 0.7),
        ):
            arguments += ["--scheduler", self.address, "--json"]
            return CliRunner().invoke(dpoly, list(map(str, arguments)), catch_exceptions=False)

    def output(self, command, name):
        return self.folder / (name + ".parquet" * (command == "predict"))

    def result(self, command, name):
        if command == "predict":
            return pd.read_parquet(self.output(command, name)).to_numpy(float)
        model = load(self.output(command, name))
        return np.abs(model.transform(self.X)) if command == "vca" else model.decision_function(self.X)

    def outcome(self, command, streams, name, ended):
        """Describe how the command ended. An assertion fails unless its result or its error is the expected one."""
        outcome = "undisturbed result"
        if ended.exit_code:
            assert "Error: " in ended.stderr and "503" in ended.stderr, ended.stderr
            assert not list(self.folder.glob(self.output(command, name).name + "*partial*"))
            assert not self.output(command, name).exists()
            if "A checkpoint is in" not in ended.stderr:
                assert command in ("predict", "vca") or "step 1" not in ended.stderr, ended.stderr
                return "clear error, with no step to save"
            resumed = self.run(command, False, name, "--checkpoint", self.folder / f"{name}.checkpoint")
            assert json.loads(resumed.stdout)["resumed_at_step"]
            outcome = "clear error, and the undisturbed result from the checkpoint"
        expected = self.result(command, f"{command}-False")
        np.testing.assert_allclose(self.result(command, name), expected, atol=1e-6)
        return outcome


def write_store(path):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROWS, 4))
    X[:, 0] = X[:, 1] * X[:, 2]
    with create_store(path) as draft:
        draft.schema = Schema(4)
        draft.array("X", X.shape, X.dtype, 16_384)[...] = X
        draft.write("y", X[:, 1] ** 2 - X[:, 2] ** 2 + X[:, 3] + rng.standard_normal(ROWS) > 0)
    return X[:1000]


@click.command(help=__doc__)
@click.argument("jobs", nargs=-1, type=click.Choice(list(COMMANDS)))
@click.option("--trials", "count", default=200)
@click.option("--first-seed", "first", default=0)
def main(jobs, count, first):
    # The job "predict" uses the model that the job "train" makes.
    jobs = [job for job in COMMANDS if not jobs or job in jobs or (job == "train" and "predict" in jobs)]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(("127.0.0.1", 0), partial(Files, directory=folder)) as server,
        dask.config.set(SETTINGS),
        two_workers(memory_limit="750MB") as backend,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, address = f"http://127.0.0.1:{server.server_port}/s", backend.client.scheduler.address
        trials = Trials(Path(folder), url, address, write_store(f"{folder}/s"))
        faults, usual = Faults(backend.client, server), {}
        kinds = [(job, streams) for streams in (False, True) for job in jobs]
        for kind in kinds * 2:
            start = time.monotonic()
            ended = trials.run(*kind, "{}-{}".format(*kind), "--overwrite")
            assert not ended.exit_code, ended.stderr
            usual[kind] = time.monotonic() - start
        outcomes, met_in_all, longest = Counter(), Counter(), 0.0
        for seed in range(first, first + count):
            kind, rng, met = kinds[seed % len(kinds)], np.random.default_rng(seed), []
            while not met:  # A command that ends before its first fault is run again.
                faulthandler.dump_traceback_later(LIMIT_SECONDS, exit=True, file=sys.__stderr__)
                trials.output(kind[0], f"{seed}").unlink(missing_ok=True)
                with faults.during(usual[kind], rng) as met:
                    start, ended = time.monotonic(), trials.run(*kind, f"{seed}")
                    seconds = time.monotonic() - start
                outcome = trials.outcome(*kind, f"{seed}", ended)
            outcomes[kind[0], outcome] += 1
            met_in_all.update(met)
            longest = max(longest, seconds)
            print(
                f"{seed} {kind[0]}{' streaming' * kind[1]}, {', '.join(met)}: {outcome} ({seconds:.1f} s)",
                flush=True,
            )
        faulthandler.cancel_dump_traceback_later()
    print(
        dict(met_in_all),
        *(f"{command}: {n} {outcome}" for (command, outcome), n in sorted(outcomes.items())),
        sep="\n",
    )
    print(f"The longest trial took {longest:.0f} s.")


if __name__ == "__main__":
    main()
