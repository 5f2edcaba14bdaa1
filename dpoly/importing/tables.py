"""From tables of numbers and text to features: one pass for the categories, if any, and one to encode."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.data.survey import MAX_CLASSES
from dpoly.encoding.categories import BOOLEANS, Lookup, categories_of
from dpoly.encoding.numerals import MISSING, parse
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.importing.roles import ROLES, Header, Roles, assign
from dpoly.importing.stream import Request, Rows, Stream
from dpoly.models.schema import Column, Schema

MAX_CATEGORIES = 100


@dataclass(frozen=True)
class Cells:
    """Some rows: float64 columns and then trimmed text ones, each named by its position in the file."""

    batch: pa.RecordBatch
    where: Callable[[int], str]


class Table(Protocol):
    header: Header

    def is_text(self, column: int, label: bool) -> bool:
        """A `label`, which is a target or a group, must come back as it was written."""

    def parts(self, numbers: list[int], texts: list[int]) -> Iterator[Callable[[], Cells]]: ...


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
    encoders = (Encoder(table, found, schema, request, text_groups) for table, found in tables())
    return Stream(schema, itertools.chain.from_iterable(encoder.parts() for encoder in encoders), exact=False)


def _outline(table: Table, roles: Roles, request: Request) -> Schema:
    """The schema, with no categories yet in its text columns."""
    header, options, targets = table.header, request.options, roles.others["target"]
    as_text = {header.find(column) for column in options.text}
    columns = tuple(
        Column(header.name(i), () if i in as_text or table.is_text(i, label=False) else None)
        for i in roles.features
    )
    reading = {**roles.layout(header), "missing": options.missing, "letter_case": options.letter_case}
    if any(i in as_text or table.is_text(i, label=True) for i in targets):
        if len(targets) > 1:
            raise DpolyError("Several targets must all be numbers. To classify, give one --target.")
        reading["labels"] = ()
    return Schema(len(columns), columns, tuple(map(header.name, targets)) or None, reading)


def _with_categories(schema: Schema, tables: Iterator[tuple[Table, Roles]], request: Request) -> Schema:
    assert schema.columns is not None
    missing, limit = (
        {"", *(request.options.missing or MISSING)},
        request.options.max_categories or MAX_CATEGORIES,
    )
    counts: dict[int, Counter[str]] = {
        j: Counter() for j, c in enumerate(schema.columns) if c.categories is not None
    }
    if "labels" in schema.reading:
        counts[-1] = Counter()
    names = {
        j: f"column {(schema.columns[j].name if j >= 0 else (schema.targets or '')[0])!r}" for j in counts
    }
    for table, roles in tables if counts else ():
        texts = [roles.features[j] if j >= 0 else roles.others["target"][0] for j in counts]
        for found in LocalBackend().map(_count_values, zip(table.parts([], texts))):
            for j, values in zip(counts, found, strict=True):
                counts[j].update({value: count for value, count in values.items() if value not in missing})
                # The limit is checked loosely here, because spellings of one value are merged later.
                if len(counts[j]) > 4 * (limit if j >= 0 else MAX_CLASSES):
                    raise _too_many(names[j], limit if j >= 0 else None)

    found_in = {j: categories_of(counts[j], request.options.letter_case, names[j]) for j in counts}
    for j, categories in found_in.items():
        if len(categories) > (limit if j >= 0 else MAX_CLASSES):
            raise _too_many(names[j], limit if j >= 0 else None)
    columns = tuple(replace(column, categories=found_in.get(j)) for j, column in enumerate(schema.columns))
    reading = {**schema.reading, **({"labels": found_in[-1]} if -1 in found_in else {})}
    return Schema(sum(column.width for column in columns), columns, schema.targets, reading)


def _count_values(part: Callable[[], Cells]) -> list[dict[str, int]]:
    counted = (pc.value_counts(column).flatten() for column in part().batch.columns)
    return [dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)) for values, counts in counted]


def _too_many(column: str, limit: int | None) -> DpolyError:
    if limit is None:
        return DpolyError(
            f"The target, {column}, is text with more than {MAX_CLASSES} classes. Choose another --target."
        )
    return DpolyError(
        f"The {column} is text with more than {limit} different values, too many to one-hot encode. Pass it to "
        "--drop or --id, or raise --max-categories."
    )


class Encoder:
    """Turns one file's cells into rows with the features of a schema."""

    def __init__(
        self, table: Table, roles: Roles, schema: Schema, request: Request, text_groups: bool
    ) -> None:
        self._table, self._schema = table, schema
        self._missing = {"", *(request.inherited("missing") or MISSING)}
        self._case, self._impute = request.inherited("letter_case"), request.options.impute
        self._labels = schema.reading.get("labels")
        columns = schema.columns or [Column("")] * schema.width
        starts = itertools.accumulate((column.width for column in columns), initial=0)
        placed = list(zip(roles.features, columns, starts, strict=False))
        self._plain = [(i, start) for i, column, start in placed if column.categories is None]
        self._one_hot = [each for each in placed if each[1].categories is not None]
        wanted = {"y" if role == "target" else role: roles.others[role] for role in ROLES[:-1]}
        if request.like is not None and not request.labelled:
            wanted = {"id": wanted["id"]}
        self._others = {name: places for name, places in wanted.items() if places}
        self._as_text = {*["y"] * (self._labels is not None), *["group"] * text_groups}
        numbers = [i for i, _ in self._plain]
        numbers += [i for name in wanted.keys() - self._as_text - {"id"} for i in wanted[name]]
        if not set(wanted["id"]) & set(numbers):  # a column is read in one way only
            self._as_text.add("id")

    def parts(self) -> Iterator[Callable[[], Rows]]:
        numbers, texts = [i for i, _ in self._plain], [i for i, *_ in self._one_hot]
        for name, places in self._others.items():
            (texts if name in self._as_text else numbers).extend(places)
        parts = self._table.parts(list(dict.fromkeys(numbers)), list(dict.fromkeys(texts)))
        return (partial(self._encode, part) for part in parts)

    def _encode(self, part: Callable[[], Cells]) -> Rows:
        cells, unseen = part(), Counter[str]()
        batch = cells.batch
        X = np.empty((batch.num_rows, len(self._plain)))
        if X.size:
            X = batch.select(range(len(self._plain))).to_tensor(null_to_nan=True).to_numpy()
        X = self._blanked(X)
        if self._one_hot:
            plain, X = X, np.zeros((batch.num_rows, self._schema.width))
            X[:, [start for _, start in self._plain]] = plain
        for i, column, start in self._one_hot:
            values, index = self._text(cells, i, self._impute or column.fill is not None)
            codes = np.array(list(map(Lookup(column.categories or (), self._case), values)), int)[index]
            X[np.flatnonzero(codes >= 0), start + codes[codes >= 0]] = 1
            unseen[column.name] = int(np.sum((codes < 0) & ~np.isin(values, list(self._missing))[index]))
        return Rows(X, {name: self._other(cells, name) for name in self._others}, cells.where, +unseen)

    def _blanked(self, values: Any) -> Any:
        """A marker such as -999 is missing however the number is written or stored."""
        markers = [number for marker in self._missing if (number := parse(marker, None)) is not None]
        return np.where(np.isin(values, markers), np.nan, values) if markers else values

    def _other(self, cells: Cells, name: str) -> Any:
        places = self._others[name]
        if name not in self._as_text:
            values = np.column_stack([cells.batch[str(i)].to_numpy(zero_copy_only=False) for i in places])
            return self._blanked(values[:, 0] if len(places) == 1 else values)
        words, index = self._text(cells, places[0], optional=name == "id", role=name)
        if name != "y" or self._labels is None:
            return np.array(words, object)[index]
        codes = np.array(list(map(Lookup(self._labels, self._case), words)), int)
        if tuple(self._labels) == BOOLEANS and (codes >= 0).all():
            return (codes == 1)[index]
        return np.array(
            [self._labels[k] if k >= 0 else word for k, word in zip(codes, words, strict=True)], object
        )[index]

    def _text(self, cells: Cells, column: int, optional: bool, role: str = "") -> tuple[list[str], Any]:
        """The different values of a column, and each row's index among them."""
        encoded = cells.batch[str(column)].dictionary_encode()
        values, index = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        absent = [k for k, value in enumerate(values) if value in self._missing]
        if absent and not optional:
            row, value = int(np.argmax(index == absent[0])), values[absent[0]]
            remedy = "Remove the row, or fill it in" if role else "Fill it in, or import with --impute"
            real = (
                f" If {value!r} is a real value, list what does mean missing in --missing, or give --missing ''."
                * bool(value)
            )
            raise DpolyError(
                f"{cells.where(row)}, {self._table.header.describe(column)}: the value is missing. {remedy}.{real}"
            )
        return values, index
