"""A column in which nearly every row has a value of its own. It says nothing about new rows, so it has no feature."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dpoly.columns.base import Column, Where
from dpoly.errors import DpolyError

ID_SHARE = 0.9  # In an identifier, more than this share of the rows have a value that no other has.
ID_ROWS = 20  # Fewer rows than this cannot show it.


@dataclass(frozen=True)
class Identifier(Column):
    """Its one value is always 0."""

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
    """`counts` are those of a column's values, and `forgotten` the rows whose rare values were not counted."""
    rows = counts.sum() + forgotten
    return rows >= ID_ROWS and np.sum(counts == 1) + forgotten > ID_SHARE * rows
