"""Columns in which nearly every row has a unique value. They cannot help to predict, so they give no features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dpoly.columns.base import Column, Where
from dpoly.errors import DpolyError

# A column is an identifier if more than this fraction of its rows have a value that occurs only once.
ID_SHARE = 0.9
# A column with fewer rows than this is never taken for an identifier, because there is too little evidence.
ID_ROWS = 20


@dataclass(frozen=True)
class Identifier(Column):
    """A column whose cells are ignored. It stores the placeholder 0 in each row, and produces no features."""

    kind = "identifier"

    @property
    def width(self) -> int:
        return 0

    def labels(self) -> list[str]:
        return []

    def __str__(self) -> str:
        return "identifier, not used"

    def read(self, array: pa.Array, where: Where) -> Any:
        return np.zeros((len(array), 1), np.float32)

    def converter(self, wanted: Column) -> Any:
        if not isinstance(wanted, Identifier):
            raise DpolyError(
                f"The store has not kept the values of {self.name!r}, which were too many. Import it with --hash."
            )
        return super().converter(wanted)

    def to_arrow(self, values: Any) -> pa.Array:
        return pa.nulls(len(values))

    def features(self, values: Any) -> Any:
        return values[:, :0]


def is_identifier(counts: Any, forgotten: int = 0) -> bool:
    """Whether nearly all rows have a unique value, given the count of each distinct value.

    `forgotten` is the number of rows whose rare values were discarded during counting. They are assumed
    unique.
    """
    rows = counts.sum() + forgotten
    return rows >= ID_ROWS and np.sum(counts == 1) + forgotten > ID_SHARE * rows
