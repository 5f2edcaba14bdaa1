"""Regroups rows from all blocks into random subsets, each of which one task then processes on its own.

The regrouping is called a deal, and each subset a share. A row's key (a pseudo-random number in [0, 1))
decides its share, and a share's rows are sorted by key. Each share therefore gets a random sample of every
block in a random order, however the data is sorted and whichever workers hold it.

The steps are `rank_rows` on each block, `pooled` to concatenate those results, `of_share` to pick one share's
rows, `dealt` to sort them into a block, and `Deal.run` to process that block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.blocks.block import KEY_BITS, Array, Block, Rows
from dpoly.blocks.copies import Layout, copied, finished, stacked
from dpoly.engine.share import Partial, count_progress, one_blas_thread

# A row's 64-bit rank has the row's key in its high bits. This many low bits break ties between equal keys.
_TIE_BITS = 64 - KEY_BITS


@dataclass(frozen=True)
class Ranked:
    """A copy of some rows, with an integer sort rank for each row.

    Sorting by `ranks` orders the rows by key. Ties are broken in a way that does not depend on the workers.
    """

    ranks: Array
    copy: Block

    def __sizeof__(self) -> int:
        return self.ranks.nbytes + self.copy.__sizeof__()

    def take(self, index: Array) -> "Ranked":
        return Ranked(self.ranks[index], self.copy.take(index).detached())


def rank_rows(block: Block, layout: Layout) -> list[Ranked]:
    """Copy a block's rows and compute their sort ranks.

    The result is a one-element list, so that `operator.iconcat` can join the results of many blocks.
    """
    ties = (np.arange(len(block), dtype=np.uint64) + np.uint64(block.checksum)) % np.uint64(2**_TIE_BITS)
    keys = (block.key * 2**KEY_BITS).astype(np.uint64)
    return [Ranked(keys << np.uint64(_TIE_BITS) | ties, copied(block, layout))]


def pooled(*partials: Partial) -> Partial:
    """Concatenate results of `rank_rows` into a single `Ranked`, and add up their counts of rows and reads."""
    parts = [part for found, *_ in partials for part in found]
    whole = Ranked(np.concatenate([part.ranks for part in parts]), stacked([part.copy for part in parts]))
    return [whole], sum(each[1] for each in partials), sum(each[2] for each in partials)


def dealt(layout: Layout, *partials: Partial) -> Partial:
    """Concatenate results of `rank_rows` into one block, whose rows are sorted by rank."""
    (whole,), _, reads = pooled(*partials)
    return finished(whole.copy.take(np.argsort(whole.ranks)), layout), len(whole.ranks), reads


@dataclass(frozen=True)
class Deal:
    """The arguments of a `Dealer.deal` call, which say what to run on each share of the selected `rows`."""

    work: Callable[..., Any]
    args: tuple[Any, ...]
    rows: Rows
    shares: int
    layout: Layout

    def run(self, rows: Partial, share: int) -> Partial:
        """Call `work` on one share's block, where `rows` is the output of `dealt`.

        The returned `Partial` holds `[(share, result)]`, a list that can be concatenated with those of other
        shares.
        """
        with one_blas_thread():
            result = self.work(rows[0], share, *self.args)
        count_progress()
        return [(share, result)], rows[1], rows[2]


def of_share(rows: Rows, shares: int, share: int, pool: Partial) -> Partial:
    """Select from `pool`, an output of `pooled`, the rows whose keys fall in the interval of share `share`.

    Only share 0 carries the pool's count of block reads, so that a sum over the shares counts each read once.
    """
    (whole,), _, reads = pool
    place = (whole.copy.key.astype(np.float64) - rows.start) / (rows.fraction - rows.start)
    own = np.flatnonzero(np.clip(place * shares, 0, shares - 1).astype(np.intp) == share)
    return [whole if shares == 1 else whole.take(own)], 0, 0 if share else reads
