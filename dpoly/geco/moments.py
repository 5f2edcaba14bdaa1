"""The rounds before training: how many rows there are, and how to whiten them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpstrf

from dpoly.blocks.block import FOLDS, Rows
from dpoly.engine.protocol import Engine
from dpoly.geco import plan
from dpoly.geco.kernels.moments import (
    column_sums,
    covariance,
    covariance_product,
    merge_column_sums,
    projected_covariance,
    target_products,
    variances,
)
from dpoly.linalg.curve_whitening import curve_whitening
from dpoly.linalg.krylov import Floats, block_krylov
from dpoly.linalg.whitening import Whitening, column_multipliers, dense_whitening, low_rank_whitening
from dpoly.models.curves import Curves


@dataclass(frozen=True)
class Summary:
    """The training rows: their count by fold, their mean coded target, and the mean and range of each column."""

    fold_rows: tuple[int, ...]
    held_out_rows: int
    target_mean: Floats
    mean: Floats
    low: Floats
    high: Floats
    cells_per_row: float
    dtype: np.dtype[Any]
    checksum: NDArray[np.int64]

    @property
    def rows(self) -> int:
        return sum(self.fold_rows)

    def count(self, rows: Rows) -> float:
        """How many rows are selected, in expectation."""
        counts = (*self.fold_rows, self.held_out_rows)
        return sum(counts[fold] for fold in rows.folds) * rows.fraction

    @property
    def unit(self) -> Floats:
        """Each column's range, or 1 if it has none. Moments are taken in this unit, so that none overflows."""
        return np.where(self.high > self.low, self.high - self.low, 1.0)

    @property
    def narrow(self) -> bool:
        """Whether a features x features matrix may be formed."""
        return len(self.mean) <= plan.DENSE_WIDTH


def summarize(engine: Engine, fraction: float = 1.0, curves: bool = False) -> Summary:
    """From a `fraction` of the rows, the counts are estimates. The rows of `curves` always count as sparse."""
    everything = Rows(tuple(range(FOLDS + 1)), fraction)
    (weight, targets, total, counts, cells, checksum), low, high, dtype = engine.reduce(
        column_sums, rows=everything, combine=merge_column_sums
    )
    mean = np.clip(total / weight, low, high)
    *folds, held_out = (round(count / fraction) for count in counts.tolist())
    # Narrow sparse rows count as dense, so that a table gives one model however it is stored.
    cells = len(mean) if len(mean) <= plan.DENSE_WIDTH and not curves else cells / fraction / sum(folds)
    return Summary(tuple(folds), held_out, targets / weight, mean, low, high, cells, dtype, checksum)


def fit_whitening(engine: Engine, summary: Summary, whiten: bool, seed: int) -> tuple[Whitening, Floats]:
    """The solver's coordinates, and each column's deviation. Without `whiten`, z is x, as in the paper."""
    mean, unit, extent, width = summary.mean, summary.unit, summary.high - summary.low, len(summary.mean)
    wanted = max(
        plan.FIRST_SAMPLE_ROWS, plan.MATRIX_WORK / (summary.cells_per_row + 1) / min(width, plan.DENSE_WIDTH)
    )
    sample = Rows(fraction=min(wanted / summary.rows, 1.0))
    if whiten and summary.narrow:
        weight, scatter = engine.reduce(covariance, mean, unit, rows=sample)
        variance = np.diag(scatter) / weight
        multipliers = column_multipliers(variance, extent, plan.RANGE_DEVIATIONS, plan.ALIKE_COLUMNS)
        scatter *= multipliers / weight
        scatter *= multipliers[:, None]
        rank = dpstrf(scatter)[2] if summary.rows <= plan.FIRST_SAMPLE_ROWS else None
        return dense_whitening(
            mean, multipliers / unit, scatter, summary.dtype, plan.SHRINKAGE, plan.SPECTRUM_WIDTH, rank
        ), np.sqrt(variance) * extent

    weight, squares = engine.reduce(variances, mean, unit)
    variance = np.maximum(squares / weight, 0)
    deviation = np.sqrt(variance) * extent
    if not whiten:
        sizes = deviation**2 + mean**2
        return Whitening(np.zeros(width), np.ones(width), np.where(sizes > 0, sizes, 1.0), None), deviation
    multipliers = column_multipliers(variance, extent, plan.RANGE_DEVIATIONS, plan.ALIKE_COLUMNS)
    diagonal, multipliers = variance * multipliers**2, multipliers / unit

    def product(vectors: Floats) -> Floats:
        weight, result = engine.reduce(covariance_product, mean, vectors * multipliers, rows=sample)
        return result * multipliers / weight

    start = np.random.default_rng(seed).standard_normal((min(plan.BLOCK, width), width))
    values, vectors = block_krylov(product, start, depth=plan.KRYLOV_DEPTH)
    return low_rank_whitening(mean, multipliers, diagonal, values, vectors, plan.SHRINKAGE), deviation


def fit_curve_whitening(engine: Engine, summary: Summary, curves: Curves) -> Whitening:
    """The solver's coordinates for the levels of curves."""
    sample = Rows(fraction=min(plan.ROUND_WORK / plan.SPECTRUM_WIDTH**2 / summary.rows, 1.0))

    def covariance(vectors: Floats) -> Floats:
        weight, scatter = engine.reduce(projected_covariance, summary.mean, vectors, rows=sample)
        return scatter / weight

    evidence = None
    if summary.rows > plan.FIRST_SAMPLE_ROWS:  # A small table cannot tell spikes from noise.
        weight, products, squares = engine.reduce(target_products, summary.mean, summary.target_mean)
        evidence = (products / weight, squares.mean() / weight**2) if squares.any() else None
    numeric = [each.knots is not None for each in curves.inputs]
    return curve_whitening(
        summary.mean,
        curves.shares(summary.mean),
        curves.edges,
        curves.common,
        numeric,
        covariance,
        plan.SPECTRUM_WIDTH,
        plan.CURVE_SHRINKAGE,
        evidence,
    )
