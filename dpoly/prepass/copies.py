"""Distinguish duplicated rows (copies) from rows that are equal by chance.

If a training row has a copy among the validation rows, validation rewards memorising noise, so copies must
share a fold. Rows with a few discrete features also repeat, but new data will repeat them too, so holding out
all such equal rows together would misjudge the model. Copies differ from those in two ways: they are more
frequent than the repeats within each column explain, and their targets agree.
"""

import operator
from collections.abc import Callable

import numpy as np
import scipy.sparse

from dpoly.blocks.block import Array, Block, Rows
from dpoly.blocks.products import project
from dpoly.engine.protocol import Engine
from dpoly.engine.share import to_host
from dpoly.geco.plan import COPY_EXCESS
from dpoly.linalg.krylov import Floats
from dpoly.sources.hashes import content_numbers


def has_copies(engine: Engine, fraction: float, mean: Floats, unit: Floats) -> bool:
    """Return whether the loaded rows contain duplicates, judged on a random `fraction` of them.

    `mean` and `unit` are each feature's mean and range.
    """
    sample, directions = (
        Rows(fraction=fraction),
        np.random.default_rng(0).standard_normal((3, len(mean))) / unit,
    )
    parts = engine.reduce(project_rows, directions, mean, rows=sample, combine=operator.iconcat)
    projections, targets = (np.hstack(each) for each in zip(*parts, strict=True))
    # The same row can be rounded differently in different blocks. Rows therefore count as equal if their
    # projections on three random directions nearly agree.
    features = np.round(1000 * projections / (projections.std(axis=1, keepdims=True) + 1e-300))
    return _are_copies(features, targets, fraction, lambda: engine.reduce(equal_values, rows=sample))


def may_have_copies(X: Array, y: Array | None, is_whole: bool) -> bool:
    """Return whether equal rows should stay on the same side of a split, judged from the data's first rows `X`.

    `is_whole` says that `X` is all of the data. If it is not, a row's copies may come later, so the result is
    also True whenever two rows are very unlikely to be equal by chance.
    """
    compared, equal = _equal_values(X[:: X.shape[0] // 2000 + 1][:, :256])
    if not is_whole and np.prod(equal / max(compared, 1)) < 1e-10:
        return True
    targets = (
        np.zeros((0, X.shape[0])) if y is None else np.unique(y, return_inverse=True)[1].reshape(len(y), -1).T
    )
    return _are_copies(content_numbers(X)[None].astype(float), targets, 1.0, lambda: (compared, equal))


def _are_copies(
    features: Floats, targets: Array, fraction: float, by_column: Callable[[], tuple[float, Floats]]
) -> bool:
    """Return whether the equal rows in a sample are true duplicates. All of these conditions must hold:

    - The data has at least one pair of equal rows for every `COPY_EXCESS` rows.
    - Equal rows differ in their targets `COPY_EXCESS` times less often than two random rows do.
    - Equal rows are `COPY_EXCESS` times as frequent as they would be if the columns were independent.

    `features` and `targets` have one column for each sampled row. `by_column` returns what `_equal_values`
    does.
    """
    rows, equal = features.shape[1], _equal_pairs(features)
    if not equal or equal / fraction < rows / COPY_EXCESS:
        return False
    pairs = rows * (rows - 1) / 2
    disagreeing = 1 - _equal_pairs(np.vstack([features, targets])) / equal
    if len(targets) and COPY_EXCESS * disagreeing > 1 - _equal_pairs(targets) / pairs:
        return False
    compared, equal_by_column = by_column()
    return bool(equal / pairs > COPY_EXCESS * np.prod(equal_by_column / max(compared, 1)))


def _equal_pairs(columns: Floats) -> float:
    """Return the number of pairs of identical columns in a matrix."""
    counts = np.unique(columns + 0.0, axis=1, return_counts=True)[1]
    return float(counts @ (counts - 1) / 2)


def project_rows(block: Block, directions: Floats, mean: Floats) -> list[tuple[Array, Array]]:
    """Return the rows' projections on `directions`, and their targets, for each tile (slice of rows) of a block."""
    tiles = project(block, directions, mean)
    return [to_host((projections, block.y[:, part])) for part, _, projections in tiles]


def equal_values(block: Block) -> tuple[float, Floats]:
    """Return a block's number of pairs of rows, and for each feature the number of pairs with equal values."""
    X = block.detached().X
    X = X if block.columns is None and block.common is None else block.features(X)
    return _equal_values(X.get() if block.xp is not np else X)


def _equal_values(X: Array) -> tuple[float, Floats]:
    """Return the number of pairs of rows in `X`, and for each column the number of pairs with equal values."""
    cells, (rows, width) = scipy.sparse.coo_array(X), X.shape
    cells.eliminate_zeros()
    # Each entry becomes the complex number (column, value), so that one call counts the values of all
    # columns.
    values, counts = np.unique(
        cells.col + 1j * np.nan_to_num(cells.data.astype(np.float64), nan=1e300), return_counts=True
    )
    zeros = rows - np.bincount(cells.col, minlength=width)
    others = np.bincount(values.real.astype(np.intp), counts * (counts - 1) / 2, width)
    return rows * (rows - 1) / 2, others + zeros * (zeros - 1) / 2
