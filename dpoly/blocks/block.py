"""A block: a chunk of the data's rows, held in the memory of the process that computes on it.

Terms:

key: a pseudo-random number in [0, 1) for each row. Keeping the rows with a key below f gives a sample of a
    fraction f.
fold: the cross-validation fold of a row.
view: a block that holds a selection of another block's rows, and may share its feature matrix.
tile: a run of a block's rows that is small enough to stay in the processor's cache.
cell: one stored value of the feature matrix.
"""

import importlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dpoly.blocks.compact import looked_up
from dpoly.blocks.hats import expanded
from dpoly.blocks.rounding import RoundingNoise

T = TypeVar("T")
# A NumPy or CuPy array. For features, it may also be a SciPy or CuPy sparse matrix.
Array = Any
# Sparse rows as the compiled loops take them: the values and column indices of a CSR matrix, each row's start
# and end in those arrays, and whether the values are curves in the compact form of `hats.py`.
Cells = tuple[Array, Array, Array, Array, bool]

FOLDS = 5
# A row's sampling key has this many bits, so that float32 holds it exactly.
KEY_BITS = 24
# If some rows must never be used for validation, they are put in this fold, which is then only trained on.
LAST_FOLD = FOLDS - 1
# With a time column, this fold holds a validation sample of the earlier rows, and the folds numbered below it
# are consecutive periods of the latest rows.
EARLIER_FOLD = LAST_FOLD - 1
# The fold number of the rows of a validation set that the user gave. They are never trained on.
HELD_OUT = FOLDS
# The most feature values in a tile. In float32, such a tile stays in cache between the forward and the
# backward product.
TILE_CELLS = 1024 * 1536
# The target size, in values, of a tile's projections (rows x weight vectors).
PROJECTION_CELLS = 2**17
# On a GPU, a tile and its projections each have at most this many values.
GPU_TILE_CELLS = 2**24
# Selecting rows from a dense block with up to this many columns copies them. A wider block is indexed lazily.
NARROW = 16
# Selecting rows from a sparse block with up to this many values copies them. A larger block is indexed
# lazily.
COPIED_CELLS = 2**20
# In importance sampling with the probability p, a row's weight falls linearly to 0 as its random number goes
# from (1 - FADE) p to (1 + FADE) p, instead of dropping at p.
FADE = 0.1


@dataclass(frozen=True)
class Rows:
    """A selection of rows: those in `folds` whose random key is at least `start` and below `fraction`.

    Keys and folds are hashes of a row's position. So a selection takes the same rows however the data is cut
    into blocks, takes some from every block, and contains every selection with a smaller `fraction`.

    If `chance` is set, the selection is importance-sampled. `chance(block)` gives each row's probability of
    being kept, and the kept rows are weighted up so that sums keep their expectation. `chance` must be pure
    and hashable. `draw` is the seed of that sampling, and must be odd.

    `digits` is the number of bytes to which a model weight is rounded, in products with features that are
    stored as bytes. At 1.25, the quarter of the weight vectors with the largest entries get a second byte. At
    0, the weights are not rounded.
    """

    folds: tuple[int, ...] = tuple(range(FOLDS))
    fraction: float = 1.0
    chance: Callable[["Block"], Array] | None = None
    draw: int = 1
    digits: float = 0
    start: float = 0.0

    def window(self, start: float, length: float) -> "Rows":
        """The rows whose keys lie in an interval, given by `start` and `length` as fractions of the range [0,
        `fraction`).

        `start` is taken modulo 1, and is lowered if the interval would otherwise pass the end of the range.
        """
        start, length = (start + 1e-9) % 1, min(length, 1.0)
        start = min(max(start - 1e-9, 0.0), 1 - length)
        return replace(self, start=self.fraction * start, fraction=self.fraction * min(start + length, 1.0))


TRAINING = Rows()


@dataclass(eq=False)
class Block:
    """Some rows of the data, all with positive weight. The true features are `X * scale + center`.

    X: (stored rows, d), a CSR matrix, or a dense array of floats or bytes.
    index: if set, the block consists of only these rows of `X`.
    columns: if set, `X` stores only these of the `all_columns` features, and so do center, scale, low and
        high.
    common: if set, `X` holds curves in the compact form of `hats.py`, and these are the indices of their
        reference levels.
    y: (outputs, n), the coded targets. Classes are +1 and -1.
    weight, key, fold: (n,), each row's weight, random sampling key and validation fold.
    center, scale: (d,), or None if the features can be stored as they are without losing precision.
    low, high: (d,), the range of the true features.
    checksum: a hash of the rows. Its sum over the blocks identifies the data set, however that is cut into
        blocks.
    middle, damage: only for bytes: a value near each column's mean byte, and the error of rounding to bytes.
    digits: the `Rows.digits` of the selection that this block is a view of.
    """

    X: Array
    y: Array
    weight: Array
    key: Array
    fold: Array
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    checksum: int
    center: Array | None = None
    scale: Array | None = None
    index: Array | None = None
    columns: Array | None = None
    all_columns: int = 0
    middle: Array | None = None
    damage: RoundingNoise | None = None
    digits: float = 0
    common: Array | None = None
    _views: dict[Hashable, "Block"] = field(default_factory=dict, init=False)
    _memos: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.weight)

    def __sizeof__(self) -> int:
        return _size((self.X, self.y, self.weight, self.key, self.fold, self.index))

    @cached_property
    def xp(self) -> ModuleType:
        """The array module: numpy or cupy."""
        return importlib.import_module(type(self.weight).__module__.partition(".")[0])

    @property
    def sparse(self) -> bool:
        return hasattr(self.X, "indptr")

    @property
    def uses_compiled_loops(self) -> bool:
        """Whether products with this block use Numba's compiled loops, as for sparse float32 rows on a CPU.

        Small data is held in float64, and so never waits for the compiler.
        """
        return self.sparse and self.xp is np and self.dtype == np.float32

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype in which kernels compute on this block. The features may be stored in another, such as bytes."""
        return self.weight.dtype

    @property
    def width(self) -> int:
        return self.X.shape[1] if self.columns is None else self.all_columns

    def features(self, X: Array) -> Array:
        """Converts `X`, some rows of the stored matrix, into the true features, with all columns."""
        if not hasattr(X, "indptr"):
            return X if self.center is None else X * self.scale + self.center
        if self.common is not None:
            return expanded(X, self.common)
        values, indices = X.data, X.indices if self.columns is None else looked_up(self.columns, X.indices)
        if self.center is not None and self.scale is not None:
            # Only columns that contain no zero have a non-zero centre, so the implicit zeros need no shift.
            values = values * self.scale[X.indices] + self.center[X.indices]
        return type(X)((values, indices, X.indptr), shape=(X.shape[0], self.width))

    def of_all_columns(self, values: Array, others: float = 0.0) -> Array:
        """Expands `values`, one for each stored column, to one for each feature. Columns that are not stored
        get `others`.
        """
        if self.columns is None:
            return values
        result = np.full(self.width, others, values.dtype)
        result[self.columns] = values
        return result

    def all_features(self) -> Array:
        """The true features of all the block's rows."""
        return self.features(self.detached().X)

    def cells(self, part: slice) -> Cells:
        """The rows `part` of a sparse block, in the form that compiled loops take. The values are not copied."""
        return cells_of(self.X, self.common is not None, part if self.index is None else self.index[part])

    def standardized(self, X: Array, mean: Array, unit: Array) -> Array:
        """(x - mean) / unit for a dense tile, as a new array in the block's precision."""
        mean, unit = self.xp.asarray(mean), self.xp.asarray(unit)
        center, scale = (0, 1) if self.center is None else (self.center, self.scale)
        tile = X * (scale / unit).astype(self.dtype)
        tile += ((center - mean) / unit).astype(self.dtype)
        return tile

    def select(self, rows: Rows) -> "Block":
        """A view of the selected rows.

        The last few views are cached, together with their memos. Selections with a `start` above 0 are not
        cached, since stochastic descent uses each of them only briefly.
        """
        if rows.start:
            return self._select(rows)
        return _remember(self._views, rows, lambda: self._select(rows), keep=6)

    def trim(self, allowed: float) -> None:
        """Drops the least recently used cached views, until the rest and their memos take at most `allowed` bytes."""
        for rows, view in reversed(list(self._views.items())):
            copied = (
                0 if view.weight is self.weight else view.__sizeof__() - _size(self.X) * (view.X is self.X)
            )
            allowed -= copied + _size(list(view._memos.values()))
            if allowed < 0:
                self._views.pop(rows, None)

    def between(self, start: float, end: float) -> "Block":
        """A copy of the rows whose key is at least `start` and below `end`. It does not keep the other rows
        in memory.
        """
        return self.take(self.xp.flatnonzero((self.key >= start) & (self.key < end))).detached()

    def detached(self) -> "Block":
        """The same rows with a feature matrix of their own, so that a view does not keep its parent's other
        rows in memory.
        """
        return self if self.index is None else replace(self, X=self.X[self.index], index=None)

    def take(self, index: Array) -> "Block":
        """A view of the rows at `index`."""
        stored = index if self.index is None else self.index[index]
        # Wide dense rows and large sparse blocks are not copied here, since gathering them tile by tile later
        # costs almost nothing. Narrow dense rows are cheaper to copy once, and so are sparse blocks that are
        # small or on a GPU.
        lazy = self.xp is np and self.X.nnz > COPIED_CELLS if self.sparse else self.X.shape[1] > NARROW
        return replace(
            self,
            X=self.X if lazy else self.X[stored],
            index=stored if lazy else None,
            y=self.y.take(index, axis=1),
            weight=self.weight[index],
            key=self.key[index],
            fold=self.fold[index],
        )

    def _select(self, rows: Rows) -> "Block":
        if rows.chance is not None:
            whole = self.select(Rows(rows.folds, rows.fraction, digits=rows.digits))
            uniform = whole.key.astype(np.float64) * rows.draw % 1
            return whole._thin(rows.chance(whole), uniform)
        index = self.xp.flatnonzero((self.key >= rows.start) & (self.key < rows.fraction))
        index = index[self.xp.asarray([fold in rows.folds for fold in range(FOLDS + 1)])[self.fold[index]]]
        return replace(self if len(index) == len(self) else self.take(index), digits=rows.digits)

    def _thin(self, chance: Array, key: Array) -> "Block":
        """An importance sample: the rows whose uniform random `key` is below about their `chance`, weighted
        up to match.

        A row's weight falls gradually to 0 as its key passes its chance, so that a rounding error in the
        chance cannot add or remove a whole row.
        """
        top, ramp = (1 + FADE) * chance, 2 * FADE * chance
        kept = self.xp.flatnonzero(key < top)
        expected = np.where(top - ramp < 1, chance - np.maximum(top - 1, 0) ** 2 / (2 * ramp), 1)
        view = self.take(kept)
        view.weight = view.weight * (np.minimum((top - key) / ramp, 1) / expected)[kept].astype(self.dtype)
        return view

    def memo(self, token: Hashable, compute: Callable[[], T]) -> T:
        """Returns `compute()`, cached under `token` until another token is used. Losing the cache only costs time."""
        return _remember(self._memos, token, compute, keep=1)

    def tiles(self, vectors: int = 1, dense: bool = False) -> Iterator[tuple[slice, Array]]:
        """Yields the stored features in runs of rows (tiles), each as its slice of the block and its matrix.

        A tile and its projections on `vectors` weight vectors fit in cache. Sparse tiles stay sparse unless
        `dense` is true.
        """
        width, stay_sparse = self.X.shape[1], self.sparse and not dense
        step = max(min(TILE_CELLS // width, PROJECTION_CELLS // (vectors + 2)), 128)
        if self.xp is not np:
            step = max(GPU_TILE_CELLS // max(0 if stay_sparse else width, vectors + 2), 1)
        elif stay_sparse:
            # Each sparse tile costs a pass over all the weights, so it must hold many times more values than
            # there are features.
            step = max(
                4 * PROJECTION_CELLS // (vectors + 2), 32 * width * self.X.shape[0] // max(self.X.nnz, 1), 1
            )
        for start in range(0, len(self), step):
            part = slice(start, start + step)
            if self.index is None:
                X = self.X if step >= len(self) else self.X[part]
            else:
                X = self.X[self.index[part]] if self.sparse else self.X.take(self.index[part], axis=0)
            if self.sparse and dense:
                X = (X if self.common is None else self.features(X)).toarray()
            yield part, X


def cells_of(X: Array, are_hats: bool, rows: Any = slice(None)) -> Cells:
    """The `rows` of the CSR matrix `X`, in the form that compiled loops take.

    All indices become uint32. The loops are then compiled for one index type only, and need no test for
    negative indices.
    """
    places = X.indices, X.indptr[:-1][rows], X.indptr[1:][rows]
    indices, firsts, ends = (each.astype(np.int32, copy=False).view(np.uint32) for each in places)
    return X.data, indices, firsts, ends, are_hats


def _size(value: Any) -> int:
    """The bytes of an array, a sparse matrix, a block, or a sequence of those."""
    if isinstance(value, tuple | list):
        return sum(map(_size, value))
    if hasattr(value, "indptr"):
        return _size((value.data, value.indices, value.indptr))
    return value.__sizeof__() if isinstance(value, Block) else getattr(value, "nbytes", 0)


def _remember(cache: dict[Hashable, T], token: Hashable, compute: Callable[[], T], keep: int) -> T:
    """Returns `cache[token]`, computing it if it is absent, and keeps only the `keep` most recently used entries."""
    value = cache.pop(token, None)
    if value is None:
        value = compute()
    cache[token] = value
    for stale in list(cache)[:-keep]:
        cache.pop(stale, None)
    return value
