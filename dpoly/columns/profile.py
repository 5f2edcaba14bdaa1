"""A *profile* summarises the values seen in a column, and is the evidence from which its kind is inferred.

Profiles can be added, so the inferred kind does not depend on how the rows are divided among files.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from dpoly.columns.counting import ValueCounts
from dpoly.columns.lists import entry_type, is_spark_vector, split_tags, stored_entries, vector_sizes
from dpoly.columns.text import among, distinct, exceeds_exact_integers, is_list, is_text, tidy

COMMON_VALUES = 2000  # The kind of a text column is judged by this many of its most frequent values.
# A column that mixes numbers or dates with other words (such as 0, 1, 2, "3+") is read as categories only if
# it has at most this many distinct values.
FEW_LEVELS = 30
# In such a mixed column, a word that occurs in fewer rows than this is treated as a typing error, not a
# category.
STRAY_ROWS = 3
_NO_TEXTS = ValueCounts().arrays()


@dataclass
class Profile:
    """A summary of some rows of one column.

    - `types`: the Arrow types in which the column has had a non-null value.
    - `texts`: the counts of its distinct values as text, where those have been counted.
    - `categorical`: whether a file's writer marked the column as categorical.
    - `has_nulls`: false only if the column is known to have no nulls.
    - `separator`: the field separator, if the column comes from a text file or is to be parsed as if it did.
    - `decimal`: the decimal mark, if the reader has already seen one.
    - `size`: the length of the first vector, in a column of vectors.
    - `entries` and `rows`: the numbers of stored vector entries and of rows, which give the vectors' density.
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
    # True if the column has an integer of 2^53 or more, which float64 might round.
    long: bool = False

    @classmethod
    def of(
        cls, array: pa.Array, name: str, count: bool | None = None, between_tags: str | None = None
    ) -> "Profile":
        """The profile of an Arrow array. `name` is the column's name, for error messages.

        `count` says whether to count the distinct values. With None they are counted if they could be
        categories: text, lists of text, dictionary arrays and very large integers. If `between_tags` is
        given, each text is split at that separator, and the pieces are counted.
        """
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
            count = exceeds_exact_integers(array)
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
        """The column's most frequent texts and their counts, without the missing-value `markers`."""
        # Returning early avoids several Arrow calls, whose overhead adds up over thousands of numeric
        # columns.
        if self.texts.is_empty:
            return _NO_TEXTS
        values, counts = self.texts.most_frequent(COMMON_VALUES)
        present = ~among(values, markers)
        return values.filter(present), counts[present]

    @property
    def is_sparse_vector(self) -> bool:
        """Whether the column holds Spark vectors in which less than a quarter of the entries are stored."""
        return any(map(is_spark_vector, self.types)) and 4 * self.entries < self.rows * self.size


def value_type(kind: pa.DataType) -> pa.DataType | None:
    """The type of a column's values, looking through dictionary encoding.

    Returns None for the null type and for lists of it, which writers give to a column without any values.
    """
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return None if pa.types.is_null(kind.value_type if is_list(kind) else kind) else kind


def added(first: list[Profile], *others: list[Profile]) -> list[Profile]:
    """Sums lists of profiles column by column. The profiles in `first` are modified in place."""
    return [reduce(operator.iadd, column) for column in zip(first, *others, strict=True)]


def are_levels(counts: Any, unread: Any) -> bool:
    """Whether a column with some unparseable values is categorical, rather than numbers or dates with typing errors.

    `counts` has the count of each distinct value, and `unread` masks the values that could not be parsed. The
    column is categorical if it has few distinct values, and each unparseable one occurs at least `STRAY_ROWS`
    times.
    """
    return bool(unread.any() and len(counts) <= FEW_LEVELS and counts[unread].min() >= STRAY_ROWS)
