"""A process that imports a worker's libraries once, and from which a local cluster's workers are forked.

A command starts it before its own imports, so that the two overlap. This module therefore imports no library.
"""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread

ENVIRONMENT = {
    # Under dask's settings, malloc returns every freed array to the system, and each tile then pays page faults.
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**23),
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "6640",  # This is dask's own choice for its workers.
}


def start_fork_server() -> str:
    """Returns how workers are to be started, which is "spawn" where processes cannot be forked."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return "spawn"
    from multiprocessing import forkserver, resource_tracker

    resource_tracker.ensure_running()  # It would undo the mask below.
    forkserver.set_forkserver_preload(["dpoly.engine.preload"])
    before = dict(os.environ)
    # The server and its workers inherit the mask, which leaves Ctrl-C to the driver from their first moment.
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
    """Ctrl-C and SIGTERM take effect after the block, since a cluster that is half started cannot be closed."""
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
