"""What some rows show of a column. Profiles add up, so no division of the rows into files changes a decision."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.counting import ValueCounts
from dpoly.columns.lists import entry_type, is_spark_vector, split_tags, stored_entries, vector_sizes
from dpoly.columns.text import EXACT_INTEGERS, among, distinct, is_list, is_text, tidy

COMMON_VALUES = 2000  # The kind of a text column is judged by this many of its most frequent values.
# Numbers or dates beside other texts are categories if they have no more different values than this.
FEW_LEVELS = 30
STRAY_ROWS = 3  # A text that occurs less often among them is taken for a mistake.
_NO_TEXTS = ValueCounts().arrays()


@dataclass
class Profile:
    """`types` are the Arrow types in which the column has a value, and `texts` counts the values of its text.

    `categorical` tells that a writer has marked it as categories. `has_nulls` is false only where nulls are ruled
    out. A column of a text file has that file's `separator`, and the `decimal` mark that its reader has seen. Vectors
    have the `size` of the first one, and Spark's store so many `entries` in so many `rows`.
    """

    types: set[pa.DataType] = field(default_factory=set)
    texts: ValueCounts = field(default_factory=ValueCounts)
    categorical: bool = False
    has_nulls: bool = False
    separator: str | None = None
    decimal: str | None = None
    size: int = 0
    entries: int = 0
    rows: int = 0
    long: bool = False  # Whether it has an integer that float64 would round.

    @classmethod
    def of(
        cls, array: pa.Array, name: str, count: bool | None = None, between_tags: str | None = None
    ) -> "Profile":
        """With `count` None, values are counted where they could be categories. Text is split `between_tags`."""
        categorical = pa.types.is_dictionary(array.type)
        profile = cls(categorical=categorical, has_nulls=array.null_count > 0)
        if (kind := value_type(array.type)) is None or array.null_count == len(array):
            return profile
        profile.types = {kind}
        if entry_type(kind) is not None and not count:
            sizes = vector_sizes(array)
            profile.size = int(sizes[np.argmax(sizes > 0)])
            profile.entries, profile.rows = stored_entries(array), len(array)
            return profile
        if count is None and kind in (pa.int64(), pa.uint64()) and not categorical:
            count = pc.max(array).as_py() >= EXACT_INTEGERS
        if count or count is None and (categorical or is_text(kind) or is_list(kind)):
            cells = split_tags(array, between_tags or "")[0] if between_tags or is_list(kind) else array
            values, index = distinct(cells, name)
            rows = np.bincount(index, minlength=len(values))
            present = (rows > 0) & ~among(values, ())
            profile.texts.add(tidy(values.filter(present)), rows[present])
        return profile

    def __iadd__(self, other: "Profile") -> "Profile":
        self.types |= other.types
        self.texts += other.texts
        self.categorical |= other.categorical
        self.has_nulls, self.long = self.has_nulls or other.has_nulls, self.long or other.long
        self.separator, self.decimal = self.separator or other.separator, self.decimal or other.decimal
        self.size = self.size or other.size
        self.entries, self.rows = self.entries + other.entries, self.rows + other.rows
        return self

    def common(self, markers: Sequence[str]) -> tuple[pa.Array, Any]:
        """The most frequent texts that are not among the markers of a gap, and their counts."""
        # This spares Arrow's overhead, for each of perhaps thousands of columns of numbers.
        if self.texts.is_empty:
            return _NO_TEXTS
        values, counts = self.texts.most_frequent(COMMON_VALUES)
        present = ~among(values, markers)
        return values.filter(present), counts[present]

    @property
    def is_sparse_vector(self) -> bool:
        """Whether Spark's vectors store under a quarter of their entries."""
        return any(map(is_spark_vector, self.types)) and 4 * self.entries < self.rows * self.size


def value_type(kind: pa.DataType) -> pa.DataType | None:
    """The type of the values, or None if a writer gives this type to a column that holds nothing."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return None if pa.types.is_null(kind.value_type if is_list(kind) else kind) else kind


def added(first: list[Profile], *others: list[Profile]) -> list[Profile]:
    """The profiles of the same columns in several parts of the rows, added up into the first."""
    return [reduce(operator.iadd, column) for column in zip(first, *others, strict=True)]


def are_levels(counts: Any, unread: Any) -> bool:
    """Whether a column has few texts, of which those that a parser left `unread` are too frequent for slips."""
    return bool(unread.any() and len(counts) <= FEW_LEVELS and counts[unread].min() >= STRAY_ROWS)
