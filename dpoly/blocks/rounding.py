"""Features as bytes: 256 levels across each column's range, and a measure of what that loses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.linalg.krylov import Floats

Bytes = NDArray[np.uint8]

TOP = 255
PAIRS = 64  # The damage to a block is measured on this many pairs of its rows.
_STRIP_CELLS = 2**16  # A temporary of this size stays in cache.


@dataclass(frozen=True)
class Grid:
    """The byte q of column j stands for `origin[j] + q * step[j]`."""

    origin: Floats
    step: Floats

    @classmethod
    def across(cls, low: Floats, high: Floats, whole: Any = False) -> "Grid":
        """`whole` marks the columns of integers. Such a column stays exact if it spans at most 255."""
        low, high = np.where(low <= high, low, 0.0), np.where(low <= high, high, 0.0)
        step = high / TOP - low / TOP
        return cls(low, np.where(whole & (high <= low + TOP), 1.0, step))

    def nearest(self, X: NDArray[Any]) -> Bytes:
        """The byte nearest to each value, all of which must lie within the grid."""
        live = self.step > 0
        precise = np.abs(self.origin) > 2**14 * self.step
        precise |= (self.step > 1e30) | (self.step < 1e-30)
        dtype = np.float32 if X.dtype == np.float32 and not precise[live].any() else np.float64
        # Casting rounds down, so the half step is added beforehand.
        start = np.where(live, self.origin - self.step / 2, 0).astype(dtype)
        inverse = np.divide(1, self.step, out=np.zeros(len(live)), where=live).astype(dtype)
        result, rows = np.empty(X.shape, np.uint8), max(_STRIP_CELLS // X.shape[1], 1)
        for i in range(0, len(X), rows):
            strip = np.subtract(X[i : i + rows], start, dtype=dtype)
            strip *= inverse
            result[i : i + rows] = np.minimum(strip, TOP, out=strip) if dtype == np.float64 else strip
        return result

    def values(self, stored: NDArray[Any], dtype: type[np.floating] = np.float64) -> Floats:
        return stored * self.step.astype(dtype) + self.origin.astype(dtype)


@dataclass(frozen=True)
class Damage:
    """What rounding did to each column, as sums over pairs of rows. It adds up over blocks.

    `errors` sums the squared rounding errors of one row of each pair. `differing` counts the pairs whose values
    differ, and `log_distances` sums the logarithms of their distances. `step` is the coarsest grid's.
    """

    pairs: int
    errors: Floats
    differing: Floats
    log_distances: Floats
    step: Floats

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def of(cls, X: NDArray[Any], stored: Bytes, grid: Grid) -> "Damage":
        half = len(X) // 2
        rows = np.linspace(0, half, min(PAIRS, half), endpoint=False, dtype=int)
        first = X[rows].astype(np.float64)
        distances = np.abs(first - X[rows + half])
        errors = np.square(first - grid.values(stored[rows])).sum(axis=0)
        logs = np.log(distances + (distances == 0)).sum(axis=0)
        return cls(len(rows), errors, np.count_nonzero(distances, axis=0).astype(np.float64), logs, grid.step)

    @classmethod
    def none(cls, grid: Grid) -> "Damage":
        zeros = np.zeros(len(grid.step))
        return cls(0, zeros, zeros, zeros, grid.step)

    def __add__(self, other: "Damage") -> "Damage":
        return Damage(
            self.pairs + other.pairs,
            self.errors + other.errors,
            self.differing + other.differing,
            self.log_distances + other.log_distances,
            np.maximum(self.step, other.step),
        )

    @property
    def variance(self) -> Floats:
        """That of each column's rounding error."""
        return self.errors / max(self.pairs, 1)

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def shares(self) -> Floats:
        """Each column's rounding variance as a share of its own, which is estimated so that outliers do not count.

        The estimate is from the geometric mean of the distances, whose square is 0.56 of a normal variance. Values
        that most rows share, such as 0, count through the share of the pairs that differ.
        """
        spread = self.differing * np.exp(2 * self.log_distances / self.differing) / 0.56
        return np.where(self.differing > 0, np.nan_to_num(self.errors / spread, nan=np.inf), 0.0)


def as_bytes(X: NDArray[Any], low: Floats, high: Floats) -> tuple[Bytes, Grid]:
    """Dense features, whose columns have these ranges. Those that are bytes already are kept as they are."""
    if X.itemsize == 1:
        signed = X.dtype.kind == "i"
        grid = Grid(np.full(X.shape[1], -128.0 * signed), np.ones(X.shape[1]))
        return np.ascontiguousarray(flipped(X) if signed else X.view(np.uint8)), grid
    grid = Grid.across(low, high, whole=X.dtype.kind in "iu")
    return grid.nearest(X), grid


def flipped(values: NDArray[Any]) -> NDArray[Any]:
    """Signed bytes as unsigned ones that are 128 higher, or the reverse."""
    return (values.view(np.uint8) ^ np.uint8(128)).view(np.uint8 if values.dtype.kind == "i" else np.int8)


def middle_of(stored: Bytes) -> NDArray[np.float32]:
    """Each column's mean in bytes, over rows from all parts of the block."""
    rows = stored[:: max(len(stored) // PAIRS, 1)]
    return rows.sum(axis=0, dtype=np.float32) / np.float32(max(len(rows), 1))
