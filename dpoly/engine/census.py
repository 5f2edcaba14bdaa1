"""What the driver asks of the scheduler. These functions run there, so this module imports no library."""

import time
from dataclasses import dataclass
from typing import Any

PREFIX = "dpoly-"  # The name of every task starts so.
METRIC = "dpoly-progress"


@dataclass(frozen=True)
class Sighting:
    """One worker as the scheduler knows it.

    `memory` is its limit and `used` its process's size. It was last heard from `silent` seconds ago. `progress`
    changes whenever it finishes a block. It has been given `assigned` tasks of dpoly, and is running `executing`.
    """

    threads: int
    memory: int
    used: int
    status: str
    silent: float
    progress: int
    assigned: int
    executing: int


def census(dask_scheduler: Any) -> tuple[dict[str, Sighting], int]:
    """Each worker, and a number that changes whenever any task changes its state."""

    def own(tasks: Any) -> int:
        return sum(task.prefix.name.startswith(PREFIX) for task in tasks)

    workers = {
        address: Sighting(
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
    """Only the dashboard's Bokeh application keeps it."""
    return "".join(getattr(each, "prefix", "") for each in dask_scheduler.http_application.applications)


async def forget(addresses: list[str], dask_scheduler: Any) -> None:
    """Give workers up, as dask does after minutes of silence, so that it computes their results again."""
    for address in addresses:
        await dask_scheduler.remove_worker(address, stimulus_id=f"{PREFIX}silent-{time.time()}")
