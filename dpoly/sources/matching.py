"""Matches the columns of new data to those of a model or another data set. No other module does this.

Column labels that are text count as names. If both sides have names, the data must have every name that the
model has. Other labels, including the 0, 1, 2, ... that tools give to unnamed columns, are used when the data
has all of the model's labels. Failing that, columns are matched by position if only one side has names, or if
one side is just numbered 0, 1, 2, and so on.
"""

import numbers
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from dpoly.columns.base import Column, Converter, Where
from dpoly.columns.categorical import Categorical
from dpoly.columns.number import Number
from dpoly.columns.offset import Offset
from dpoly.columns.text import match_names, name_key
from dpoly.columns.vector import Vector
from dpoly.errors import DpolyError
from dpoly.models.schema import Schema, side_by_side

# A conversion takes some rows' values and the number of the first row, and returns the converted values.
Conversion = Callable[[Any, int], Any]


def label_texts(labels: Sequence[Any]) -> list[str]:
    """Convert labels to strings, such that 2 and 2.0 give the same string, as do equal times of different types."""

    def text(label: Any) -> str:
        if isinstance(label, float | np.floating):
            return str(label).removesuffix(".0")
        if isinstance(label, tuple):
            return f"({', '.join(map(text, label))})"
        return str(pd.Timestamp(label) if isinstance(label, np.datetime64) else label)

    return list(map(text, labels))


def are_default_labels(labels: Sequence[str]) -> bool:
    """Return whether the labels are just "0", "1", "2", ... in order."""
    return all(label == str(i) for i, label in enumerate(labels))


def labelled_schema(
    width: int, labels: Sequence[Any] | None, targets: tuple[str, ...] | None, reading: dict[str, Any]
) -> Schema:
    """Return the schema of a numeric matrix with `width` columns and optional column `labels`.

    Text labels become column names, and other labels are recorded in `reading`. If any label is repeated, all
    are ignored.
    """
    if labels is None or len(set(texts := label_texts(labels))) < len(texts):
        return Schema(width, None, targets, reading)
    if all(isinstance(label, str) for label in labels) and not are_default_labels(texts):
        return Schema(width, tuple(map(Number, texts)), targets, reading)
    return Schema(width, None, targets, reading | {"column_labels": texts})


def column_labels(schema: Schema) -> list[str] | None:
    return [c.name for c in schema.all_columns] if schema.is_named else schema.reading.get("column_labels")


def named_column(schema: Schema, column: Any, role: str) -> int:
    """Return the position of a column that the user specified by name or by position.

    `role` describes the column in the error message, as in "time column".
    """
    count = len(schema.columns or ()) or schema.width
    if isinstance(column, numbers.Integral):
        place = int(column) % count if -count <= int(column) < count else None
    else:
        names, text = [each.name for each in schema.all_columns], str(column)
        place = match_names([text if schema.is_named or not text.isdigit() else f"x{text}"], names)[0]
    if place is None:
        listed = ", ".join(
            repr(each.name) for each in schema.all_columns[:12]
        ) + f" and {count - 12:,} more" * (count > 12)
        raise DpolyError(f"The {role} {column!r} is not among the features, which are {listed}.")
    return place


def places_of(wanted: Schema, given: Sequence[str] | None, are_names: bool) -> list[int] | None:
    """Return the position among the labels `given` of each column of `wanted`, or None to match by position.

    `are_names` says whether the given labels are names. Raises an error if a needed column is missing or
    repeated.
    """
    if (own := column_labels(wanted)) is None or given is None:
        return None
    places, counts, by_name = match_names(own, given), Counter(given), wanted.is_named and are_names
    for name in (given[place] for place in places if place is not None and counts[given[place]] > 1):
        if by_name:
            raise DpolyError(f"The data has {counts[name]} columns named {name!r}. Rename all but one.")
        return None
    if None not in places:
        return [place for place in places if place is not None]
    if not by_name and (wanted.is_named != are_names or are_default_labels(own) or are_default_labels(given)):
        return None
    first, *more = (label for label, place in zip(own, places, strict=True) if place is None)
    raise DpolyError(
        f"The data lacks the column {first!r}{f' and {len(more)} more' * bool(more)}, which the model needs."
    )


def conversion(wanted: Schema, given: Schema, may_lack: bool = False) -> Conversion | None:
    """Return a function that converts rows from the schema `given` to `wanted`, or None if they need no change.

    With `may_lack`, a named column that `given` does not have is filled with missing values.
    """
    if (
        len(windows := {(w["height"], w["width"]) for s in (wanted, given) if (w := s.reading.get("window"))})
        > 1
    ):
        sizes = " and ".join(f"{height}x{width}" for height, width in sorted(windows))
        raise DpolyError(f"The windows differ: {sizes}. Give both one --window.")
    bases = [schema.reading.get("index_base") for schema in (wanted, given)]
    places: Any
    if may_lack and wanted.is_named and given.is_named:
        places = match_names(column_labels(wanted) or (), column_labels(given) or ())
    elif None in bases:
        places = places_of(wanted, column_labels(given), given.is_named)
    else:
        # Both schemas come from libsvm files, whose width is only the highest index that occurs. A feature
        # beyond the given width gets the position -1, and is read as zeros.
        places = np.arange(wanted.width) + bases[0] - bases[1]  # type: ignore[operator]
        places[places >= given.width] = -1
    takes_numbers = wanted.is_plain or all(c.is_plain or isinstance(c, Offset) for c in wanted.all_columns)
    if places is None and takes_numbers and given.is_plain:
        if wanted.width != given.width:
            raise DpolyError(f"The model takes {wanted.width} features, and the data has {given.width}.")
        # A vector column of length n matches n numeric columns, and the reverse. So the given values are
        # regrouped like the wanted columns.
        if wanted.has_vectors or given.has_vectors:
            bare = (
                Vector(c.name, size=c.slots, sparse=c.is_sparse) if c.slots > 1 else Number(c.name)
                for c in wanted.all_columns
            )
            given = Schema.of(list(bare), None, {})
    if all(map(_are_bare_numbers, (wanted, given))) and (places is None or None not in places):
        in_place = places is None or np.array_equal(places, np.arange(given.width))
        return None if in_place else partial(_selected, np.array(places))
    ours, theirs = wanted.all_columns, given.all_columns
    if places is None and len(ours) != len(theirs):
        raise DpolyError(f"The model takes {len(ours)} columns, and the data has {len(theirs)}.")
    places = (
        range(len(ours))
        if places is None
        else [None if place is None or place < 0 else place for place in places]
    )
    steps = [
        (place, _converter(own, None if place is None else theirs[place]))
        for own, place in zip(ours, places, strict=True)
    ]
    if steps == [(place, None) for place in range(len(theirs))]:
        return None
    return _ByColumn(given.outline(), steps, wanted.is_sparse)


def target_order(wanted: Schema, given: Schema) -> list[int] | None:
    """Return the position of each wanted target among the given targets.

    Returns None if the targets are already in order, or if the two schemas do not name the same targets.
    """
    places = match_names(wanted.targets or (), given.targets or ())
    in_place = None in places or len(places) != len(given.targets or ()) or places == list(range(len(places)))
    return None if in_place else [place for place in places if place is not None]


def refuse_lost_values(wanted: Schema, given: Schema) -> None:
    """Raise an error if a store has merged rare categories that the model distinguishes.

    Such a store has one shared code for those categories, so their original values cannot be recovered.
    """

    def categories(column: Any) -> set[str]:
        return set(getattr(getattr(column, "tag", column), "categories", ()))

    ours = {name_key(column.name): column for column in wanted.columns or ()}
    for column in (column for column in given.columns or () if getattr(column, "pooled", False)):
        if (own := ours.get(name_key(column.name), column)) != column and categories(own) - categories(
            column
        ):
            raise DpolyError(
                f"The store has pooled values of {column.name!r} that the model knows. Give the files that it came "
                "from, or import them again."
            )


def _are_bare_numbers(schema: Schema) -> bool:
    """Return whether all columns are numeric, had some values when read, and have no marker such as -999."""
    return all(isinstance(c, Number) and not c.gap_numbers and not c.empty for c in schema.columns or ())


def _selected(places: Any, X: Any, start: int) -> Any:
    """The columns at `places`, with zeros for a place of -1."""
    X = X[:, np.maximum(places, 0)]
    return X if places.min() >= 0 else scipy.sparse.csr_array(X * (places >= 0))


def _converter(wanted: Column, given: Column | None) -> Converter | None:
    """Return the function that converts one column's values from `given` to `wanted`, or None if none is needed."""
    if given is None:
        return partial(_all_missing, wanted)
    if isinstance(wanted, Number) and isinstance(given, Number):
        same = not wanted.empty and set(wanted.gap_numbers) <= set(given.gap_numbers)
        return None if same else given.converter(wanted)
    if isinstance(wanted, Categorical) and isinstance(given, Number) and wanted.needs_spellings(given.empty):
        raise DpolyError(
            f"The column {given.name!r} was stored as numbers, and its categories differ in spellings that numbers "
            "do not keep. Import it with --like, or with --text."
        )
    return None if wanted == given else given.converter(wanted)


def _all_missing(wanted: Column, values: Any, where: Where) -> Any:
    """Return the values of a `wanted` column that is missing in every row."""
    return wanted.read(pa.nulls(values.shape[0]), where)


@dataclass(frozen=True)
class _ByColumn:
    """A conversion that builds each output column separately.

    `steps` has a pair for each output column: the position of its input column (None if the data lacks it),
    and the function that converts the values (None if they are copied).
    """

    given: Schema
    steps: list[tuple[int | None, Converter | None]]
    sparse: bool

    def __call__(self, X: Any, start: int) -> Any:
        def where(row: int) -> str:
            return f"Row {start + row} (counted from 0)"

        parts = self.given.split(X)
        converted = [
            convert(parts[place or 0], where) if convert else parts[place or 0]
            for place, convert in self.steps
        ]
        return side_by_side(converted, self.sparse)
