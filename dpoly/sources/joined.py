"""Concatenates data sets, and converts a data set to the columns of another schema."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from dpoly.columns.base import Column, Hints
from dpoly.columns.categorical import Categorical
from dpoly.columns.identifier import Identifier
from dpoly.columns.profile import Profile, added
from dpoly.columns.tags import Tags
from dpoly.columns.text import match_names, name_key
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.sources.arrays import Mapped, spans
from dpoly.sources.matching import conversion, target_order
from dpoly.sources.pieces import Piece
from dpoly.sources.rows import fetch, labels, numeric
from dpoly.sources.source import Source


def converted(source: Source, schema: Schema, may_lack: bool = False) -> Source:
    """Return a source with the same rows, converted on reading to the columns and target order of `schema`.

    With `may_lack`, a named column that the source does not have is filled with missing values.
    """
    X = source.X
    if convert := conversion(schema, source.schema, may_lack):
        sparse = schema.is_sparse or source.sparse and schema.is_plain
        X = Mapped([X], partial(_of_numbers, convert), schema.width, sparse)
    return replace(with_targets_of(schema, source), schema=schema, X=X)


def with_targets_of(schema: Schema, source: Source) -> Source:
    """Return the source with its target columns in the order of `schema`, and its classes spelt as in `schema`."""
    y = source.y
    if y and (order := target_order(schema, source.schema)):
        y = Mapped([y], partial(_in_order, order))
    if y and (spellings := _respelled(source.schema, schema)):
        y = Mapped([y], partial(_with_spellings, spellings), dtype=y.dtype)
    return replace(source, y=y)


def _respelled(given: Schema, wanted: Schema) -> dict[str, str]:
    """Map each class label of `given` to its spelling in `wanted`, where the two spellings differ.

    Labels are matched by the same rules as the values of a categorical column, which may ignore letter case.
    """
    own, classes = (tuple(schema.reading.get("labels") or ()) for schema in (given, wanted))
    column = Categorical("", (), categories=classes, keep_case=wanted.reading.get("letter_case") == "keep")
    codes = column.levels(column.codes(pa.array(own, pa.large_string()))[:, None]) if own and classes else ()
    return {
        label: classes[code]
        for label, code in zip(own, codes, strict=False)
        if code < len(classes) and label != classes[code]
    }


def _with_spellings(spellings: dict[str, str], start: int, y: Any) -> Any:
    return np.array([spellings.get(label, label) for label in labels(y).tolist()])


def _of_numbers(convert: Any, start: int, X: Any) -> Any:
    return convert(numeric(X), start)


def _in_order(order: list[int], start: int, y: Any) -> Any:
    return y[:, order]


def counted_values(backend: Backend, source: Source, places: Sequence[int]) -> list[Profile]:
    """Count the distinct values of the columns at `places` in one pass, and return a `Profile` for each.

    This serves columns that were not stored as category codes.
    """
    count = partial(_count_piece, source.schema.outline(), places)
    return list(source.pieces(backend).only("X").reduce(backend, count, added))


def _count_piece(schema: Schema, places: Sequence[int], piece: Piece) -> list[Profile]:
    parts, columns = schema.split(numeric(fetch(piece.X))), schema.all_columns
    return [Profile.of(columns[j].to_arrow(parts[j]), columns[j].name, count=True) for j in places]


def joined(sources: Sequence[Source], like: Schema | None = None) -> Source:
    """Concatenate the sources' rows, with the columns of the schema `like`, or else the union of all their columns.

    The sources' arrays must be in stores. If only some sources have row weights, the others' rows get the
    weight 1.
    """
    schema, parts = _merged(sources) if like is None else like, []
    for number, source in enumerate(sources, 1):
        try:
            parts.append(converted(source, schema, may_lack=like is None))
        except DpolyError as error:
            remedy = " Import it with --like." * ("--like" not in str(error))
            raise DpolyError(
                f"Data set {number} does not fit the others or the model. {error}{remedy}"
            ) from error
        if number > 1:
            _check_alike(sources[0], source, number)
    if len(parts) == 1:
        return parts[0]
    weights = [part.weight or row_weights(part, _ones) for part in parts]
    return Source(
        schema,
        Joined([part.X for part in parts], schema.is_sparse),
        Joined([part.y for part in parts]),
        Joined(weights) if any(part.weight for part in parts) else None,
        Joined([part.group for part in parts]) if parts[0].group else None,
    )


def followed(source: Source, more: Source) -> Source:
    """Return the rows of `source` followed by those of `more`.

    `more` must be in memory, have the same columns, and have row weights.
    """
    return replace(
        source,
        X=_Followed(source.X, more.X, source.sparse),
        y=_Followed(source.y, more.y),
        weight=_Followed(source.weight or row_weights(source, _ones), more.weight),
        group=source.group and _Followed(source.group, more.group),
    )


def row_weights(source: Source, function: Callable[..., Any]) -> Mapped:
    """Return an array of row weights that is computed from the source's targets as they are read.

    The weights are `function(start, y)`, or `function(start, y, weight)` if the source already has weights.
    `start` is the number of the first row in `y`.
    """
    weights = Mapped(list(filter(None, (source.y, source.weight))), function, dtype=np.dtype(float))
    weights.shape, weights.cells = (source.rows,), 1.0
    return weights


def _ones(start: int, y: Any) -> Any:
    return np.ones(len(y))


def _merged(sources: Sequence[Source]) -> Schema:
    """Return a schema that has the columns, categories and classes of all the sources."""
    first, *others = schemas = [source.schema for source in sources]
    if others and None not in (bases := [schema.reading.get("index_base") for schema in schemas]):
        end, base = max(schema.width + base for schema, base in zip(schemas, bases, strict=True)), min(bases)  # type: ignore[operator, type-var]
        return replace(first, width=end - base, reading={**first.reading, "index_base": base})  # type: ignore[operator]
    if not others or first.columns is None:
        return first
    names, versions = (
        [column.name for column in first.columns],
        [[(sources[0], j)] for j in range(len(first.columns))],
    )
    for source in (source for source in sources[1:] if source.schema.columns):
        own = [column.name for column in source.schema.all_columns]
        by_name = first.is_named and source.schema.is_named
        places = match_names(own, names) if by_name else range(len(own) * (len(own) == len(names)))
        if by_name and all(place is None for place in places):
            raise DpolyError("The data sets have no feature in common.")
        for j, place in enumerate(places):
            if place is None:
                names, versions, place = [*names, own[j]], [*versions, []], -1
            versions[place].append((source, j))
    lacking = [repr(name) for name, own in zip(names, versions, strict=True) if len(own) < len(sources)]
    if lacking and all(schema.is_named for schema in schemas):
        warnings.warn(
            f"Some data sets lack {', '.join(lacking[:5])}. Their rows have gaps there.", stacklevel=1
        )
    classes: dict[str, str] = {}
    for label in (label for schema in schemas for label in schema.reading.get("labels") or ()):
        classes.setdefault(label if first.reading.get("letter_case") == "keep" else label.lower(), label)
    times = list(dict.fromkeys(filter(None, (schema.reading.get("time") for schema in schemas))))
    if None in match_names(times, times[:1]):
        raise DpolyError(
            f"The stores were imported with different time columns, {' and '.join(map(repr, times))}. Import them "
            "with the same."
        )
    reading = {"labels": tuple(classes.values()) or None} | ({"time": times[0]} if times else {})
    first = replace(first, reading=first.reading | reading)
    return first.with_columns(list(map(_merged_column, versions)))


def _merged_column(versions: list[tuple[Source, int]]) -> Column:
    """Merge the definitions of one column in several data sets, given as (source, column position) pairs.

    A column that is categorical in any data set becomes categorical in all, as it would if they were one
    file.
    """
    columns: list[Any] = [source.schema.all_columns[j] for source, j in versions]
    informative = [
        c for c in columns if not getattr(c, "empty", False) and getattr(c, "size", True)
    ] or columns
    first = next(
        (c for kind in (Identifier, Categorical) for c in informative if isinstance(c, kind)), informative[0]
    )
    if isinstance(first, Tags) and isinstance(first.tag, Categorical):
        tag = _with_all_values([getattr(column, "tag", column) for column in informative])
        return replace(first, tag=tag, pooled=tag.pooled)
    if not isinstance(first, Categorical):
        return first
    for (source, j), column in zip(versions, columns, strict=True):
        if not column.is_coded:
            informative.append(
                Categorical(first.name).following(counted_values(LocalBackend(), source, [j])[0], Hints())
            )
    merged = _with_all_values(informative)
    if all(column.is_coded for column in columns):
        return merged
    # A data set that stored this column as numbers has already turned markers such as "NA" into missing
    # values. So those markers are removed from the categories of all data sets.
    return replace(merged, categories=tuple(each for each in merged.categories if each not in merged.markers))


def _with_all_values(columns: list[Column]) -> Categorical:
    """Return the first categorical column among `columns`, extended with the categories of all the others."""
    own = [column for column in columns if isinstance(column, Categorical)]
    categories = dict.fromkeys(itertools.chain.from_iterable(column.categories for column in own))
    return replace(own[0], categories=tuple(categories), pooled=any(column.pooled for column in own))


def _check_alike(first: Source, other: Source, number: int) -> None:
    """Raise an error if data set `number` differs from the first in its targets, exposure or groups."""

    def text(array: Any) -> bool:
        return array.dtype.kind in "UOTS"

    def targets(source: Source) -> set[str]:
        return set(map(name_key, source.schema.targets or ()))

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
    """An `Array` that concatenates the rows of several arrays."""

    def __init__(self, arrays: Sequence[Any], sparse: bool = False) -> None:
        self._arrays = arrays
        self._starts = list(itertools.accumulate((array.shape[0] for array in arrays), initial=0))
        self.shape, width = (self._starts[-1], *arrays[0].shape[1:]), math.prod(arrays[0].shape[1:])
        self.chunk_rows = min(array.chunk_rows for array in arrays)
        self.dtype = max((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)
        self._sparse = sparse or all(array.cells < width for array in arrays)
        cells = sum(array.cells * array.shape[0] for array in arrays) / max(self.shape[0], 1)
        self.cells = min(cells, width - 0.5) if self._sparse else float(width)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        return spans(self.handles(backend), self.shape[0], size)

    def handles(self, backend: Backend) -> Any:
        return partial(
            _handle, [array.handles(backend) for array in self._arrays], self._starts, self._sparse
        )

    def verify(self) -> None:
        for array in self._arrays:
            array.verify()


class _Followed(Joined):
    """An `Array` that concatenates an array of any kind and an array in memory."""

    def __init__(self, first: Any, second: Any, sparse: bool = False) -> None:
        super().__init__([first, second], sparse)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        (first, second), (_, start, end) = self._arrays, self._starts
        handles, more = (
            list(first.cut(min(size, start), backend)),
            fetch(second.handles(backend)(0, end - start)),
        )
        parts = [[handles.pop(), more[: -start % size]]] if start % size else []
        parts += [[more[i : i + size]] for i in range(-start % size, end - start, size)]
        return handles + [partial(_read, each, self._sparse) for each in parts]


def _handle(handles: Sequence[Any], starts: Sequence[int], sparse: bool, start: int, stop: int) -> Any:
    parts = [
        handle(max(start, first) - first, min(stop, end) - first)
        for handle, (first, end) in zip(handles, itertools.pairwise(starts), strict=True)
        if max(start, first) < min(stop, end)
    ]
    return partial(_read, parts, sparse)


def _read(parts: Sequence[Any], sparse: bool) -> Any:
    arrays = list(map(fetch, parts))
    if sparse:
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, arrays)), format="csr")
    arrays = [each.toarray() if scipy.sparse.issparse(each) else each for each in arrays]
    arrays = [np.asarray(each) for each in arrays]
    return np.concatenate([labels(each) if each.ndim == 1 else each for each in arrays])
