"""Estimates curves, surfaces and importances by sampling, for a function that has no closed form for them.

The quantities are those of `dpoly.models.effects`. They are averaged over synthetic rows, in which each input
is drawn independently from its training distribution, using a Sobol sequence. The rows are the same on every
call. For a function of degree up to 2, the curves and surfaces are exact.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.axes import Inputs

# The number of synthetic rows over which variances and importances are estimated.
SAMPLE_ROWS = 1024
# The number of synthetic rows on which `left_out` is measured. It is small because each row needs an
# average over the background rows for each pair.
RESIDUAL_ROWS = 256
# An average over the other inputs uses BACKGROUND_ROWS synthetic rows. It uses fewer, down to
# FEWEST_BACKGROUND_ROWS, if all curves together would take more than CURVE_ROWS evaluations of the function.
BACKGROUND_ROWS, FEWEST_BACKGROUND_ROWS, CURVE_ROWS = 64, 8, 200_000
# The strongest pairs are sought among this many most important inputs, or among more if many pairs are
# requested.
PAIRED_INPUTS = 12
# The largest number of inputs that get a dimension of the Sobol sequence. Each further input uses a random
# permutation of the first dimension's points.
SOBOL_INPUTS = 1024
TILE_ROWS = 512  # The function is computed on this many rows at a time.


@dataclass(frozen=True)
class Draw:
    """A sample of synthetic rows.

    `levels`, of shape (inputs, rows), holds each row's index into each input's `Axis.support`. `total` holds
    the rows' projections. Each input's contribution to `total` has had its row of `offsets`, (inputs, layer
    rows), subtracted, so that its mean over this sample is exactly 0.
    """

    levels: Any
    offsets: Floats
    total: Floats


@dataclass(frozen=True)
class Sampled(Inputs):
    """The functional ANOVA of any fitted polynomial, estimated on synthetic rows."""

    # A pair's surface is shown at no more than this many values of each input, because each of its cells
    # needs an average over the background rows.
    pair_values: ClassVar[int] = 24

    def _draw(self, rows: int) -> Draw:
        # scipy.stats is imported here because it is slow to import, and predictions do not need it.
        from scipy.stats.qmc import Sobol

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
        """Return what input j adds to the projections of each row of `draw`, of shape (layer rows, rows)."""
        return self.axes[j].support[:, draw.levels[j]] - draw.offsets[j][:, None]

    def _function(self, projections: Floats) -> Floats:
        return self.polynomial.of_projections(projections)

    def _values(self, projections: Floats) -> Floats:
        """Evaluate the function on each column of `projections`, in batches, and return (rows, outputs)."""
        starts = range(0, projections.shape[1], TILE_ROWS)
        return np.vstack([self._function(projections[:, i : i + TILE_ROWS]) for i in starts])

    @cached_property
    def _sampled(self) -> Floats:
        return self._values(self._sample.total)

    def _given(self, inputs: Sequence[int], projections: Floats) -> Floats:
        """Average the function over all other inputs, with the given `inputs` held fixed.

        Each column of `projections` is one setting of those inputs, given as what they together add to the
        projections. The result has the shape (settings, outputs).
        """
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
        """Return the function's mean over the other inputs at each point of input j's support. The result is cached."""
        if j not in self._supported:
            self._supported[j] = self._given([j], self.axes[j].support)
        return self._supported[j]

    @property
    def baseline(self) -> Floats:
        return self._sampled.mean(axis=0)

    def curve(self, j: int) -> Floats:
        """Return the effect of input j at each of its shown values, centred on 0, of shape (values, outputs)."""
        axis, supported = self.axes[j], self._on_support(j)
        shown = supported if axis.shown is axis.support else self._given([j], axis.shown)
        return shown - axis.shares @ supported

    def surface(self, i: int, j: int, rows: Any, columns: Any) -> Floats:
        """Return the interaction of inputs i and j, of shape (outputs, values of i, values of j).

        `rows` and `columns` are the indices of the values of i and of j to compute it at.
        """
        first, second = self.axes[i], self.axes[j]
        parts = first.shown[:, rows, None] + second.shown[:, None, columns]
        values = self._given([i, j], parts.reshape(len(parts), -1)).T.reshape(-1, len(rows), len(columns))
        # Subtracting the mean along each axis removes the effects of the single inputs, and leaves their
        # interaction.
        values = values - (first.pooled_shares(rows) @ values)[:, None]
        return values - (values @ second.pooled_shares(columns))[..., None]

    def _change(self, j: int) -> Floats:
        """Return the change in each sampled row's projections if input j takes its value from the previous row."""
        return np.roll(own := self._part(self._sample, j), 1, axis=1) - own

    @cached_property
    def _changed(self) -> Floats:
        """The function's outputs on the sample with one input at a time resampled, of shape (inputs, rows, outputs)."""
        return np.array([self._values(self._sample.total + self._change(j)) for j in range(len(self.axes))])

    def variances(self) -> Floats:
        """For each input, the variance of all terms that involve it, summed over the outputs (Jansen's estimator)."""
        return np.sum((self._changed - self._sampled) ** 2, axis=(1, 2)) / (2 * SAMPLE_ROWS)

    def _sampled_surface(self, levels: Any, i: int, j: int) -> Floats:
        """Return the interaction of inputs i and j, up to a constant, on the synthetic rows that have these
        `levels`.
        """
        pairs, places = np.unique(levels[[i, j]], axis=1, return_inverse=True)
        both = self._given([i, j], self.axes[i].support[:, pairs[0]] + self.axes[j].support[:, pairs[1]])[
            places
        ]
        return both - self._on_support(i)[levels[i]] - self._on_support(j)[levels[j]]

    def strongest_pairs(self, count: int) -> list[tuple[int, int, float]]:
        """Return up to `count` triples (i, j, strength) with i < j, the strongest first.

        The strength is the root mean square of all terms that involve both inputs: their surface and any
        higher terms.
        """
        most = max(PAIRED_INPUTS, int(np.sqrt(2 * min(count, 1000))) + 2) * (count > 0)
        found = []
        for i, j in itertools.combinations(np.sort(np.argsort(-self.variances(), kind="stable")[:most]), 2):
            both = self._values(self._sample.total + self._change(i) + self._change(j))
            difference = both - self._changed[i] - self._changed[j] + self._sampled
            found.append((int(i), int(j), float(np.sqrt(np.sum(difference**2) / (4 * SAMPLE_ROWS)))))
        least = 1e-5 * self._sampled.std()
        return sorted((each for each in found if each[2] > least), key=lambda each: -each[2])[:count]

    def left_out(self, pairs: Sequence[tuple[int, int]]) -> float:
        """Return the fraction of the function's variance that all curves and the surfaces of `pairs` do not explain."""
        draw = self._draw(RESIDUAL_ROWS)
        curves = (self._on_support(j)[levels] for j, levels in enumerate(draw.levels))
        surfaces = (self._sampled_surface(draw.levels, i, j) for i, j in pairs)
        # The curves above are evaluated at the inputs' exact values, so the centring `offsets` are added back
        # to evaluate the function at the same values.
        values = self._values(draw.total + draw.offsets.sum(axis=0)[:, None])
        rest, total = values - sum(curves) - sum(surfaces), values.var(axis=0).sum()
        return (
            float(min(rest.var(axis=0).sum() / total, 1)) if total > 1e-24 * np.sum(self.baseline**2) else 0.0
        )
