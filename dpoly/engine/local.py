"""The backend and the engine that compute in this process, on a pool of threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import dask
import psutil

from dpoly.blocks.block import Block
from dpoly.engine.deal import Deal, dealt, of_share, pooled
from dpoly.engine.machine import memory_limit
from dpoly.engine.memory import BASELINE, KEEP_BELOW, too_small
from dpoly.engine.protocol import Dealer, Loader, Worker
from dpoly.engine.rounds import Rounds
from dpoly.engine.share import Partial, Round, blas_threads, one_blas_thread
from dpoly.engine.shelf import Shelf, assign
from dpoly.errors import ClusterError, DpolyError

T = TypeVar("T")
NAME = "this process"
# A round over fewer bytes than this runs serially, since handing it to threads costs more than it saves.
SERIAL_BYTES = 1 << 20
# A dask array is computed one chunk at a time only if that multiplies the number of tasks run by at most this
# factor. Tasks that several chunks depend on are run again for each chunk.
MAX_RECOMPUTATION = 16


class LocalBackend:
    """The `Backend` for this process. `memory` is a limit in bytes: 0 for none, or None for the machine's."""

    def __init__(self, threads: int | None = None, memory: int | None = None) -> None:
        self._threads, self._memory = threads or blas_threads(), memory

    def workers(self) -> dict[str, Worker]:
        """Describe this process as the only worker.

        If no memory limit was given, the machine's limit applies, and the memory that the process already
        uses counts against that limit.
        """
        if self._memory is not None:
            return {NAME: Worker(self._threads, self._memory)}
        return {
            NAME: Worker(self._threads, memory_limit(), max(psutil.Process().memory_info().rss - BASELINE, 0))
        }

    def stage(self, array: Any) -> list[Any]:
        """Return a handle for each chunk of a dask array: the computed chunk, or a function that computes it.

        A dense array that would fill over half of the available memory is computed one chunk at a time,
        whenever a chunk is needed. If its chunks share too much work for that, it is computed at once, or
        refused if it does not fit.
        """
        from dask.array.utils import meta_from_array

        chunks, worker = array.to_delayed().ravel().tolist(), self.workers()[NAME]
        sparse = hasattr(meta_from_array(array), "nnz")
        if (
            sparse
            or not worker.memory
            or 2 * array.nbytes <= KEEP_BELOW * worker.memory - worker.taken
            or len(chunks) == 1
        ):
            return list(dask.compute(*chunks))
        graph = chunks[0].dask
        if len(graph.cull({chunks[-1].key})) * len(chunks) <= MAX_RECOMPUTATION * len(graph):
            return [partial(dask.get, dict(graph.cull({chunk.key})), chunk.key) for chunk in chunks]
        if array.nbytes <= KEEP_BELOW * worker.memory - worker.taken:
            return list(dask.compute(*chunks))
        raise DpolyError(
            f"The dask array has {array.nbytes / 1e6:,.0f} MB, which is too much for this process's "
            f"{worker.memory / 1e6:,.0f} MB, and its chunks depend on each other, so it cannot stream. Save it with "
            "to_zarr, and pass the zarr array."
        )

    def share(self, value: Any) -> Any:
        return value

    def map(self, function: Callable[..., T], inputs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        running: deque[Future[T]] = deque()
        pool, wait = ThreadPoolExecutor(self._threads, "dpoly"), True
        try:
            for each in inputs:
                running.append(pool.submit(one_blas_thread()(function), *each))
                if len(running) > self._threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except GeneratorExit:
            # The garbage collector may close this generator on any thread, even one that the running calls
            # depend on. Waiting for those calls could then deadlock.
            wait = False
            raise
        finally:
            pool.shutdown(wait, cancel_futures=True)

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        if complaint := check(*args):
            raise DpolyError(f"This process {complaint}")

    @contextmanager
    def hold(self, loaders: Sequence[Loader], workspace: int = 0, share: float = 1.0) -> Iterator[Dealer]:
        """Provide an engine over the loaders' blocks, as `Backend.hold` describes.

        If the blocks are a sample of a data set, `share` is the sampled fraction: all their row keys are
        below it.
        """
        worker = self.workers()[NAME]
        if complaint := too_small(loaders, workspace, worker):
            raise ClusterError(f"This process {complaint}")
        shelf = Shelf(assign(loaders, {NAME: worker}, workspace)[1][NAME])
        with ThreadPoolExecutor(shelf.threads, "dpoly") as pool, one_blas_thread():
            try:
                yield (engine := LocalEngine(pool, shelf, loaders, share))
                engine.verify_reads()
            finally:
                shelf.emptied()


class LocalEngine(Rounds):
    """Runs rounds on a thread pool, over the blocks in one `Shelf` (a cache of blocks)."""

    def __init__(
        self, pool: ThreadPoolExecutor, shelf: Shelf, loaders: Sequence[Loader], share: float
    ) -> None:
        super().__init__(loaders)
        self._pool, self.shelf = pool, shelf
        # This estimates the size of the whole data set, of which the blocks hold the fraction `share`.
        self._bytes = shelf.residence.nbytes / share

    def _run(self, this: Round, deal: Deal | None) -> Sequence[Partial]:
        small = self._bytes * (this.rows.fraction - this.rows.start) < SERIAL_BYTES
        each = map if small else self._pool.map
        partials = list(each(partial(self.shelf.run, this), range(self.shelf.threads)))
        if deal is None:
            return partials
        pools = list(each(pooled, partials))

        def run(share: int) -> Partial:
            parts = [of_share(deal.rows, deal.shares, share, pool) for pool in pools]
            return deal.run(dealt(deal.layout, *parts), share)

        del partials
        return list(self._pool.map(run, range(deal.shares)))


def in_process(
    blocks: Sequence[Block], threads: int | None = None, share: float = 1.0
) -> AbstractContextManager[Dealer]:
    """Return a context manager for an engine over blocks that are already in this process's memory."""
    loader = Loader(lambda block, _: block, blocks, sum(block.__sizeof__() for block in blocks) / len(blocks))
    return LocalBackend(threads, memory=0).hold([loader], share=share)
