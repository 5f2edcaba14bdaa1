"""Curves: a table's features as sparse hat functions, and a network on those.

An input is one numeric feature, or the one-hot features of one column. It has a level for each knot or category,
and a last level for a gap. A number is shared between the two knots around it, and beyond the knots it counts as
the nearest. An input's levels thus sum to 1, so its most common level can be left out, which saves non-zeros.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray

from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial

TILE_CELLS = 2**20  # Features are expanded this many at a time.


@dataclass(frozen=True)
class Input:
    """It reads `width` features from `start` on. `knots` rise strictly, and are None for categories."""

    start: int
    width: int
    knots: Floats | None
    common: int

    @property
    def levels(self) -> int:
        return 1 + (self.width if self.knots is None else len(self.knots))

    def locate(self, X: Array) -> tuple[NDArray[np.intp], Floats | None]:
        """For dense features, each row's level, and for numbers the share of it that goes to the next level."""
        if self.knots is None:
            return category_levels(X[:, self.start : self.start + self.width]), None
        values = np.clip(X[:, self.start].astype(np.float64), self.knots[0], self.knots[-1])
        gaps, level = np.isnan(values), np.searchsorted(self.knots, values, side="right") - 1
        share = (values - self.knots[level]) / np.append(np.diff(self.knots), 1.0)[level]
        level[gaps], share[gaps] = len(self.knots), 0.0
        return level, share


def category_levels(one_hot: Array) -> NDArray[np.intp]:
    """The index of each row's 1, or the width where it has none."""
    width = one_hot.shape[1]
    count, rank = np.array([np.ones(width), np.arange(width, 0, -1)]) @ one_hot.T
    if not (((count == 0) | (count == 1)) & (rank == np.round(rank))).all():
        raise DpolyError(
            "The features of a text column must be one-hot: each 0 or 1, with at most one 1 in a row."
        )
    return (width - rank).astype(np.intp)


@dataclass(frozen=True)
class Curves:
    inputs: tuple[Input, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Curves":
        return cls(tuple(Input(**each) for each in data["inputs"]))

    @cached_property
    def edges(self) -> NDArray[np.intp]:
        """Input j has the levels from edges[j] up to edges[j + 1]."""
        return np.cumsum([0, *(each.levels for each in self.inputs)], dtype=np.intp)

    @cached_property
    def common(self) -> NDArray[np.intp]:
        """The levels that are left out."""
        return self.edges[:-1] + np.array([each.common for each in self.inputs], np.intp)

    @property
    def width(self) -> int:
        return int(self.edges[-1])

    def shares(self, mean: Floats) -> Floats:
        """Each level's share of the rows, from the mean of the expanded features."""
        shares = mean.copy()
        shares[self.common] = np.maximum(1 - np.add.reduceat(mean, self.edges[:-1]), 0)
        return shares

    def expand(self, X: Array, dtype: DTypeLike = np.float64) -> Array:
        """A CSR matrix of (rows, levels), from features in which NaN is a gap."""
        tiles = [self._expand(tile, dtype) for tile in dense_tiles(X)]
        return tiles[0] if len(tiles) == 1 else scipy.sparse.vstack(tiles, format="csr")

    def _expand(self, X: Array, dtype: DTypeLike) -> Array:
        levels, values = [], []
        for each, first in zip(self.inputs, self.edges, strict=False):
            level, share = each.locate(X)
            entries = (
                [(level, 1.0)]
                if share is None or not share.any()
                else [(level, 1 - share), (level + 1, share)]
            )
            for place, value in entries:
                levels.append(first + np.minimum(place, each.levels - 1))
                values.append(value * (place != each.common))
        starts = np.arange(0, len(levels) * len(X) + 1, len(levels), dtype=np.int32)
        arrays = np.array(values, dtype).T.ravel(), np.array(levels, np.int32).T.ravel(), starts
        matrix = scipy.sparse.csr_array(arrays, (len(X), self.width))
        matrix.eliminate_zeros()
        return matrix.copy()  # The copy frees the room that the zeros took.


def dense_tiles(X: Array) -> Iterator[Array]:
    step = max(TILE_CELLS // X.shape[1], 256)
    for start in range(0, max(X.shape[0], 1), step):
        tile = X[start : start + step]
        yield tile.toarray() if hasattr(tile, "indptr") else tile


@dataclass(frozen=True)
class Curved:
    """`polynomial` applied to the expanded features."""

    curves: Curves
    polynomial: Polynomial

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Curved":
        return cls(Curves.from_json(data["curves"]), Polynomial.from_json(data["polynomial"]))

    def raw(self, X: Array) -> Floats:
        return self.polynomial.raw(self.curves.expand(X))

    def transform(self, X: Array) -> Floats:
        return self.polynomial.transform(self.curves.expand(X))
