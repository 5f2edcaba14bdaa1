"""Weights and gradient sums for wide sparse blocks, each of which uses only some of the features.

Both are stored with one row for each feature, so that a block or a worker can take just the rows that it
uses. Subtracting the features' mean would touch every feature, so the driver does that instead of the
workers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Indices = NDArray[np.integer[Any]]
# Wide arrays are processed this many features at a time, so that the working set stays in cache.
STRIP = 2048
# Long arrays of indices are processed this many at a time, which keeps the temporary arrays small.
INDEX_STRIP = 2**16


def strips(width: int) -> Iterator[slice]:
    """Slices that cover `width` features, STRIP at a time."""
    return (slice(start, start + STRIP) for start in range(0, width, STRIP))


def looked_up(table: NDArray[Any], indices: Indices) -> NDArray[Any]:
    """`table[indices]`, computed in pieces so that NumPy does not convert all the indices to int64 at once."""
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
    # An all-zero matrix keeps its first column, since SciPy's products need at least one.
    used[0] |= not X.nnz
    columns, places = np.flatnonzero(used).astype(np.int32), np.cumsum(used, dtype=np.int32) - 1
    arrays = X.data, looked_up(places, X.indices), X.indptr.astype(np.int32)
    return scipy.sparse.csr_array(arrays, (X.shape[0], len(columns))), columns


@dataclass(frozen=True)
class FeatureWeights:
    """m weight vectors on x - mean, stored by feature.

    `values` is (features, m), for the features `columns`, or for all if that is None. `offset` (m,) is each
    vector's product with -mean, so the projections of x are `x @ values + offset`.
    """

    values: NDArray[Any]
    offset: NDArray[Any]
    columns: Indices | None = None

    @classmethod
    def of(cls, weights: NDArray[Any], mean: NDArray[Any]) -> "FeatureWeights":
        """Converts weight vectors of shape (m, features), given the features' `mean`."""
        values, offset = np.empty(weights.shape[::-1], weights.dtype), np.zeros(len(weights))
        for strip in strips(len(values)):
            values[strip] = weights[:, strip].T
            offset -= mean[strip] @ values[strip]
        return cls(values, offset)

    def __len__(self) -> int:
        return len(self.offset)

    def of_columns(self, columns: Indices) -> "FeatureWeights":
        """The weights of only the features `columns`, all of which must be among those held here."""
        places = columns if self.columns is None else np.searchsorted(self.columns, columns)
        return FeatureWeights(self.values.take(places, axis=0), self.offset, columns)


@dataclass(frozen=True)
class FeatureSums:
    """The sums Σ dᵢ xᵢ over the rows i, stored by feature, where dᵢ holds m coefficients for row i.

    `values` is (features, m), for the features `columns`, or for all `width` features if that is None.
    `coefficients` is Σ dᵢ, from which the mean's part is subtracted later.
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
    """The accumulator of one reduction, to which `+` adds in place. `used` marks the features that any summand had."""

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
    """A kernel's sum divided by `divisor`. A `FeatureSums` is first centred on `mean` and made into an (m,
    features) array.
    """
    return total.centred(mean, divisor) if isinstance(total, FeatureSums) else total / divisor
