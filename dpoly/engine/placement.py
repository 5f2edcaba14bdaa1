"""Which worker gets each block, and which blocks stay in its memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dpoly.blocks.block import Block
from dpoly.engine.protocol import Loader, Worker
from dpoly.errors import ClusterError

BASELINE = 200_000_000  # An idle worker with its libraries loaded uses this many bytes.
KEEP_BELOW = (
    0.6  # A dask worker spills to disk once the results that it holds pass this share of its memory limit.
)
SPILL_ABOVE = 0.7  # It also does once its whole process passes this share.
RUN_BELOW = 0.8  # At this share, dask pauses the worker.


@dataclass(frozen=True)
class Place:
    """A block's worker, and the part of its rows kept there: 1, or else a head for sampled rounds."""

    worker: str
    kept: float


def place_blocks(
    loaders: Sequence[Loader], workers: Mapping[str, Worker], workspace: int, before: Sequence[Place] = ()
) -> list[Place]:
    """Share the blocks out in proportion to threads, moving as few as possible from `before`."""
    owners = _owners([loader.nbytes for loader in loaders], workers, before)
    places = {}
    for name, worker in workers.items():
        mine = [i for i, owner in enumerate(owners) if owner == name]
        busy = working_bytes(loaders, min(worker.threads, len(mine)), workspace)
        if mine and worker.memory and busy > RUN_BELOW * worker.memory:
            raise ClusterError(
                f"The job needs a memory limit of {busy / RUN_BELOW / 1e6:,.0f} MB a worker even when it "
                f"streams the data, and {name} has {worker.memory / 1e6:,.0f} MB. Raise the limit, or use "
                "fewer threads a worker, fewer neurons or smaller chunks."
            )
        room = (
            min(KEEP_BELOW * worker.memory, SPILL_ABOVE * worker.memory - busy)
            if worker.memory
            else float("inf")
        )
        for i, kept in zip(mine, _kept([loaders[i].nbytes for i in mine], room), strict=True):
            places[i] = Place(name, kept)
    return [places[i] for i in range(len(loaders))]


def working_bytes(loaders: Sequence[Loader], threads: int, workspace: int) -> int:
    """The memory that a worker needs beside the blocks that it keeps, while so many of its threads work."""
    return BASELINE + threads * (max(loader.peak + loader.nbytes for loader in loaders) + workspace)


def shares(places: Sequence[Place], workers: Mapping[str, Worker]) -> list[tuple[str, list[int]]]:
    """The tasks of a round, one a worker thread: its worker and its blocks."""
    blocks: dict[str, list[int]] = {}
    for i, place in enumerate(places):
        blocks.setdefault(place.worker, []).append(i)
    return [
        (name, mine[thread :: workers[name].threads])
        for name, mine in blocks.items()
        for thread in range(min(workers[name].threads, len(mine)))
    ]


def _owners(sizes: Sequence[int], workers: Mapping[str, Worker], before: Sequence[Place]) -> list[str]:
    fair = sum(sizes) / sum(worker.threads for worker in workers.values())
    # The bytes given to each worker so far, divided by its threads.
    load = dict.fromkeys(sorted(workers), 0.0)
    owners: dict[int, str] = {}

    def give(i: int, name: str) -> None:
        owners[i] = name
        load[name] += sizes[i] / workers[name].threads

    for i, place in enumerate(before):
        name = place.worker
        if name in workers and load[name] + sizes[i] / workers[name].threads / 2 <= fair:
            give(i, name)
    for i in range(len(sizes)):
        if i not in owners:
            give(i, min(load, key=lambda name: load[name] + sizes[i] / workers[name].threads))
    return [owners[i] for i in range(len(sizes))]


def _kept(sizes: Sequence[int], room: float) -> list[float]:
    """Most rounds are on a sample, so the heads of all blocks come first, and then whole blocks."""
    total = sum(sizes)
    if total <= room:
        return [1.0] * len(sizes)
    head = min(max(0.9 * room / total, 0.0), 0.25)
    room -= head * total
    kept = []
    for size in sizes:
        room -= size * (1 - head)
        kept.append(1.0 if room >= 0 else head)
    return kept


def load_kept(kept: float, load: Callable[[], Block]) -> Block:
    """Build the part of a block that stays in memory."""
    block = load()
    return block if kept == 1 else block.head(kept)
