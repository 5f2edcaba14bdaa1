"""Functions that the driver runs on the dask scheduler, mostly to learn the state of the workers.

The scheduler has to import this module, so the module imports only the standard library.
"""

import time
from dataclasses import dataclass
from typing import Any

# The name of every task that dpoly submits starts with this prefix.
PREFIX = "dpoly-"
# A worker's heartbeat reports its progress counter under this name.
METRIC = "dpoly-progress"


@dataclass(frozen=True)
class WorkerSnapshot:
    """A snapshot of one worker's state, as the scheduler knows it.

    - memory, used: the worker's memory limit (0 for none) and the size of its process, in bytes.
    - silent: the seconds since the scheduler last heard from the worker.
    - progress: a counter that changes whenever the worker finishes a block.
    - assigned, executing: how many of dpoly's tasks the worker has been given, and how many it is running.
    """

    threads: int
    memory: int
    used: int
    status: str
    silent: float
    progress: int
    assigned: int
    executing: int


def census(dask_scheduler: Any) -> tuple[dict[str, WorkerSnapshot], int]:
    """Return a snapshot of each worker by address, and a counter that changes whenever any task changes state."""

    def own(tasks: Any) -> int:
        return sum(task.prefix.name.startswith(PREFIX) for task in tasks)

    workers = {
        address: WorkerSnapshot(
            worker.nthreads,
            worker.memory_limit or 0,
            worker.memory.process,
            worker.status.name,
            time.time() - worker.last_seen,
            worker.metrics.get(METRIC, 0),
            own(worker.processing),
            own(worker.executing),
        )
        for address, worker in dask_scheduler.workers.items()
    }
    return workers, dask_scheduler.transition_counter


def dashboard_prefix(dask_scheduler: Any) -> str:
    """Return the dashboard's URL prefix, which the scheduler records only in its Bokeh application."""
    return "".join(getattr(each, "prefix", "") for each in dask_scheduler.http_application.applications)


async def forget(addresses: list[str], dask_scheduler: Any) -> None:
    """Remove the workers at `addresses` from the scheduler, so that dask recomputes the results that they held.

    dask would do this itself, but only after the workers had been silent for minutes.
    """
    for address in addresses:
        await dask_scheduler.remove_worker(address, stimulus_id=f"{PREFIX}silent-{time.time()}")
