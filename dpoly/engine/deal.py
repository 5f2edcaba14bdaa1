"""Dealing the rows of a round out to shares, each of which then works on its own rows alone.

Rows go to the shares by their keys, and each share gets them in the order of their keys. So it has a random sample of
every block in a random order, however the data is sorted and whichever workers hold it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.blocks.block import KEY_BITS, Array, Block, Rows
from dpoly.blocks.copies import Layout, copied, finished, stacked
from dpoly.engine.share import Partial, count_progress, one_blas_thread

_TIE_BITS = 64 - KEY_BITS


@dataclass(frozen=True)
class Ranked:
    """A copy of some rows. Their `ranks` order them by key, and equal keys in a way that no worker affects."""

    ranks: Array
    copy: Block

    def __sizeof__(self) -> int:
        return self.ranks.nbytes + self.copy.__sizeof__()

    def take(self, index: Array) -> "Ranked":
        return Ranked(self.ranks[index], self.copy.take(index).detached())


def rank_rows(block: Block, layout: Layout) -> list[Ranked]:
    """A kernel whose results are joined with `operator.iconcat`."""
    ties = (np.arange(len(block), dtype=np.uint64) + np.uint64(block.checksum)) % np.uint64(2**_TIE_BITS)
    keys = (block.key * 2**KEY_BITS).astype(np.uint64)
    return [Ranked(keys << np.uint64(_TIE_BITS) | ties, copied(block, layout))]


def pooled(*partials: Partial) -> Partial:
    """The results of `rank_rows` as one part."""
    parts = [part for found, *_ in partials for part in found]
    whole = Ranked(np.concatenate([part.ranks for part in parts]), stacked([part.copy for part in parts]))
    return [whole], sum(each[1] for each in partials), sum(each[2] for each in partials)


def dealt(layout: Layout, *partials: Partial) -> Partial:
    """The results of `rank_rows` as one block, in the order of their ranks."""
    (whole,), _, reads = pooled(*partials)
    return finished(whole.copy.take(np.argsort(whole.ranks)), layout), len(whole.ranks), reads


@dataclass(frozen=True)
class Deal:
    """What follows a round of `rank_rows` on `rows`, as `Dealer.deal` describes it."""

    work: Callable[..., Any]
    args: tuple[Any, ...]
    rows: Rows
    shares: int
    layout: Layout

    def run(self, rows: Partial, share: int) -> Partial:
        """On what `dealt` gave. The result is a list of the share's number and its work's result."""
        with one_blas_thread():
            result = self.work(rows[0], share, *self.args)
        count_progress()
        return [(share, result)], rows[1], rows[2]


def of_share(rows: Rows, shares: int, share: int, pool: Partial) -> Partial:
    """One share's rows of what `pooled` gave. The first share keeps the count of reads, so that it adds up once."""
    (whole,), _, reads = pool
    place = (whole.copy.key.astype(np.float64) - rows.start) / (rows.fraction - rows.start)
    own = np.flatnonzero(np.clip(place * shares, 0, shares - 1).astype(np.intp) == share)
    return [whole if shares == 1 else whole.take(own)], 0, 0 if share else reads
