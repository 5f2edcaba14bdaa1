"""What kind each column of a table is, and the pass over the files that counts the values of its text."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.data.survey import MAX_CLASSES
from dpoly.encoding import vocabulary
from dpoly.encoding.categories import categories_of, holds_dates
from dpoly.encoding.counting import ValueCounts
from dpoly.encoding.encoder import different_texts
from dpoly.encoding.numerals import MISSING
from dpoly.encoding.vectors import vector_column
from dpoly.encoding.vocabulary import FEW_CATEGORIES, Rules
from dpoly.engine.local import LocalBackend
from dpoly.engine.share import count_progress
from dpoly.errors import DpolyError
from dpoly.importing.catalog import Catalog
from dpoly.importing.roles import Roles
from dpoly.importing.segments import segments_of
from dpoly.importing.stream import Options, Request
from dpoly.importing.table import Cells, Slice
from dpoly.models.schema import Column, Schema

TARGET = -1  # This key stands for the target among the columns that are counted.
_NAMED_AS_ID = re.compile(r"(?i:^(user|item)$|(^|[\W_])id$)|[a-z]I[dD]$")


def outline_columns(catalog: Catalog, features: Sequence[int], options: Options) -> tuple[Column, ...]:
    """The columns of the features, with no categories yet."""
    header, evidence = catalog.header, catalog.evidence
    text, dates, tags, hashed = (
        set(map(header.find, names)) for names in (options.text, options.date, options.tags, options.hash)
    )
    if (dates | tags | hashed) - set(features) or dates & (text | tags | hashed):
        raise DpolyError("A column that --date, --tags or --hash names has another role too. Give it one.")
    tags |= {i for i in features if evidence[i].is_tags or evidence[i].is_vector and i in text | hashed}
    if options.tag_separator and not tags or options.hash_buckets and not hashed:
        raise DpolyError("--tag-separator needs columns in --tags, and --hash-buckets needs them in --hash.")

    def column(i: int) -> Column:
        name, separator = header.name(i), options.tag_separator or vocabulary.SEPARATOR if i in tags else None
        if i in hashed:
            return vocabulary.hashed_column(name, options.hash_buckets or vocabulary.BUCKETS, separator)
        if evidence[i].is_vector and i not in tags | dates:
            return vector_column(name, catalog.vector_size(i), evidence[i].stored_per_row)
        if i not in dates and (i in text | tags or evidence[i].is_text(label=False)):
            return Column(name, (), separator=separator)
        if i not in dates and _NAMED_AS_ID.search(name):
            warnings.warn(
                f"The column {name!r} is read as amounts. If its numbers are ids, pass it to --text, or to --drop.",
                stacklevel=1,
            )
        return Column(name, date=i in dates)

    return tuple(map(column, features))


def with_categories(schema: Schema, catalog: Catalog, roles: Roles, request: Request) -> Schema:
    """The schema with the categories of its text columns and its labels, and with its dates."""
    options, columns = request.options, list(schema.columns or ())
    remedy = "Pass it to --drop or --id. To train on it, give --hash, or a --max-categories that holds all its values."
    rules = Rules(remedy, options.letter_case, options.max_categories, options.min_count)
    missing = pa.array(["", *(options.missing or MISSING)], pa.large_string())
    counts = {j: ValueCounts() for j, c in enumerate(columns) if c.categories is not None and not c.buckets}
    if not counts and options.min_count:
        raise DpolyError("--min-count is for text columns, and the data has none. Name them in --text.")
    counts |= {TARGET: ValueCounts()} if "labels" in schema.reading else {}
    named = set(map(catalog.header.find, (*options.text, *options.tags)))
    undeclared = {j for j, i in enumerate(roles.features) if i not in named and not columns[j].separator}
    places = [roles.others["target"][0] if j == TARGET else roles.features[j] for j in counts]
    counted = [
        Column(catalog.header.name(i)) if j == TARGET else columns[j]
        for j, i in zip(counts, places, strict=True)
    ]
    undecided = set(counts)
    for found in (
        _counted(catalog, list(zip(places, counted, strict=True)), missing, request) if counts else ()
    ):
        for (j, own), (values, rows) in zip(counts.items(), found, strict=True):
            if j != TARGET and columns[j].date:
                continue
            own.add(values, rows)
            # What is known early ends the counting early.
            if j in undecided and own.at_least() > 4 * max(MAX_CLASSES, options.max_categories or 0):
                undecided.remove(j)
                if j == TARGET:
                    raise _too_many_classes(schema)
                if j in undeclared and holds_dates(own.most_frequent(MAX_CLASSES), options.date_order):
                    columns[j] = Column(columns[j].name, date=True)
            if own.forgotten:
                if j in undeclared:
                    vocabulary.refuse_unread_text(columns[j].name, own.most_frequent(MAX_CLASSES), own, rules)
                vocabulary.refuse_id(columns[j].name, own, rules)

    reading = dict(schema.reading)
    if labels := counts.pop(TARGET, None):
        name = f"column {(schema.targets or '')[0]!r}"
        reading["labels"] = categories_of(
            labels.most_frequent(4 * MAX_CLASSES + 1), options.letter_case, name
        )
        if len(reading["labels"]) > MAX_CLASSES:
            raise _too_many_classes(schema)
    for j, own in counts.items():
        if j in undeclared and _is_date(columns[j].name, own, request):
            columns[j] = Column(columns[j].name, date=True)
        else:
            columns[j] = vocabulary.text_column(
                columns[j].name, own, rules, columns[j].separator, j not in undeclared
            )
            if not catalog.evidence[roles.features[j]].is_tags:
                _check_separator(columns[j], options)
    return vocabulary.schema_with(columns, counts, schema.targets, reading)


def _is_date(name: str, counts: ValueCounts, request: Request) -> bool:
    if not holds_dates(counts.most_frequent(MAX_CLASSES), request.options.date_order):
        return False
    # Stores of format 1 one-hot encode a few dates, and programs rely on that layout.
    if request.for_curves or counts.at_least() > (request.options.max_categories or FEW_CATEGORIES):
        return True
    warnings.warn(
        f"The column {name!r} has only {counts.at_least()} different dates, so they are read as categories. For a "
        "trend and calendar parts, pass it to --date.",
        stacklevel=1,
    )
    return False


def _check_separator(column: Column, options: Options) -> None:
    frequent = (
        (column.categories or ())[:FEW_CATEGORIES] if column.separator and not options.tag_separator else ()
    )
    for mark in ",;":
        if 4 * sum(mark in value for value in frequent) > len(frequent):
            raise DpolyError(
                f"The tags of column {column.name!r} may be separated by {mark!r}, as in "
                f"{next(value for value in frequent if mark in value)!r}. Give --tag-separator."
            )


def _counted(
    catalog: Catalog, columns: list[tuple[int, Column]], missing: pa.Array, request: Request
) -> Iterator[list[Any]]:
    """The counts of each part, or on a cluster those of each segment."""
    slices, places = catalog.slices(len(columns)), list(dict.fromkeys(place for place, _ in columns))
    if request.cluster is not None and len(segments := segments_of(slices, request.cluster)) > 1:
        return request.cluster.map(partial(_count_segment, columns, missing), zip(segments))
    parts = (part for each in slices for part in each.read([], places))
    return LocalBackend().map(partial(_count_values, columns, missing), zip(parts))


def _count_segment(columns: list[tuple[int, Column]], missing: pa.Array, slices: list[Slice]) -> list[Any]:
    totals, places = [ValueCounts() for _ in columns], list(dict.fromkeys(place for place, _ in columns))
    for part in (part for each in slices for part in each.read([], places)):
        for total, found in zip(totals, _count_values(columns, missing, part), strict=True):
            total.add(*found)
        count_progress()
    return [total.arrays() for total in totals]


def _count_values(
    columns: list[tuple[int, Column]], missing: pa.Array, part: Callable[[], Cells]
) -> list[Any]:
    """For each column of the part, its different values that are no gaps, and their counts."""
    found, cells = [], part()
    for place, column in columns:
        array = cells.columns[place]
        array = vocabulary.split_tags(array, column.separator)[0] if column.separator else array
        values, index = different_texts(array, column.name)
        rows = np.bincount(index, minlength=len(values))
        present = (rows > 0) & ~pc.is_in(values, missing).to_numpy(zero_copy_only=False)
        found.append((values.filter(present), rows[present]))
    return found


def _too_many_classes(schema: Schema) -> DpolyError:
    return DpolyError(
        f"The target, column {(schema.targets or '')[0]!r}, is text with more than {MAX_CLASSES} classes. "
        "Choose another --target."
    )
