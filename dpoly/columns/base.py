"""The base class of all kinds of column, and the hints that guide their inference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dpoly.columns.profile import Profile
from dpoly.columns.text import MARKERS, among, distinct
from dpoly.errors import Misjudged

# A function from a row's index in a batch to its location, such as "sales.csv, line 7", for error messages.
Where = Callable[[int], str]
# A function (values, where) that converts the values of one column into the encoding of another column.
Converter = Callable[[Any, Where], Any]
# These hints take effect when a model is fitted, not when files are imported. So a store's schema saves them
# as defaults, and they may also be given when training on an existing store.
FIT_HINTS = ("letter_case", "min_count", "max_categories")


@dataclass(frozen=True)
class Hints:
    """The user's options for reading a column, such as its `kind` or its missing-value markers.

    Only `shown` does not come from the user. It holds the conventions ("decimal" and "date_order") that the
    table's columns demonstrate without contradiction, which are applied to columns whose own values are
    ambiguous.
    """

    kind: str | None = None
    missing: tuple[str, ...] | None = None
    decimal: str | None = None
    date_order: str | None = None
    letter_case: str | None = None
    separator: str | None = None
    buckets: int | None = None
    max_categories: int | None = None
    min_count: int | None = None
    shown: Mapping[str, str] = field(default_factory=dict)

    @property
    def markers(self) -> Sequence[str]:
        """The texts that mean a missing value: the user's list, or else the default list."""
        return MARKERS if self.missing is None else self.missing


@dataclass(frozen=True)
class Column:
    """One input column: how its cells are parsed into stored values, and how those become model features.

    A column has `slots` values in each row, with NaN for a missing value, and makes `width` features from
    them. The default methods suit a column whose features are its values. `missing` lists the texts that mean
    a missing value, or is None for the default list. A subclass's dataclass fields are saved as JSON, so they
    must be numbers, strings or tuples of those.
    """

    kind: ClassVar[str]
    # True if the stored values are used as features without any transformation.
    is_plain: ClassVar[bool] = False
    # True if the features are indicators or counts of categories. A model fits no piecewise-linear curves to
    # those.
    is_coded: ClassVar[bool] = False

    name: str
    missing: tuple[str, ...] | None = None

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        """Whether a column with this profile should be of this kind. It is not asked if the user gave a kind."""
        return False

    @classmethod
    def conventions(cls, profile: Profile, hints: Hints) -> dict[str, str]:
        """The writing conventions that the column's values prove, such as {"decimal": ","}.

        They are used for other columns of the table whose own values are ambiguous.
        """
        return {}

    @classmethod
    def of(cls, name: str, profile: Profile, hints: Hints) -> "Column":
        """A new column of this kind, set up to read data with the given profile."""
        return cls(name).following(profile, hints)

    def following(self, profile: Profile, hints: Hints) -> Any:
        """A copy of this column that is adapted to read new data with the given profile.

        Conventions such as the decimal mark are taken from the hints or the new data, and are kept unchanged
        if neither determines them.
        """
        return self if hints.missing is None else replace(self, missing=hints.missing)

    def extended(self, given: "Column") -> "Column":
        """This column of a model, enlarged to cover any new categories in `given`, its column in later
        training data.
        """
        return self

    @property
    def slots(self) -> int:
        """The number of stored values that the column has in each row."""
        return 1

    @property
    def width(self) -> int:
        """The number of model features that the column produces."""
        return self.slots

    @property
    def is_sparse(self) -> bool:
        """Whether the column's stored values are kept in a sparse matrix."""
        return False

    @property
    def has_many_values(self) -> bool:
        """Whether this is a high-cardinality column, whose features are mostly 0 and are kept in a sparse matrix."""
        return False

    def labels(self) -> list[str]:
        """The name of each feature."""
        return [self.name]

    def __str__(self) -> str:
        """A short description of the column's kind, for printed summaries."""
        return self.kind

    def read(self, array: pa.Array, where: Where) -> Any:
        """Parses an Arrow array of any type into values of shape (rows, slots).

        A cell that cannot be parsed raises an error, which gives its location by calling `where(row)`.
        """
        raise NotImplementedError

    def to_arrow(self, values: Any) -> pa.Array:
        """The inverse of `read`: an Arrow array that `read` would parse into these values."""
        raise NotImplementedError

    def converter(self, wanted: "Column") -> Converter:
        """A function that converts this column's values to those that `wanted` would parse from the same cells."""
        return partial(_through_arrow, self, wanted)

    def features(self, values: Any) -> Any:
        """Converts stored values to model features of shape (rows, width), as a dense or CSR matrix.

        A missing value gives NaN in a numeric column, and a row of zeros in a categorical one.
        """
        return values

    def outline(self) -> "Column":
        """A copy without the vocabulary of categories, which is small enough to send with every task.

        It turns values into features exactly as this column does, but cannot parse text.
        """
        return self

    def onnx_input(self, graph: Any) -> str:
        """Declares the column's input in an `export.graph.Graph`, and returns the input's name."""
        return graph.input(self.name, graph.dtype, self.slots)

    def onnx_features(self, graph: Any, value: Any) -> str:
        """Adds ONNX nodes that compute the features from the input `value`, as `read` and `features` would."""
        return value

    def saved(self) -> dict[str, Any]:
        """The dataclass fields to save or pickle. Cached properties are left out, because they can be large."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    __getstate__ = saved

    @property
    def markers(self) -> Sequence[str]:
        """The texts that mean a missing value: the user's list, or else the default list."""
        return MARKERS if self.missing is None else self.missing

    def parsed(self, array: pa.Array, parse: Callable[[pa.Array], Any], where: Where, problem: str) -> Any:
        """Converts each cell to a number by applying `parse` to the distinct texts. Missing cells give NaN.

        `parse` must return NaN for a text that it cannot read. Unless that text is a missing-value marker,
        `Misjudged` is raised with the cell's location and the message `problem`.
        """
        texts, index = distinct(array, self.name)
        values, gaps = parse(texts), among(texts, self.markers)
        for row in np.flatnonzero((np.isnan(values) & ~gaps)[index])[:1].tolist():
            cell = texts[index[row]].as_py()[:60]
            raise Misjudged(f"{where(row)}, column {self.name!r}: {cell!r} {problem}", self.name)
        return np.where(gaps, np.nan, values)[index]


def _through_arrow(given: Column, wanted: Column, values: Any, where: Where) -> Any:
    return wanted.read(given.to_arrow(values), where)
