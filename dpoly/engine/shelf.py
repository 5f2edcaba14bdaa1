"""One worker's blocks. The shelf is a cache: whatever a round needs and does not find there is read."""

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

Places = list[dict[str, Blocks]]  # For each loader, the blocks of each worker.
NO_KEYS, ALL_KEYS = (0.0, -1.0), (0.0, 1.0)
TRIM_PERIOD = (
    16  # A thread returns free memory after reading this many blocks, or 2% of its blocks if that is more.
)


@dataclass(frozen=True)
class Assignment:
    """A worker's share. Each of `runs` is a loader's position, some block numbers, and the items of those.

    `on_card` is the number of the job's workers that use this one's GPU, itself included.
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
        """`taken` is the bytes that other jobs keep in the same process."""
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
    """The blocks' places, and the assignment of each worker that gets any."""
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
    """`block` has the rows whose keys lie in the range `held`. The plan is to keep a range of the length `wanted`."""

    loader: Loader
    items: Sequence[Any]
    position: int
    block: Block | None = None
    held: tuple[float, float] = NO_KEYS
    wanted: float | None = None

    def has(self, rows: Rows) -> bool:
        return self.held[0] <= rows.start and rows.fraction <= self.held[1]

    def keep(self, block: Block | None, held: tuple[float, float], start: float) -> None:
        """Keeps as many of the block's `held` keys as are wanted, from `start` on."""
        if block is None or self.wanted is None:
            self.block, self.held = None, NO_KEYS
            return
        self.held = start, min(start + self.wanted, held[1])
        self.block = block if self.held == held else block.between(*self.held)

    def read(self, rows: Rows) -> Block:
        """A descent takes one window of keys after another, so the slot keeps those that follow such a window."""
        block = self.loader.load(self.items[self.position], self.block)
        wanted = self.wanted or 0.0
        if rows.fraction - rows.start <= wanted:
            self.keep(block, ALL_KEYS, min(rows.start, 1 - wanted))
        elif self.held[0] or self.held[1] < wanted:
            self.keep(block, ALL_KEYS, 0.0)
        return block


class Shelf:
    def __init__(self, assignment: Assignment, earlier: "Shelf | None" = None, taken: float = 0) -> None:
        """It takes over what the `earlier` shelf of the same job has of its blocks, and reads none yet."""
        self.threads, self.residence = assignment.threads, assignment.residence(taken)
        slots = {
            (i, number): _Slot(assignment.loaders[i], items, position)
            for i, numbers, items in assignment.runs
            for position, number in enumerate(numbers)
        }
        self._slots: dict[tuple[int, int], _Slot] = dict(sorted(slots.items()))
        before = earlier.emptied() if earlier else {}
        whole = self.residence.whole * self.residence.nbytes * (1 + 1e-9)
        for name in sorted(self._slots, key=lambda name: name not in before or before[name].held != ALL_KEYS):
            slot, whole = self._slots[name], whole - self._slots[name].loader.nbytes
            slot.wanted = 1.0 if whole >= 0 else self.residence.head
            if old := before.pop(name, None):
                slot.keep(old.block, old.held, old.held[0])

    def emptied(self) -> dict[tuple[int, int], _Slot]:
        """Its slots. A round that is still running on it stops at its next block."""
        slots, self._slots = self._slots, {}
        return slots

    def blocks(self) -> list[Any]:
        """What it has of each block, which may be None."""
        return [slot.block for slot in self._slots.values()]

    def run(self, this: Round, thread: int) -> Partial:
        """The round on one thread's blocks, in a fixed order."""
        slots = list(self._slots.values())[thread :: self.threads]
        absent = [slot for slot in slots if not slot.has(this.rows)]
        # Closing waits for the read ahead. Left to the garbage collector, it could run on zarr's thread, and deadlock.
        with closing(self._blocks(slots, absent, this.rows)) as blocks:
            result, rows, _ = this.run(blocks)
        return result, rows, len(absent)

    def _blocks(self, slots: list[_Slot], absent: list[_Slot], rows: Rows) -> Generator[Block, None, None]:
        """The next block that is not in memory is read while others are in use."""
        share, period = self.residence.cache_share, max(len(slots) // 50, TRIM_PERIOD)

        def read(number: int) -> Block:
            # The rows that are kept replace earlier ones, whose memory the allocator seldom uses again.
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
    """The job has ended or has been planned again, so the worker no longer has the shelf that a task is for."""
