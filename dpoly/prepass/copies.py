"""Telling copied rows from rows that are equal by chance.

A copy on the other side of a validation split rewards a network for learning noise by heart, so copies must
share a fold. Rows of a few discrete features also repeat, but new data will repeat them too, and holding all
of one kind out would test the wrong thing. Copies differ in two ways: they are more frequent than the
columns' own repeats explain, and they agree in their targets.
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
    """Judged on a `fraction` of the rows. `unit` is each column's range."""
    sample, directions = (
        Rows(fraction=fraction),
        np.random.default_rng(0).standard_normal((3, len(mean))) / unit,
    )
    parts = engine.reduce(project_rows, directions, mean, rows=sample, combine=operator.iconcat)
    projections, targets = (np.hstack(each) for each in zip(*parts, strict=True))
    # Blocks round the same row differently, so rows count as equal where three projections nearly are.
    features = np.round(1000 * projections / (projections.std(axis=1, keepdims=True) + 1e-300))
    return _are_copies(features, targets, fraction, lambda: engine.reduce(equal_values, rows=sample))


def may_have_copies(X: Array, y: Array | None, is_whole: bool) -> bool:
    """Whether to keep equal rows together, judged by the first rows of the data.

    Where more follow, copies may lie far apart. Rows then stay together if they would hardly be equal by chance.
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
    """There must be a pair of equal rows for every `COPY_EXCESS` rows. Such pairs must be that many times as frequent
    as chance, and must differ in their targets that many times less often than any two rows do."""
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
    counts = np.unique(columns + 0.0, axis=1, return_counts=True)[1]
    return float(counts @ (counts - 1) / 2)


def project_rows(block: Block, directions: Floats, mean: Floats) -> list[tuple[Array, Array]]:
    """For each tile, its rows' projections on the directions, and their targets."""
    tiles = project(block, directions, mean)
    return [to_host((projections, block.y[:, part])) for part, _, projections in tiles]


def equal_values(block: Block) -> tuple[float, Floats]:
    X = block.detached().X
    X = X if block.columns is None and block.common is None else block.features(X)
    return _equal_values(X.get() if block.xp is not np else X)


def _equal_values(X: Array) -> tuple[float, Floats]:
    """The pairs of rows, and for each column those of them that have the same value."""
    cells, (rows, width) = scipy.sparse.coo_array(X), X.shape
    cells.eliminate_zeros()
    values, counts = np.unique(
        cells.col + 1j * np.nan_to_num(cells.data.astype(np.float64), nan=1e300), return_counts=True
    )
    zeros = rows - np.bincount(cells.col, minlength=width)
    others = np.bincount(values.real.astype(np.intp), counts * (counts - 1) / 2, width)
    return rows * (rows - 1) / 2, others + zeros * (zeros - 1) / 2
