"""The memory plan of one worker: how many threads can work, and how much of its blocks it keeps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dpoly.engine.protocol import Loader, Worker

BASELINE = 200_000_000  # An idle worker with its libraries loaded uses this many bytes.
# Above this share of its memory limit, a dask worker spills the results of other work to disk.
KEEP_BELOW = 0.7
RUN_BELOW = 0.8  # At this share, dask pauses the worker.
HEAP = 1.1  # With the gaps that the allocator leaves between them, arrays take this many times their size.
LARGEST_HEAD = 0.25  # Sampled rounds take at most about this share of the rows.


@dataclass(frozen=True)
class Budget:
    """So many threads need `working` bytes, which leaves `room` for the blocks that are kept."""

    threads: int
    working: float
    room: float


def thread_bytes(loaders: Sequence[Loader], workspace: int) -> float:
    """What a thread needs to work on one block while it builds the next."""
    return max(loader.peak + loader.nbytes for loader in loaders) + workspace


def budget(loaders: Sequence[Loader], worker: Worker, workspace: int) -> Budget:
    """With as many threads as fit, which may be none. One thread drives a GPU."""
    each = thread_bytes(loaders, workspace)
    threads = 1 if loaders[0].on_gpu else min(worker.threads, sum(len(loader.items) for loader in loaders))
    if not worker.memory:
        return Budget(threads, BASELINE + threads * each, math.inf)
    threads = max(min(threads, int((RUN_BELOW * worker.memory - BASELINE) // max(each, 1))), 0)
    working = BASELINE + threads * each
    return Budget(threads, working, max(KEEP_BELOW * worker.memory - worker.taken - working, 0) / HEAP)


def too_small(loaders: Sequence[Loader], workspace: int, worker: Worker) -> str | None:
    """Why a worker cannot take part, if it cannot."""
    if budget(loaders, worker, workspace).threads:
        return None
    needed = (BASELINE + thread_bytes(loaders, workspace)) / RUN_BELOW
    return (
        f"has {worker.memory / 1e6:,.0f} MB, and the job needs a memory limit of {needed / 1e6:,.0f} MB a worker "
        "even when it streams the data. Raise the limit, or use fewer neurons or smaller chunks."
    )


@dataclass(frozen=True)
class Residence:
    """What a worker keeps of its blocks, which have `nbytes` in all, and how many bytes that takes.

    The share `whole` of them stays whole. Of the others, the rows stay whose key is below `head`, or nothing if that
    is None. Each block may use `cache_share` of its loader's cache.
    """

    nbytes: float
    whole: float
    head: float | None
    cache_share: float
    kept_bytes: float
    cache_bytes: float

    @classmethod
    def within(cls, room: float, loaders: Sequence[Loader], counts: Sequence[int]) -> "Residence":
        """For `counts` blocks of the loaders. Most rounds are on a sample, so heads come first, and views last."""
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
