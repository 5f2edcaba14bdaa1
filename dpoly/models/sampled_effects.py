"""The curves, surfaces and importances of `effects`, for a function that has no closed form of them.

They are means over made-up rows, in which each input takes its values independently, at the points of a Sobol
sequence. The rows are the same on every call. Up to degree 2, the curves and surfaces are exact.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.axes import Inputs

SAMPLE_ROWS = 1024  # Variances are taken over this many rows.
RESIDUAL_ROWS = (
    256  # What the effects leave out is measured on this many, each of which takes a mean for each pair.
)
# A mean over the other inputs takes this many rows, or fewer if all curves together would take over CURVE_ROWS.
BACKGROUND_ROWS, FEWEST_BACKGROUND_ROWS, CURVE_ROWS = 64, 8, 200_000
PAIRED_INPUTS = (
    12  # The search for pairs is among this many of the most important inputs, or more if more are wanted.
)
SOBOL_INPUTS = 1024  # Further inputs take their quantiles in a random order.
TILE_ROWS = 512  # The function is computed on this many rows at a time.


@dataclass(frozen=True)
class Draw:
    """Made-up rows. `levels` is (inputs, rows), as places in the axes' `support`, and `total` their projections.

    Each input's part has its `offsets`, (inputs, layer rows), taken off, so that its mean over these rows is exactly 0.
    """

    levels: Any
    offsets: Floats
    total: Floats


@dataclass(frozen=True)
class Sampled(Inputs):
    # A surface takes a mean for each of its cells, so it has at most this many values of an input.
    pair_values: ClassVar[int] = 24

    def _draw(self, rows: int) -> Draw:
        from scipy.stats.qmc import Sobol  # This takes a while to import, and a prediction does not need it.

        rng, width = np.random.default_rng(rows), min(len(self.axes), SOBOL_INPUTS)
        points = rng.permutation(Sobol(width, rng=rng).random(rows)).T
        levels, offsets, total = [], [], np.zeros((len(self.polynomial.layer), rows))
        for j, axis in enumerate(self.axes):
            edges, quantiles = np.cumsum(axis.shares), points[j] if j < width else rng.permutation(points[0])
            levels.append(np.searchsorted(edges, quantiles * edges[-1]))
            offsets.append((own := axis.support[:, levels[-1]]).mean(axis=1))
            total += own - offsets[-1][:, None]
        return Draw(np.array(levels), np.array(offsets), total)

    @cached_property
    def _sample(self) -> Draw:
        return self._draw(SAMPLE_ROWS)

    @cached_property
    def _background(self) -> Draw:
        rows = CURVE_ROWS // sum(len(axis.values) for axis in self.axes)
        return self._draw(2 ** int(np.log2(np.clip(rows, FEWEST_BACKGROUND_ROWS, BACKGROUND_ROWS))))

    def _part(self, draw: Draw, j: int) -> Floats:
        return self.axes[j].support[:, draw.levels[j]] - draw.offsets[j][:, None]

    def _function(self, projections: Floats) -> Floats:
        return self.polynomial.of_projections(projections)

    def _values(self, projections: Floats) -> Floats:
        """(rows, outputs)."""
        starts = range(0, projections.shape[1], TILE_ROWS)
        return np.vstack([self._function(projections[:, i : i + TILE_ROWS]) for i in starts])

    @cached_property
    def _sampled(self) -> Floats:
        return self._values(self._sample.total)

    def _given(self, inputs: Sequence[int], projections: Floats) -> Floats:
        """The mean over the other inputs, where these inputs' parts sum to each column of `projections`."""
        rest = self._background.total - sum(self._part(self._background, j) for j in inputs)
        step, means = max(TILE_ROWS // rest.shape[1], 1), []
        for start in range(0, projections.shape[1], step):
            rows = projections[:, start : start + step, None] + rest[:, None]
            means.append(self._values(rows.reshape(len(rest), -1)).reshape(*rows.shape[1:], -1).mean(axis=1))
        return np.vstack(means)

    @cached_property
    def _supported(self) -> dict[int, Floats]:
        return {}

    def _on_support(self, j: int) -> Floats:
        """The mean over the other inputs at each place of the input's support, which is computed once."""
        if j not in self._supported:
            self._supported[j] = self._given([j], self.axes[j].support)
        return self._supported[j]

    @property
    def baseline(self) -> Floats:
        return self._sampled.mean(axis=0)

    def curve(self, j: int) -> Floats:
        """(values, outputs)."""
        axis, supported = self.axes[j], self._on_support(j)
        shown = supported if axis.shown is axis.support else self._given([j], axis.shown)
        return shown - axis.shares @ supported

    def surface(self, i: int, j: int, rows: Any, columns: Any) -> Floats:
        """(outputs, values of i, values of j), for these places among their values."""
        first, second = self.axes[i], self.axes[j]
        parts = first.shown[:, rows, None] + second.shown[:, None, columns]
        values = self._given([i, j], parts.reshape(len(parts), -1)).T.reshape(-1, len(rows), len(columns))
        # What belongs to one input alone is taken out.
        values = values - (first.pooled_shares(rows) @ values)[:, None]
        return values - (values @ second.pooled_shares(columns))[..., None]

    def _change(self, j: int) -> Floats:
        """What turns each sampled row's part for this input into that of the row before it."""
        return np.roll(own := self._part(self._sample, j), 1, axis=1) - own

    @cached_property
    def _changed(self) -> Floats:
        """The function on the sample after each input's change, (inputs, rows, outputs)."""
        return np.array([self._values(self._sample.total + self._change(j)) for j in range(len(self.axes))])

    def variances(self) -> Floats:
        """For each input, the variance of all terms that hold it, summed over the outputs (Jansen's estimator)."""
        return np.sum((self._changed - self._sampled) ** 2, axis=(1, 2)) / (2 * SAMPLE_ROWS)

    def _sampled_surface(self, levels: Any, i: int, j: int) -> Floats:
        """At the rows that have these levels, apart from a constant."""
        pairs, places = np.unique(levels[[i, j]], axis=1, return_inverse=True)
        both = self._given([i, j], self.axes[i].support[:, pairs[0]] + self.axes[j].support[:, pairs[1]])[
            places
        ]
        return both - self._on_support(i)[levels[i]] - self._on_support(j)[levels[j]]

    def strongest_pairs(self, count: int) -> list[tuple[int, int, float]]:
        """Inputs i < j, and the root mean square of all terms that hold both, of which their surface is the first."""
        most = max(PAIRED_INPUTS, int(np.sqrt(2 * min(count, 1000))) + 2) * (count > 0)
        found = []
        for i, j in itertools.combinations(np.sort(np.argsort(-self.variances(), kind="stable")[:most]), 2):
            both = self._values(self._sample.total + self._change(i) + self._change(j))
            difference = both - self._changed[i] - self._changed[j] + self._sampled
            found.append((int(i), int(j), float(np.sqrt(np.sum(difference**2) / (4 * SAMPLE_ROWS)))))
        least = 1e-5 * self._sampled.std()
        return sorted((each for each in found if each[2] > least), key=lambda each: -each[2])[:count]

    def left_out(self, pairs: Sequence[tuple[int, int]]) -> float:
        """The share of the function's variance that all curves and the surfaces of these pairs leave out."""
        draw = self._draw(RESIDUAL_ROWS)
        curves = (self._on_support(j)[levels] for j, levels in enumerate(draw.levels))
        surfaces = (self._sampled_surface(draw.levels, i, j) for i, j in pairs)
        # The curves are looked up at the inputs' own values, so those must not be shifted.
        values = self._values(draw.total + draw.offsets.sum(axis=0)[:, None])
        rest, total = values - sum(curves) - sum(surfaces), values.var(axis=0).sum()
        return (
            float(min(rest.var(axis=0).sum() / total, 1)) if total > 1e-24 * np.sum(self.baseline**2) else 0.0
        )
