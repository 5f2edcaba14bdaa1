"""Builds a `Block`, the form that training computes on, from a range of the user's rows."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from dpoly.blocks.block import EARLIER_FOLD, FOLDS, HELD_OUT, LAST_FOLD, Array, Block
from dpoly.blocks.compact import compacted
from dpoly.blocks.device import on_gpu
from dpoly.blocks.hats import as_hats
from dpoly.blocks.rounding import Grid, RoundingNoise, as_bytes, middle_of
from dpoly.errors import UnexpectedGap
from dpoly.linalg.krylov import Floats
from dpoly.losses.coding import TargetCoding
from dpoly.models.encoding import Encoding
from dpoly.sources.hashes import content_numbers, group_numbers, rows_checksum, uniform
from dpoly.sources.pieces import Piece
from dpoly.sources.rows import column_range, fetch, labels, loses_digits, numeric, refuse_infinity
from dpoly.sources.timeline import EARLIER_SHARE, Latest


@dataclass(frozen=True)
class Coding:
    """The settings that turn raw rows into features, targets, weights and validation folds.

    All blocks of a data set are built with the same settings.
    """

    encoding: Encoding
    dtype: np.dtype[Any]
    seed: int = 0
    targets: TargetCoding | None = None
    weight_scale: float = 1.0
    # This maps each group to its fold. It is used when there are too few groups for a hash to balance the
    # folds.
    group_folds: dict[Any, int] = field(default_factory=dict)
    # If true, rows with identical features get the same fold, as if they formed a group.
    fold_by_content: bool = False
    # If set, this holds all target values, sorted. Folds are then assigned by a target's rank, so that each
    # fold gets a similar number of the large values.
    ranked_targets: Floats | None = None
    # If set, this selects the most recent rows as validation rows. Their time periods become the first folds.
    latest: Latest | None = None
    # If set, the rows from this position on are synthetic, and are never used for validation.
    real_rows: int | None = None
    # If true, all rows belong to a validation set that the user supplied, and are never trained on.
    held_out: bool = False
    device: str = "cpu"
    # If true, a sparse block stores only the columns that its rows use.
    compact: bool = False
    # If true, the piecewise-linear basis functions of the features are stored in the compact form of
    # `blocks/hats.py`.
    hats: bool = False
    # If true, features are quantised to one byte each, and `dtype` applies only to the arithmetic.
    rounded: bool = False

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(np.int8) if self.rounded else self.dtype

    def coded_targets(self, X: Array, y: Any, weight: Floats, start: int = 0) -> tuple[Any, Any]:
        """Return the encoded targets, of shape (outputs, rows), and the row weights for the loss.

        If the data has an offset column, the offsets are appended to the targets as one more row of that
        array.
        """
        assert self.targets is not None
        targets, weight = self.targets.encode(labels(y), weight)
        if self.encoding.schema.offset_place is None:
            return targets, weight
        return np.vstack([targets, self.encoding.schema.offsets(X, start).T / self.targets.scale]), weight

    @property
    def validating_folds(self) -> int:
        """The number of folds, counted from fold 0, that may be used for validation."""
        return FOLDS if self.latest is None and self.real_rows is None else LAST_FOLD

    @property
    def n_outputs(self) -> int:
        return 0 if self.targets is None else self.targets.n_outputs


def build_block(coding: Coding, piece: Piece, earlier: Block | None = None) -> Block:
    """Read a range of rows and encode it as a block. Rows of zero weight are dropped.

    `earlier` is a block that was built from the same rows before. Its column ranges and checksum are reused,
    and the checks for non-finite values are skipped.
    """
    y, given_weight, group = map(fetch, (piece.y, piece.weight, piece.group))
    as_stored = (
        coding.rounded
        and hasattr(piece.X, "stored")
        and coding.encoding.schema.is_plain
        and not coding.latest
    )
    given, grid = piece.X.stored() if as_stored else (numeric(fetch(piece.X)), None)
    X = given if as_stored else as_hats(coding.encoding, given) if coding.hats else _features(coding, given)
    ranges = None if earlier else _ranges(coding, X)
    # Basis expansion and clipping would hide an infinite value, so encoded features always have their raw
    # values checked. For unencoded features, the column ranges already show whether any value is not finite.
    if ranges and (X is not given or not np.isfinite(ranges).all()):
        refuse_infinity(given, piece.start, coding.encoding.schema)
        if np.isnan(ranges).any():
            raise UnexpectedGap("The data has gaps.")
    position = np.arange(piece.start, piece.start + X.shape[0], dtype=np.uint64)
    weight = np.ones(len(position)) if given_weight is None else np.asarray(given_weight, np.float64).ravel()
    targets, scaled = np.zeros((0, len(weight))), weight / coding.weight_scale
    if coding.targets is not None:
        targets, scaled = coding.coded_targets(given, y, scaled, piece.start)
    if coding.fold_by_content:
        group = content_numbers(_features(coding, given) if coding.hats else X)
    key, fold = (
        uniform(position, 2 * coding.seed).astype(np.float32),
        _folds(coding, position, given, group, y),
    )
    amounts = coding.targets is not None and coding.targets.classes is None
    checksum = earlier.checksum if earlier else 0
    if not earlier:
        true_targets = np.asarray(y, np.float64).reshape(len(key), -1) if amounts else targets.T
        checksum = rows_checksum(position, given, [*true_targets.T, weight, fold])
    if not (kept := scaled > 0).all():
        X, targets, scaled, key, fold = X[kept], targets[:, kept], scaled[kept], key[kept], fold[kept]
        ranges = ranges and _ranges(coding, X)
    columns, width = None, X.shape[1]
    low, high = (earlier.low, earlier.high) if earlier else ranges  # type: ignore[misc]
    if coding.compact:
        X, columns = compacted(scipy.sparse.csr_array(X))
        low, high = (low, high) if earlier else (low[columns], high[columns])
    targets = np.ascontiguousarray(targets, coding.dtype)
    block = Block(X, targets, scaled.astype(coding.dtype), key, fold, low, high, checksum)
    if coding.rounded:
        block = _quantised(block, grid, earlier)
    elif coding.hats:
        block = replace(block, common=coding.encoding.curves.common)  # type: ignore[union-attr]
    else:
        X, center, scale = _condition(X, low, high, coding.dtype)
        block = replace(block, X=X, center=center, scale=scale, columns=columns, all_columns=width)
    return on_gpu(block) if coding.device == "cuda" else block


def _features(coding: Coding, values: Array) -> Array:
    """Encode raw values as features.

    A sparse result is made dense if it is at least half full, since it is then no larger and is faster, or if
    it is to be quantised. It stays sparse in any case with `coding.compact` or a basis expansion.
    """
    X = coding.encoding(values, coding.dtype)
    stays = not scipy.sparse.issparse(X) or coding.compact or coding.encoding.curves
    return X.toarray() if not stays and (2 * X.nnz >= math.prod(X.shape) or coding.rounded) else X


def _ranges(coding: Coding, X: Array) -> tuple[Array, Array]:
    return (np.zeros(X.shape[1]), np.ones(X.shape[1])) if coding.hats else column_range(X)


def _quantised(block: Block, stored_on: Grid | None, earlier: Block | None) -> Block:
    """Return the block with its features quantised to bytes.

    If `stored_on` is given, the features are already bytes on that quantisation grid.
    """
    X, grid = (block.X, stored_on) if stored_on else as_bytes(block.X, block.low, block.high)
    if stored_on and len(X) and not earlier:
        block = replace(block, low=grid.values(block.low), high=grid.values(block.high))
    if earlier:
        middle, damage = earlier.middle, earlier.damage
    else:
        middle, damage = (
            middle_of(X),
            RoundingNoise.none(grid) if block.X.itemsize == 1 else RoundingNoise.of(block.X, X, grid),
        )
    return replace(block, X=X, center=grid.origin, scale=grid.step, middle=middle, damage=damage)


def folds_of(
    coding: Coding, position: NDArray[np.uint64], values: Array, y: Any, group: Any
) -> NDArray[np.int8]:
    """Return the validation folds that `build_block` assigns to the rows at these positions."""
    group = content_numbers(_features(coding, values)) if coding.fold_by_content else group
    return _folds(coding, position, values, group, y)


def _folds(coding: Coding, position: NDArray[np.uint64], X: Array, group: Any, y: Any) -> NDArray[np.int8]:
    if coding.held_out:
        return np.full(len(position), HELD_OUT, np.int8)
    if coding.latest is None:
        folds = _random_folds(coding, position, group, y)
    else:
        draws = uniform(position if group is None else group_numbers(labels(group)), 2 * coding.seed + 1)
        earlier = np.where(coding.latest.checks_earlier & (draws < EARLIER_SHARE), EARLIER_FOLD, LAST_FOLD)
        folds = np.where(coding.latest.holds(X, group), coding.latest.periods(X), earlier).astype(np.int8)
    if coding.real_rows is not None:
        folds[position >= coding.real_rows] = LAST_FOLD
    return folds


def _random_folds(coding: Coding, position: NDArray[np.uint64], group: Any, y: Any) -> NDArray[np.int8]:
    # Without groups, each run of five consecutive rows is spread over the five folds from a random starting
    # fold, so that a file sorted by class is split evenly.
    if group is None:
        turn = uniform(position // np.uint64(FOLDS), 2 * coding.seed + 1) * FOLDS
        folds = (position + turn.astype(np.uint64)) % FOLDS
        # Rows in order of their targets get the folds 0, 1, ..., 4, 4, ..., 1, 0, and so on. A row whose
        # target is tied with another's keeps the fold from its position.
        if coding.ranked_targets is not None:
            rank, end = (
                np.searchsorted(coding.ranked_targets, np.ravel(y), side) for side in ("left", "right")
            )
            folds = np.where(end == rank + 1, np.minimum(rank % (2 * FOLDS), ~rank % (2 * FOLDS)), folds)
        return folds.astype(np.int8)
    if coding.group_folds:
        names, inverse = np.unique(labels(group), return_inverse=True)
        return np.array([coding.group_folds.get(name, 0) for name in names.tolist()], np.int8)[inverse]
    return (uniform(group_numbers(labels(group)), 2 * coding.seed + 1) * FOLDS).astype(np.int8)


def _condition(X: Array, low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Any, Any]:
    """Cast X to `dtype`, and return (X, center, scale), where the original values are `X * scale + center`.

    If the cast would lose precision or overflow, the columns are first rescaled to [-1, 1]. Otherwise
    `center` and `scale` are None. `low` and `high` are the columns' minima and maxima.
    """
    if scipy.sparse.issparse(X):
        # Only columns that hold no zero are centred, because centring would turn a column's zeros into stored
        # values.
        full = np.flatnonzero(((low > 0) | (high < 0)) & (low < high))
        if not len(far := full[loses_digits(low[full], high[full])]):
            return X.astype(dtype, copy=False), None, None
        center, scale = np.zeros(len(low)), np.ones(len(low))
        center[far], scale[far] = (low[far] + high[far]) / 2, (high[far] - low[far]) / 2
        values = ((X.data - center[X.indices]) / scale[X.indices]).astype(dtype)
        return scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape), center, scale
    if len(X):
        extent = high - low
        if loses_digits(low, high).any():
            center, scale = low + extent / 2, np.where(extent > 0, extent / 2, 0.0)
            result, step = np.empty(X.shape, dtype), max(100_000 // X.shape[1], 1)
            for i in range(0, len(X), step):
                result[i : i + step] = (X[i : i + step] - center) / np.where(extent > 0, scale, 1.0)
            return result, center, scale
    return np.ascontiguousarray(X, dtype), None, None
