"""The functions that run as tasks on a dask worker.

A worker's shelves (its caches of blocks, one for each job) are kept in this module and not as task results,
which dask would spill to disk or move. A shelf lasts as long as dask keeps the result of the `stock` task
that created it, which is called its lease. So a shelf is freed when its job ends, even if the driver is
killed.
"""

import asyncio
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from distributed import get_worker
from distributed.utils import sync
from distributed.utils_comm import gather_from_workers
from numpy.typing import NDArray

from dpoly.engine import share
from dpoly.engine.census import METRIC
from dpoly.engine.machine import return_free_memory
from dpoly.engine.parcel import Parcel, features_of
from dpoly.engine.share import Partial, count_progress, one_blas_thread, to_host
from dpoly.engine.shelf import Abandoned, Assignment, Shelf
from dpoly.errors import DpolyError

T = TypeVar("T")

# This maps (worker address, job id) to (the dask key of the task that created the block cache, the cache).
_shelves: dict[tuple[str, str], tuple[Any, Shelf]] = {}
_worker: Any = None  # This is the worker that last ran a task in this process.


class ChunkMissing(Exception):
    """A chunk of a dask array could not be fetched from any worker that responds."""


def _enter() -> Any:
    """Return the current dask worker, after making its heartbeats report this process's progress counter."""
    global _worker
    _worker = worker = get_worker()
    if METRIC not in worker.metrics:
        worker.metrics = {**worker.metrics, METRIC: lambda _: share.progress}
    return worker


def stock(job: str, lease: Any, assignment: bytes) -> None:
    """Create this worker's block cache for `job` from a pickled `Assignment`, reusing blocks already cached.

    `lease` is this task's own dask key. The cache is freed once dask releases that key.
    """
    worker = _enter()
    _free_released_shelves(worker)
    earlier = _shelves.get((worker.address, job))
    others = (
        shelf.residence
        for (address, name), (_, shelf) in list(_shelves.items())
        if address == worker.address and name != job
    )
    taken = sum(each.kept_bytes + each.cache_bytes for each in others)
    loaded: Assignment = pickle.loads(assignment)
    _shelves[worker.address, job] = lease, Shelf(loaded, earlier and earlier[1], taken)
    if not earlier:
        worker.loop.add_callback(_expire, worker, job)
    count_progress()


def _free_released_shelves(worker: Any) -> None:
    """Free each of this worker's block caches whose creating task dask has released."""
    for name, (lease, shelf) in list(_shelves.items()):
        task = worker.state.tasks.get(lease)
        if name[0] == worker.address and (task is None or task.state in ("released", "forgotten")):
            _shelves.pop(name, None)
            shelf.emptied()
            return_free_memory()


async def _expire(worker: Any, job: str) -> None:
    """Free released block caches twice a second, until this worker has no cache for `job`."""
    while (worker.address, job) in _shelves:
        await asyncio.sleep(0.5)
        _free_released_shelves(worker)


def _shelf(job: str) -> Shelf:
    if (found := _shelves.get((_enter().address, job))) is None:
        raise Abandoned
    return found[1]


@contextmanager
def _errors_without_causes() -> Iterator[None]:
    """Strip the chained causes from a `DpolyError`, so that the error reaches the driver with its own type.

    dask sends an error as a bare Exception if one of its causes cannot be pickled, as is true of aiohttp's
    errors.
    """
    try:
        yield
    except DpolyError as error:
        error.__cause__ = error.__context__ = None
        raise


def run_round(job: str, thread: int, parcel: Parcel, lease: None) -> Partial:
    """Run a round on one thread's blocks. `lease` only makes this task wait for the `stock` task."""
    with _errors_without_causes():
        return _shelf(job).run(parcel.opened(), thread)


def run_share(parcel: Parcel, share: int, rows: Partial) -> Partial:
    """Run a `Deal`'s work on one share, whose regrouped block is in `rows`."""
    _enter()
    with _errors_without_causes():
        return parcel.opened().run(rows, share)


def share_features(rows: Partial) -> NDArray[np.uint8]:
    """Return a packed bit mask of the features that one share's rows use."""
    return features_of([rows[0]])


def used_features(job: str, lease: None) -> NDArray[np.uint8] | None:
    """Return a packed bit mask of the features that this worker's blocks use.

    Returns None if some block has no part in memory, since that block's features are then unknown.
    """
    blocks = _shelf(job).blocks()
    return None if any(block is None for block in blocks) else features_of(blocks)


def merge(combine: Callable[[Partial, Partial], Partial], *parts: Partial) -> Partial:
    with one_blas_thread():
        result, rows, reads = reduce(combine, parts)
    return to_host(result), rows, reads


def call(function: Callable[..., T], plain: list[Any], *shared: Any) -> T:
    """Run one call of `ClusterBackend.map`.

    `plain` holds the ordinary arguments, which are kept out of dask's sight so that dask does not interpret
    them. `shared` holds the arguments that dask fetched from other tasks. Each has None where the other has
    the argument.
    """
    _enter()
    with one_blas_thread(), _errors_without_causes():
        result = function(*(a if b is None else b for a, b in zip(plain, shared, strict=True)))
    count_progress()
    return result


@dataclass(frozen=True)
class Chunk:
    """A handle that returns one chunk of a dask array when it is called on a worker.

    A task fetches the chunk when it needs it, instead of declaring it as a dependency, so that no task needs
    many chunks in memory at once. `patience` is the time limit for fetching, in seconds. `future` exists only
    on the driver, where it keeps the chunk in the cluster's memory.
    """

    key: Any
    patience: float
    future: Any = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunk, (self.key, self.patience)

    def __call__(self) -> Any:
        async def fetched() -> Any:
            holders = await _worker.scheduler.who_has(keys=[self.key])
            return (await gather_from_workers(holders, _worker.rpc))[0][self.key]

        try:
            return _worker.data[self.key]
        except KeyError:
            pass
        try:
            return sync(_worker.loop, fetched, callback_timeout=self.patience)
        except (KeyError, OSError) as error:
            raise ChunkMissing from error
