"""Schedulers, workers and servers as real processes on loopback, which a test may kill."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import dask.config
from distributed import Client
from helpers import until

from dpoly.engine.connect import Where, connect


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def forked_cluster(workers, memory="4GB"):
    """A command's local cluster, which is quick to start: its backend, its client, and what it tells the user."""
    news = []
    where = Where(workers=workers, memory_limit=memory, dashboard_address="127.0.0.1:0")
    with dask.config.set({"dpoly.worker-silence": "3s"}), connect(where, news.append) as backend:
        yield backend, backend.client, news


class Processes:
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

    def start(self, *command, env=None, **options):
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # noqa: PTH120
        with (self.folder / f"process-{len(self.started)}.log").open("w") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.folder, **options}
            environment = {**os.environ, "PATH": path, **(env or {})}
            self.started.append(
                subprocess.Popen(list(map(str, command)), env=environment, text=True, **options)
            )
        return self.started[-1]

    def dpoly(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.start(sys.executable, "-m", "dpoly", *arguments, **pipes, **options)

    def scheduler(self, *more, **options):
        """A later one has the ports of the first."""
        if not hasattr(self, "port"):
            self.port, self.dashboard = free_port(), f"127.0.0.1:{free_port()}"
        self.address = f"tcp://127.0.0.1:{self.port}"
        loopback = ["--host", "127.0.0.1", "--port", self.port, "--dashboard-address", self.dashboard]
        return self.start(
            "dask", "scheduler", *loopback, "--scheduler-file", self.scheduler_file, *more, **options
        )

    def worker(self, *more, **options):
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return self.start(
            "dask", "worker", self.address, "--no-nanny", "--nthreads", 1, *loopback, *more, **options
        )

    def client(self, workers):
        until(lambda: self.scheduler_file.exists() and self.scheduler_file.stat().st_size)
        self.clients.append(Client(json.loads(self.scheduler_file.read_text())["address"]))
        self.clients[-1].wait_for_workers(workers, timeout=90)
        return self.clients[-1]
