"""Reads zarr groups that other tools wrote, such as xarray or AnnData.

A group with one feature matrix and its targets is read directly, like a dpoly store. Any other group is read
as a table, by `zarr_tables`.
"""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from dpoly.columns.vector import Vector
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.readers.stream import Options, Request, Rows, Section, Stream
from dpoly.readers.table import Tables, where_row
from dpoly.readers.zarr_tables import read_as_table, row_spans
from dpoly.sources.matching import conversion
from dpoly.sources.rows import fetch, labels, numeric
from dpoly.store import foreign
from dpoly.store.opening import ROLES, Store, open_store

# Maps each option that names an array to that array's role in a store.
NAMING = {"features": "X", "target": "y", "weight": "weight", "group": "group"}


def as_matrix(store: Store, options: Options, like: Schema | None, labelled: bool) -> Store | None:
    """Returns the store with its arrays assigned to the roles X, y, weight and group, or None.

    The arrays are named by the options, or else by the model's schema `like`. None means that the group is
    not a single feature matrix with targets, and must be read as a table.
    """
    given = {
        name: value for name, value in asdict(options.without("format", "id", "impute")).items() if value
    }
    if given.keys() - NAMING.keys() or len(options.features) > 1 or len(options.target) > 1:
        return None
    trained = like.reading.get("arrays", {}) if like else {}
    names = {role: name for role, name in trained.items() if foreign.find(store.group, name) is not None}
    names |= {NAMING[option]: "".join(value) for option, value in given.items()}
    used = {role: name for role, name in names.items() if labelled or like is None or role == "X"}
    store = replace(store, names=used, row_axis=like.reading.get("row_axis") if like else None)
    if like and "X" not in names and _has_columns(store, like):
        return None
    if (matrix := store.node("X")) is None:
        return None if given or like else store
    return None if options.features and foreign.axes_of(matrix) != 2 else store


def _has_columns(store: Store, like: Schema) -> bool:
    """Whether the schema `like` has named columns, and the store has an array of matching name and rank for each."""
    return like.is_named and all(
        (node := foreign.find(store.group, column.name)) is not None
        and (foreign.axes_of(node) > 1) == isinstance(column, Vector)
        for column in like.all_columns
    )


def read(request: Request) -> Stream | Tables:
    stores = [open_store(file.url) for file in request.files]
    if any(store.format is not None for store in stores):
        raise DpolyError(f"{stores[0].url} is a store already. Give it to train or predict as it is.")
    matrices = [as_matrix(store, request.options, request.like, request.labelled) for store in stores]
    if None in matrices:
        return read_as_table(request)
    sources = [store.source(need_y=request.labelled) for store in filter(None, matrices)]
    schema, sections = sources[0].schema, []
    dtype = np.result_type(*(source.X.dtype for source in sources))
    for store, source in zip(filter(None, matrices), sources, strict=True):
        arrays = {role: getattr(source, role) for role in ROLES}
        if request.options.id:
            heading, arrays["id"] = store.identifiers(request.options.id)
            schema = replace(schema, reading={**schema.reading, "id": heading})
        handles = {name: array.handles(LocalBackend()) for name, array in arrays.items() if array is not None}
        convert = conversion(schema, source.schema)
        for start, stop in row_spans(source.rows, source.X.cells, source.X.chunk_rows):
            own = {name: each(start, stop) for name, each in handles.items()}
            part = partial(_rows, store.url, own, convert, dtype, start)
            sections.append(Section.of_one_part(part, stop - start, int(4 * source.X.cells * (stop - start))))
    return Stream(schema, sections)


def _rows(url: str, handles: dict[str, Any], convert: Any, dtype: np.dtype[Any], start: int) -> Rows:
    values = {name: fetch(handle) for name, handle in handles.items()}
    X = numeric(values.pop("X").astype(dtype, copy=False))
    values = {name: labels(array) if array.size == len(array) else array for name, array in values.items()}
    return Rows(convert(X, start) if convert else X, values, partial(where_row, url, start))
