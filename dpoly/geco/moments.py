"""The rounds before training: how many rows there are, and how to whiten them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpstrf

from dpoly.blocks.block import FOLDS, Rows
from dpoly.blocks.compact import centred
from dpoly.blocks.copies import Layout
from dpoly.blocks.rounding import Damage, Grid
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
    """The training rows: their count by fold, their mean coded target, and the mean and range of each column.

    `compact` tells that each block has only the columns that it uses, and `hats` that it holds curves in their compact
    form. `damage` is None unless the blocks hold bytes. With equal weights, `effective_share` of the rows would tell as
    much. It is rounded to a power of 2. Only the first `validating_folds` may validate.
    If the folds are `by_time`, those validate together, and are the periods of the latest rows.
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
    damage: Damage | None = None
    hats: bool = False
    effective_share: float = 1.0
    validating_folds: int = FOLDS
    by_time: bool = False

    @property
    def rows(self) -> int:
        return sum(self.fold_rows)

    def count(self, rows: Rows) -> float:
        """How many rows are selected, in expectation."""
        counts = (*self.fold_rows, self.held_out_rows)
        return sum(counts[fold] for fold in rows.folds) * (rows.fraction - rows.start)

    @property
    def unit(self) -> Floats:
        """Each column's range, or 1 if it has none. Moments are taken in this unit, so that none overflows."""
        return np.where(self.high > self.low, self.high - self.low, 1.0)

    @property
    def layout(self) -> Layout:
        """The one in which rows from different blocks are joined."""
        if self.damage:
            # No block's grid is coarser than this one, so blocks that share a grid lose nothing more.
            grid = Grid.across(self.low, self.high)
            return Layout(grid.origin, np.maximum(grid.step, self.damage.step), rounded=True)
        return Layout() if self.hats or self.cells_per_row < len(self.mean) else Layout(self.mean, self.unit)

    @property
    def narrow(self) -> bool:
        """Whether a features x features matrix may be formed."""
        return len(self.mean) <= plan.DENSE_WIDTH


def summarize(engine: Engine, fraction: float = 1.0, sparse: bool = False) -> Summary:
    """From a `fraction` of the rows, the counts are estimates. With `sparse`, even narrow rows count as such."""
    everything = Rows(tuple(range(FOLDS + 1)), fraction)
    (weight, targets, total, counts, cells, checksum, squares), low, high, damage, dtype, compact, hats = (
        engine.reduce(column_sums, rows=everything, combine=merge_column_sums)
    )
    mean = np.clip(total / weight, low, high)
    *folds, held_out = (round(count / fraction) for count in counts.tolist())
    # Narrow sparse rows count as dense, so that a table gives one model however it is stored.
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
    """The solver's coordinates, and each column's deviation. Without `whiten`, z is x, as in the paper.

    With `counts`, the blocks are sparse, and a feature that is mostly 0 is taken for a count.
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
    """Each feature is first scaled to the variance that a feature of 0 and 1 with its `frequency` nearly has."""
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
    """The solver's coordinates for the levels of curves. With `counts`, categories are taken for those.

    With `apart`, no coordinate mixes two inputs.
    """
    evidence = None
    if summary.rows > plan.FIRST_SAMPLE_ROWS:  # A small table cannot tell spikes from noise.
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
