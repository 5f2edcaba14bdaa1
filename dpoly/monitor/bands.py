"""An input's values cut into a few bands, in each of which a report counts rows and compares means.

A chart gives every band the same width. A `place` on its axis is in bands: band b lies between b and b + 1.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.linalg.krylov import Floats
from dpoly.models.axes import Axis

MOST_BANDS, MOST_CATEGORIES = 20, 24
CROWDED_SHARE = 0.3  # Bands have equal widths unless one would then hold more than this share of the rows.
EDGE_ROWS = 20_000  # The edges are chosen from this many values.


@dataclass(frozen=True)
class Bands:
    """Categories have `levels`, which are places among the axis's values. Numbers have `edges`, one more than their
    bands, or else each of their few `values` is a band. The missing numbers follow as one more band if it `has_gap`."""

    levels: Any = None
    edges: Floats | None = None
    values: Floats | None = None
    has_gap: bool = False

    @classmethod
    def of(cls, axis: Axis, values: Any) -> "Bands":
        """From the input's `values` in rows of a random order."""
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
        """A CSR matrix (bands, rows) with 1 where a row is in a band. A row with tags may be in several, and one of a
        rare category is in none. Each band lists its rows in order."""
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
            # An edge such as 0.7 is rounded as the values were, so that it stays in its own band.
            starts = self._starts[1:].astype(np.float32 if values.dtype == np.float32 else np.float64)
            band = np.where(np.isnan(values), len(self._starts), np.searchsorted(starts, values, "right"))
        rows = np.flatnonzero(band < len(self))
        return scipy.sparse.csr_array((np.ones(len(rows)), (band[rows], rows)), (len(self), len(values)))

    def curve(self, axis: Axis, effects: Floats) -> tuple[Any, Floats, Floats]:
        """The values, the places and the effects (points, outputs) of the points at which to draw an axis's curve."""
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
    """Round numbers from at most `low` to at least `high`.

    Where equal widths would crowd the rows into few bands, the edges are evenly spaced in the mean of two scales: that
    of the values, and that of their ranks. The bulk of the rows and the long tail then both have several bands.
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
    # Between two values that occur, one edge is enough.
    wanted = wanted[np.unique(np.searchsorted(values, wanted), return_index=True)[1]]
    rooms = np.minimum(np.diff(wanted)[:-1], np.diff(wanted)[1:])
    digits = np.ceil(-np.log10(rooms)).astype(int)
    digits = np.minimum(digits, 0) if (ordered == np.round(ordered)).all() else digits
    inner = np.array([round(edge, int(own)) for edge, own in zip(wanted[1:-1], digits, strict=True)])
    return np.unique([low, *inner[(inner > low) & (inner < high)], high])
