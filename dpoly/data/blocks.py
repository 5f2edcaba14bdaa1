"""From rows as the user gave them to a block that kernels can use."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from dpoly.blocks.block import FOLDS, HELD_OUT, Array, Block
from dpoly.blocks.compact import compacted
from dpoly.blocks.device import on_gpu
from dpoly.blocks.rounding import Damage, Grid, as_bytes, middle_of
from dpoly.data.hashes import block_checksum, content_numbers, crc, group_numbers, rows_checksum, uniform
from dpoly.data.pieces import Piece
from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.losses.coding import TargetCoding
from dpoly.models.curves import Curves
from dpoly.models.schema import Schema

FAR = 32  # a column this many times further from 0 than it is wide loses digits unless it is centred


@dataclass(frozen=True)
class Coding:
    """How a row's target, weight and fold are derived. It is the same for every block of a fit."""

    dtype: np.dtype[Any]
    seed: int = 0
    targets: TargetCoding | None = None
    weight_scale: float = 1.0
    # Each group's fold, if the groups are too few for a hash to spread evenly.
    group_folds: dict[Any, int] = field(default_factory=dict)
    fold_by_content: bool = False  # Rows with equal features then share a fold, as if they were a group.
    held_out: bool = False
    device: str = "cpu"
    curves: Curves | None = None  # With these, a gap is a value of its own, and the block holds their levels.
    fills: Floats | None = None
    compact: bool = False  # Sparse blocks then keep only the columns that they use.
    rounded: bool = False  # The features are then stored as bytes, and `dtype` is that of the arithmetic.

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(np.int8) if self.rounded else self.dtype

    @property
    def n_outputs(self) -> int:
        return 0 if self.targets is None else self.targets.n_outputs


def fetch(handle: Any) -> Any:
    """The rows behind a handle: a function that reads them, the rows themselves, or None."""
    return handle() if callable(handle) else handle


def build_block(coding: Coding, schema: Schema, piece: Piece, earlier: Block | None = None) -> Block:
    """An `earlier` block of the same piece spares the checks and the sums that it has been through."""
    y, given_weight, group = map(fetch, (piece.y, piece.weight, piece.group))
    as_stored = coding.rounded and hasattr(piece.X, "stored")
    given, grid = piece.X.stored() if as_stored else (numeric(fetch(piece.X)), None)
    X = _expanded(coding, schema, piece.start, given)
    ranges = None if earlier else column_range(X, piece.start, schema)
    position = np.arange(piece.start, piece.start + X.shape[0], dtype=np.uint64)
    weight = np.ones(len(position)) if given_weight is None else np.asarray(given_weight, np.float64).ravel()
    targets, scaled = np.zeros((0, len(weight))), weight / coding.weight_scale
    if coding.targets is not None:
        targets, scaled = coding.targets.encode(labels(y), scaled)
    group = content_numbers(X) if coding.fold_by_content else group
    key, fold = uniform(position, 2 * coding.seed).astype(np.float32), _folds(coding, position, group)
    amounts = coding.targets is not None and coding.targets.classes is None
    by_row = 0
    if not earlier:
        true_targets = np.asarray(y, np.float64).reshape(len(key), -1) if amounts else targets.T
        by_row = rows_checksum(position, given, np.column_stack([true_targets, weight, fold]))
    if not (kept := scaled > 0).all():
        X, targets, scaled, key, fold = X[kept], targets[:, kept], scaled[kept], key[kept], fold[kept]
        ranges = ranges and column_range(X, piece.start, schema)
    columns, width = None, X.shape[1]
    if earlier:
        low, high, checksum = earlier.low, earlier.high, earlier.checksum
    else:
        assert ranges is not None
        (low, high), shared = ranges, block_checksum(X, scaled, fold, key)
        checksum = np.array(
            [
                shared + crc(labels(y).astype(np.float64) if amounts else targets),
                shared + crc(targets),
                by_row,
            ]
        )
    if coding.compact:
        X, columns = compacted(scipy.sparse.csr_array(X))
        low, high = (low, high) if earlier else (low[columns], high[columns])
    targets = np.ascontiguousarray(targets, coding.dtype)
    block = Block(X, targets, scaled.astype(coding.dtype), key, fold, low, high, checksum)
    if coding.rounded:
        block = _in_bytes(block, grid, earlier)
    else:
        X, center, scale = _condition(X, low, high, coding.dtype)
        block = replace(block, X=X, center=center, scale=scale, columns=columns, all_columns=width)
    return on_gpu(block) if coding.device == "cuda" else block


def _expanded(coding: Coding, schema: Schema, start: int, X: Array) -> Array:
    """With gaps filled and curves applied. A matrix that is half full is no larger as a dense array, and is faster."""
    if (
        scipy.sparse.issparse(X)
        and not coding.compact
        and (2 * X.nnz >= math.prod(X.shape) or coding.rounded)
    ):
        X = X.toarray()
    X = filled(X, coding.fills)
    if coding.curves is None:
        return X
    column_range(X, start, schema, gaps=True)
    return coding.curves.expand(X, coding.dtype)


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


def numeric(X: Any) -> Array:
    """Features as a NumPy array of numbers, or as a CSR matrix."""
    if scipy.sparse.issparse(X):
        return scipy.sparse.csr_array(X)
    X = np.asarray(X)
    if X.dtype.kind in "biuf":
        return X.astype(np.float32) if X.dtype == np.float16 else X
    try:
        return X.astype(np.float64, casting="unsafe" if X.dtype.kind == "O" else "safe")
    except (TypeError, ValueError) as error:
        raise DpolyError(
            f"X must hold real numbers ({error}). `dpoly import` encodes text columns."
        ) from error


def filled(X: Array, fills: Floats | None) -> Array:
    """X with each NaN replaced by its feature's fill. The array that was given stays as it is."""
    sparse = scipy.sparse.issparse(X)
    if fills is None or not (gaps := np.isnan(X.data if sparse else X)).any():
        return X
    if sparse:
        return scipy.sparse.csr_array(
            (np.where(gaps, fills[X.indices], X.data), X.indices, X.indptr), X.shape
        )
    return np.where(gaps, fills, X)


def present_sums(X: Array, weight: Floats | None = None) -> tuple[Floats, Floats]:
    """For each feature, the weighted sum over the rows in which it is no gap, and the weight of those rows."""
    X, weight = X.astype(np.float64), np.ones(X.shape[0]) if weight is None else weight
    gaps = X.copy()
    values, marks = (X.data, gaps.data) if scipy.sparse.issparse(X) else (X, gaps)
    marks[...] = np.isnan(values)
    values[marks > 0] = 0
    return weight @ X, weight.sum() - weight @ gaps


def column_range(X: Array, start: int, schema: Schema, gaps: bool = False) -> tuple[Any, Any]:
    """The lowest and highest value of each column. Refuses infinity by row and column, and without `gaps` NaN."""
    if not X.shape[0]:
        return np.full(X.shape[1], np.inf), np.full(X.shape[1], -np.inf)
    sparse = scipy.sparse.issparse(X)
    if sparse:
        low, high = _sparse_range(X)
    else:
        low, high = dense_range(X)
    for bad in np.flatnonzero(~(np.isfinite(low) & np.isfinite(high))).tolist():
        values = X[:, [bad]].toarray().ravel() if sparse else X[:, bad]
        for row in np.flatnonzero(np.isinf(values) if gaps else ~np.isfinite(values))[:1].tolist():
            column = f"{bad} ({schema.labels()[bad]!r})" if schema.is_named and bad < schema.width else bad
            gap = np.isnan(values[row])
            remedy = "fill the value in, or fit with curves or impute" if gap else "or correct the value"
            raise DpolyError(
                f"X has {'NaN' if gap else 'infinity'} at row {start + row}, column {column}, counted from 0. "
                f"Remove that row, {remedy}."
            )
    return low, high


def dense_range(X: Array, extremes: tuple[Any, Any] = (np.minimum, np.maximum)) -> tuple[Floats, Floats]:
    """NumPy is slow down the columns of narrow rows, so several of those are first laid side by side."""
    side = max(1024 // X.shape[1], 1)
    whole = len(X) - len(X) % side if X.flags.c_contiguous else 0
    found = []
    for extreme in extremes:
        wide = [extreme.reduce(X[:whole].reshape(-1, side * X.shape[1])).reshape(side, -1)] if whole else []
        found.append(extreme.reduce(np.concatenate([*wide, X[whole:]]) if whole else X).astype(np.float64))
    return found[0], found[1]


def _sparse_range(X: Array) -> tuple[Floats, Floats]:
    X.sum_duplicates()
    full = np.bincount(X.indices, minlength=X.shape[1]) == X.shape[0]
    low, high, values = np.where(full, np.inf, 0.0), np.where(full, -np.inf, 0.0), X.data.astype(np.float64)
    with np.errstate(invalid="ignore"):
        np.minimum.at(low, X.indices, values)
        np.maximum.at(high, X.indices, values)
    return low, high


def labels(values: Any) -> NDArray[Any]:
    """Labels or groups as one plain NumPy column, with text of any kind as `str`."""
    array = np.asarray(values).ravel()
    return (
        np.array(array.tolist())
        if array.dtype.kind in "OT"
        else array.astype(str)
        if array.dtype.kind == "S"
        else array
    )


def _folds(coding: Coding, position: NDArray[np.uint64], group: Any) -> NDArray[np.int8]:
    if coding.held_out:
        return np.full(len(position), HELD_OUT, np.int8)
    # Each run of five rows goes to the five folds, so that a file sorted by class is split evenly.
    if group is None:
        turn = uniform(position // np.uint64(FOLDS), 2 * coding.seed + 1) * FOLDS
        return ((position + turn.astype(np.uint64)) % FOLDS).astype(np.int8)
    if coding.group_folds:
        names, inverse = np.unique(labels(group), return_inverse=True)
        return np.array([coding.group_folds.get(name, 0) for name in names.tolist()], np.int8)[inverse]
    return (uniform(group_numbers(labels(group)), 2 * coding.seed + 1) * FOLDS).astype(np.int8)


def loses_digits(low: Array, high: Array) -> Array:
    """Which columns of these ranges would lose digits, or overflow, in float32 arithmetic."""
    size = np.maximum(-low, high)
    return (size > FAR * (high - low)) | (size > 1e12) | (size < 1e-12) & (size > 0)


def _condition(X: Array, low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Any, Any]:
    """X in the block's precision. Where that would lose digits or overflow, it is first put in [-1, 1]."""
    if scipy.sparse.issparse(X):
        full = np.flatnonzero(
            ((low > 0) | (high < 0)) & (low < high)
        )  # Centring another would fill its zeros.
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
