"""The memory plan of one worker: how many threads it can run, and how much of its blocks it keeps in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dpoly.engine.protocol import Loader, Worker

BASELINE = 200_000_000  # An idle worker with its libraries loaded uses this many bytes.
# A worker's memory use is planned to stay below this fraction of its limit. Above that, dask spills the
# results of other work to disk.
KEEP_BELOW = 0.7
# dask pauses a worker whose memory use reaches this fraction of its limit.
RUN_BELOW = 0.8
# Arrays occupy this many times their own size, because of heap fragmentation.
HEAP_OVERHEAD = 1.1
# At most this fraction of the rows is kept of a block that does not stay whole in memory, because passes over
# a sample use at most about this fraction.
LARGEST_HEAD = 0.25


@dataclass(frozen=True)
class Budget:
    """A worker's memory budget.

    The process needs `working` bytes to run `threads` threads, which leaves `room` bytes for caching blocks.
    """

    threads: int
    working: float
    room: float


def thread_bytes(loaders: Sequence[Loader], workspace: int) -> float:
    """Return the bytes that one thread needs to work on one block while the next block is being built."""
    return max(loader.peak + loader.nbytes for loader in loaders) + workspace


def budget(loaders: Sequence[Loader], worker: Worker, workspace: int) -> Budget:
    """Return the worker's budget with as many threads as fit in its memory, which may be zero.

    A job on a GPU uses at most one thread on each worker.
    """
    each = thread_bytes(loaders, workspace)
    threads = 1 if loaders[0].on_gpu else min(worker.threads, sum(len(loader.items) for loader in loaders))
    if not worker.memory:
        return Budget(threads, BASELINE + threads * each, math.inf)
    threads = max(min(threads, int((RUN_BELOW * worker.memory - BASELINE) // max(each, 1))), 0)
    working = BASELINE + threads * each
    return Budget(
        threads, working, max(KEEP_BELOW * worker.memory - worker.taken - working, 0) / HEAP_OVERHEAD
    )


def too_small(loaders: Sequence[Loader], workspace: int, worker: Worker) -> str | None:
    """Return a message if the worker has too little memory to run even one thread, and otherwise None."""
    if budget(loaders, worker, workspace).threads:
        return None
    needed = (BASELINE + thread_bytes(loaders, workspace)) / RUN_BELOW
    return (
        f"has {worker.memory / 1e6:,.0f} MB, and the job needs a memory limit of {needed / 1e6:,.0f} MB a worker "
        "even when it streams the data. Raise the limit, or use fewer neurons or smaller chunks."
    )


@dataclass(frozen=True)
class Residence:
    """The plan for how much of a worker's blocks stays in memory.

    - nbytes: the total size of the worker's blocks.
    - whole: the fraction of the blocks that are kept whole.
    - head: of each other block, the rows with keys below this value are kept. With None, nothing is kept.
    - cache_share: the fraction of `Loader.cache` that each block may use for row subsets and intermediate
      results.
    - kept_bytes, cache_bytes: the memory that the kept rows take, and the memory that those caches take.
    """

    nbytes: float
    whole: float
    head: float | None
    cache_share: float
    kept_bytes: float
    cache_bytes: float

    @classmethod
    def within(cls, room: float, loaders: Sequence[Loader], counts: Sequence[int]) -> "Residence":
        """Return the plan that fits in `room` bytes, for a worker with `counts[i]` blocks of `loaders[i]`.

        Most rounds use only a sample of the rows. So memory goes first to a sample of every block, then to
        whole blocks, and last to cached row subsets.
        """
        total, fixed, cache = (
            sum(count * getattr(loader, name) for loader, count in zip(loaders, counts, strict=True) if count)
            for name in ("nbytes", "fixed", "cache")
        )
        if total + cache <= room:
            return cls(total, 1.0, 1.0, 1.0, total, cache)
        if total <= room:
            return cls(total, 1.0, 1.0, (room - total) / cache, total, room - total)
        if room <= fixed:
            return cls(total, 0.0, None, 0.0, 0.0, 0.0)
        share = (room - fixed) / (total - fixed)
        head = min(0.9 * share, LARGEST_HEAD)
        return cls(total, (share - head) / (1 - head), head, 0.0, room, 0.0)
