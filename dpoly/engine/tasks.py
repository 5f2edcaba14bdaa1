"""What runs on a dask worker.

Shelves are kept beside dask's own results, since dask would spill or move them. Each lasts for as long as the
result of the task that stocked it, which is its lease. So it goes with its job, even if the driver is killed.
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

# By worker and job, this has the key of the lease and the shelf.
_shelves: dict[tuple[str, str], tuple[Any, Shelf]] = {}
_worker: Any = None  # This is the worker that last ran a task in this process.


class ChunkMissing(Exception):
    """No worker that answers has a chunk of a dask array."""


def _enter() -> Any:
    """The worker, whose heartbeats now tell of this process's progress."""
    global _worker
    _worker = worker = get_worker()
    if METRIC not in worker.metrics:
        worker.metrics = {**worker.metrics, METRIC: lambda _: share.progress}
    return worker


def stock(job: str, lease: Any, assignment: bytes) -> None:
    worker = _enter()
    _sweep(worker)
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


def _sweep(worker: Any) -> None:
    for name, (lease, shelf) in list(_shelves.items()):
        task = worker.state.tasks.get(lease)
        if name[0] == worker.address and (task is None or task.state in ("released", "forgotten")):
            _shelves.pop(name, None)
            shelf.emptied()
            return_free_memory()


async def _expire(worker: Any, job: str) -> None:
    while (worker.address, job) in _shelves:
        await asyncio.sleep(0.5)
        _sweep(worker)


def _shelf(job: str) -> Shelf:
    if (found := _shelves.get((_enter().address, job))) is None:
        raise Abandoned
    return found[1]


@contextmanager
def _errors_without_causes() -> Iterator[None]:
    """dask sends an error as a bare Exception if one of its causes cannot be pickled, as those of aiohttp cannot."""
    try:
        yield
    except DpolyError as error:
        error.__cause__ = error.__context__ = None
        raise


def run_round(job: str, thread: int, parcel: Parcel, lease: None) -> Partial:
    with _errors_without_causes():
        return _shelf(job).run(parcel.opened(), thread)


def run_share(parcel: Parcel, share: int, rows: Partial) -> Partial:
    _enter()
    with _errors_without_causes():
        return parcel.opened().run(rows, share)


def share_features(rows: Partial) -> NDArray[np.uint8]:
    return features_of([rows[0]])


def used_features(job: str, lease: None) -> NDArray[np.uint8] | None:
    """Those of the worker's blocks, or None unless it has a part of each."""
    blocks = _shelf(job).blocks()
    return None if any(block is None for block in blocks) else features_of(blocks)


def merge(combine: Callable[[Partial, Partial], Partial], *parts: Partial) -> Partial:
    with one_blas_thread():
        result, rows, reads = reduce(combine, parts)
    return to_host(result), rows, reads


def call(function: Callable[..., T], plain: list[Any], *shared: Any) -> T:
    """Call with the arguments that dask resolved put back among those that it was kept away from."""
    _enter()
    with one_blas_thread(), _errors_without_causes():
        result = function(*(a if b is None else b for a, b in zip(plain, shared, strict=True)))
    count_progress()
    return result


@dataclass(frozen=True)
class Chunk:
    """A handle to a chunk of a dask array. On the driver, `future` keeps it in the cluster's memory.

    A task fetches it when it needs it, and does not depend on it, so that no task needs many chunks at once.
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
