"""The survey: one cheap pass that validates and summarises the targets, weights and groups, without the features.

Its result decides the task, the classes and the scaling of the targets.
"""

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

# The survey counts up to this many distinct labels, which is also the most classes that a classifier can
# have.
MAX_CLASSES = 1000
# Up to this many groups are counted and assigned to validation folds by size. More groups are assigned by a
# hash.
FEW_GROUPS = 100
# The survey keeps this many of the lowest and of the highest values of each target, for finding outliers.
ENDS = 9


@dataclass(frozen=True)
class Survey:
    """Statistics of the targets, weights and groups of the rows with positive weight. Surveys of pieces add up.

    `labels` and `groups` are None if there are too many distinct values to count. The remaining fields are
    set only for numeric targets:

    - `mean` and `scatter` are each target's weighted mean and weighted sum of squared deviations.
    - `ends`, with shape (2, ENDS, targets), holds the lowest and the highest values, the most extreme first.
    - `some` is a random sample of the targets, as one array for each piece of the data.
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
        """Return the sorted class labels, and refuse targets with too few or too many to classify."""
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
        """Return each target's weighted mean and standard deviation, and refuse targets that are text."""
        if self.mean is None or self.scatter is None:
            raise DpolyError("y holds text, so it cannot be regressed on. Classify instead.")
        return self.mean, np.sqrt(self.scatter / self.weight)

    def some_rows(self) -> NDArray[np.float64]:
        """Return the sampled targets. If zero weights have left the sample empty, return the mean as its only row."""
        return some if len(some := np.vstack(self.some).astype(np.float64)) else self.moments()[0][None]

    def group_folds(self, seed: int) -> dict[Any, int]:
        """Return the validation fold of each group, or an empty mapping if the groups were too many to count.

        Hashing a few groups could leave a fold empty, so each group, in random order, joins the fold with the
        fewest rows.
        """
        names = sorted(self.groups or ())
        sizes, folds = [0] * FOLDS, {}
        for i in np.random.default_rng(seed).permutation(len(names)):
            folds[names[i]] = fold = sizes.index(min(sizes))
            sizes[fold] += (self.groups or {})[names[i]]
        return folds


def check_range(loss: Loss, names: Sequence[str] | None, piece: Piece) -> None:
    """Refuse a target outside the range that the loss accepts, naming its row and column.

    Rows with the weight 0 are exempt.
    """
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
    """Refuse the first target that is text and cannot be parsed as a number, naming its row and column."""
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
    """Survey all pieces of a data set, and refuse data in which every row has the weight 0."""
    found = pieces.only("y", "weight", "group").reduce(
        backend, partial(survey_piece, FIRST_SAMPLE_ROWS / pieces.rows)
    )
    if not found.rows:
        raise DpolyError("All sample weights are zero. At least one row needs a positive weight.")
    return found


def survey_piece(fraction: float, piece: Piece) -> Survey:
    """Survey one piece of the rows. `fraction` of its numeric targets go into the sample `Survey.some`."""
    (y, weight, group), start = map(fetch, (piece.y, piece.weight, piece.group)), piece.start
    weight = checked_weights(weight, start, piece.rows)
    kept, total = weight > 0, float(weight.sum())
    groups = (
        None
        if group is None
        else _weight_by_value(_checked_values("group", group, start)[kept], np.ones(kept.sum()), FEW_GROUPS)
    )
    y = None if y is None else checked_targets(y, start)[kept]
    table = (
        _weight_by_value(y[:, 0], weight[kept], MAX_CLASSES) if y is not None and y.shape[1] == 1 else None
    )
    if y is None or y.dtype.kind == "U" or not kept.any():
        return Survey(int(kept.sum()), total, table, groups)
    mean, ordered = weight[kept] @ y / total, np.sort(y, axis=0).astype(np.float64)
    ends = np.array([ordered[:ENDS], ordered[::-1][:ENDS]])
    some = y[uniform(np.flatnonzero(kept).astype(np.uint64) + np.uint64(start), 0) < fraction]
    return Survey(len(y), total, table, groups, mean, weight[kept] @ (y - mean) ** 2, ends, (some,))


def checked_weights(weight: Any, start: int, rows: int) -> NDArray[np.float64]:
    """Return a piece's row weights, which default to 1. Refuse weights that are missing, negative or text."""
    weight = np.ones(rows) if weight is None else _checked_values("weight", weight, start)
    if weight.dtype.kind == "U":
        raise DpolyError("The weights are text, and must be numbers.")
    if (negative := np.flatnonzero(weight < 0)).size:
        raise DpolyError(
            f"Row {start + negative[0]} has the negative weight {weight[negative[0]]}. Use 0 or more."
        )
    return weight.astype(np.float64)


def checked_targets(y: Any, start: int) -> NDArray[Any]:
    """Return a piece's targets as numbers or text, with shape (rows, columns). Refuse missing or infinite targets."""
    columns = math.prod(np.shape(y)[1:])
    return _checked_values("y", y, start, columns).reshape(-1, columns)


def _checked_values(name: str, values: Any, start: int, columns: int = 1) -> NDArray[Any]:
    """Return `values` as a flat array of numbers or text, and refuse any value that is missing or infinite."""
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


def _weight_by_value(values: NDArray[Any], weight: NDArray[np.float64], limit: int) -> Counter[Any] | None:
    """Return the total weight of each distinct value, or None if there are more than `limit` distinct values."""
    # Continuous targets usually exceed the limit within their first rows, so testing those first avoids
    # sorting all rows.
    if len(np.unique(values[: 4 * limit])) > limit:
        return None
    names, inverse = np.unique(values, return_inverse=True)
    if len(names) > limit:
        return None
    return Counter(dict(zip(names.tolist(), np.bincount(inverse, weight).tolist(), strict=True)))


def _union(left: Counter[Any] | None, right: Counter[Any] | None, limit: int) -> Counter[Any] | None:
    """Add two counters. Return None if either is None or their sum has more than `limit` keys."""
    return None if left is None or right is None or len(both := left + right) > limit else both
