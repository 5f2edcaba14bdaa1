"""The rounds before training: how many rows there are, and how to whiten them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.engine.block import FOLDS, HELD_OUT, Array, Block, Rows
from dpoly.engine.projection import WeightedSum, project
from dpoly.engine.protocol import Engine, add
from dpoly.geco.kernels import total_weight
from dpoly.linalg.krylov import Floats, block_krylov
from dpoly.linalg.whitening import Whitening, column_gain, dense_whitening, low_rank_whitening

DENSE_WIDTH = 2048  # above this, no features x features matrix is formed
COVARIANCE_ROWS = 6000  # at least; more where they are cheap
COVARIANCE_WORK = 4e9
LOW_RANK = 24


@dataclass(frozen=True)
class Summary:
    """The training rows: their count by fold, and the mean and range of each column."""

    fold_rows: tuple[int, ...]
    held_out_rows: int
    mean: Floats
    low: Floats
    high: Floats
    cells_per_row: float
    dtype: np.dtype[Any]
    checksum: int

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
        return len(self.mean) <= DENSE_WIDTH


def summarize(engine: Engine, fraction: float = 1.0) -> Summary:
    """From a `fraction` of the rows, the counts are estimates."""
    everything = Rows(tuple(range(FOLDS + 1)), fraction)
    (weight, total, counts, cells, checksum), low, high, dtype = engine.reduce(
        column_sums, rows=everything, combine=_merge_sums
    )
    mean = np.clip(total / weight, low, high)
    *folds, held_out = (round(count / fraction) for count in counts.tolist())
    # Narrow sparse rows count as dense, so that a table gives one model however it is stored.
    cells = len(mean) if len(mean) <= DENSE_WIDTH else cells / fraction / sum(folds)
    return Summary(tuple(folds), held_out, mean, low, high, cells, dtype, checksum)


def fit_whitening(engine: Engine, summary: Summary, whiten: bool, seed: int) -> tuple[Whitening, Floats]:
    """The solver's coordinates, and each column's deviation. Without `whiten`, z is x, as in the paper."""
    mean, unit, extent, width = summary.mean, summary.unit, summary.high - summary.low, len(summary.mean)
    wanted = max(COVARIANCE_ROWS, COVARIANCE_WORK / (summary.cells_per_row + 1) / min(width, DENSE_WIDTH))
    sample = Rows(fraction=min(wanted / summary.rows, 1.0))
    if whiten and summary.narrow:
        weight, scatter = engine.reduce(covariance, mean, unit, rows=sample)
        variance = np.diag(scatter) / weight
        gain = column_gain(variance, extent)
        scatter *= gain / weight
        scatter *= gain[:, None]
        return dense_whitening(mean, gain / unit, scatter, summary.dtype), np.sqrt(variance) * extent

    weight, squares = engine.reduce(variances, mean, unit)
    variance = np.maximum(squares / weight, 0)
    deviation = np.sqrt(variance) * extent
    if not whiten:
        sizes = deviation**2 + mean**2
        return Whitening(np.zeros(width), np.ones(width), np.where(sizes > 0, sizes, 1.0), None), deviation
    gain = column_gain(variance, extent)
    trace, gain = float(variance @ gain**2), gain / unit

    def product(vectors: Floats) -> Floats:
        weight, result = engine.reduce(covariance_product, mean, vectors * gain, rows=sample)
        return result * gain / weight

    start = np.random.default_rng(seed).standard_normal((min(LOW_RANK, width), width))
    values, vectors = block_krylov(product, start, depth=3)
    return low_rank_whitening(mean, gain, trace, values, vectors), deviation


def column_sums(block: Block) -> tuple[Any, ...]:
    training = block.fold != HELD_OUT
    weight, total = block.weight * training, WeightedSum(block, 1, np.zeros(block.X.shape[1]))
    for part, X in block.tiles():
        total.add(weight[None, part], X)
    counts = block.xp.asarray([int((block.fold == fold).sum()) for fold in range(FOLDS + 1)])
    low, high, cells = block.low, block.high, block.X.nnz if block.sparse else block.X.size
    if not training.any():
        low, high, cells = np.full_like(low, np.inf), np.full_like(high, -np.inf), 0
    # Dividing by the sum as the block rounded it keeps the mean of values near 1e6 exact.
    return (
        (total.coefficients[0], total.total()[0], counts, cells, block.checksum),
        low,
        high,
        block.dtype,
    )


def _merge_sums(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    return add(left[0], right[0]), np.minimum(left[1], right[1]), np.maximum(left[2], right[2]), *left[3:]


def covariance(block: Block, mean: Floats, unit: Floats) -> tuple[float, Array]:
    scatter = block.xp.zeros((len(mean),) * 2, block.dtype)
    for part, X in block.tiles(dense=True):
        root = block.standardized(X, mean, unit)
        root *= np.sqrt(block.weight[part, None])
        scatter += root.T @ root
    return total_weight(block), scatter.astype(np.float64, copy=False)


def variances(block: Block, mean: Floats, unit: Floats) -> tuple[float, Array]:
    xp, squares = block.xp, block.xp.zeros(len(mean))
    for part, X in block.tiles():
        if block.sparse:  # Σ w (x - m)² = Σ w x² - 2 m Σ w x + m² Σ w
            X, weight, m = X.astype(np.float64), block.weight[part].astype(np.float64), xp.asarray(mean)
            squares += (
                X.multiply(X).T @ weight - 2 * m * (X.T @ weight) + m * m * weight.sum()
            ) / xp.asarray(unit) ** 2
        else:
            squares += block.weight[part] @ block.standardized(X, mean, unit) ** 2
    return total_weight(block), squares


def covariance_product(block: Block, mean: Floats, vectors: Floats) -> tuple[float, Array]:
    result = WeightedSum(block, len(vectors), mean)
    for part, X, projections in project(block, vectors, mean):
        result.add(projections * block.weight[part], X)
    return total_weight(block), result.total()
