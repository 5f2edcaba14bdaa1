"""The cache of one worker's blocks for one job, which is called a shelf.

The shelf keeps as many blocks in memory as the memory plan allows. Of the other blocks it may keep a sample:
the rows whose keys lie in some range. A block is read from storage whenever a round needs rows that are not
kept.
"""

import math
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from dpoly.blocks import device
from dpoly.blocks.block import Block, Rows
from dpoly.engine.machine import return_free_memory
from dpoly.engine.memory import RUN_BELOW, Budget, Residence, budget
from dpoly.engine.placement import Blocks, place_blocks
from dpoly.engine.protocol import Loader, Worker
from dpoly.engine.share import Partial, Round

# For each loader, this maps a worker's name to the numbers of the blocks that the worker holds.
Places = list[dict[str, Blocks]]
# These are the (start, end) ranges of row keys that select no rows and all rows of a block.
NO_KEYS, ALL_KEYS = (0.0, -1.0), (0.0, 1.0)
# A thread returns freed memory to the operating system each time it has read this many blocks, or 2% of its
# blocks if that is more.
TRIM_PERIOD = 16


@dataclass(frozen=True)
class Assignment:
    """The blocks that one worker is responsible for, and the resources that it may use for them.

    - runs: tuples of (an index into `loaders`, a range of block numbers, the loader's items for those
      blocks).
    - room: the bytes available for keeping blocks in memory.
    - workspace: the bytes that a running kernel may use in addition to its block.
    - on_card: the number of the job's workers that use this worker's GPU, including this worker.
    """

    loaders: tuple[Loader, ...]
    runs: tuple[tuple[int, range, Sequence[Any]], ...]
    threads: int
    room: float
    workspace: int
    on_card: int

    @classmethod
    def of(
        cls, loaders: Sequence[Loader], blocks: Sequence[Blocks], budget: Budget, workspace: int, on_card: int
    ) -> "Assignment":
        runs = tuple(
            (i, numbers, loaders[i].items[numbers.start : numbers.stop : numbers.step])
            for i, own in enumerate(blocks)
            for numbers in own
        )
        bare = tuple(replace(loader, items=(), verify=Loader.verify) for loader in loaders)
        threads = min(budget.threads, sum(len(run[1]) for run in runs))
        return cls(bare, runs, threads, budget.room, workspace, on_card)

    def residence(self, taken: float = 0) -> Residence:
        """Plan how much of the blocks stays in memory. `taken` is the bytes that other jobs keep on the worker."""
        room = self.room
        if self.loaders[0].on_gpu:
            in_flight = 2 * max(loader.nbytes for loader in self.loaders)
            own = RUN_BELOW * device.card_memory() / self.on_card
            room = own - in_flight - self.workspace - device.TILE_BYTES
        counts = [
            sum(len(numbers) for i, numbers, _ in self.runs if i == own) for own in range(len(self.loaders))
        ]
        return Residence.within(max(room - taken, 0), self.loaders, counts)


def assign(
    loaders: Sequence[Loader], workers: Mapping[str, Worker], workspace: int, before: Places | None = None
) -> tuple[Places, dict[str, Assignment]]:
    """Divide the blocks among the workers, moving as few as possible from the previous placement `before`.

    Returns the new placement, and an `Assignment` for each worker that gets at least one block.
    """
    budgets = {name: budget(loaders, worker, workspace) for name, worker in workers.items()}
    threads = {name: each.threads for name, each in budgets.items() if each.threads}
    places = [
        place_blocks(len(loader.items), threads, before and before[i] or None)
        for i, loader in enumerate(loaders)
    ]
    shares = {name: [each[name] for each in places] for name in threads}
    on_card = Counter(workers[name].card for name, blocks in shares.items() if any(blocks))
    return places, {
        name: Assignment.of(loaders, blocks, budgets[name], workspace, on_card[workers[name].card])
        for name, blocks in shares.items()
        if any(blocks)
    }


@dataclass(slots=True)
class _Slot:
    """The cache entry for one block, which is built from `items[position]`.

    `block` has the rows that are in memory, which are those with keys in the range `held`. `wanted` is the
    length of the key range that the memory plan allows: 1 for the whole block, or None to keep nothing.
    """

    loader: Loader
    items: Sequence[Any]
    position: int
    block: Block | None = None
    held: tuple[float, float] = NO_KEYS
    wanted: float | None = None

    def has(self, rows: Rows) -> bool:
        """Return whether all the selected rows of this block are in memory."""
        return self.held[0] <= rows.start and rows.fraction <= self.held[1]

    def keep(self, block: Block | None, held: tuple[float, float], start: float) -> None:
        """Keep the rows of `block` in a key range that begins at `start` and is at most `wanted` long.

        `held` is the key range that `block` covers.
        """
        if block is None or self.wanted is None:
            self.block, self.held = None, NO_KEYS
            return
        self.held = start, min(start + self.wanted, held[1])
        self.block = block if self.held == held else block.between(*self.held)

    def read(self, rows: Rows) -> Block:
        """Read and return the whole block, and keep the part of it that later rounds are likely to need.

        Stochastic descent asks for consecutive ranges of row keys. So if the range of `rows` is short enough
        to keep, the slot keeps that range and the keys that follow it. Otherwise the slot keeps the lowest
        keys.
        """
        block = self.loader.load(self.items[self.position], self.block)
        wanted = self.wanted or 0.0
        if rows.fraction - rows.start <= wanted:
            self.keep(block, ALL_KEYS, min(rows.start, 1 - wanted))
        elif self.held[0] or self.held[1] < wanted:
            self.keep(block, ALL_KEYS, 0.0)
        return block


class Shelf:
    """One worker's cache of blocks for one job."""

    def __init__(self, assignment: Assignment, earlier: "Shelf | None" = None, taken: float = 0) -> None:
        """Create a slot for each assigned block, without reading any data.

        Rows that the same job's `earlier` shelf holds of these blocks are taken over. `taken` is the bytes
        that other jobs keep on the worker.
        """
        self.threads, self.residence = assignment.threads, assignment.residence(taken)
        slots = {
            (i, number): _Slot(assignment.loaders[i], items, position)
            for i, numbers, items in assignment.runs
            for position, number in enumerate(numbers)
        }
        self._slots: dict[tuple[int, int], _Slot] = dict(sorted(slots.items()))
        before = earlier.emptied() if earlier else {}
        whole = self.residence.whole * self.residence.nbytes * (1 + 1e-9)
        # Blocks that are already whole in memory come first, so that they are the ones that stay whole.
        for name in sorted(self._slots, key=lambda name: name not in before or before[name].held != ALL_KEYS):
            slot, whole = self._slots[name], whole - self._slots[name].loader.nbytes
            slot.wanted = 1.0 if whole >= 0 else self.residence.head
            if old := before.pop(name, None):
                slot.keep(old.block, old.held, old.held[0])

    def emptied(self) -> dict[tuple[int, int], _Slot]:
        """Remove and return all cache entries. A round that is still running stops at its next block."""
        slots, self._slots = self._slots, {}
        return slots

    def blocks(self) -> list[Any]:
        """Return the part of each block that is in memory, with None for a block of which nothing is kept."""
        return [slot.block for slot in self._slots.values()]

    def run(self, this: Round, thread: int) -> Partial:
        """Run the round `this` on the blocks that belong to thread number `thread`, in a fixed order."""
        slots = list(self._slots.values())[thread :: self.threads]
        absent = [slot for slot in slots if not slot.has(this.rows)]
        # The generator is closed explicitly, because closing waits for the background read. The garbage
        # collector could close it on zarr's I/O thread, which that read needs, and deadlock.
        with closing(self._blocks(slots, absent, this.rows)) as blocks:
            result, rows, _ = this.run(blocks)
        return result, rows, len(absent)

    def _blocks(self, slots: list[_Slot], absent: list[_Slot], rows: Rows) -> Generator[Block, None, None]:
        """Yield each slot's block. The blocks of the `absent` slots are read on a background thread, one ahead."""
        share, period = self.residence.cache_share, max(len(slots) // 50, TRIM_PERIOD)

        def read(number: int) -> Block:
            # Newly cached rows replace older ones, and the allocator seldom reuses the freed memory. So that
            # memory is periodically returned to the operating system.
            if number % period == 0:
                return_free_memory()
            return absent[number - 1].read(rows)

        with ThreadPoolExecutor(1, "dpoly-read") as pool:
            reads = ((slot, pool.submit(read, number)) for number, slot in enumerate(absent, 1))
            ahead = next(reads, None)
            for slot in slots:
                if not self._slots:
                    raise Abandoned
                block = slot.block
                if ahead is not None and ahead[0] is slot:
                    block = ahead[1].result()
                    ahead = next(reads, None)
                assert block is not None
                yield block
                if (allowed := share and share * slot.loader.cache) < math.inf:
                    block.trim(allowed)
            if not slots:
                raise Abandoned


class Abandoned(Exception):
    """The worker does not have the block cache that a task needs, because the job ended or was replanned."""
