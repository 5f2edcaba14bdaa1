"""From tables to features: a look at every file, one pass for the categories, if any, and one to encode."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from dpoly.data.ids import id_reading
from dpoly.encoding.categories import BOOLEANS
from dpoly.encoding.encoder import different_texts
from dpoly.encoding.vectors import vector_column
from dpoly.errors import DpolyError
from dpoly.importing.catalog import Catalog
from dpoly.importing.cells import RowPlan, RowReader
from dpoly.importing.evidence import date_order
from dpoly.importing.locate import File
from dpoly.importing.roles import Roles, assign
from dpoly.importing.stream import Request, Rows, Section, Stream
from dpoly.importing.table import Opened, Slice
from dpoly.importing.text_columns import outline_columns, with_categories
from dpoly.models.schema import Column, Schema


def read_tables(request: Request, open_table: Callable[[File], Opened], one_schema: bool = False) -> Stream:
    """With `one_schema`, the files are parts of one table, so a column that some lack is null there."""
    catalog, like, options = Catalog(request, open_table), request.like, request.options
    header, evidence = catalog.header, catalog.evidence
    if like is not None and not like.is_named and not like.is_encoded:
        header.vector_size = lambda i: catalog.vector_size(i) if evidence[i].is_vector else None
    roles = catalog.settled(
        assign(header, request), request, one_schema or request.for_gaps or bool(options.impute)
    )
    for role, columns in roles.others.items():
        for i in (i for i in columns if role != "drop" and (evidence[i].is_vector or evidence[i].is_tags)):
            raise DpolyError(
                f"The {header.describe(i)} holds lists, and the {role} must have one value a row. Give each entry "
                "a column of its own."
            )
    order = (
        options.date_order
        or date_order([evidence[i] for i in roles.features])
        or request.inherited("date_order")
    )
    request = replace(request, options=replace(options, date_order=order))
    if like is None:
        schema = with_categories(_outline(catalog, roles, request), catalog, roles, request)
    else:
        schema = _with_vectors(like, catalog, roles)
    reading = {key: value for key, value in schema.reading.items() if key != "id_type"} | roles.id(header)
    for i in roles.others["id"]:
        reading |= id_reading(evidence[i].types) if not evidence[i].counts["cells"] else {}
    schema = replace(schema, reading=reading | ({"date_order": order} if order else {}))
    plan = RowPlan.of(catalog, roles, schema, request)
    width = schema.input_count if schema.is_sparse else schema.width
    sections = [
        Section(partial(_parts, plan, each), each.rows, each.nbytes) for each in catalog.slices(width)
    ]
    if options.skip_missing_target:
        sections = [replace(section, rows=None) for section in sections]
    return Stream(schema, sections, exact=all(evidence[i].is_float32_vector for i in roles.features))


def _parts(plan: RowPlan, rows: Slice, schema: Schema) -> Iterator[Callable[[], Rows]]:
    return RowReader(plan, schema).parts(rows)


def _outline(catalog: Catalog, roles: Roles, request: Request) -> Schema:
    """The schema, with no categories yet in its text columns."""
    header, options, targets = catalog.header, request.options, roles.others["target"]
    as_text, columns = set(map(header.find, options.text)), outline_columns(catalog, roles.features, options)
    reading = {**roles.layout(header), "missing": options.missing, "letter_case": options.letter_case}
    if len(targets) == 1 and catalog.evidence[targets[0]].categorical:
        reading["categorical_target"] = True
    if text := [i for i in targets if i in as_text or catalog.evidence[i].is_text(label=True)]:
        if len(targets) == 1:
            reading["labels"] = ()
        elif not all(_is_boolean(catalog, i) for i in text):
            raise DpolyError(
                "Several targets must all be numbers, or true and false. To classify, give one --target."
            )
    return Schema.of(columns, tuple(map(header.name, targets)) or None, reading)


def _is_boolean(catalog: Catalog, column: int) -> bool:
    """The first rows can only rule it out. Any other text is refused where it is read."""
    first = (different_texts(array, "")[0] for array in itertools.islice(catalog.first_values(column), 1))
    return all(value.lower() in (*BOOLEANS, "", "0", "1") for values in first for value in values.to_pylist())


def _with_vectors(like: Schema, catalog: Catalog, roles: Roles) -> Schema:
    """A model of unnamed numbers also takes them as vectors."""
    sizes = list(map(catalog.header.vector_size, roles.features))
    if not any(sizes):
        return like
    columns = (
        vector_column(f"x{j}", size, catalog.evidence[i].stored_per_row) if size else Column(f"x{j}")
        for j, (i, size) in enumerate(zip(roles.features, sizes, strict=True))
    )
    schema = replace(like, columns=tuple(columns), reading={**like.reading, "header": False})
    return schema.filled(like.fills) if like.columns and like.columns[0].fill is not None else schema
