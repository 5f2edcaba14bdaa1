"""One thread's part of a round (a pass over the data), which is the same in process and on a dask worker.

This module also holds the process's progress counter, and limits BLAS to one thread while kernels run.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is limited too)
from threadpoolctl import ThreadpoolController

from dpoly.blocks.block import Block, Rows
from dpoly.blocks.compact import FeatureSums
from dpoly.engine.machine import usable_cores

# A partial result is (the combined kernel results, the number of rows used, the number of blocks read from
# storage).
Partial = tuple[Any, int, int]

_steps = itertools.count(1)
# This counter changes whenever a thread of this process finishes a block. The driver watches it to detect
# stalls.
progress = 0


def count_progress() -> None:
    global progress
    progress = next(_steps)


@dataclass(frozen=True)
class Round:
    """The description of one pass: apply `kernel(block, *args)` to the selected `rows`, and `combine` results."""

    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    rows: Rows
    combine: Callable[[Any, Any], Any]

    def run(self, blocks: Iterable[Block]) -> Partial:
        """Apply the kernel to each of `blocks`, and combine the results in order."""
        # A step that the optimiser tries may overflow. The driver detects that from the non-finite sums, so
        # NumPy's warnings are suppressed.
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
    """Make a kernel's result ready to send: copy GPU arrays to main memory, and finish any `FeatureSums`."""
    if isinstance(result, tuple):
        return tuple(map(to_host, result))
    if isinstance(result, FeatureSums):
        return result.finished()
    return result.get() if hasattr(result, "__cuda_array_interface__") else result


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_lock = threading.Lock()
# This is the number of `one_blas_thread` contexts that are currently active in this process.
_users = 0
# This is BLAS's thread count from before `one_blas_thread` limited it.
_unlimited = 1
_limit: Any = None


def blas_threads() -> int:
    """Return BLAS's thread count without dpoly's limit. The count honours OMP_NUM_THREADS and joblib."""
    with _lock:
        return _unlimited if _users else _threads_now()


def _threads_now() -> int:
    """Return the largest thread count among the loaded BLAS libraries, or the core count if none is found.

    The maximum is taken because some packages bundle a single-threaded BLAS. threadpoolctl cannot see Apple's
    BLAS.
    """
    return max((library["num_threads"] for library in _blas().info()), default=0) or usable_cores()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, because dpoly parallelises by running one block on each thread.

    In some BLAS builds the limit applies to the whole process, so it is set when the first caller enters and
    restored when the last caller leaves. In other builds it applies per thread, so each caller also sets it.
    """
    global _users, _unlimited, _limit
    with _lock:
        if not _users:
            _unlimited = _threads_now()
            _limit = _on_temporary_thread(lambda: _blas().limit(limits=1))
        _users += 1
    try:
        # Setting and restoring a limit costs several times as much as reading it, which matters in small fits.
        is_limited = all(library.num_threads == 1 for library in _blas().lib_controllers)
        with nullcontext() if is_limited else _blas().limit(limits=1):
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _on_temporary_thread(_limit.restore_original_limits)


def _on_temporary_thread(function: Callable[[], Any]) -> Any:
    """Call `function` on a thread that ends straight afterwards, and return the result.

    From version 3.8, threadpoolctl ignores all other threads for as long as the thread that set a limit is
    alive.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
