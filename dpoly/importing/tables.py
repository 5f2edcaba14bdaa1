"""From tables of numbers and text to features: one pass for the categories, if any, and one to encode."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import pyarrow.compute as pc

from dpoly.data.survey import MAX_CLASSES
from dpoly.encoding.categories import (
    BOOLEANS,
    FEW_CATEGORIES,
    MAX_CATEGORIES,
    categorical,
    categories_of,
    holds_dates,
    untidy_spellings,
)
from dpoly.encoding.numerals import MISSING
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.importing.cells import Cells, RowReader, Table
from dpoly.importing.roles import ROLES, Roles, assign
from dpoly.importing.stream import Request, Stream
from dpoly.models.schema import Column, Schema


def read_tables(request: Request, open_table: Callable[[str, Request], Table]) -> Stream:
    first = open_table(request.files[0], request)
    roles = assign(first.header, request)
    schema = request.like or _outline(first, roles, request)
    schema = replace(schema, reading={**schema.reading, **roles.id(first.header)})
    as_text = {first.header.find(column) for column in request.options.text}
    text_groups = any(i in as_text or first.is_text(i, label=True) for i in roles.others["group"])

    def tables() -> Iterator[tuple[Table, Roles]]:
        """Later files are matched to the first, as a model's would be."""
        yield first, roles
        later = request
        if request.like is None:
            later = replace(request, like=schema, options=request.options.without(*ROLES))
        needs = [role for role in ROLES[:-1] if roles.others[role]]
        for file in request.files[1:]:
            table = open_table(file, request)
            if request.like is None and len(table.header.used) > len(first.header.used):
                warnings.warn(
                    f"{file} has columns that {request.files[0]} lacks. They are left out.", stacklevel=1
                )
            found = assign(table.header, later, needs)
            yield table, replace(found, others={role: found.others[role] * (role in needs) for role in ROLES})

    if request.like is None:
        schema = _with_categories(schema, tables(), request)
    readers = (RowReader(table, found, schema, request, text_groups) for table, found in tables())
    return Stream(schema, itertools.chain.from_iterable(reader.parts() for reader in readers), exact=False)


def _outline(table: Table, roles: Roles, request: Request) -> Schema:
    """The schema, with no categories yet in its text columns."""
    header, options, targets = table.header, request.options, roles.others["target"]
    as_text, dates = set(map(header.find, options.text)), set(map(header.find, options.date))
    if dates - set(roles.features) or dates & as_text:
        raise DpolyError("A column that --date names has another role too. Give it one.")
    columns = tuple(
        Column(header.name(i), date=True)
        if i in dates
        else Column(header.name(i), () if i in as_text or table.is_text(i, label=False) else None)
        for i in roles.features
    )
    reading = {**roles.layout(header), "missing": options.missing, "letter_case": options.letter_case}
    if text := [i for i in targets if i in as_text or table.is_text(i, label=True)]:
        if len(targets) == 1:
            reading["labels"] = ()
        elif not _are_booleans(table, text):
            raise DpolyError(
                "Several targets must all be numbers, or true and false. To classify, give one --target."
            )
    return Schema.of(columns, tuple(map(header.name, targets)) or None, reading)


def _are_booleans(table: Table, columns: list[int]) -> bool:
    """As far as the first rows tell."""
    counts = (
        values for part in itertools.islice(table.parts([], columns), 1) for values in _count_values(part)
    )
    return all(value.lower() in (*BOOLEANS, "") for values in counts for value in values)


def _with_categories(schema: Schema, tables: Iterator[tuple[Table, Roles]], request: Request) -> Schema:
    """The schema with the categories of its text columns and its labels, and with its dates."""
    options, columns = request.options, list(schema.columns or ())
    missing, limit = {"", *(options.missing or MISSING)}, options.max_categories
    # The key -1 stands for the target.
    counts = {j: Counter[str]() for j, column in enumerate(columns) if column.categories is not None}
    counts |= {-1: Counter()} if "labels" in schema.reading else {}
    as_text: set[int] | None = None
    for table, roles in tables if counts else ():
        if as_text is None:
            named = set(map(table.header.find, options.text))
            as_text = {j for j, i in enumerate(roles.features) if i in named}
        texts = [roles.features[j] if j >= 0 else roles.others["target"][0] for j in counts]
        for found in LocalBackend().map(_count_values, zip(table.parts([], texts))):
            for j, values in zip(counts, found, strict=True):
                if j >= 0 and columns[j].date:
                    continue
                counts[j].update({value: count for value, count in values.items() if value not in missing})
                if len(counts[j]) > 4 * (limit or MAX_CATEGORIES if j >= 0 else MAX_CLASSES):
                    # The column is now either refused or known to hold dates, and so needs no more counting.
                    if j < 0:
                        raise _too_many_classes(schema)
                    columns[j] = _text_column(columns[j].name, counts[j], j in as_text, request)

    reading = schema.reading | untidy_spellings(values for j, values in counts.items() if j >= 0)
    for j, values in counts.items():
        if j >= 0:
            columns[j] = _text_column(columns[j].name, values, j in (as_text or ()), request)
        else:
            reading["labels"] = categories_of(
                values, options.letter_case, f"column {(schema.targets or '')[0]!r}"
            )
            if len(reading["labels"]) > MAX_CLASSES:
                raise _too_many_classes(schema)
    return Schema.of(tuple(columns), schema.targets, reading)


def _text_column(name: str, counts: Counter[str], as_text: bool, request: Request) -> Column:
    options = request.options
    if not as_text and holds_dates(counts):
        # Stores of format 1 one-hot encode a few dates, and programs rely on that layout.
        if request.for_curves or len(counts) > (options.max_categories or FEW_CATEGORIES):
            return Column(name, date=True)
        warnings.warn(
            f"The column {name!r} has only {len(counts)} different dates, so they are read as categories. For a "
            "trend and calendar parts, pass it to --date.",
            stacklevel=1,
        )
    remedy = "Pass it to --drop or --id, or raise --max-categories."
    return categorical(name, counts, options.letter_case, options.max_categories, remedy)


def _count_values(part: Callable[[], Cells]) -> list[dict[str, int]]:
    counted = (pc.value_counts(column).flatten() for column in part().batch.columns)
    return [dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)) for values, counts in counted]


def _too_many_classes(schema: Schema) -> DpolyError:
    return DpolyError(
        f"The target, column {(schema.targets or '')[0]!r}, is text with more than {MAX_CLASSES} classes. "
        "Choose another --target."
    )
