"""Reads JSON lines files, which have one JSON object (a record) on each line.

A field may first appear in any record, so opening a file reads all of it to find the columns.

Each block of lines is first given to Arrow's JSON parser. If that cannot parse it, because of a NaN, a field
with both numbers and text, or a malformed line, Python's json module is used. That is slower, but gives the
line number of each record.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.json

from dpoly.columns.lists import SPARK_FIELDS
from dpoly.columns.profile import Profile, value_type
from dpoly.columns.text import exceeds_exact_integers, is_text, match_names
from dpoly.errors import DpolyError
from dpoly.readers.batches import glance
from dpoly.readers.locate import File
from dpoly.readers.mixed import with_fractions_as_text
from dpoly.readers.opening import line_blocks, opened
from dpoly.readers.recognise import JSON_DOCUMENT, not_read
from dpoly.readers.roles import Header
from dpoly.readers.stream import PART_BYTES, Request
from dpoly.readers.table import Cells, NoRows, Opened, Parts, Slice, Tables
from dpoly.readers.typed import leaf, leaves

# Matches the start of a whole DataFrame that pandas's `to_json` wrote as one object, with the orient
# "columns", "index", "split" or "table". Such a file has a single line, but is not JSON lines.
_WHOLE_FRAME = (
    rb'[^{]*\{\s*("[^"]*"\s*:\s*\{\s*"\d+"\s*:|"\d+"\s*:\s*\{'
    rb'|"columns"\s*:\s*\[|"schema"\s*:\s*\{\s*"fields")'
)

Columns = dict[str, pa.Array]


def read(request: Request) -> Tables:
    return Tables(request.files, partial(_open, request))


def _open(request: Request, file: File) -> Opened:
    profiles: dict[str, Profile] = defaultdict(Profile)
    rows = 0
    for block in _blocks(file.url):
        columns, count = block.parse(request.options.decimal)
        rows += count
        for name, array in columns.items():
            profiles[name] += glance(array)
    if not rows:
        raise NoRows(file.url)
    if rows == 1 and re.match(_WHOLE_FRAME, block.data):
        raise not_read(file.url, *JSON_DOCUMENT)
    _add_absent_fields(profiles, request, file)
    objects = [name for name in profiles if any(other.startswith(f"{name}.") for other in profiles)]
    for name in (name for name in objects if profiles[name].types):
        warnings.warn(
            f"In {file.url}, {name!r} is an object in some records and a plain value in others. Its fields are gaps in "
            "the latter.",
            stacklevel=1,
        )
    # A nested object that is null throughout a block is parsed there as a column without a type. That column
    # is dropped, because the object's fields (`name.field`) are the real columns.
    names = [name for name in profiles if profiles[name].types or name not in objects]
    # JSON has no type for dates, and many writers put numbers in quotes. Setting a separator in the profile
    # makes the column's strings be parsed like the cells of a CSV file.
    found = [
        replace(profiles[n], separator="," if any(map(is_text, profiles[n].types)) else None) for n in names
    ]
    return JsonTable(file, names, rows, request.options.decimal), found


def _add_absent_fields(profiles: dict[str, Profile], request: Request, file: File) -> None:
    """Adds an all-missing column, with a warning, for each column of the model that no record of the file has.

    A small file may by chance lack an optional field entirely. If the file lacks all of the model's columns,
    none is added, and the file is refused later.
    """
    wanted = (
        [column.name for column in request.like.all_columns] if request.like and request.like.is_named else []
    )
    absent = [
        name for name, place in zip(wanted, match_names(wanted, list(profiles)), strict=True) if place is None
    ]
    if 0 < len(absent) < len(wanted):
        profiles.update({name: Profile(has_nulls=True) for name in absent})
        warnings.warn(
            f"No record of {file.url} has {', '.join(map(repr, absent[:5]))}{' and more' * (len(absent) > 5)}, so "
            "every row has a gap there.",
            stacklevel=1,
        )


class JsonTable:
    """One JSON lines file, whose columns are `names`. It is read from start to end as a single slice."""

    def __init__(self, file: File, names: list[str], rows: int, decimal: str | None) -> None:
        self.header = Header(file.url, len(names), names)
        self._file, self._names, self._rows, self._decimal = file, names, rows, decimal

    def slices(self, width: int) -> list[Slice]:
        return [Slice(self._parts, self._rows, self._file.size or 0)]

    def _parts(self, numbers: list[int], texts: list[int]) -> Parts:
        return (partial(self._cells, block, numbers + texts) for block in _blocks(self._file.url))

    def _cells(self, block: "_Block", wanted: list[int]) -> Cells:
        found, rows = block.parse(self._decimal)
        found = {name: array for name, array in found.items() if value_type(array.type) is not None}
        columns = {i: found[self._names[i]] if self._names[i] in found else pa.nulls(rows) for i in wanted}
        return Cells(columns, rows, block.where)


def _blocks(url: str) -> Iterator["_Block"]:
    line = 1
    with opened(url) as stream:
        for data in line_blocks(stream, PART_BYTES):
            yield _Block(url, data.removeprefix(b"\xef\xbb\xbf"), line)
            line += data.count(b"\n")


class _Block:
    """A block of whole lines of a JSON lines file. `line` is the number of its first line, counted from 1."""

    def __init__(self, url: str, data: bytes, line: int) -> None:
        self._url, self.data, self._line = url, data, line

    def parse(self, decimal: str | None) -> tuple[Columns, int]:
        """Returns the block's columns by name, with nested objects flattened, and its number of records."""
        with suppress(pa.ArrowInvalid):
            rows = self._by_arrow(None)
            # Arrow converts strings that look like timestamps, and loses their time zones. If it has done so,
            # the block is parsed again with those fields as strings.
            if (schema := pa.schema(map(_times_as_text, rows.schema))) != rows.schema:
                rows = self._by_arrow(schema)
            columns = {".".join(path): leaf(rows, path) for path, _ in leaves(rows.schema)}
            if not any(map(self._may_be_rounded, columns.values())):
                return columns, rows.num_rows
        records = [dict(_flattened(self._record(number, line))) for number, line in self._lines()]
        names = dict.fromkeys(name for record in records for name in record)
        columns = {name: _column([record.get(name) for record in records], decimal) for name in names}
        return columns, len(records)

    def where(self, row: int) -> str:
        """The file and line of record number `row` of this block, for error messages.

        Arrow also accepts several records on one line. In such a file the reported line is only approximate.
        """
        return f"{self._url}, line {self._lines()[: row + 1][-1][0]}"

    def _by_arrow(self, schema: pa.Schema | None) -> pa.Table:
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(self.data) + 1)
        return pyarrow.json.read_json(pa.BufferReader(self.data), reading, pyarrow.json.ParseOptions(schema))

    @staticmethod
    def _may_be_rounded(array: pa.Array) -> bool:
        """Whether a float column has a magnitude of 2^53 or more, which may be an integer that has lost digits.

        Arrow parses integers that do not fit int64, such as hashes, as floats.
        """
        return pa.types.is_floating(array.type) and exceeds_exact_integers(array)

    def _lines(self) -> list[tuple[int, bytes]]:
        return [pair for pair in enumerate(self.data.splitlines(), self._line) if pair[1].strip()]

    def _record(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            record = json.loads(line.decode("utf-8-sig"))
            # Encoding the record raises UnicodeError if a string has an unpaired surrogate, which
            # `json.loads` accepts.
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeError as error:
            raise DpolyError(f"{self._url}, line {number}, is not UTF-8 text. Save it as UTF-8.") from error
        except (ValueError, RecursionError) as error:
            raise DpolyError(
                f"{self._url}, line {number}, is no whole JSON record ({getattr(error, 'msg', error)}). Each line "
                "must hold one object. Mend or remove it."
            ) from error
        if not isinstance(record, dict):
            raise DpolyError(f"{self._url}, line {number}, is no JSON object. Each line must hold one.")
        return record


def _times_as_text(field: pa.Field) -> pa.Field:
    """The field with each timestamp type, at any depth of nesting, replaced by the string type."""
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct(map(_times_as_text, field.type)))
    if pa.types.is_list(field.type):
        return field.with_type(pa.list_(_times_as_text(field.type.value_field)))
    return field.with_type(pa.string()) if pa.types.is_timestamp(field.type) else field


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (name, value) for each field, with nested objects expanded to `object.field` and NaN as None."""
    for name, value in record.items():
        if isinstance(value, dict) and value.keys() != SPARK_FIELDS:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            # `value != value` is true only for NaN.
            yield prefix + name, None if value != value else value


def _column(values: list[Any], decimal: str | None) -> pa.Array:
    """Converts one field's Python values to an Arrow array.

    If they have mixed types, or include an integer that does not fit int64, all are converted to text.
    """
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(values)
    values = with_fractions_as_text(values, decimal)[0]
    return pa.array([each if each is None or isinstance(each, str) else json.dumps(each) for each in values])
