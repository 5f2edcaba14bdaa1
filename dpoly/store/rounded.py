"""Stores whose features are rounded to bytes: the true values are `X * scale + offset`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from dpoly.blocks.rounding import TOP, Bytes, Damage, Grid, flipped
from dpoly.engine.protocol import Backend
from dpoly.linalg.krylov import Floats
from dpoly.sources.arrays import spans
from dpoly.sources.rows import loses_digits, present_sums
from dpoly.store.zarr_arrays import Address, InZarr

ENCODING = "rounded"
GRID = "grid"  # This array has the rows scale and offset.


@dataclass(frozen=True)
class RoundedRows:
    """A handle that gives the true values when called, and the bytes from `stored`."""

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
    scale, offset = address.read(0, 2)
    return Grid(offset - 128 * scale, scale)


def _float_type(grid: Grid) -> type[np.floating]:
    far = loses_digits(grid.origin, grid.origin + TOP * grid.step) & (
        (grid.step > 0) | (np.abs(grid.origin) > 2**24)
    )
    return np.float64 if far.any() else np.float32


def round_features(draft: Any) -> Damage | None:
    """Replace the dense values of a `Draft` by bytes, unless they are bytes. A gap becomes its column's mean."""
    X: Any = draft.group["X"]
    if X.dtype.itemsize == 1:
        return None
    parts = [slice(start, start + X.chunks[0]) for start in range(0, X.shape[0], X.chunks[0])]

    def extremes(part: slice) -> Floats:
        rows = X[part].astype(np.float64, copy=False)
        sums[...] += present_sums(rows, np.ones(len(rows)))[:2]
        return np.stack([np.fmax.reduce(-rows), np.fmax.reduce(rows), (rows % 1 > 0).any(axis=0)])

    sums = np.zeros((2, X.shape[1]))
    below, high, fractional = np.nan_to_num(reduce(np.fmax, map(extremes, parts)))
    grid, means = Grid.across(-below, high, whole=fractional == 0), sums[0] / np.maximum(sums[1], 1)
    damage = Damage.none(grid)

    def rounded(rows: Floats) -> Any:
        nonlocal damage
        rows = np.where(np.isnan(rows), means.astype(rows.dtype), rows)
        stored = grid.nearest(rows)
        damage += Damage.of(rows, stored, grid)
        return flipped(stored)

    draft.retype("X", np.int8, rounded)
    draft.group["X"].attrs["encoding"] = ENCODING
    draft.array(GRID, (2, X.shape[1]), np.float64, 2)[...] = np.stack(
        [grid.step, grid.origin + 128 * grid.step]
    )
    return damage
