"""From the values of a schema's columns to the features that a model's function takes."""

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

TILE_CELLS = 2**20  # Curves are expanded for about this many cells at a time.


@dataclass(frozen=True)
class Encoding:
    """Each feature that is a number has its gaps replaced by one of `fills`, and is kept within its column of `limits`,
    (2, numbers), where these are given. With `curves`, the features are then the levels of those."""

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
        return replace(self, schema=self.schema.outline())

    def __call__(self, X: Array, dtype: DTypeLike = np.float64) -> Array:
        """`dtype` is that of the levels of curves. Other features keep the precision of their values."""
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
        """What each curve is a function of: a number, the level of a category, or a matrix of tags."""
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
        """The features of columns that each hold one category. Joining a matrix for each column takes far longer."""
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
        """The array that was given stays as it is."""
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
