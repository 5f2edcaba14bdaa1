"""Bands: the few bins into which a report cuts a column's values, to count rows and compare means in each.

A chart draws every band with the same width. A position (`place`) on its axis is measured in bands, so band b
lies between b and b + 1.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.linalg.krylov import Floats
from dpoly.models.axes import Axis

# A chart shows at most this many bands of a numeric column, and this many categories of a categorical one.
MOST_BANDS, MOST_CATEGORIES = 20, 24
# The bands of a numeric column have equal ranges, unless one band would then hold more than this fraction of
# the rows.
CROWDED_SHARE = 0.3
# The edges of a column's bands are chosen from a sample of this many of its values.
EDGE_ROWS = 20_000


@dataclass(frozen=True)
class Bands:
    """The bands of one column. Exactly one of `levels`, `edges` and `values` is set.

    - levels: for a categorical column, the indices of the categories that are shown, each as one band.
    - edges: for a numeric column, the boundaries of the bands, which number one more than the bands.
    - values: for a numeric column with few distinct values, those values, each as one band.
    - has_gap: whether the missing values of a numeric column follow as one more band.
    """

    levels: Any = None
    edges: Floats | None = None
    values: Floats | None = None
    has_gap: bool = False

    @classmethod
    def of(cls, axis: Axis, values: Any) -> "Bands":
        """Chooses the bands of a column from its `values`, which must be in a random order of rows."""
        if axis.kind == "category":
            return cls(levels=axis.spaced(MOST_CATEGORIES))
        has_gap = axis.values[-1] is None
        knots = np.array(axis.values[: len(axis.values) - has_gap], float)
        if axis.kind == "band":
            return cls(edges=np.array([-np.inf, *knots[1:], np.inf]), has_gap=has_gap)
        known = values[~np.isnan(values)]
        known = known if len(known) else knots
        if len(np.unique(known[:EDGE_ROWS])) <= MOST_BANDS and len(few := np.unique(known)) <= MOST_BANDS:
            return cls(values=few.astype(float), has_gap=has_gap)
        low, high = min(float(known.min()), knots[0]), max(float(known.max()), knots[-1])
        return cls(edges=_edges(np.sort(known[:EDGE_ROWS]).astype(float), low, high), has_gap=has_gap)

    def __len__(self) -> int:
        if self.levels is not None:
            return len(self.levels)
        return len(self._starts) + self.has_gap

    @property
    def _starts(self) -> Any:
        return self.values if self.edges is None else self.edges[:-1]

    def members(self, values: Any) -> Any:
        """A CSR matrix (bands, rows) with 1 where a row's value is in a band, with each band's rows in order.

        A row of a column of tags may be in several bands, and a row of a category that is not shown is in
        none.
        """
        if scipy.sparse.issparse(values):
            tagged = scipy.sparse.csr_array(values) > 0
            untagged = scipy.sparse.csr_array(tagged.sum(axis=1)[:, None] == 0)
            return (
                scipy.sparse.hstack([tagged, untagged], format="csr")[:, self.levels].T.tocsr().astype(float)
            )
        if self.levels is not None:
            places = np.full(max(values.max(), self.levels.max()) + 1, len(self))
            places[self.levels] = np.arange(len(self))
            band = places[values]
        else:
            # The edges are rounded to the values' dtype, so that a float32 value equal to an edge such as 0.7
            # falls in the band that starts at that edge.
            starts = self._starts[1:].astype(np.float32 if values.dtype == np.float32 else np.float64)
            band = np.where(np.isnan(values), len(self._starts), np.searchsorted(starts, values, "right"))
        rows = np.flatnonzero(band < len(self))
        return scipy.sparse.csr_array((np.ones(len(rows)), (band[rows], rows)), (len(self), len(values)))

    def curve(self, axis: Axis, effects: Floats) -> tuple[Any, Floats, Floats]:
        """The points at which to draw a column's effect, given its `effects` at the values of `axis`.

        Returns the column's values at the points (None for categories and step curves), the points' positions
        on the chart's axis, and the effects there as (points, outputs).
        """
        middles: Floats = np.arange(0.5, len(self), dtype=np.float64)
        if self.levels is not None:
            return None, middles, effects[self.levels]
        if axis.kind == "band":
            return None, middles, effects
        knots = np.array(axis.values[: len(axis.values) - self.has_gap], float)
        if self.edges is None:
            values, places = self._starts, middles[: len(self._starts)]
        else:
            values = np.union1d(knots, self.edges)
            places = np.interp(values, self.edges, np.arange(len(self.edges)))
        shown = np.column_stack([np.interp(values, knots, own[: len(knots)]) for own in effects.T])
        if self.has_gap:
            return values, np.append(places, middles[-1]), np.vstack([shown, effects[-1]])
        return values, places, shown


def _edges(ordered: Floats, low: float, high: float) -> Floats:
    """Round band edges that cover `low` to `high`. `ordered` is a sorted sample of the values.

    If bands of equal range would crowd the rows into a few of them, the edges are instead evenly spaced in
    the mean of two scales: the values and their ranks. The bulk of the rows and a long tail then both get
    several bands.
    """
    unit = 10 ** np.floor(np.log10((high - low) / MOST_BANDS))
    for step in unit * np.array([1, 2, 5, 10, 20]):
        edges = step * np.arange(np.floor(low / step), np.ceil(high / step) + 1)
        if len(edges) <= MOST_BANDS + 1:
            break
    if np.histogram(ordered, edges)[0].max() <= CROWDED_SHARE * len(ordered):
        return np.unique(edges.round(int(-np.log10(unit)) + 1))
    values = np.unique([low, *ordered, high])
    scale = (values - low) / (high - low) + np.searchsorted(ordered, values) / len(ordered)
    wanted = np.interp(np.linspace(0, scale[-1], MOST_BANDS + 1), scale, values)
    # Only one edge is kept between two neighbouring values of the sample, since more would make empty bands.
    wanted = wanted[np.unique(np.searchsorted(values, wanted), return_index=True)[1]]
    rooms = np.minimum(np.diff(wanted)[:-1], np.diff(wanted)[1:])
    digits = np.ceil(-np.log10(rooms)).astype(int)
    digits = np.minimum(digits, 0) if (ordered == np.round(ordered)).all() else digits
    inner = np.array([round(edge, int(own)) for edge, own in zip(wanted[1:-1], digits, strict=True)])
    return np.unique([low, *inner[(inner > low) & (inner < high)], high])
