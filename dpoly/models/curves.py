"""Curves: the encoding of a table's columns as sparse piecewise-linear basis functions (hat functions).

An *input* is one number, or one categorical column. It has a *level*, which is a feature, for each knot or category,
and a last level for a missing value. A number's weight of 1 is divided between the two knots around it by linear
interpolation, and a number beyond the knots counts as the nearest knot.

An input's levels therefore sum to 1, so its most common level is redundant. That feature is always left at 0, which
saves non-zeros. Tags are the exception: their levels are their counts, and the level left out is the missing value.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike, NDArray

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array


@dataclass(frozen=True)
class Input:
    """The levels of one input: a number or a categorical column.

    `knots` are a number's strictly increasing knots. They are None for a categorical column, which has `width`
    categories. `common` is the index of the level that is left out of the features. `tags` tells that a row may hold
    several categories.

    If the input is `banded`, its curve is a step function: a number belongs wholly to the knot at or below it, and so
    the knots after the first are the edges of the bands.
    """

    width: int
    knots: Floats | None
    common: int
    tags: bool = False
    banded: bool = False

    @property
    def levels(self) -> int:
        return 1 + (self.width if self.knots is None else len(self.knots))

    def steps(self) -> tuple[Floats, NDArray[np.intp]]:
        """For a banded input, return the starts of the intervals of numbers that share a band, and each one's band.

        An edge such as 0.7 becomes slightly lower when it is rounded to float32. That single rounded number
        gets an interval of its own in the edge's band, so that the precision in which a value was stored does
        not decide its band.
        """
        steps: list[tuple[float, int]] = []
        for band, edge in enumerate(np.asarray(self.knots).tolist()):
            single = np.float32(edge) if edge % 1 else edge
            if band and steps[-1][0] < float(single) < edge == float(str(single)):
                steps += [(float(single), band), (np.nextafter(float(single), edge), band - 1)]
            steps.append((edge, band))
        starts, bands = zip(*steps, strict=True)
        return np.array(starts), np.array(bands)

    def locate(self, values: Array) -> tuple[NDArray[np.intp], Floats | None]:
        """Return each value's level, and the fraction of its weight that goes to the next level.

        The fractions are None for categories and bands, which are not interpolated.
        """
        if self.knots is None:
            return np.full(values.shape[0], self.width) if self.tags else values, None
        if self.banded:
            starts, bands = self.steps()
            found = bands[np.searchsorted(starts[1:], values.astype(np.float64), "right")]
            return np.where(np.isnan(values), len(self.knots), found), None
        values = np.clip(values.astype(np.float64), self.knots[0], self.knots[-1])
        gaps = np.isnan(values)
        level: NDArray[np.intp] = np.asarray(np.searchsorted(self.knots, values, side="right")) - 1
        share = (values - self.knots[level]) / np.append(np.diff(self.knots), 1.0)[level]
        level[gaps], share[gaps] = len(self.knots), 0.0
        return level, share


@dataclass(frozen=True)
class Curves:
    """The levels of all inputs of a table, laid out one input after another as the model's features."""

    inputs: tuple[Input, ...]

    @cached_property
    def edges(self) -> NDArray[np.intp]:
        """The feature index at which each input's levels start: input j has those from edges[j] to edges[j + 1]."""
        return np.cumsum([0, *(each.levels for each in self.inputs)], dtype=np.intp)

    @cached_property
    def common(self) -> NDArray[np.intp]:
        """For each input, the feature index of its most common level, which is left at 0 in the features."""
        return self.edges[:-1] + np.array([each.common for each in self.inputs], np.intp)

    @property
    def width(self) -> int:
        return int(self.edges[-1])

    def shares(self, mean: Floats) -> Floats:
        """Return each level's share of the rows, given the features' means. A left-out level gets the remainder."""
        shares = mean.copy()
        shares[self.common] = np.maximum(1 - np.add.reduceat(mean, self.edges[:-1]), 0)
        return shares

    def expand(self, inputs: Sequence[Array], dtype: DTypeLike) -> Array:
        """Return the features as a CSR matrix of shape (rows, levels), given the result of `Encoding.inputs`."""
        levels, values, rows = [], [], inputs[0].shape[0]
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
        for each, tags, first in zip(self.inputs, inputs, self.edges.tolist(), strict=False):
            if each.tags:
                matrix += scipy.sparse.csr_array(
                    (tags.data.astype(dtype), tags.indices + first, tags.indptr), matrix.shape
                )
        # `eliminate_zeros` may leave the matrix's buffers at their full size, so a copy is made to free that
        # memory.
        return matrix.copy()


def band_labels(knots: Floats) -> list[str]:
    """Return a label for each band, such as "under 25", "25 to under 40" and "40 and over"."""
    edges = [f"{edge:.12g}" for edge in knots[1:]]
    return [
        f"under {edges[0]}",
        *(f"{low} to under {high}" for low, high in pairwise(edges)),
        f"{edges[-1]} and over",
    ]
