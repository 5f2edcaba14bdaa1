"""The encoding that turns the values of a schema's columns into the features of a model's function."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Array
from dpoly.models.schema import Schema, side_by_side

# With curves, rows are encoded in batches of about this many values (rows times inputs).
TILE_CELLS = 2**20


@dataclass(frozen=True)
class Encoding:
    """Turns the values of a schema's columns into features, when it is called.

    Each of these steps applies only if its field is not None:

    1. A missing number is replaced by that feature's entry in `fills`.
    2. A number is clipped to that feature's column of `limits`, which has the shape (2, numeric features).
    3. With `curves`, numbers and categories are expanded into the levels of the curves.

    Without curves, a categorical column becomes one-hot features.
    """

    schema: Schema
    curves: Curves | None = None
    fills: Floats | None = None
    limits: Floats | None = None

    @property
    def width(self) -> int:
        return self.schema.n_features if self.curves is None else self.curves.width

    @cached_property
    def is_sparse(self) -> bool:
        """Whether the features are a sparse matrix even where the values are dense."""
        return self.curves is not None or self.schema.is_sparse or self.schema.many_values > 0

    def outline(self) -> "Encoding":
        """Return the encoding without the categories' texts, which makes it small enough to send with every task."""
        return replace(self, schema=self.schema.outline())

    def __call__(self, X: Array, dtype: DTypeLike = np.float64) -> Array:
        """Return the features of the rows X. `dtype` applies only with curves; other features keep X's precision."""
        if self.curves is not None:
            step = max(TILE_CELLS // len(self.curves.inputs), 256)
            tiles = [self._levels(X[i : i + step], dtype) for i in range(0, max(X.shape[0], 1), step)]
            return tiles[0] if len(tiles) == 1 else scipy.sparse.vstack(tiles, format="csr")
        numbers, coded = self.schema.separated(X)
        if self.schema.is_plain:
            return self._adjusted(numbers)
        if self.is_sparse and len(coded) == self.schema.width and not self.schema.is_sparse:
            return self._one_hot(coded)
        numbers, values, parts, start = self._adjusted(numbers), iter(coded), [], 0
        for column in self.schema.all_columns:
            parts.append(
                column.features(next(values)) if column.is_coded else numbers[:, start : start + column.width]
            )
            start += 0 if column.is_coded else column.width
        return side_by_side([part for part in parts if part.shape[1]], self.is_sparse)

    def inputs(self, X: Array) -> list[Any]:
        """Return an array for each input of the curves: its numbers, its categories' levels, or its matrix of tags."""
        numbers, coded = self.schema.separated(X)
        numbers = self._adjusted(numbers)
        each_number, values = (
            iter((numbers.toarray() if scipy.sparse.issparse(numbers) else numbers).T),
            iter(coded),
        )
        found: list[Any] = []
        for column in self.schema.all_columns:
            if column.is_coded:
                found.append((column.features if column.is_sparse else column.levels)(next(values)))  # type: ignore[attr-defined]
            else:
                found += [next(each_number) for _ in range(column.width)]
        return found

    def _one_hot(self, coded: list[Array]) -> Array:
        """Return the sparse one-hot features of a table in which every column holds one category for each row.

        The CSR matrix is built directly, because stacking one matrix for each column takes far longer.
        """
        columns: Any = self.schema.all_columns
        firsts = np.cumsum([0, *(column.width for column in columns)], dtype=np.int32)
        levels = np.array(
            [column.levels(values) for column, values in zip(columns, coded, strict=True)], np.int32
        )
        indices = np.ascontiguousarray((levels + firsts[:-1, None]).T)
        present = indices < firsts[1:]
        starts = np.append(0, np.cumsum(present.sum(axis=1))).astype(np.int32)
        return scipy.sparse.csr_array(
            (np.ones(starts[-1], np.float32), indices[present], starts), (len(indices), self.width)
        )

    def _levels(self, X: Array, dtype: DTypeLike) -> Array:
        assert self.curves is not None
        return self.curves.expand(self.inputs(X), dtype)

    def _adjusted(self, numbers: Array) -> Array:
        """Fill the missing numbers and clip the numbers to their limits, without modifying the given array."""
        sparse = scipy.sparse.issparse(numbers)
        values, own = (numbers.data, numbers.indices) if sparse else (numbers, slice(None))
        if self.fills is not None and (gaps := np.isnan(values)).any():
            values = np.where(gaps, self.fills[own], values)
        if self.limits is not None:
            values = np.clip(values, self.limits[0, own], self.limits[1, own])
        return (
            scipy.sparse.csr_array((values, numbers.indices, numbers.indptr), numbers.shape)
            if sparse
            else values
        )
