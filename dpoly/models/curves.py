"""Curves: a table's columns as sparse hat functions.

An input is one number, or one column of categories. It has a level for each knot or category, and a last level for
a gap. A number is shared between the two knots around it, and beyond the knots it counts as the nearest. An input's
levels thus sum to 1, so its most common level can be left out, which saves non-zeros. Tags are the exception: their
counts are their levels, and the gap is the one left out.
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
    """`knots` rise strictly. They are None for categories, of which there are `width`.

    If it is `banded`, a number belongs wholly to the knot at or below it, and so the knots after the first are edges.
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
        """For a banded input, where each run of numbers with one band starts, and that band.

        An edge such as 0.7 is slightly lower in float32. That one number belongs to the edge's band too, so that the
        precision in which a value was stored does not decide its band.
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
        """The level of each value, and for numbers the share that goes to the next level."""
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
    inputs: tuple[Input, ...]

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

    def expand(self, inputs: Sequence[Array], dtype: DTypeLike) -> Array:
        """A CSR matrix of (rows, levels), from what `Encoding.inputs` gives."""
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
        return matrix.copy()  # The copy frees the room that the zeros took.


def band_labels(knots: Floats) -> list[str]:
    edges = [f"{edge:.12g}" for edge in knots[1:]]
    return [
        f"under {edges[0]}",
        *(f"{low} to under {high}" for low, high in pairwise(edges)),
        f"{edges[-1]} and over",
    ]
