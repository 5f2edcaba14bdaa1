"""Weights and sums for wide sparse blocks, each of which uses only some of the features.

Both are held with a row for each feature, so that a block or a worker can take just the rows that it uses. The mean
would touch every feature, so the driver applies it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Indices = NDArray[np.integer[Any]]
STRIP = 2048  # So many features are moved at a time, which keeps them in cache.
INDEX_STRIP = 2**16  # So many indices are looked up at a time.


def strips(width: int) -> Iterator[slice]:
    return (slice(start, start + STRIP) for start in range(0, width, STRIP))


def looked_up(table: NDArray[Any], indices: Indices) -> NDArray[Any]:
    """`table[indices]`, without NumPy's copy of all indices in eight bytes each."""
    result = np.empty(len(indices), table.dtype)
    for start in range(0, len(indices), INDEX_STRIP):
        part = slice(start, start + INDEX_STRIP)
        table.take(indices[part], out=result[part], mode="clip")
    return result


def compacted(X: Any) -> tuple[Any, Indices]:
    """A CSR matrix without its empty columns, and the indices of those that remain."""
    used = np.zeros(X.shape[1], bool)
    for start in range(0, X.nnz, INDEX_STRIP):
        used[X.indices[start : start + INDEX_STRIP].astype(np.intp)] = True
    used[0] |= not X.nnz  # SciPy's products need a column.
    columns, places = np.flatnonzero(used).astype(np.int32), np.cumsum(used, dtype=np.int32) - 1
    arrays = X.data, looked_up(places, X.indices), X.indptr.astype(np.int32)
    return scipy.sparse.csr_array(arrays, (X.shape[0], len(columns))), columns


@dataclass(frozen=True)
class FeatureWeights:
    """m weight vectors on x - mean. `values` has a row of m for each of `columns`, or for every feature.

    `offset` is the vectors' projection of x = 0.
    """

    values: NDArray[Any]
    offset: NDArray[Any]
    columns: Indices | None = None

    @classmethod
    def of(cls, weights: NDArray[Any], mean: NDArray[Any]) -> "FeatureWeights":
        """From (m, features)."""
        values, offset = np.empty(weights.shape[::-1], weights.dtype), np.zeros(len(weights))
        for strip in strips(len(values)):
            values[strip] = weights[:, strip].T
            offset -= mean[strip] @ values[strip]
        return cls(values, offset)

    def __len__(self) -> int:
        return len(self.offset)

    def of_columns(self, columns: Indices) -> "FeatureWeights":
        """The weights of some of its own columns."""
        places = columns if self.columns is None else np.searchsorted(self.columns, columns)
        return FeatureWeights(self.values.take(places, axis=0), self.offset, columns)


@dataclass(frozen=True)
class FeatureSums:
    """Σ dᵢ xᵢ for m coefficients dᵢ a row. `values` has a row of m for each of `columns`, or for every feature.

    `coefficients` is Σ dᵢ.
    """

    values: NDArray[Any]
    coefficients: NDArray[np.float64]
    columns: Indices | None
    width: int

    def __add__(self, other: "FeatureSums") -> "FeatureSums":
        values, used = (
            np.zeros((self.width, len(self.coefficients)), self.values.dtype),
            np.zeros(self.width, bool),
        )
        return RunningSums(values, np.zeros_like(self.coefficients), None, self.width, used) + self + other

    def __sizeof__(self) -> int:
        return self.values.nbytes

    def centred(self, mean: NDArray[Any] | None, divisor: float = 1.0) -> NDArray[Any]:
        """Σ dᵢ (xᵢ - mean) / divisor, as (m, features)."""
        values = (self if self.columns is None else self + self._empty()).values
        result = np.empty(values.shape[::-1], values.dtype)
        coefficients = self.coefficients.astype(values.dtype)[:, None]
        for strip in strips(self.width):
            own = result[:, strip]
            own[...] = values[strip].T
            if mean is not None:
                own -= coefficients * mean[strip].astype(values.dtype)
            own /= divisor
        return result

    def finished(self) -> "FeatureSums":
        """The sums in the form that is sent to another process."""
        return self

    def _empty(self) -> "FeatureSums":
        return FeatureSums(self.values[:0], 0 * self.coefficients, np.zeros(0, np.int32), self.width)


@dataclass(frozen=True)
class RunningSums(FeatureSums):
    """The total of one reduction, which further sums are added to in place. `used` marks its features."""

    used: NDArray[np.bool_]

    def __add__(self, other: FeatureSums) -> FeatureSums:
        self.coefficients[...] += other.coefficients
        self.used[slice(None) if other.columns is None else other.columns] = True
        if other.columns is None:
            self.values[...] += other.values
            return self
        for strip in strips(len(other.columns)):
            columns = other.columns[strip]
            self.values[columns] = self.values.take(columns, axis=0) + other.values[strip]
        return self

    def finished(self) -> FeatureSums:
        if not saves_traffic(columns := np.flatnonzero(self.used).astype(np.int32), self.width):
            return FeatureSums(self.values, self.coefficients, None, self.width)
        return FeatureSums(self.values.take(columns, axis=0), self.coefficients, columns, self.width)


def saves_traffic(columns: Indices, width: int) -> bool:
    """Whether these columns are few enough to be worth picking out and sending with their indices."""
    return len(columns) < 0.75 * width


def centred(total: Any, mean: NDArray[Any] | None, divisor: float = 1.0) -> Any:
    """A kernel's sum over `divisor`, with `FeatureSums` as an array."""
    return total.centred(mean, divisor) if isinstance(total, FeatureSums) else total / divisor
