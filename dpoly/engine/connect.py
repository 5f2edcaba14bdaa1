"""Chooses where to compute: on a running dask cluster, on a new local cluster, or in this process."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from dpoly.engine.launch import ENVIRONMENT, signals_deferred, start_fork_server
from dpoly.engine.local import LocalBackend
from dpoly.engine.machine import memory_limit
from dpoly.engine.protocol import Backend
from dpoly.errors import ClusterError, DpolyError

DASHBOARD = "127.0.0.1:8787"
# Local workers run this script at start-up. They then ignore Ctrl-C, so that only the driver handles it.
_LEAVE_CTRL_C_TO_THE_DRIVER = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"


@dataclass(frozen=True)
class Where:
    """The command-line options that choose the cluster and configure it."""

    scheduler: str | None = None
    scheduler_file: str | None = None
    workers: int | None = None
    memory_limit: str | None = None
    dashboard_address: str | None = None
    tls_ca_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    def __post_init__(self) -> None:
        if self.scheduler and self.scheduler_file:
            raise DpolyError("Give --scheduler or --scheduler-file, not both.")
        if (self.scheduler or self.scheduler_file) and self._has_local_options:
            raise DpolyError(
                "--workers, --memory-limit and --dashboard-address set up a local cluster. Leave them out to use "
                "a running scheduler."
            )
        if self.workers == 0 and self.dashboard_address:
            raise DpolyError("With --workers 0 there is no dashboard. Leave --dashboard-address out.")
        if (self.tls_ca_file or self.tls_cert or self.tls_key) and not (
            self.remote and self.tls_ca_file and self.tls_cert
        ):
            raise DpolyError(
                "TLS needs a running scheduler, --tls-ca-file and --tls-cert, and perhaps --tls-key."
            )
        try:
            self.memory_bytes  # noqa: B018
        except ValueError:
            raise DpolyError(f"--memory-limit needs a size such as 4GB, not {self.memory_limit!r}.") from None

    @property
    def _has_local_options(self) -> bool:
        """Whether any option was given that applies only to a local cluster or to computing in process."""
        return self.workers is not None or bool(self.memory_limit or self.dashboard_address)

    @property
    def remote(self) -> dict[str, str]:
        """The keyword argument with which `distributed.Client` connects to a running scheduler, or {} for none.

        The value comes from the options, or else from dask's configuration.
        """
        given = {"address": self.scheduler, "scheduler_file": self.scheduler_file}
        if not any(given.values()) and not self._has_local_options:
            given = {
                key: dask.config.get(name, None)
                for key, name in zip(given, _SCHEDULER_CONFIG_KEYS, strict=True)
            }
        return next(({key: value} for key, value in given.items() if value), {})

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_bytes(self.memory_limit)


_SCHEDULER_CONFIG_KEYS = ("scheduler-address", "scheduler-file")


@contextmanager
def connect(where: Where, tell: Callable[[str], None] | None = None) -> Iterator[Backend]:
    """Yield the backend that `where` describes, and close any client or local cluster afterwards.

    `tell` receives messages about excluded workers and long waits. Without it, the messages are logged.
    """
    if where.workers == 0:
        yield LocalBackend(memory=where.memory_bytes)
        return
    from dpoly.engine.cluster import ClusterBackend

    with _remote_client(where) if where.remote else _local_client(where) as client:
        yield ClusterBackend(client, tell)


def current_backend() -> Backend:
    """Return a backend for the current `distributed.Client`, or for this process if there is no client."""
    from distributed import Client

    from dpoly.engine.cluster import ClusterBackend

    try:
        client = Client.current()
    except ValueError:
        return LocalBackend()
    _secede_if_in_task()
    return ClusterBackend(client)


def _secede_if_in_task() -> None:
    """If this code runs inside a dask task, as under joblib, give up the task's slot in the worker's thread pool.

    Otherwise the tasks that the fit submits might find no free thread to run on.
    """
    from distributed import get_worker, secede

    # dask raises one of these errors if this thread is not running a task.
    with suppress(ValueError, AttributeError):
        worker = get_worker()
        if worker.state.tasks[worker.get_current_task()].state == "executing":
            secede()


@contextmanager
def _remote_client(where: Where) -> Iterator[Any]:
    from distributed import Client, Security

    (name,) = where.remote.values()
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    deadline = time.monotonic() + seconds
    # dask would wait for a missing scheduler file for ever, so the wait is done here, with a time limit.
    while "scheduler_file" in where.remote and not Path(name).is_file():
        if time.monotonic() > deadline:
            raise ClusterError(
                f"There is no scheduler file {name}. Start the scheduler with --scheduler-file {name}."
            )
        time.sleep(0.2)
    security = None
    if where.tls_cert:
        files = {
            "tls_ca_file": where.tls_ca_file,
            "tls_client_cert": where.tls_cert,
            "tls_client_key": where.tls_key,
        }
        security = Security(require_encryption=True, **files)
    # A client that failed to connect must be closed too, or the process hangs at exit. So the object is
    # created before `__init__` is called, which keeps a reference to it if `__init__` raises.
    client = Client.__new__(Client)
    try:
        Client.__init__(client, **where.remote, security=security, timeout=seconds, set_as_default=False)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        with suppress(AttributeError):
            _close(client)
        raise ClusterError(
            f"Cannot connect to the scheduler {name} ({error.__cause__ or error}). Check that it runs there; for a "
            "tls:// address, give --tls-ca-file, --tls-cert and --tls-key."
        ) from error
    try:
        yield client
    finally:
        _close(client)


@contextmanager
def _local_client(where: Where) -> Iterator[Any]:
    method = start_fork_server()
    settings = {f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in ENVIRONMENT.items()}
    with ExitStack() as stack:
        stack.enter_context(
            dask.config.set({**settings, "distributed.worker.multiprocessing-method": method})
        )
        from distributed import Client

        with signals_deferred():
            stack.callback(_close, cluster := _local_cluster(where))
            stack.callback(_close, client := Client(cluster, direct_to_workers=True, set_as_default=False))
        scheduler = cluster.scheduler
        for stream in (
            client.scheduler_comm,
            *scheduler.client_comms.values(),
            *scheduler.stream_comms.values(),
        ):
            # This turns off dask's batching of messages. A pass over the data is a few messages in sequence,
            # and batching would delay each of them.
            stream.interval = 0
        yield client


def _local_cluster(where: Where) -> Any:
    from distributed import LocalCluster
    from distributed.deploy.utils import nprocesses_nthreads

    workers, threads = (
        nprocesses_nthreads() if where.workers is None else (where.workers, _threads_each(where.workers))
    )
    with warnings.catch_warnings():
        if where.dashboard_address is None:
            warnings.filterwarnings("ignore", "Port .* is already in use")
        try:
            return LocalCluster(
                n_workers=workers,
                threads_per_worker=threads,
                memory_limit=memory_limit() // workers if where.memory_limit is None else where.memory_bytes,
                host="127.0.0.1",
                dashboard_address=where.dashboard_address or DASHBOARD,
                silence_logs=logging.CRITICAL,
                preload=_LEAVE_CTRL_C_TO_THE_DRIVER,
                # Workers would inherit the environment from when the fork server started, so the current one
                # is passed explicitly.
                env={**os.environ, **ENVIRONMENT},
            )
        except (OSError, RuntimeError) as error:
            raise ClusterError(
                f"Cannot start a local cluster ({error}). Check --memory-limit, or try --workers 0."
            ) from error


def _threads_each(workers: int) -> int:
    from dask.system import CPU_COUNT

    return max(CPU_COUNT // workers, 1)


def _close(resource: Any) -> None:
    """Close a client or a cluster, and only log a failure to do so.

    Closing fails when the other end is already gone, and that failure must not hide the error that ended the
    job.
    """
    try:
        resource.close(timeout=5)
    except (OSError, RuntimeError):
        logging.getLogger(__name__).debug("Could not close %s", resource, exc_info=True)
