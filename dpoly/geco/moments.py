"""The passes over the data before training, which count the rows, summarise the features and fit the whitening."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpstrf

from dpoly.blocks.block import FOLDS, Rows
from dpoly.blocks.compact import centred
from dpoly.blocks.copies import Layout
from dpoly.blocks.rounding import Grid, RoundingNoise
from dpoly.engine.protocol import Engine
from dpoly.geco import plan
from dpoly.geco.kernels.moments import (
    central_moments,
    column_sums,
    covariance,
    covariance_product,
    merge_column_sums,
    projected_covariance,
    target_products,
)
from dpoly.linalg.counts import Counts
from dpoly.linalg.curve_whitening import curve_whitening
from dpoly.linalg.joint_whitening import Covariance, JointWhitening, shrunk
from dpoly.linalg.krylov import Floats, block_krylov
from dpoly.linalg.whitening import Whitening, column_multipliers, dense_whitening, low_rank_whitening
from dpoly.losses.base import Loss
from dpoly.models.curves import Curves


@dataclass(frozen=True)
class Summary:
    """Statistics of the training rows, and how their blocks store them.

    fold_rows, held_out_rows: the number of rows in each fold, and in a validation set that the user gave.
    target_mean: the mean of the coded targets.
    mean, low, high: each feature's mean, minimum and maximum.
    cells_per_row: the number of features, or for sparse data the mean number of stored values in a row.
    checksum: a hash that identifies the data set.
    compact: whether each block stores only the columns that it uses (`blocks/compact.py`).
    damage: the rounding error if the blocks store features as bytes, and otherwise None.
    hats: whether the blocks store curves in the compact form of `blocks/hats.py`.
    effective_share: the effective sample size under the row weights, as a fraction of the rows, rounded to a
        power of 2.
    validating_folds: only this many folds, from the first, may be used for validation.
    by_time: whether those folds are periods of the latest rows, which together form a single validation set.
    """

    fold_rows: tuple[int, ...]
    held_out_rows: int
    target_mean: Floats
    mean: Floats
    low: Floats
    high: Floats
    cells_per_row: float
    dtype: np.dtype[Any]
    checksum: int
    compact: bool
    damage: RoundingNoise | None = None
    hats: bool = False
    effective_share: float = 1.0
    validating_folds: int = FOLDS
    by_time: bool = False

    @property
    def rows(self) -> int:
        return sum(self.fold_rows)

    def count(self, rows: Rows) -> float:
        """The expected number of rows in the selection `rows`."""
        counts = (*self.fold_rows, self.held_out_rows)
        return sum(counts[fold] for fold in rows.folds) * (rows.fraction - rows.start)

    @property
    def unit(self) -> Floats:
        """Each feature's range, or 1 if it is constant. Features are divided by this so that their moments
        cannot overflow.
        """
        return np.where(self.high > self.low, self.high - self.low, 1.0)

    @property
    def layout(self) -> Layout:
        """The common storage format into which rows from different blocks are converted when they are joined."""
        if self.damage:
            # This grid of byte values is at least as coarse as any block's own. If all blocks have the same
            # grid, it is kept, and joining them adds no rounding error.
            grid = Grid.across(self.low, self.high)
            return Layout(grid.origin, np.maximum(grid.step, self.damage.step), rounded=True)
        return Layout() if self.hats or self.cells_per_row < len(self.mean) else Layout(self.mean, self.unit)

    @property
    def narrow(self) -> bool:
        """Whether a features x features matrix may be formed."""
        return len(self.mean) <= plan.DENSE_WIDTH


def summarize(engine: Engine, fraction: float = 1.0, sparse: bool = False) -> Summary:
    """Computes the `Summary` in one pass.

    With `fraction` below 1 it reads a sample, and the row counts are estimates. With `sparse`,
    `cells_per_row` counts stored values even if there are few features.
    """
    everything = Rows(tuple(range(FOLDS + 1)), fraction)
    (weight, targets, total, counts, cells, checksum, squares), low, high, damage, dtype, compact, hats = (
        engine.reduce(column_sums, rows=everything, combine=merge_column_sums)
    )
    mean = np.clip(total / weight, low, high)
    *folds, held_out = (round(count / fraction) for count in counts.tolist())
    # Sparse data with few features is planned as if it were dense, so that a table gives the same model in
    # either storage format.
    cells = len(mean) if len(mean) <= plan.DENSE_WIDTH and not sparse else cells / fraction / sum(folds)
    effective = min(2.0 ** round(math.log2(weight**2 / squares / fraction / sum(folds))), 1.0)
    return Summary(
        tuple(folds),
        held_out,
        targets / weight,
        mean,
        low,
        high,
        cells,
        dtype,
        checksum,
        compact,
        damage,
        hats,
        effective,
    )


def fit_whitening(
    engine: Engine, summary: Summary, whiten: bool, seed: int, counts: bool = False
) -> tuple[Whitening, Floats]:
    """The whitening that defines the solver's coordinates z, and each feature's standard deviation.

    Without `whiten`, z is x itself, as in the paper. With `counts`, the blocks are sparse, and a feature that
    is 0 in most rows is treated as a sparse count.
    """
    mean, unit, extent, width = summary.mean, summary.unit, summary.high - summary.low, len(summary.mean)
    wanted = max(
        plan.FIRST_SAMPLE_ROWS, plan.MATRIX_WORK / (summary.cells_per_row + 1) / min(width, plan.DENSE_WIDTH)
    )
    sample = Rows(fraction=min(wanted / summary.rows, 1.0))
    if whiten and summary.narrow and not counts:
        weight, scatter = engine.reduce(covariance, mean, unit, rows=sample)
        variance = np.diag(scatter) / weight
        multipliers = column_multipliers(variance, extent, plan.RANGE_DEVIATIONS, plan.ALIKE_COLUMNS)
        scatter *= multipliers / weight
        scatter *= multipliers[:, None]
        rank = dpstrf(scatter)[2] if summary.rows <= plan.FIRST_SAMPLE_ROWS else None
        return dense_whitening(
            mean, multipliers / unit, scatter, summary.dtype, plan.SHRINKAGE, plan.SPECTRUM_WIDTH, rank
        ), np.sqrt(variance) * extent

    weight, (squares, cubes, present) = engine.reduce(central_moments, mean, unit)
    variance = np.maximum(squares / weight, 0)
    deviation = np.sqrt(variance) * extent
    if not whiten:
        sizes = deviation**2 + mean**2
        return Whitening(np.zeros(width), np.ones(width), np.where(sizes > 0, sizes, 1.0), None), deviation
    if counts:
        slopes = np.divide(cubes * unit, squares, out=np.zeros(width), where=deviation > 0)
        return _count_whitening(engine, summary, deviation, present / weight, slopes), deviation
    multipliers = column_multipliers(variance, extent, plan.RANGE_DEVIATIONS, plan.ALIKE_COLUMNS)
    diagonal, multipliers = variance * multipliers**2, multipliers / unit

    def product(vectors: Floats) -> Floats:
        weight, result = engine.reduce(covariance_product, mean, vectors * multipliers, rows=sample)
        return result * multipliers / weight

    start = np.random.default_rng(seed).standard_normal((min(plan.BLOCK, width), width))
    values, vectors = block_krylov(product, start, depth=plan.KRYLOV_DEPTH)
    return low_rank_whitening(mean, multipliers, diagonal, values, vectors, plan.SHRINKAGE), deviation


def _count_whitening(
    engine: Engine, summary: Summary, deviation: Floats, frequency: Floats, square_slopes: Floats
) -> Whitening:
    """The whitening for sparse counts.

    Each feature is first scaled so that its variance equals its `frequency`, the fraction of the rows in
    which it is non-zero. A rare 0/1 feature has about that variance already.
    """
    live, counted = deviation > 0, frequency < 0.5
    scales = live * np.sqrt(frequency) / np.where(live, deviation, 1)
    scaled = JointWhitening(summary.mean, scales, live * frequency, None, np.zeros(0, np.intp), np.eye(0))
    whitening = shrunk(
        scaled, counted, _covariance(engine, summary), plan.SPECTRUM_WIDTH, plan.SPARSE_SHRINKAGE
    )
    return replace(
        whitening,
        counts=Counts.of(
            counted, whitening.variances, square_slopes, frequency, deviation**2, plan.SHRINKAGE
        ),
    )


def _covariance(engine: Engine, summary: Summary) -> Covariance:
    """A function that estimates, on a sample of rows, the covariance of the projections on given sparse vectors."""
    sample = Rows(fraction=min(plan.ROUND_WORK / plan.SPECTRUM_WIDTH**2 / summary.rows, 1.0))

    def covariance(vectors: Any) -> Floats:
        columns = np.unique(vectors.indices)
        arguments = summary.mean[columns], columns, vectors[:, columns].toarray()
        weight, scatter = engine.reduce(projected_covariance, *arguments, rows=sample)
        return scatter / weight

    return covariance


def fit_curve_whitening(
    engine: Engine, summary: Summary, curves: Curves, loss: Loss, counts: bool, apart: bool = False
) -> Whitening:
    """The whitening that defines the solver's coordinates for the features of curves.

    With `counts`, categories are treated as sparse counts. With `apart`, no coordinate mixes two inputs,
    which constraints require.
    """
    evidence = None
    # Spikes in the targets are only looked for in a large table. In a small one they cannot be told from
    # noise.
    if summary.rows > plan.FIRST_SAMPLE_ROWS:
        sample = Rows(fraction=min(plan.SPIKE_ROWS / summary.rows, 1.0))
        weight, products, squares = engine.reduce(
            target_products, summary.mean, summary.target_mean, loss, rows=sample
        )
        products = centred(products, summary.mean, weight).astype(np.float64)
        evidence = (products, squares.mean() / weight**2) if squares.any() else None
    numeric = [each.knots is not None for each in curves.inputs]
    counted = counts & ~np.repeat(numeric, np.diff(curves.edges))
    whitening = curve_whitening(
        summary.mean,
        curves.shares(summary.mean),
        curves.edges,
        curves.common,
        numeric,
        counted,
        _covariance(engine, summary),
        0 if apart else plan.SPECTRUM_WIDTH,
        plan.SPARSE_SHRINKAGE,
        plan.LEAST_CURVE_VARIANCE,
        evidence,
    )
    mean = summary.mean
    found = (
        Counts.of(
            counted,
            whitening.variances,
            1 - 2 * mean,
            np.minimum(mean, 1),
            np.abs(mean * (1 - mean)),
            plan.SHRINKAGE,
        )
        if counts
        else None
    )
    return replace(whitening, counts=found)
