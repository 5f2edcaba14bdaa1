"""Which values of a text column get a feature: all of a few, the frequent ones of many, or buckets of their hashes."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.encoding import counting
from dpoly.encoding.categories import by_category, categories_of
from dpoly.encoding.counting import ValueCounts
from dpoly.encoding.dates import refuse_unread_dates
from dpoly.encoding.vectors import is_list
from dpoly.errors import DpolyError
from dpoly.models.schema import Column, Schema

FEW_CATEGORIES = 100  # Unless the user says otherwise, a column with more values has many.
MOST_DENSE = 10_000  # No higher limit on the categories keeps a column dense.
MAX_WIDTH = 2**24
MIN_COUNT = 2
ID_SHARE = 0.9  # A column is an id if more than this share of its rows have a value that no other has.
BUCKETS = 2**18
SEPARATOR = "|"
PROSE_WORDS = 5  # Text is prose if most of its values occur once and have at least this many words.
_VECTOR_AS_TEXT = re.compile(r"\s*[\[({]\s*[-+]?[.\d][-+.\deE]*[,;\s]+[-+.\d\[]")


@dataclass(frozen=True)
class Rules:
    """What the user asked of text columns. `remedy` tells how to leave out an id or to hash it."""

    remedy: str
    letter_case: str | None = None
    max_categories: int | None = None
    min_count: int | None = None


def hashed_column(name: str, buckets: int, separator: str | None) -> Column:
    return Column(name, (), fill=0.0, buckets=buckets, separator=separator)


def text_column(name: str, found: ValueCounts, rules: Rules, separator: str | None, declared: bool) -> Column:
    """A column with few values has a feature for each. Any other, and one of tags, pools its rare values.

    `declared` tells that the user has named it as text, whatever its values look like.
    """
    limit = rules.max_categories or FEW_CATEGORIES
    top = found.most_frequent(4 * (few := limit if limit <= MOST_DENSE else FEW_CATEGORIES) + 1)
    if not declared:
        refuse_unread_text(name, top, found, rules)
    merged = [spellings.total() for spellings in by_category(top, rules.letter_case)]
    is_few = len(top) <= 4 * few and len(merged) <= few
    if is_few and not separator and min(merged, default=np.inf) >= (rules.min_count or 1):
        # A column of nothing but gaps counts as numbers, so that it has a feature.
        return Column(name, categories_of(top, rules.letter_case, f"column {name!r}") or None)
    if not is_few:
        if not declared:
            refuse_unread_dates(name, top)
        refuse_id(name, found, rules)
    kept = _frequent_values(name, found, rules, rules.min_count or (1 if is_few else MIN_COUNT))
    return Column(name, kept, fill=0.0, pooled=True, separator=separator)


def refuse_unread_text(name: str, top: Counter[str], found: ValueCounts, rules: Rules) -> None:
    """Vectors written as text, and prose, would otherwise pass for categories. `top` is the most frequent values."""
    counts = found.arrays()[1]
    if 2 * np.sum(counts == 1) <= len(counts):
        return
    if 2 * sum(_VECTOR_AS_TEXT.match(value) is not None for value in top) > len(top):
        problem = (
            f"The column {name!r} holds vectors written as text, such as {min(top)[:30]!r}. Save them as a list "
            "column in Parquet, or with a column for each entry."
        )
    elif (
        2 * sum(len(value.split()) >= PROSE_WORDS for value in top) > len(top)
        and 2 * np.sum(counts == 1) > counts.sum()
    ):
        problem = (
            f"The column {name!r} is free text, such as {min(top)[:40]!r}, which dpoly does not read. Embed it with a "
            "language model and give the vectors, or drop it. --tags with --tag-separator space counts its words."
        )
    else:
        return
    if len(counts) > (rules.max_categories or FEW_CATEGORIES):
        raise DpolyError(problem)
    warnings.warn(f"{problem} Having few values, it is taken as categories.", stacklevel=1)


def refuse_id(name: str, found: ValueCounts, rules: Rules) -> None:
    counts = found.arrays()[1]
    limit = min(rules.max_categories or FEW_CATEGORIES, len(counts) - 1)
    if np.sum(counts == 1) + found.forgotten > ID_SHARE * (counts.sum() + found.forgotten):
        raise DpolyError(
            f"The column {name!r} is text with more than {limit} different values, nearly all of which occur once, "
            f"as an id's do. {rules.remedy}"
        )


def _frequent_values(name: str, found: ValueCounts, rules: Rules, min_count: int) -> tuple[str, ...]:
    """The most frequent first."""
    values, counts = found.arrays()
    values, counts = ValueCounts.of(canonical(values, rules.letter_case), counts).arrays()
    values, counts = values.filter(counts >= min_count), counts[counts >= min_count]
    if (len(values) > counting.MAX_VALUES or found.forgotten) and not rules.max_categories:
        warnings.warn(
            f"The column {name!r} has more than {counting.MAX_VALUES:,} different values, so all but the most "
            "frequent are pooled. Hashing it keeps them apart: see --hash, or hashed.",
            stacklevel=1,
        )
    if rules.letter_case is None and (alike := len(values) - len(pc.utf8_lower(values).unique())):
        warnings.warn(
            f"The column {name!r} has {alike:,} values that differ from another only in letter case. They are kept "
            "apart, as codes must be. --letter-case merge joins them.",
            stacklevel=1,
        )
    return tuple(ValueCounts.of(values, counts).most_frequent(rules.max_categories or counting.MAX_VALUES))


def canonical(values: pa.Array, letter_case: str | None) -> pa.Array:
    """The form in which a column of many values keeps them: tidy, and a whole number without a decimal point."""
    values = pc.utf8_trim_whitespace(_composed(values))
    values = pc.replace_substring_regex(values, r"[\s\p{Z}]+", " ")
    values = pc.replace_substring_regex(values, r"^(-?\d+)\.0+$", r"\1")
    return pc.utf8_lower(values) if letter_case == "merge" else values


def _composed(values: pa.Array) -> pa.Array:
    """The values in Unicode's form NFC. Arrow's `utf8_normalize` decomposes them instead, at least up to version 25."""
    beyond_ascii = pc.invert(pc.string_is_ascii(values)).fill_null(False)
    texts = [unicodedata.normalize("NFC", text) for text in values.filter(beyond_ascii).to_pylist()]
    return pc.replace_with_mask(values, beyond_ascii, pa.array(texts, values.type))


def feature_codes(column: Column, values: pa.Array, letter_case: str | None) -> Any:
    """For a column of many values, each value's feature, or -1 for one that belongs to the pool."""
    if column.buckets:
        from sklearn.utils import murmurhash3_32

        texts = canonical(values, letter_case).to_pylist()
        return np.array([murmurhash3_32(text, positive=True) for text in texts], np.int64) % column.buckets

    def look_up(texts: pa.Array) -> Any:
        words = texts.to_numpy(zero_copy_only=False)
        return np.fromiter(map(column.index.get, words, repeat(-1)), np.intp, len(words))

    codes = look_up(values)
    codes[codes < 0] = look_up(canonical(values.filter(codes < 0), letter_case))
    return codes


def split_tags(cells: pa.Array, separator: str) -> tuple[pa.Array, Any]:
    """The tags of lists or of texts, and the row of each."""
    if not is_list(cells.type):
        cells = pc.split_pattern(cells.cast(pa.large_string()), separator)
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    return pc.list_flatten(cells), np.repeat(np.arange(len(cells)), lengths)


def schema_with(
    columns: Sequence[Column],
    found: dict[int, ValueCounts],
    targets: tuple[str, ...] | None,
    reading: dict[str, Any],
) -> Schema:
    """`found` has the counts by column. The schema lists their untidy spellings, for graphs that match exactly."""
    spellings = set()
    for j, counts in found.items():
        if columns[j].categories:
            values = counts.arrays()[0]
            spellings |= set(
                values.filter(pc.not_equal(values, canonical(values, reading.get("letter_case")))).to_pylist()
            )
    schema = Schema.of(
        tuple(columns), targets, reading | ({"spellings": sorted(spellings)} if spellings else {})
    )
    if schema.many_values and schema.width > MAX_WIDTH:
        raise DpolyError(
            f"The columns give {schema.width:,} features, and dpoly takes up to {MAX_WIDTH:,}. Raise the least count "
            "of a value, or lower the most categories or the buckets."
        )
    return schema
