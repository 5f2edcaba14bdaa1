"""Several data sets as one. Columns are matched by name, and a text column has the categories of them all."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.data.blocks import fetch, labels
from dpoly.data.columns import spans
from dpoly.data.source import Source
from dpoly.encoding.alignment import aligned, alignment
from dpoly.encoding.categories import Lookup, tidy
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.models.schema import Schema, name_key


def joined(sources: Sequence[Source], like: Schema | None = None) -> Source:
    """The sources' rows in order, with the features of `like`, or else with the first source's columns.

    Their arrays must be in stores. Where only some have weights, the others' rows weigh 1.
    """
    first = sources[0]
    schema = _merged([source.schema for source in sources]) if like is None else like
    places = [_places(schema, source, number) for number, source in enumerate(sources, 1)]
    if len(sources) == 1 and places[0] is None:
        return first
    for number, source in enumerate(sources[1:], 2):
        _check_alike(first, source, number)
    features = Joined([source.X for source in sources], places, (schema.width,), schema.is_sparse)
    weights = [source.weight or _Ones(source.rows) for source in sources]
    y, weight, group = (
        Joined(arrays, [None] * len(sources), arrays[0].shape[1:]) if present else None  # type: ignore[union-attr]
        for arrays, present in (
            ([source.y for source in sources], first.y),
            (weights, any(source.weight for source in sources)),
            ([source.group for source in sources], first.group),
        )
    )
    return Source(schema, features, y, weight, group)


def _merged(schemas: Sequence[Schema]) -> Schema:
    first = schemas[0]
    if len(schemas) == 1:
        return first
    if first.columns is None:
        bases = [schema.reading.get("index_base") for schema in schemas]
        if None in bases:
            return first
        end, base = max(schema.width + base for schema, base in zip(schemas, bases, strict=True)), min(bases)  # type: ignore[operator, type-var]
        return replace(first, width=end - base, reading={**first.reading, "index_base": base})  # type: ignore[operator]
    columns = {name_key(column.name): column for column in first.columns}
    if len(columns) < len(first.columns):  # Names that differ only in case cannot be matched loosely.
        return first
    case = first.reading.get("letter_case")
    for other in (column for schema in schemas[1:] for column in schema.columns or ()):
        own = columns.get(name_key(other.name))
        if own is None or own.categories is None or other.categories is None or own.kind != other.kind:
            continue
        if own.pooled or other.pooled:
            values = tuple(dict.fromkeys((*own.categories, *other.categories)))
            columns[name_key(own.name)] = replace(own, categories=values, fill=0.0, pooled=True)
        else:
            known = Lookup(own.categories, case)
            new = [category for category in other.categories if known(category) < 0]
            categories = sorted((*own.categories, *new), key=tidy if case == "keep" else name_key)
            fill = other.fill if own.fill is None else own.fill
            columns[name_key(own.name)] = replace(own, categories=tuple(categories), fill=fill)
    return Schema.of(tuple(columns.values()), first.targets, first.reading)


def _places(schema: Schema, source: Source, number: int) -> Any:
    try:
        return alignment(schema, source.schema)
    except DpolyError as error:
        remedy = " Import it with --like." * ("--like" not in str(error))
        raise DpolyError(
            f"Data set {number} does not fit the others or the model. {error}{remedy}"
        ) from error


def _check_alike(first: Source, other: Source, number: int) -> None:
    def text(array: Any) -> bool:
        return array.dtype.kind in "UOTS"

    def targets(source: Source) -> list[str]:
        return list(map(name_key, source.schema.targets or ()))

    assert first.y is not None and other.y is not None
    differences = {
        "targets": first.y.shape[1:] != other.y.shape[1:]
        or text(first.y) != text(other.y)
        or bool(targets(first) and targets(other) and targets(first) != targets(other)),
        "exposure": first.schema.has_exposure != other.schema.has_exposure,
        "groups": bool(first.group) != bool(other.group)
        or first.group
        and text(first.group) != text(other.group),
    }
    for name in (name for name, differs in differences.items() if differs):
        raise DpolyError(f"Data set {number} differs from the first in its {name}. Import it with --like.")


class Joined:
    """Arrays one after another. `places` has each one's alignment, which gives its rows the shape `row_shape`."""

    def __init__(
        self, arrays: Sequence[Any], places: Sequence[Any], row_shape: tuple[int, ...], sparse: bool = False
    ) -> None:
        self._arrays, self._places = arrays, places
        self._starts = list(itertools.accumulate((array.shape[0] for array in arrays), initial=0))
        self.shape, self.chunk_rows = (
            (self._starts[-1], *row_shape),
            min(array.chunk_rows for array in arrays),
        )
        self.dtype = max((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)
        self._sparse = sparse or all(array.cells < np.prod(array.shape[1:]) for array in arrays)
        cells = sum(array.cells * array.shape[0] for array in arrays) / max(self.shape[0], 1)
        self.cells = min(cells, row_shape[0] - 0.5) if self._sparse else float(np.prod(row_shape))

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        handles = [array.handles(backend) for array in self._arrays]
        return spans(partial(_handle, handles, self._places, self._starts, self._sparse), self.shape[0], size)

    def verify(self) -> None:
        for array in self._arrays:
            array.verify()


class _Ones:
    """The weights of a data set that has none."""

    dtype, cells, chunk_rows = np.dtype(float), 1.0, 1

    def __init__(self, rows: int) -> None:
        self.shape = (rows,)

    def handles(self, backend: Backend) -> Any:
        return lambda start, stop: np.ones(stop - start)

    def verify(self) -> None:
        """They cannot change."""


def _handle(
    handles: Sequence[Any], places: Sequence[Any], starts: Sequence[int], sparse: bool, start: int, stop: int
) -> Any:
    parts = [
        (handle(max(start, first) - first, min(stop, end) - first), own)
        for handle, own, (first, end) in zip(handles, places, itertools.pairwise(starts), strict=True)
        if max(start, first) < min(stop, end)
    ]
    return partial(_read, parts, sparse)


def _read(parts: Sequence[tuple[Any, Any]], sparse: bool) -> Any:
    arrays = [aligned(fetch(handle), places) for handle, places in parts]
    if sparse:
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, arrays)), format="csr")
    arrays = [each.toarray() if scipy.sparse.issparse(each) else each for each in arrays]
    return np.concatenate([labels(each) if each.ndim == 1 else each for each in arrays])
