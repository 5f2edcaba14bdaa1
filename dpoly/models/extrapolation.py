"""Counting rows that lie far outside the training range, where a polynomial's predictions mean little."""

import warnings
from dataclasses import dataclass

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.model import Model
from dpoly.models.network import Array


@dataclass(frozen=True)
class FarRows:
    """Of so many `rows`, `count` are far. `example` describes one of their values."""

    rows: int = 0
    count: int = 0
    example: str = ""

    def __add__(self, other: "FarRows") -> "FarRows":
        return FarRows(self.rows + other.rows, self.count + other.count, self.example or other.example)

    def warn(self) -> None:
        if self.count:
            warnings.warn(
                f"{self.count:,} of {self.rows:,} rows lie far outside the training range, where a polynomial's "
                f"predictions can be very wrong. For example, {self.example}.",
                stacklevel=2,
            )


def far_rows(model: Model, X: Array, low: Floats, high: Floats) -> FarRows:
    """The rows with a value that is further from its training range than that range is wide.

    `low` and `high` are the ranges of X's own columns. A feature that was constant has no effect, and is left out.
    """
    if model.ranges is None:
        return FarRows(X.shape[0])
    lowest, highest = model.ranges
    floor, ceiling = 2 * lowest - highest, 2 * highest - lowest
    columns = np.flatnonzero((highest > lowest) & ((low < floor) | (high > ceiling)))
    if not len(columns):
        return FarRows(X.shape[0])
    far = np.zeros(X.shape[0], bool)
    for some in np.array_split(columns, X.shape[0] * len(columns) // 2**22 + 1):
        values = X[:, some].toarray() if hasattr(X, "indptr") else X[:, some]
        far |= ((values < floor[some]) | (values > ceiling[some])).any(axis=1)
    j = columns[0]
    value = high[j] if high[j] > ceiling[j] else low[j]
    example = (
        f"{model.schema.labels()[j]!r} is {value:g}, and was from {lowest[j]:g} to {highest[j]:g} in training"
    )
    return FarRows(X.shape[0], int(far.sum()), example)
