"""A block: some rows of the data, held where the kernels run."""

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
from dpoly.blocks.rounding import Damage

T = TypeVar("T")
Array = Any  # NumPy or CuPy; for features also their sparse matrices
# The values and indices of a CSR matrix, where each row's cells start and end, and whether they are hats.
Cells = tuple[Array, Array, Array, Array, bool]

FOLDS = 5
KEY_BITS = 24  # A row's key has this many bits, so float32 holds it.
LAST_FOLD = FOLDS - 1  # Rows that must not validate go to this fold, which is then only trained on.
# With a time column, the folds before this one are periods of the latest rows, and this one has some earlier rows.
EARLIER_FOLD = LAST_FOLD - 1
HELD_OUT = FOLDS  # This is the fold of a validation set that the user gave. It is never trained on.
TILE_CELLS = 1024 * 1536  # A float32 tile of this size stays in cache between its two products.
PROJECTION_CELLS = 2**17  # A tile's projections have at most this many values.
GPU_TILE_CELLS = 2**24  # On a GPU, a tile and its projections each have at most this many values.
NARROW = 16  # A view of a dense block with up to this many columns is a copy.
COPIED_CELLS = 2**20  # A view of a sparse block with up to this many values is a copy.
FADE = 0.1  # A sampled row's weight falls to 0 over this share of its chance, on either side of it.


@dataclass(frozen=True)
class Rows:
    """A selection of rows: those of some folds whose key is below `fraction`, and at least `start`.

    Keys and folds are hashes of a row's position, so a selection takes the same rows under any
    chunking, takes them from every block, and contains every smaller one.

    `chance(block)` thins the selection further: it gives each row's chance to stay, and those that
    stay weigh so much more that sums keep their expectation. It must be pure and hashable.
    `draw` seeds that sampling; it must be odd.

    `digits` is how many bytes a weight is rounded to, in products with rows that are stored as bytes. At 1.25, the
    largest quarter of the vectors get a second byte. With 0, nothing further is rounded.
    """

    folds: tuple[int, ...] = tuple(range(FOLDS))
    fraction: float = 1.0
    chance: Callable[["Block"], Array] | None = None
    draw: int = 1
    digits: float = 0
    start: float = 0.0

    def window(self, start: float, length: float) -> "Rows":
        """A part of the keys, in shares of their range. `start` wraps around, and moves back to fit the length in."""
        start, length = (start + 1e-9) % 1, min(length, 1.0)
        start = min(max(start - 1e-9, 0.0), 1 - length)
        return replace(self, start=self.fraction * start, fraction=self.fraction * min(start + length, 1.0))


TRAINING = Rows()


@dataclass(eq=False)
class Block:
    """Rows with positive weight. The true features are `X * scale + center`.

    X: (stored rows, d), CSR, or dense floats or bytes. Where `index` is set, the block is those rows of `X`.
    columns: where set, `X` has only these of the `all_columns` features, and so have center, scale, low and high.
    common: where set, `X` holds curves in the compact form of `hats`, and these are their common levels.
    y: (outputs, n); classes are coded as +1 and -1.
    weight, key, fold: (n,).
    center, scale: (d,), or None where the features lose no precision as they are.
    low, high: (d,), the range of the true features.
    checksum: a hash of the rows, whose sum over the blocks tells one data set from another, however it is cut.
    middle, damage: for bytes, a value near each column's mean in bytes, and what rounding to them did.
    digits: as in the `Rows` that this is a view of.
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
    damage: Damage | None = None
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
    def takes_loops(self) -> bool:
        """Whether its products are compiled loops. Small data is in float64, and so need not wait for a compiler."""
        return self.sparse and self.xp is np and self.dtype == np.float32

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the arithmetic. The features may be stored in another."""
        return self.weight.dtype

    @property
    def width(self) -> int:
        return self.X.shape[1] if self.columns is None else self.all_columns

    def features(self, X: Array) -> Array:
        """The true features of a tile."""
        if not hasattr(X, "indptr"):
            return X if self.center is None else X * self.scale + self.center
        if self.common is not None:
            return expanded(X, self.common)
        values, indices = X.data, X.indices if self.columns is None else looked_up(self.columns, X.indices)
        if self.center is not None and self.scale is not None:  # Only columns without a zero have a centre.
            values = values * self.scale[X.indices] + self.center[X.indices]
        return type(X)((values, indices, X.indptr), shape=(X.shape[0], self.width))

    def of_all_columns(self, values: Array, others: float = 0.0) -> Array:
        """An array with a value for each stored column, as one with a value for each feature."""
        if self.columns is None:
            return values
        result = np.full(self.width, others, values.dtype)
        result[self.columns] = values
        return result

    def all_features(self) -> Array:
        """The true features of all the block's rows."""
        return self.features(self.detached().X)

    def cells(self, part: slice) -> Cells:
        """Some of a sparse block's rows as compiled loops take them, which copies none."""
        return cells_of(self.X, self.common is not None, part if self.index is None else self.index[part])

    def standardized(self, X: Array, mean: Array, unit: Array) -> Array:
        """(x - mean) / unit for a dense tile, as a new array in the block's precision."""
        mean, unit = self.xp.asarray(mean), self.xp.asarray(unit)
        center, scale = (0, 1) if self.center is None else (self.center, self.scale)
        tile = X * (scale / unit).astype(self.dtype)
        tile += ((center - mean) / unit).astype(self.dtype)
        return tile

    def select(self, rows: Rows) -> "Block":
        """A view of some rows. The last few are kept, and with them their memos, unless they are passing windows."""
        if rows.start:
            return self._select(rows)
        return _remember(self._views, rows, lambda: self._select(rows), keep=6)

    def trim(self, allowed: float) -> None:
        """Forget the views that were used longest ago, until the others and their memos take `allowed` bytes."""
        for rows, view in reversed(list(self._views.items())):
            copied = (
                0 if view.weight is self.weight else view.__sizeof__() - _size(self.X) * (view.X is self.X)
            )
            allowed -= copied + _size(list(view._memos.values()))
            if allowed < 0:
                self._views.pop(rows, None)

    def between(self, start: float, end: float) -> "Block":
        """A copy of the rows whose key is at least `start` and below `end`, which outlives the rest."""
        return self.take(self.xp.flatnonzero((self.key >= start) & (self.key < end))).detached()

    def detached(self) -> "Block":
        """The same rows, without the others of the block that this is a view of."""
        return self if self.index is None else replace(self, X=self.X[self.index], index=None)

    def take(self, index: Array) -> "Block":
        """A view of the rows at `index`."""
        stored = index if self.index is None else self.index[index]
        # Wide and sparse rows are gathered tile by tile, nearly for free. Narrow ones are cheaper to copy once,
        # and so are sparse ones that are few or on a GPU.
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
        """A row fades out as its key passes its chance, so that rounding cannot add or remove a whole one."""
        top, ramp = (1 + FADE) * chance, 2 * FADE * chance
        kept = self.xp.flatnonzero(key < top)
        expected = np.where(top - ramp < 1, chance - np.maximum(top - 1, 0) ** 2 / (2 * ramp), 1)
        view = self.take(kept)
        view.weight = view.weight * (np.minimum((top - key) / ramp, 1) / expected)[kept].astype(self.dtype)
        return view

    def memo(self, token: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, kept until another token is asked for. Losing it costs time, nothing else."""
        return _remember(self._memos, token, compute, keep=1)

    def tiles(self, vectors: int = 1, dense: bool = False) -> Iterator[tuple[slice, Array]]:
        """The stored features, a few rows at a time, each with its place in the block.

        A tile and its projections on so many vectors fit in cache. Sparse tiles stay so, unless `dense`.
        """
        width, stay_sparse = self.X.shape[1], self.sparse and not dense
        step = max(min(TILE_CELLS // width, PROJECTION_CELLS // (vectors + 2)), 128)
        if self.xp is not np:
            step = max(GPU_TILE_CELLS // max(0 if stay_sparse else width, vectors + 2), 1)
        elif stay_sparse:
            # Each tile costs a pass over the weights, so it must hold many times as many values as there are features.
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
    """The loops are compiled for one type of index, which has no sign, so that they need not test for one."""
    places = X.indices, X.indptr[:-1][rows], X.indptr[1:][rows]
    indices, firsts, ends = (each.astype(np.int32, copy=False).view(np.uint32) for each in places)
    return X.data, indices, firsts, ends, are_hats


def _size(value: Any) -> int:
    if isinstance(value, tuple | list):
        return sum(map(_size, value))
    if hasattr(value, "indptr"):
        return _size((value.data, value.indices, value.indptr))
    return value.__sizeof__() if isinstance(value, Block) else getattr(value, "nbytes", 0)


def _remember(cache: dict[Hashable, T], token: Hashable, compute: Callable[[], T], keep: int) -> T:
    value = cache.pop(token, None)
    if value is None:
        value = compute()
    cache[token] = value
    for stale in list(cache)[:-keep]:
        cache.pop(stale, None)
    return value
