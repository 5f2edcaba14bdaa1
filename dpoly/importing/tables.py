"""From tables of numbers and text to features: one pass for the categories, if any, and one to encode."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

from dpoly.encoding.categories import BOOLEANS
from dpoly.errors import DpolyError
from dpoly.importing.cells import RowReader, Table
from dpoly.importing.roles import ROLES, Roles, assign
from dpoly.importing.stream import Request, Stream
from dpoly.importing.text_columns import outline_columns, with_categories
from dpoly.models.schema import Schema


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
        schema = with_categories(schema, tables(), request)
    readers = (RowReader(table, found, schema, request, text_groups) for table, found in tables())
    return Stream(schema, itertools.chain.from_iterable(reader.parts() for reader in readers), exact=False)


def _outline(table: Table, roles: Roles, request: Request) -> Schema:
    """The schema, with no categories yet in its text columns."""
    header, options, targets = table.header, request.options, roles.others["target"]
    as_text, columns = set(map(header.find, options.text)), outline_columns(table, roles.features, options)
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
    cells = (
        column for part in itertools.islice(table.parts([], columns), 1) for column in part().batch.columns
    )
    return all(value.lower() in (*BOOLEANS, "") for column in cells for value in column.unique().to_pylist())
