"""Curves: a table's features as sparse hat functions, and a network on those.

An input is one numeric feature, or the one-hot features of one column. It has a level for each knot or category,
and a last level for a gap. A number is shared between the two knots around it, and beyond the knots it counts as
the nearest. An input's levels thus sum to 1, so its most common level can be left out, which saves non-zeros.
Tags are the exception: their features are their levels, and the gap is the one left out.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray

from dpoly.linalg.krylov import Floats
from dpoly.models.inputs import input_tiles
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial


@dataclass(frozen=True)
class Input:
    """It reads `width` features from `start` on. `knots` rise strictly, and are None for categories."""

    start: int
    width: int
    knots: Floats | None
    common: int
    tags: bool = False

    @property
    def levels(self) -> int:
        return 1 + (self.width if self.knots is None else len(self.knots))

    @property
    def kind(self) -> str:
        return "tags" if self.tags else "category" if self.knots is None else "number"

    def locate(self, values: Floats) -> tuple[NDArray[np.intp], Floats | None]:
        """From a row of `input_tiles`, the levels, and for numbers the share that goes to the next level."""
        if self.knots is None:
            return np.full(len(values), self.width) if self.tags else values.astype(np.intp), None
        values = np.clip(values.astype(np.float64), self.knots[0], self.knots[-1])
        gaps, level = np.isnan(values), np.searchsorted(self.knots, values, side="right") - 1
        share = (values - self.knots[level]) / np.append(np.diff(self.knots), 1.0)[level]
        level[gaps], share[gaps] = len(self.knots), 0.0
        return level, share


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
        described = [(each.start, each.width, each.kind) for each in self.inputs]
        tiles = [self._expand(*tile, dtype) for tile in input_tiles(X, described)]
        return tiles[0] if len(tiles) == 1 else scipy.sparse.vstack(tiles, format="csr")

    def _expand(self, inputs: Array, X: Array, dtype: DTypeLike) -> Array:
        levels, values, rows = [], [], X.shape[0]
        for each, own, first in zip(self.inputs, inputs, self.edges, strict=False):
            level, share = each.locate(own)
            entries = (
                [(level, 1.0)]
                if share is None or not share.any()
                else [(level, 1 - share), (level + 1, share)]
            )
            for place, value in entries:
                levels.append(first + np.minimum(place, each.levels - 1))
                values.append(value * (place != each.common))
        starts = np.arange(0, len(levels) * rows + 1, len(levels), dtype=np.int32)
        arrays = np.array(values, dtype).T.ravel(), np.array(levels, np.int32).T.ravel(), starts
        matrix = scipy.sparse.csr_array(arrays, (rows, self.width))
        matrix.eliminate_zeros()
        for each, first in zip(self.inputs, self.edges.tolist(), strict=False):
            if each.tags:
                tags = scipy.sparse.csr_array(X[:, each.start : each.start + each.width], dtype=dtype)
                matrix = matrix + scipy.sparse.csr_array(
                    (tags.data, tags.indices + first, tags.indptr), matrix.shape
                )
        return matrix.copy()  # The copy frees the room that the zeros took.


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
