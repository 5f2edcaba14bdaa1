"""The columns of a data set. A schema travels from a store to the models that are trained on it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from dpoly.columns import infer
from dpoly.columns.base import Column, Where
from dpoly.columns.number import Number
from dpoly.columns.offset import Offset
from dpoly.columns.vector import Vector
from dpoly.errors import DpolyError
from dpoly.models.network import Array

MAX_WIDTH = 2**24  # All columns together may give this many features.


@dataclass(frozen=True)
class Schema:
    """A row has `width` values: those of each column in turn. `columns` is None for a matrix of numbers without
    names. `reading` holds how the files were read."""

    width: int
    columns: tuple[Column, ...] | None = None
    targets: tuple[str, ...] | None = None
    reading: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, columns: Sequence[Column], targets: tuple[str, ...] | None, reading: dict[str, Any]
    ) -> "Schema":
        return cls(sum(column.slots for column in columns), tuple(columns), targets, reading)

    def with_columns(self, columns: Sequence[Column]) -> "Schema":
        return Schema.of(
            columns, self.targets, self.reading if self.columns else {"header": False, **self.reading}
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Schema":
        targets, columns = data["targets"] and tuple(data["targets"]), data["columns"]
        if not columns:
            return cls(data["width"], None, targets, data["reading"])
        return cls.of(list(map(infer.from_json, columns)), targets, data["reading"])

    def to_json(self) -> dict[str, Any]:
        return self.__getstate__() | {"columns": self.columns and list(map(infer.to_json, self.columns))}

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties, which can be large."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def outline(self) -> "Schema":
        """The same values and features without the vocabularies, which is small enough to go with every task."""
        columns = self.columns and tuple(column.outline() for column in self.columns)
        return replace(self, columns=columns, reading={"header": self.is_named})

    @cached_property
    def all_columns(self) -> tuple[Column, ...]:
        """The columns, or where there are none a number named x0, x1, ... for each value."""
        return self.columns or tuple(Number(f"x{i}") for i in range(self.width))

    @cached_property
    def is_plain(self) -> bool:
        """Whether the features are the values."""
        return all(column.is_plain for column in self.columns or ())

    @cached_property
    def n_features(self) -> int:
        return self.width if self.columns is None else sum(column.width for column in self.columns)

    @property
    def n_numbers(self) -> int:
        """The features that do not stand for categories."""
        return self.n_features - sum(column.width for column in self.columns or () if column.is_coded)

    @property
    def many_values(self) -> int:
        """The features that come from columns of many values."""
        return sum(column.width for column in self.columns or () if column.has_many_values)

    @property
    def has_vectors(self) -> bool:
        return any(isinstance(column, Vector) for column in self.columns or ())

    @cached_property
    def is_sparse(self) -> bool:
        """Whether the values are kept in a sparse matrix."""
        return any(column.is_sparse for column in self.columns or ())

    @property
    def is_named(self) -> bool:
        return self.columns is not None and self.reading.get("header") is not False

    @cached_property
    def offset_place(self) -> int | None:
        """The position of the column that is the offset, if there is one."""
        return next((j for j, column in enumerate(self.columns or ()) if isinstance(column, Offset)), None)

    def offsets(self, X: Array, start: int = 0) -> Any:
        """(rows, 1), or 0 without an offset. Refuses a gap by its row, the first of which has the number `start`."""
        if (place := self.offset_place) is None:
            return 0.0
        slot = sum(column.slots for column in self.all_columns[:place])
        values = X[:, [slot]].toarray() if scipy.sparse.issparse(X) else X[:, [slot]]
        for row in np.flatnonzero(np.isnan(values))[:1].tolist():
            raise DpolyError(
                f"Row {start + row} (counted from 0) has no offset in {self.all_columns[place].name!r}. Give it one, "
                "which may be 0."
            )
        return values.astype(np.float64)

    @property
    def has_exposure(self) -> bool:
        """Whether the targets are rates, which were read as counts beside a column of exposures."""
        return bool(self.names_in_role("exposure"))

    @property
    def input_columns(self) -> list[Column]:
        """The column of each input of a model's curves. A date has several inputs, and an offset none."""
        return [each for each in self.all_columns for _ in range(1 if each.is_coded else each.width)]

    def names_in_role(self, role: str) -> list[str | None]:
        """The columns of the files that were read in a role such as "exposure". One without a name is None."""
        return [each.get("name") for each in self.reading.get("layout", {}).get(role, ())]

    def labels(self) -> list[str]:
        """The name of each feature. That of a category is `column=category`."""
        return [label for column in self.all_columns for label in column.labels()]

    def column_at(self, place: int) -> Column:
        """The column that has the value at this place of a row."""
        if self.columns is None:
            return Number(f"x{place}")
        return self.columns[int(np.searchsorted(np.cumsum([c.slots for c in self.columns]), place, "right"))]

    def read(self, arrays: Sequence[pa.Array], where: Where) -> Array:
        """The values of rows that have an Arrow array for each column."""
        pairs = zip(self.all_columns, arrays, strict=True)
        return side_by_side([column.read(array, where) for column, array in pairs], self.is_sparse)

    def split(self, X: Array) -> list[Array]:
        """The values of each column. They are sparse just if the column is."""
        edges = list(itertools.accumulate((column.slots for column in self.all_columns), initial=0))
        spans = list(zip(self.all_columns, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        if not scipy.sparse.issparse(X):
            X = (
                np.asfortranarray(X) if len(spans) == self.width else X
            )  # Single columns are then read in order.
            return [scipy.sparse.csr_array(X[:, span]) if c.is_sparse else X[:, span] for c, span in spans]
        # The dense columns are taken out together, since each slice of a sparse matrix goes through all of it.
        places = [i for column, span in spans if not column.is_sparse for i in range(span.start, span.stop)]
        ends = np.cumsum([column.slots for column, _ in spans if not column.is_sparse], dtype=np.intp)
        dense = iter(np.split(X[:, places].toarray(), ends, axis=1))
        return [X[:, span] if column.is_sparse else next(dense) for column, span in spans]

    def separated(self, X: Array) -> tuple[Array, list[Array]]:
        """The features that are numbers, as one matrix, and the values of each column that has codes."""
        if self.is_plain:
            return X, []
        pairs = list(zip(self.all_columns, self.split(X), strict=True))
        numbers = [column.features(values) for column, values in pairs if not column.is_coded]
        numbers = side_by_side(
            numbers or [np.zeros((X.shape[0], 0))], any(map(scipy.sparse.issparse, numbers))
        )
        return numbers, [values for column, values in pairs if column.is_coded]


def side_by_side(parts: Sequence[Array], sparse: bool) -> Array:
    """Dense or sparse matrices with the same rows as one, which is CSR if `sparse` is true."""
    if sparse:
        return scipy.sparse.hstack(list(map(scipy.sparse.csr_array, parts)), format="csr")
    parts = [part.toarray() if scipy.sparse.issparse(part) else part for part in parts]
    if len(parts) == 1:
        return parts[0]
    narrow = all(part.shape[1] <= 2 for part in parts)  # These are much faster to join end to end.
    return np.vstack([part.T for part in parts]).T if narrow else np.hstack(parts)
