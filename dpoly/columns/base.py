"""What every kind of column provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dpoly.columns.profile import Profile
from dpoly.columns.text import MARKERS, among, distinct
from dpoly.errors import Misjudged

Where = Callable[[int], str]  # It tells the user where a row is.
Converter = Callable[[Any, Where], Any]  # It turns the values of one column into those of another.
# A fit applies these hints, so a schema keeps them, and they may also be given with a store.
FIT_HINTS = ("letter_case", "min_count", "max_categories")


@dataclass(frozen=True)
class Hints:
    """What is known of a column beside its values.

    The user has given all but `shown`. That has the conventions, "decimal" and "date_order", on which the columns
    of the table agree.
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
        return MARKERS if self.missing is None else self.missing


@dataclass(frozen=True)
class Column:
    """A column has `slots` values in each row, in which NaN is a gap, and makes `width` features of them.

    The defaults are those of a column whose values are its features. `missing` lists the words that stand for a
    gap, if the user has replaced the usual ones. The fields of a subclass are its saved form, so they are
    numbers, text, or tuples of those.
    """

    kind: ClassVar[str]
    is_plain: ClassVar[bool] = False  # Whether the features are the values.
    is_coded: ClassVar[bool] = False  # Whether the features stand for categories, and so get no curves.

    name: str
    missing: tuple[str, ...] | None = None

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        """Whether a column with this profile is of this kind, where the user has not said."""
        return False

    @classmethod
    def conventions(cls, profile: Profile, hints: Hints) -> dict[str, str]:
        """The ways of writing that the profile proves, which may settle the doubts of other columns."""
        return {}

    @classmethod
    def of(cls, name: str, profile: Profile, hints: Hints) -> "Column":
        return cls(name).following(profile, hints)

    def following(self, profile: Profile, hints: Hints) -> Any:
        """The column that reads rows with this profile. It keeps its own ways where they show none."""
        return self if hints.missing is None else replace(self, missing=hints.missing)

    def extended(self, given: "Column") -> "Column":
        """A model's column, with room for the values that the `given` column of later training rows has too."""
        return self

    @property
    def slots(self) -> int:
        return 1

    @property
    def width(self) -> int:
        return self.slots

    @property
    def is_sparse(self) -> bool:
        """Whether its values are kept in a sparse matrix."""
        return False

    @property
    def has_many_values(self) -> bool:
        """Whether its features are counts that are mostly 0, and are kept in a sparse matrix."""
        return False

    def labels(self) -> list[str]:
        """The name of each feature."""
        return [self.name]

    def __str__(self) -> str:
        """Its kind in a few words, for summaries."""
        return self.kind

    def read(self, array: pa.Array, where: Where) -> Any:
        """The values (rows, slots) of an Arrow array of any type. A cell that cannot be read is refused by its row."""
        raise NotImplementedError

    def to_arrow(self, values: Any) -> pa.Array:
        """An array from which `read` gives these values."""
        raise NotImplementedError

    def converter(self, wanted: "Column") -> Converter:
        """What turns this column's values into those that `wanted` would have read from the same cells."""
        return partial(_through_arrow, self, wanted)

    def features(self, values: Any) -> Any:
        """(rows, width), dense or CSR. A gap is NaN, or no category."""
        return values

    def outline(self) -> "Column":
        """A column with the same values and features but no vocabulary, which is small enough for every task."""
        return self

    def onnx_input(self, graph: Any) -> str:
        """Declares the column's input in an `export.graph.Graph`."""
        return graph.input(self.name, graph.dtype, self.slots)

    def onnx_features(self, graph: Any, value: Any) -> str:
        """Adds the nodes that do to its input what `read` and `features` do."""
        return value

    def saved(self) -> dict[str, Any]:
        """Its fields, without the cached properties, which can be large."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    __getstate__ = saved

    @property
    def markers(self) -> Sequence[str]:
        return MARKERS if self.missing is None else self.missing

    def parsed(self, array: pa.Array, parse: Callable[[pa.Array], Any], where: Where, problem: str) -> Any:
        """Each cell as the number that `parse` makes of its text. It gives NaN for a text that it cannot read."""
        texts, index = distinct(array, self.name)
        values, gaps = parse(texts), among(texts, self.markers)
        for row in np.flatnonzero((np.isnan(values) & ~gaps)[index])[:1].tolist():
            cell = texts[index[row]].as_py()[:60]
            raise Misjudged(f"{where(row)}, column {self.name!r}: {cell!r} {problem}", self.name)
        return np.where(gaps, np.nan, values)[index]


def _through_arrow(given: Column, wanted: Column, values: Any, where: Where) -> Any:
    return wanted.read(given.to_arrow(values), where)
