"""What one thread does in a round, the same in process and on a worker."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is limited too)
from threadpoolctl import ThreadpoolController

from dpoly.blocks.block import Block, Rows
from dpoly.blocks.compact import FeatureSums
from dpoly.engine.machine import usable_cores

Partial = tuple[Any, int, int]  # A combined result, the rows behind it, and the blocks that were read for it.

_steps = itertools.count(1)
progress = 0  # This changes whenever a thread of this process finishes a block.


def count_progress() -> None:
    global progress
    progress = next(_steps)


@dataclass(frozen=True)
class Round:
    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    rows: Rows
    combine: Callable[[Any, Any], Any]

    def run(self, blocks: Iterable[Block]) -> Partial:
        # A trial step may overflow. The driver sees that in the sums, and NumPy need not warn the user of it.
        with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
            result, *counts = reduce(self.merge, map(self._apply, blocks))
        return to_host(result), counts[0], counts[1]

    def merge(self, left: Partial, right: Partial) -> Partial:
        return self.combine(left[0], right[0]), left[1] + right[1], left[2] + right[2]

    def _apply(self, block: Block) -> Partial:
        view = block.select(self.rows)
        result = self.kernel(view, *self.args)
        count_progress()
        return result, len(view), 0


def to_host(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(to_host, result))
    if isinstance(result, FeatureSums):
        return result.finished()
    return result.get() if hasattr(result, "__cuda_array_interface__") else result


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_lock = threading.Lock()
_users = 0
_unlimited = 1  # the threads that BLAS had before the first user
_limit: Any = None


def blas_threads() -> int:
    """The threads that BLAS would use if left alone, which honours OMP_NUM_THREADS and joblib."""
    with _lock:
        return _unlimited if _users else _threads_now()


def _threads_now() -> int:
    """The most of any copy, since some packages bring one that was built without threads. Apple's is not visible."""
    return max((library["num_threads"] for library in _blas().info()), default=0) or usable_cores()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Hold BLAS to one thread: dpoly runs a block a thread.

    In some builds the limit is the process's, so it lasts from the first user to the last. In
    others it is each thread's own.
    """
    global _users, _unlimited, _limit
    with _lock:
        if not _users:
            _unlimited = _threads_now()
            _limit = _on_a_passing_thread(lambda: _blas().limit(limits=1))
        _users += 1
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _on_a_passing_thread(_limit.restore_original_limits)


def _on_a_passing_thread(function: Callable[[], Any]) -> Any:
    """From 3.8, threadpoolctl ignores all other threads for as long as the one that set a limit lives."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
