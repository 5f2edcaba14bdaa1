"""Schedulers, workers and servers as real processes on loopback, which a test may kill."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import dask.config
from distributed import Client, LocalCluster
from forking import ForkedDask
from helpers import until

from dpoly.engine.connect import Where, connect
from dpoly.engine.launch import ENVIRONMENT, start_fork_server


def free_port():
    """A TCP port of the loopback address that nothing is using at this moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    """Whether a server accepts connections on this port of the loopback address."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def users_cluster(workers):
    """A `LocalCluster` such as a user passes to a `Client`. Its workers are forked, so they start quickly.

    Workers that `scale` adds later are forked only inside `forked_workers`.
    """
    with forked_workers():
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            env={**os.environ, **ENVIRONMENT},
        )


def forked_workers():
    """A context in which dask forks new workers from dpoly's fork server, which has imported their libraries."""
    return dask.config.set({"distributed.worker.multiprocessing-method": start_fork_server()})


@contextmanager
def forked_cluster(workers, memory="4GB"):
    """Starts a local cluster as a command does. Yields its backend, its client and a list of its messages."""
    news = []
    where = Where(workers=workers, memory_limit=memory, dashboard_address="127.0.0.1:0")
    with dask.config.set({"dpoly.worker-silence": "3s"}), connect(where, news.append) as backend:
        yield backend, backend.client, news


class Processes:
    """Starts processes in `folder`, with a log file there for each, and kills them all on exit."""

    def __init__(self, folder):
        self.folder, self.started, self.clients = folder, [], []
        self.scheduler_file = folder / "scheduler.json"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()
            process.wait()
        for client in self.clients:
            with suppress(OSError):
                client.close(timeout=1)

    def _next_log(self):
        return self.folder / f"process-{len(self.started)}.log"

    def start(self, *command, env=None, **options):
        """Runs any command. `env` adds to the environment, and `options` go to `subprocess.Popen`."""
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # noqa: PTH120
        with self._next_log().open("w") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.folder, **options}
            environment = {**os.environ, "PATH": path, **(env or {})}
            self.started.append(
                subprocess.Popen(list(map(str, command)), env=environment, text=True, **options)
            )
        return self.started[-1]

    def _dask(self, command, *arguments, env=None):
        """Runs a command of dask. It is forked unless `env` is given, which needs a new interpreter."""
        if env is not None:
            return self.start("dask", command, *arguments, env=env)
        self.started.append(ForkedDask(command, arguments, self.folder, self._next_log()))
        return self.started[-1]

    def dpoly(self, *arguments, **options):
        """Runs a command of dpoly in a new interpreter, with pipes for its output and its errors."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.start(sys.executable, "-m", "dpoly", *arguments, **pipes, **options)

    def scheduler(self, *more, **options):
        """Starts a scheduler. Every scheduler of one test uses the same ports, as after a restart."""
        if not hasattr(self, "port"):
            self.port, self.dashboard = free_port(), f"127.0.0.1:{free_port()}"
        self.address = f"tcp://127.0.0.1:{self.port}"
        loopback = ["--host", "127.0.0.1", "--port", self.port, "--dashboard-address", self.dashboard]
        return self._dask("scheduler", *loopback, "--scheduler-file", self.scheduler_file, *more, **options)

    def worker(self, *more, **options):
        """Starts a worker with one thread and no nanny, so that it stays dead if a test kills it."""
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return self._dask("worker", self.address, "--no-nanny", "--nthreads", 1, *loopback, *more, **options)

    def client(self, workers):
        """Connects a client to the scheduler, and waits until `workers` workers have joined."""
        until(lambda: self.scheduler_file.exists() and self.scheduler_file.stat().st_size)
        self.clients.append(Client(json.loads(self.scheduler_file.read_text())["address"]))
        self.clients[-1].wait_for_workers(workers, timeout=90)
        return self.clients[-1]
