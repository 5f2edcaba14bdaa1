"""Stores features as bytes, with 256 evenly spaced values across each column's range, and measures the
rounding error.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.linalg.krylov import Floats

Bytes = NDArray[np.uint8]

# The largest value of a byte.
TOP = 255
# A block's rounding error is measured on this many pairs of its rows, and its mean on about this many rows.
PAIRS = 64
# Features are rounded this many values at a time, so that the temporary array stays in cache.
_STRIP_CELLS = 2**16


@dataclass(frozen=True)
class Grid:
    """The byte q of column j stands for `origin[j] + q * step[j]`."""

    origin: Floats
    step: Floats

    @classmethod
    def across(cls, low: Floats, high: Floats, whole: Any = False) -> "Grid":
        """The grid that spans each column's range from `low` to `high`.

        `whole` marks the columns of integers. If such a column spans at most 255, it gets a step of 1 and is
        stored exactly.
        """
        low, high = np.where(low <= high, low, 0.0), np.where(low <= high, high, 0.0)
        step = high / TOP - low / TOP
        return cls(low, np.where(whole & (high <= low + TOP), 1.0, step))

    def nearest(self, X: NDArray[Any]) -> Bytes:
        """The byte nearest to each value, all of which must lie within the grid."""
        live = self.step > 0
        precise = np.abs(self.origin) > 2**14 * self.step
        precise |= (self.step > 1e30) | (self.step < 1e-30)
        dtype = np.float32 if X.dtype == np.float32 and not precise[live].any() else np.float64
        # Casting to uint8 truncates, so the origin is lowered by half a step to round to the nearest byte.
        start = np.where(live, self.origin - self.step / 2, 0).astype(dtype)
        inverse = np.divide(1, self.step, out=np.zeros(len(live)), where=live).astype(dtype)
        result, rows = np.empty(X.shape, np.uint8), max(_STRIP_CELLS // X.shape[1], 1)
        for i in range(0, len(X), rows):
            strip = np.subtract(X[i : i + rows], start, dtype=dtype)
            strip *= inverse
            result[i : i + rows] = np.minimum(strip, TOP, out=strip) if dtype == np.float64 else strip
        return result

    def values(self, stored: NDArray[Any], dtype: type[np.floating] = np.float64) -> Floats:
        """The feature values that the bytes `stored` stand for."""
        return stored * self.step.astype(dtype) + self.origin.astype(dtype)


@dataclass(frozen=True)
class RoundingNoise:
    """Statistics of each column's error from rounding to bytes, as sums over sampled pairs of rows. Blocks'
    statistics add up.

    `errors` sums the squared rounding error of the first row of each pair. `differing` counts the pairs whose
    two values differ, and `log_distances` sums the logarithms of their distances. Those two estimate the
    column's spread. `step` is the column's largest grid step in any block.
    """

    pairs: int
    errors: Floats
    differing: Floats
    log_distances: Floats
    step: Floats

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def of(cls, X: NDArray[Any], stored: Bytes, grid: Grid) -> "RoundingNoise":
        """Measures the error of storing the features `X` as the bytes `stored` on `grid`."""
        half = len(X) // 2
        rows = np.linspace(0, half, min(PAIRS, half), endpoint=False, dtype=int)
        first = X[rows].astype(np.float64)
        distances = np.abs(first - X[rows + half])
        errors = np.square(first - grid.values(stored[rows])).sum(axis=0)
        logs = np.log(distances + (distances == 0)).sum(axis=0)
        return cls(len(rows), errors, np.count_nonzero(distances, axis=0).astype(np.float64), logs, grid.step)

    @classmethod
    def none(cls, grid: Grid) -> "RoundingNoise":
        """The statistics for features that `grid` holds exactly."""
        zeros = np.zeros(len(grid.step))
        return cls(0, zeros, zeros, zeros, grid.step)

    def __add__(self, other: "RoundingNoise") -> "RoundingNoise":
        return RoundingNoise(
            self.pairs + other.pairs,
            self.errors + other.errors,
            self.differing + other.differing,
            self.log_distances + other.log_distances,
            np.maximum(self.step, other.step),
        )

    @property
    def variance(self) -> Floats:
        """The mean squared rounding error of each column."""
        return self.errors / max(self.pairs, 1)

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def shares(self) -> Floats:
        """Each column's rounding variance as a fraction of the column's own variance, which is estimated robustly.

        The estimate uses the geometric mean of the distances within pairs, so that outliers have little
        effect. For normal data, its square is 0.56 times the variance. It is multiplied by the fraction of
        the pairs that differ, which accounts for a value that most rows share, such as 0.
        """
        spread = self.differing * np.exp(2 * self.log_distances / self.differing) / 0.56
        return np.where(self.differing > 0, np.nan_to_num(self.errors / spread, nan=np.inf), 0.0)


def as_bytes(X: NDArray[Any], low: Floats, high: Floats) -> tuple[Bytes, Grid]:
    """Rounds dense features with the column ranges `low` to `high` to bytes. Features that are bytes already
    stay exact.
    """
    if X.itemsize == 1:
        signed = X.dtype.kind == "i"
        grid = Grid(np.full(X.shape[1], -128.0 * signed), np.ones(X.shape[1]))
        return np.ascontiguousarray(flipped(X) if signed else X.view(np.uint8)), grid
    grid = Grid.across(low, high, whole=X.dtype.kind in "iu")
    return grid.nearest(X), grid


def flipped(values: NDArray[Any]) -> NDArray[Any]:
    """Converts int8 values into uint8 values that are 128 higher, or uint8 values into int8 values that are
    128 lower.
    """
    return (values.view(np.uint8) ^ np.uint8(128)).view(np.uint8 if values.dtype.kind == "i" else np.int8)


def middle_of(stored: Bytes) -> NDArray[np.float32]:
    """Each column's approximate mean byte value, from rows spread evenly through the block."""
    rows = stored[:: max(len(stored) // PAIRS, 1)]
    return rows.sum(axis=0, dtype=np.float32) / np.float32(max(len(rows), 1))
