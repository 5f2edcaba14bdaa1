"""Reads and writes stores whose features are quantised to int8. The real values are `X * scale + offset`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from dpoly.blocks.rounding import TOP, Bytes, Grid, RoundingNoise, flipped
from dpoly.engine.protocol import Backend
from dpoly.linalg.krylov import Floats
from dpoly.sources.arrays import spans
from dpoly.sources.rows import loses_digits, present_sums
from dpoly.store.zarr_arrays import Address, InZarr

ENCODING = "rounded"
# The array of this name has the shape (2, features). Row 0 holds each feature's scale, and row 1 its offset.
GRID = "grid"


@dataclass(frozen=True)
class RoundedRows:
    """A handle to some quantised rows. Calling it returns them as floats, and `stored` returns the bytes."""

    X: Address
    grid: Address
    start: int
    stop: int

    def stored(self) -> tuple[Bytes, Grid]:
        return flipped(self.X.read(self.start, self.stop)), _read_grid(self.grid)

    def __call__(self) -> Floats:
        values, grid = self.stored()
        return grid.values(values, _float_type(grid))


class RoundedInZarr:
    """An `Array` over a store's int8 features, whose rows are dequantised as they are read."""

    def __init__(self, X: InZarr, grid: InZarr) -> None:
        self._X, self._grid = X, grid
        self.shape, self.dtype, self.cells, self.chunk_rows = (
            X.shape,
            np.dtype(np.float32),
            X.cells,
            X.chunk_rows,
        )

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        return spans(self.handles(backend), self.shape[0], size)

    def handles(self, backend: Backend) -> Callable[[int, int], Any]:
        self._X.prepare(backend)
        return partial(RoundedRows, self._X.address, self._grid.address)

    def verify(self) -> None:
        self._X.verify()
        self._grid.verify()


@lru_cache(maxsize=8)
def _read_grid(address: Address) -> Grid:
    """Read the scales and offsets of the stored int8 values, and return the equivalent `Grid` for uint8."""
    scale, offset = address.read(0, 2)
    return Grid(offset - 128 * scale, scale)


def _float_type(grid: Grid) -> type[np.floating]:
    """Return float32, or float64 if float32 would lose precision on some dequantised column."""
    far = loses_digits(grid.origin, grid.origin + TOP * grid.step) & (
        (grid.step > 0) | (np.abs(grid.origin) > 2**24)
    )
    return np.float64 if far.any() else np.float32


def round_features(draft: Any) -> RoundingNoise | None:
    """Quantise the dense array X of a `Draft` to int8, and return statistics of the rounding error.

    A missing value is replaced by its column's mean. Returns None, and changes nothing, if X already holds
    one-byte values.
    """
    X: Any = draft.group["X"]
    if X.dtype.itemsize == 1:
        return None
    parts = [slice(start, start + X.chunks[0]) for start in range(0, X.shape[0], X.chunks[0])]

    def extremes(part: slice) -> Floats:
        """Return each column's negated minimum, its maximum and whether it has fractions. Also update `sums`."""
        rows = X[part].astype(np.float64, copy=False)
        sums[...] += present_sums(rows, np.ones(len(rows)))[:2]
        return np.stack([np.fmax.reduce(-rows), np.fmax.reduce(rows), (rows % 1 > 0).any(axis=0)])

    sums = np.zeros((2, X.shape[1]))
    below, high, fractional = np.nan_to_num(reduce(np.fmax, map(extremes, parts)))
    grid, means = Grid.across(-below, high, whole=fractional == 0), sums[0] / np.maximum(sums[1], 1)
    damage = RoundingNoise.none(grid)

    def rounded(rows: Floats) -> Any:
        nonlocal damage
        rows = np.where(np.isnan(rows), means.astype(rows.dtype), rows)
        stored = grid.nearest(rows)
        damage += RoundingNoise.of(rows, stored, grid)
        return flipped(stored)

    draft.retype("X", np.int8, rounded)
    draft.group["X"].attrs["encoding"] = ENCODING
    draft.array(GRID, (2, X.shape[1]), np.float64, 2)[...] = np.stack(
        [grid.step, grid.origin + 128 * grid.step]
    )
    return damage
