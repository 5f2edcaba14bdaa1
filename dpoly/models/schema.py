"""The description of a data set's columns. A store has a schema, and a model trained on that store keeps it."""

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

# The largest number of features that all columns together may be encoded as.
MAX_WIDTH = 2**24


@dataclass(frozen=True)
class Schema:
    """The columns of a data set, and how a row's values are laid out.

    A row is stored as `width` numbers, its *values*, with those of each column in turn. `columns` is None for a plain
    numeric matrix without column names. `targets` has the names of the target columns, if they are known. `reading`
    records the options with which the source files were read.
    """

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
        """Pickle only the dataclass fields, and not the cached properties, which can be large."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def outline(self) -> "Schema":
        """Return the schema without the categories' texts, which makes it small enough to send with every task.

        It has the same values and features as this schema.
        """
        columns = self.columns and tuple(column.outline() for column in self.columns)
        return replace(self, columns=columns, reading={"header": self.is_named})

    @cached_property
    def all_columns(self) -> tuple[Column, ...]:
        """The columns. For a plain matrix without names, they are numeric columns named x0, x1, ..."""
        return self.columns or tuple(Number(f"x{i}") for i in range(self.width))

    @cached_property
    def is_plain(self) -> bool:
        """Whether the stored values serve as the features unchanged, because no column needs encoding."""
        return all(column.is_plain for column in self.columns or ())

    @cached_property
    def n_features(self) -> int:
        return self.width if self.columns is None else sum(column.width for column in self.columns)

    @property
    def n_numbers(self) -> int:
        """The number of numeric features, which are those that do not encode categories."""
        return self.n_features - sum(column.width for column in self.columns or () if column.is_coded)

    @property
    def many_values(self) -> int:
        """The number of sparse count features: those of tags, of hashed columns, and of columns with pooled
        categories.
        """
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
        """Return the offset column of X as (rows, 1), or 0.0 if the schema has no offset.

        A missing offset raises an error that names its row, counting the first row of X as `start`.
        """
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
        """Whether the files had an exposure column, so that the targets are rates: counts divided by the exposure."""
        return bool(self.names_in_role("exposure"))

    @property
    def input_columns(self) -> list[Column]:
        """The source column of each input of a model's curves. A date appears several times, and an offset never."""
        return [each for each in self.all_columns for _ in range(1 if each.is_coded else each.width)]

    def names_in_role(self, role: str) -> list[str | None]:
        """Return the names of the files' columns that were read in a role such as "exposure", with None if unnamed."""
        return [each.get("name") for each in self.reading.get("layout", {}).get(role, ())]

    def labels(self) -> list[str]:
        """Return the name of each feature. The feature of a category is named `column=category`."""
        return [label for column in self.all_columns for label in column.labels()]

    def column_at(self, place: int) -> Column:
        """Return the column that position `place` in a row of values belongs to."""
        if self.columns is None:
            return Number(f"x{place}")
        return self.columns[int(np.searchsorted(np.cumsum([c.slots for c in self.columns]), place, "right"))]

    def read(self, arrays: Sequence[pa.Array], where: Where) -> Array:
        """Parse one Arrow array for each column, and return the matrix of the rows' values."""
        pairs = zip(self.all_columns, arrays, strict=True)
        return side_by_side([column.read(array, where) for column, array in pairs], self.is_sparse)

    def split(self, X: Array) -> list[Array]:
        """Split the matrix X into the values of each column. A column's part is sparse exactly if that column is."""
        edges = list(itertools.accumulate((column.slots for column in self.all_columns), initial=0))
        spans = list(zip(self.all_columns, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        if not scipy.sparse.issparse(X):
            # Column-major order makes each column contiguous, which speeds up reading them one at a time.
            X = np.asfortranarray(X) if len(spans) == self.width else X
            return [scipy.sparse.csr_array(X[:, span]) if c.is_sparse else X[:, span] for c, span in spans]
        # The dense columns are extracted in one operation, because every column slice of a CSR matrix scans
        # the whole matrix.
        places = [i for column, span in spans if not column.is_sparse for i in range(span.start, span.stop)]
        ends = np.cumsum([column.slots for column, _ in spans if not column.is_sparse], dtype=np.intp)
        dense = iter(np.split(X[:, places].toarray(), ends, axis=1))
        return [X[:, span] if column.is_sparse else next(dense) for column, span in spans]

    def separated(self, X: Array) -> tuple[Array, list[Array]]:
        """Return the numeric features of X as one matrix, and a list with the values of each categorical column."""
        if self.is_plain:
            return X, []
        pairs = list(zip(self.all_columns, self.split(X), strict=True))
        numbers = [column.features(values) for column, values in pairs if not column.is_coded]
        numbers = side_by_side(
            numbers or [np.zeros((X.shape[0], 0))], any(map(scipy.sparse.issparse, numbers))
        )
        return numbers, [values for column, values in pairs if column.is_coded]


def side_by_side(parts: Sequence[Array], sparse: bool) -> Array:
    """Stack dense or sparse matrices horizontally. The result is CSR if `sparse` is true, and otherwise dense."""
    if sparse:
        return scipy.sparse.hstack(list(map(scipy.sparse.csr_array, parts)), format="csr")
    parts = [part.toarray() if scipy.sparse.issparse(part) else part for part in parts]
    if len(parts) == 1:
        return parts[0]
    # Parts of one or two columns are much faster to join as the rows of the transposed matrix.
    narrow = all(part.shape[1] <= 2 for part in parts)
    return np.vstack([part.T for part in parts]).T if narrow else np.hstack(parts)
