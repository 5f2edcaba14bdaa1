"""The engine in this process, on a pool of threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce
from typing import Any, TypeVar

import dask
import psutil

from dpoly.blocks.block import TRAINING, Block, Rows
from dpoly.engine.placement import load_kept, place_blocks, shares
from dpoly.engine.protocol import Engine, Loader, Worker, add
from dpoly.engine.share import Round, blas_threads, one_blas_thread
from dpoly.errors import DpolyError

T = TypeVar("T")
NAME = "this process"
SERIAL_BYTES = 1 << 20  # below this, handing a round to threads costs more than it saves


class LocalBackend:
    def __init__(self, threads: int | None = None, memory: int | None = None) -> None:
        self.worker = Worker(
            threads or blas_threads(), psutil.virtual_memory().total if memory is None else memory
        )

    def workers(self) -> dict[str, Worker]:
        return {NAME: self.worker}

    def stage(self, delayed: Sequence[Any]) -> list[Any]:
        return list(dask.compute(*delayed))

    def share(self, value: Any) -> Any:
        return value

    def map(self, function: Callable[..., T], inputs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        running: deque[Future[T]] = deque()
        with ThreadPoolExecutor(self.worker.threads, "dpoly") as pool, one_blas_thread():
            for each in inputs:
                running.append(pool.submit(function, *each))
                if len(running) > self.worker.threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        if complaint := check(*args):
            raise DpolyError(f"This process {complaint}")

    @contextmanager
    def hold(self, loaders: Sequence[Loader], workspace: int = 0, share: float = 1.0) -> Iterator[Engine]:
        with ThreadPoolExecutor(self.worker.threads, "dpoly") as pool, one_blas_thread():
            yield LocalEngine(pool, self.worker, loaders, workspace, share)


class LocalEngine:
    def __init__(
        self,
        pool: ThreadPoolExecutor,
        worker: Worker,
        loaders: Sequence[Loader],
        workspace: int,
        share: float,
    ) -> None:
        self.rounds = self.rows_visited = 0
        places = place_blocks(loaders, {NAME: worker}, workspace)
        self._pool = pool
        self._bytes = sum(loader.nbytes for loader in loaders) / share
        self._shares = [blocks for _, blocks in shares(places, {NAME: worker})]
        self._reads = [partial(loader.load, *loader.inputs) for loader in loaders]
        self._kept = [place.kept for place in places]
        self._blocks = list(pool.map(load_kept, self._kept, self._reads))

    @property
    def passes(self) -> int:
        return self.rounds

    def reduce(
        self, kernel: Callable[..., T], *args: Any, rows: Rows = TRAINING, combine: Callable[[T, T], T] = add
    ) -> T:
        this = Round(kernel, args, rows, combine)
        items = [
            [self._blocks[i] if rows.fraction <= self._kept[i] else self._reads[i] for i in share]
            for share in self._shares
        ]
        small = self._bytes * rows.fraction < SERIAL_BYTES
        result, count = reduce(this.merge, map(this.run, items) if small else self._pool.map(this.run, items))
        self.rounds += 1
        self.rows_visited += count
        return result


def in_process(
    blocks: Sequence[Block], threads: int | None = None, share: float = 1.0
) -> AbstractContextManager[Engine]:
    """An engine on blocks that are in memory already."""
    loaders = [Loader(lambda block: block, (block,), block.__sizeof__(), 0) for block in blocks]
    return LocalBackend(threads, memory=0).hold(loaders, share=share)
