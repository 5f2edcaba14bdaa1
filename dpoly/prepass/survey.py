"""One light pass over targets, weights and groups, which settles how they are coded."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpoly.blocks.block import FOLDS
from dpoly.columns.number import parse_numbers
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.geco.plan import FIRST_SAMPLE_ROWS
from dpoly.losses.base import Loss
from dpoly.sources.hashes import uniform
from dpoly.sources.pieces import Piece, Pieces
from dpoly.sources.rows import fetch, labels

MAX_CLASSES = 1000
FEW_GROUPS = 100
ENDS = 9  # This many of the lowest and of the highest targets are kept.


@dataclass(frozen=True)
class Survey:
    """Of the rows with positive weight. A table of labels or groups is None where they are too many.

    Targets that are numbers have a `mean` and a `scatter`; their `ends`, (2, ENDS, targets), which are the lowest and
    the highest with the most extreme first; and `some` rows, in parts.
    """

    rows: int
    weight: float
    labels: Counter[Any] | None  # The total weight of each label.
    groups: Counter[Any] | None  # The number of rows in each group.
    mean: NDArray[np.float64] | None = None
    scatter: NDArray[np.float64] | None = None
    ends: NDArray[np.float64] | None = None
    some: tuple[NDArray[Any], ...] = ()

    def __add__(self, other: "Survey") -> "Survey":
        if not self.rows or not other.rows:
            return self if self.rows else other
        tables = _union(self.labels, other.labels, MAX_CLASSES), _union(self.groups, other.groups, FEW_GROUPS)
        weight = self.weight + other.weight
        counted = self.rows + other.rows, weight, *tables
        if self.mean is None or other.mean is None:
            return Survey(*counted)
        step = other.mean - self.mean
        scatter = step**2 * self.weight * other.weight / weight + self.scatter + other.scatter  # type: ignore[operator]
        lowest, highest = np.sort(np.hstack([self.ends, other.ends]), axis=1)  # type: ignore[list-item]
        ends = np.array([lowest[:ENDS], highest[::-1][:ENDS]])
        return Survey(
            *counted, self.mean + step * other.weight / weight, scatter, ends, self.some + other.some
        )

    def classes(self) -> NDArray[Any]:
        if self.labels is None:
            raise DpolyError(
                f"To classify, y must be one column of at most {MAX_CLASSES} different labels. If it holds "
                "amounts, regress instead."
            )
        if len(self.labels) < 2:
            raise DpolyError(
                f"y has only one class, {next(iter(self.labels))!r}. A classifier needs two or more."
            )
        return np.array(sorted(self.labels))

    def moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        if self.mean is None or self.scatter is None:
            raise DpolyError("y holds text, so it cannot be regressed on. Classify instead.")
        return self.mean, np.sqrt(self.scatter / self.weight)

    def some_rows(self) -> NDArray[np.float64]:
        """Where weights of 0 have left the sample empty, the mean stands for the rows."""
        return some if len(some := np.vstack(self.some).astype(np.float64)) else self.moments()[0][None]

    def group_folds(self, seed: int) -> dict[Any, int]:
        """Few groups are dealt to the folds one by one, since hashing might leave folds empty."""
        names = sorted(self.groups or ())
        sizes, folds = [0] * FOLDS, {}
        for i in np.random.default_rng(seed).permutation(len(names)):
            folds[names[i]] = fold = sizes.index(min(sizes))
            sizes[fold] += (self.groups or {})[names[i]]
        return folds


def check_range(loss: Loss, names: Sequence[str] | None, piece: Piece) -> None:
    """Refuses a target that the loss cannot take, by its row and column. Rows of no weight may hold any."""
    y, weight, start = checked_targets(fetch(piece.y), piece.start), piece.weight, piece.start
    if y.dtype.kind == "U" or (found := loss.check_targets(y)) is None:
        return
    wrong = found[0] & (checked_weights(fetch(weight), start, len(y)) > 0)[:, None]
    for row, column in np.argwhere(wrong)[:1].tolist():
        raise DpolyError(
            f"y is {y[row, column]:g} at {_place(names, y, start + row, column)}. With this loss it must be "
            f"{found[1]}. Remove that row, or correct the value."
        )


def check_numbers(names: Sequence[str] | None, piece: Piece) -> None:
    """Refuses the first target that is a word, by its row and column."""
    y, start = checked_targets(fetch(piece.y), piece.start), piece.start
    texts = np.unique(y)
    words = texts[np.isnan(parse_numbers(pa.array(texts.astype(str)), None))]
    for row, column in np.argwhere(np.isin(y, words))[:1].tolist():
        raise DpolyError(
            f"y holds text, so it cannot be regressed on: {str(y[row, column])[:60]!r} at "
            f"{_place(names, y, start + row, column)}. Correct the value, or classify instead."
        )


def _place(names: Sequence[str] | None, y: Any, row: int, column: int) -> str:
    name = f" ({names[column]!r})" if names and len(names) == y.shape[1] else ""
    return f"row {row}, column {column}{name}, counted from 0"


def survey(backend: Backend, pieces: Pieces) -> Survey:
    found = pieces.only("y", "weight", "group").reduce(
        backend, partial(survey_piece, FIRST_SAMPLE_ROWS / pieces.rows)
    )
    if not found.rows:
        raise DpolyError("All sample weights are zero. At least one row needs a positive weight.")
    return found


def survey_piece(fraction: float, piece: Piece) -> Survey:
    (y, weight, group), start = map(fetch, (piece.y, piece.weight, piece.group)), piece.start
    weight = checked_weights(weight, start, piece.rows)
    kept, total = weight > 0, float(weight.sum())
    groups = (
        None
        if group is None
        else _table(_present("group", group, start)[kept], np.ones(kept.sum()), FEW_GROUPS)
    )
    y = None if y is None else checked_targets(y, start)[kept]
    table = _table(y[:, 0], weight[kept], MAX_CLASSES) if y is not None and y.shape[1] == 1 else None
    if y is None or y.dtype.kind == "U" or not kept.any():
        return Survey(int(kept.sum()), total, table, groups)
    mean, ordered = weight[kept] @ y / total, np.sort(y, axis=0).astype(np.float64)
    ends = np.array([ordered[:ENDS], ordered[::-1][:ENDS]])
    some = y[uniform(np.flatnonzero(kept).astype(np.uint64) + np.uint64(start), 0) < fraction]
    return Survey(len(y), total, table, groups, mean, weight[kept] @ (y - mean) ** 2, ends, (some,))


def checked_weights(weight: Any, start: int, rows: int) -> NDArray[np.float64]:
    weight = np.ones(rows) if weight is None else _present("weight", weight, start)
    if weight.dtype.kind == "U":
        raise DpolyError("The weights are text, and must be numbers.")
    if (negative := np.flatnonzero(weight < 0)).size:
        raise DpolyError(
            f"Row {start + negative[0]} has the negative weight {weight[negative[0]]}. Use 0 or more."
        )
    return weight.astype(np.float64)


def checked_targets(y: Any, start: int) -> NDArray[Any]:
    """(rows, columns) of numbers or text."""
    columns = math.prod(np.shape(y)[1:])
    return _present("y", y, start, columns).reshape(-1, columns)


def _present(name: str, values: Any, start: int, columns: int = 1) -> NDArray[Any]:
    flat = np.asarray(values).ravel()
    if flat.dtype.kind == "O":
        missing = np.array(
            [not isinstance(v, str | bytes | int | np.bool_ | np.integer) and not _finite(v) for v in flat],
            bool,
        )
    elif flat.dtype.kind in "biufUTS":
        missing = ~np.isfinite(flat) if flat.dtype.kind == "f" else np.zeros(len(flat), bool)
    else:
        raise DpolyError(f"{name} has the type {flat.dtype}, and must hold real numbers or text.")
    if missing.any():
        first = int(np.flatnonzero(missing)[0])
        raise DpolyError(
            f"{name} is missing, NaN or infinity at row {start + first // columns}, column {first % columns}, "
            "counted from 0. Remove that row, or fill the value in."
        )
    return labels(flat)


def _finite(value: Any) -> bool:
    return isinstance(value, float | np.floating) and math.isfinite(value)


def _table(values: NDArray[Any], weight: NDArray[np.float64], limit: int) -> Counter[Any] | None:
    if len(np.unique(values[: 4 * limit])) > limit:  # This spares most amounts the sorting of all rows.
        return None
    names, inverse = np.unique(values, return_inverse=True)
    if len(names) > limit:
        return None
    return Counter(dict(zip(names.tolist(), np.bincount(inverse, weight).tolist(), strict=True)))


def _union(left: Counter[Any] | None, right: Counter[Any] | None, limit: int) -> Counter[Any] | None:
    return None if left is None or right is None or len(both := left + right) > limit else both
