"""Adapts any source of Arrow record batches (Feather, ORC, deltalake) to the `Table` interface."""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial

import pyarrow as pa

from dpoly.columns.lists import entry_type
from dpoly.columns.profile import Profile, value_type
from dpoly.columns.text import exceeds_exact_integers, is_list
from dpoly.errors import DpolyError
from dpoly.readers.locate import File
from dpoly.readers.stream import PART_BYTES
from dpoly.readers.table import Cells, NoRows, Opened, Parts, Slice
from dpoly.readers.typed import TypedColumns

# A function that takes field names, and yields record batches with at least those fields. It must be
# picklable, because it is sent to the workers.
Batches = Callable[[list[str]], Generator[pa.RecordBatch, None, None]]


def open_batches(schema: pa.Schema, batches: Batches, rows: int | None, file: File) -> Opened:
    """Opens a source of record batches as a table, and profiles its columns from the first non-empty batch.

    `rows` is the total number of rows, or None if that is unknown until they are read.
    """
    columns = TypedColumns(file.url, _without_views(schema), schema.pandas_metadata, rows)
    table, every = BatchTable(columns, batches, rows, file.size or 0), list(range(len(columns.types)))
    for name in (name for name, count in Counter(schema.names).items() if count > 1):
        raise DpolyError(f"{file.url} has several columns named {name!r}. Rename all but one.")
    with closing(batches(schema.names)) as stream:
        if (first := next((batch for batch in stream if batch.num_rows), None)) is None:
            raise NoRows(file.url)
    arrays = columns.cells(first.cast(_without_views(first.schema)), 0, [], every).columns
    return table, [
        replace(glance(arrays[i]), categorical=table.header.name(i) in columns.categorical) for i in every
    ]


def glance(array: pa.Array) -> Profile:
    """A cheap profile of a sample of a column: its type, its vector size, and whether it has very large integers.

    Text values are not counted. `has_nulls` is always true, because rows outside the sample may have nulls.
    """
    kind = value_type(array.type)
    profile = Profile.of(array, "") if kind is not None and entry_type(kind) is not None else Profile()
    long = array.type in (pa.int64(), pa.uint64()) and exceeds_exact_integers(array)
    return replace(profile, types=set() if kind is None else {kind}, has_nulls=True, long=long)


class BatchTable:
    """A table that is read from start to end as one stream of record batches, and so has a single slice."""

    def __init__(self, columns: TypedColumns, batches: Batches, rows: int | None, nbytes: int) -> None:
        self.header, self._columns, self._batches = columns.header(), columns, batches
        self._rows, self._nbytes = rows, nbytes

    def slices(self, width: int) -> list[Slice]:
        return [
            Slice(partial(self._parts, max(PART_BYTES // (8 * max(width, 1)), 1)), self._rows, self._nbytes)
        ]

    def _parts(self, step: int, numbers: list[int], texts: list[int]) -> Parts:
        """Regroups the source's batches into batches of `step` rows, and yields a function that converts each."""
        # If no field is requested, the first is still read to find the number of rows.
        names, start = self._columns.fields(numbers + texts) or self._columns.fields([0]), 0
        held: list[pa.RecordBatch] = []
        count = 0
        for batch in self._batches(names):
            held, count = [*held, batch.select(names)], count + batch.num_rows
            while count >= step:
                rows = pa.Table.from_batches(held)
                yield partial(self._cells, rows[:step], start, numbers, texts)
                held, count, start = rows[step:].to_batches(), count - step, start + step
        if count:
            yield partial(self._cells, pa.Table.from_batches(held), start, numbers, texts)

    def _cells(self, rows: pa.Table, start: int, numbers: list[int], texts: list[int]) -> Cells:
        return self._columns.cells(rows.cast(_without_views(rows.schema)), start, numbers, texts)


def _without_views(schema: pa.Schema) -> pa.Schema:
    """The schema with its string_view and binary_view types replaced by large_string and large_binary.

    polars and deltalake produce the view types, which few of Arrow's compute functions accept.
    """

    def plain(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(kind):
            return pa.dictionary(kind.index_type, plain(kind.value_type), kind.ordered)
        if pa.types.is_struct(kind):
            return pa.struct(_without_views(kind))
        if is_list(kind) and (entry := plain(kind.value_type)) != kind.value_type:
            return pa.large_list(entry)
        return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)

    return pa.schema([field.with_type(plain(field.type)) for field in schema])
