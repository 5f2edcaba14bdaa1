"""Starts the fork server: a process that imports the libraries once, and forks a local cluster's workers.

A command starts the server before its own slow imports, so that the two run in parallel. This module
therefore imports only the standard library.
"""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread

# These environment variables are set for the workers of a local cluster.
ENVIRONMENT = {
    # With dask's default thresholds, malloc returns every freed array to the operating system, so each new
    # temporary array causes page faults. These higher thresholds, in bytes, let malloc reuse the memory.
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**23),
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # dask gives its workers this same hash seed by default.
    "PYTHONHASHSEED": "6640",
}


def start_fork_server() -> str:
    """Start the fork server, and return the multiprocessing start method for the workers.

    The method is "forkserver", or "spawn" on platforms that cannot fork.
    """
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return "spawn"
    from multiprocessing import forkserver, resource_tracker

    # Starting the resource tracker unblocks SIGINT, so it is started before the signal is blocked below.
    resource_tracker.ensure_running()
    forkserver.set_forkserver_preload(["dpoly.engine.preload"])
    before = dict(os.environ)
    # The server and its workers inherit this signal mask, so from their start only the driver receives
    # Ctrl-C.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        os.environ.update(ENVIRONMENT)
        forkserver.ensure_running()
    finally:
        for name in ENVIRONMENT.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return "forkserver"


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Delay Ctrl-C and SIGTERM until the `with` body ends, because a half-started cluster cannot be closed."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for first in caught[:1]:
            signal.raise_signal(first)
