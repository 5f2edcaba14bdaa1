"""From rows as the user gave them to a block that kernels can use."""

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
from dpoly.blocks.rounding import Damage, Grid, as_bytes, middle_of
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
    """How a row's features, target, weight and fold are derived. It is the same for every block of a fit."""

    encoding: Encoding
    dtype: np.dtype[Any]
    seed: int = 0
    targets: TargetCoding | None = None
    weight_scale: float = 1.0
    # Each group's fold, if the groups are too few for a hash to spread evenly.
    group_folds: dict[Any, int] = field(default_factory=dict)
    fold_by_content: bool = False  # Rows with equal features then share a fold, as if they were a group.
    # With all targets in order, each fold gets a like share of the large ones.
    ranked_targets: Floats | None = None
    latest: Latest | None = None  # These rows then validate, and their periods are the first folds.
    real_rows: int | None = None  # The rows after this many are made up, and never validate.
    held_out: bool = False
    device: str = "cpu"
    compact: bool = False  # Sparse blocks then keep only the columns that they use.
    hats: bool = False  # Curves are then stored in their compact form.
    rounded: bool = False  # The features are then stored as bytes, and `dtype` is that of the arithmetic.

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(np.int8) if self.rounded else self.dtype

    def coded_targets(self, X: Array, y: Any, weight: Floats, start: int = 0) -> tuple[Any, Any]:
        """The targets (outputs, rows), with any offsets as a further row, and the weights that the loss takes."""
        assert self.targets is not None
        targets, weight = self.targets.encode(labels(y), weight)
        if self.encoding.schema.offset_place is None:
            return targets, weight
        return np.vstack([targets, self.encoding.schema.offsets(X, start).T / self.targets.scale]), weight

    @property
    def validating_folds(self) -> int:
        """The folds before this one may validate."""
        return FOLDS if self.latest is None and self.real_rows is None else LAST_FOLD

    @property
    def n_outputs(self) -> int:
        return 0 if self.targets is None else self.targets.n_outputs


def build_block(coding: Coding, piece: Piece, earlier: Block | None = None) -> Block:
    """An `earlier` block of the same piece spares the checks and the sums that it has been through."""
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
    # Curves and limits would hide an infinite value, and otherwise the ranges show it at no cost.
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
        block = _in_bytes(block, grid, earlier)
    elif coding.hats:
        block = replace(block, common=coding.encoding.curves.common)  # type: ignore[union-attr]
    else:
        X, center, scale = _condition(X, low, high, coding.dtype)
        block = replace(block, X=X, center=center, scale=scale, columns=columns, all_columns=width)
    return on_gpu(block) if coding.device == "cuda" else block


def _features(coding: Coding, values: Array) -> Array:
    """A matrix that is half full is no larger as a dense array, and is faster."""
    X = coding.encoding(values, coding.dtype)
    stays = not scipy.sparse.issparse(X) or coding.compact or coding.encoding.curves
    return X.toarray() if not stays and (2 * X.nnz >= math.prod(X.shape) or coding.rounded) else X


def _ranges(coding: Coding, X: Array) -> tuple[Array, Array]:
    return (np.zeros(X.shape[1]), np.ones(X.shape[1])) if coding.hats else column_range(X)


def _in_bytes(block: Block, stored_on: Grid | None, earlier: Block | None) -> Block:
    """The block with its features as bytes. With `stored_on`, they are the bytes of that grid already."""
    X, grid = (block.X, stored_on) if stored_on else as_bytes(block.X, block.low, block.high)
    if stored_on and len(X) and not earlier:
        block = replace(block, low=grid.values(block.low), high=grid.values(block.high))
    if earlier:
        middle, damage = earlier.middle, earlier.damage
    else:
        middle, damage = (
            middle_of(X),
            Damage.none(grid) if block.X.itemsize == 1 else Damage.of(block.X, X, grid),
        )
    return replace(block, X=X, center=grid.origin, scale=grid.step, middle=middle, damage=damage)


def folds_of(
    coding: Coding, position: NDArray[np.uint64], values: Array, y: Any, group: Any
) -> NDArray[np.int8]:
    """The folds that `build_block` gives the rows at these positions."""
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
    # Each run of five rows goes to the five folds, so that a file sorted by class is split evenly.
    if group is None:
        turn = uniform(position // np.uint64(FOLDS), 2 * coding.seed + 1) * FOLDS
        folds = (position + turn.astype(np.uint64)) % FOLDS
        # The rank goes back and forth over the folds. Equal targets have none.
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
    """X in the block's precision. Where that would lose digits or overflow, it is first put in [-1, 1]."""
    if scipy.sparse.issparse(X):
        # Centring another would fill its zeros.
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
