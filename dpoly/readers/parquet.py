"""Reads Parquet files, a few row groups at a time. Each column keeps its stored type."""

import base64
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from dpoly.columns.lists import is_spark_vector
from dpoly.columns.profile import Profile, value_type
from dpoly.columns.text import EXACT_INTEGERS, is_list
from dpoly.readers.locate import File
from dpoly.readers.opening import opened
from dpoly.readers.stream import PART_BYTES, Request
from dpoly.readers.table import Cells, NoRows, Opened, Parts, Slice, Tables
from dpoly.readers.typed import Path, TypedColumns

# A footer (Parquet's metadata) of up to this many bytes is kept in the table object, which saves one request
# each time that the file is opened.
SMALL_FOOTER = 1 << 14
# A row group of up to this many times `PART_BYTES` is read in one call, which may run on any thread. A larger
# one is streamed in batches.
WHOLE_GROUP_PARTS = 8
# Spark writes timestamps as INT96. They are read as microseconds, because their years may lie outside the
# range of nanosecond timestamps (1678 to 2261).
_parquet_file = partial(pyarrow.parquet.ParquetFile, coerce_int96_timestamp_unit="us")


def read(request: Request) -> Tables:
    return Tables(request.files, open_parquet)


def open_parquet(file: File, only: Collection[str] | None = None) -> Opened:
    """Opens a Parquet file, and profiles its columns from the footer without reading any rows.

    `only` holds the lower-case names of the top-level fields to use, or is None for all fields.
    """
    with opened(file.url, file.size, seeks=True) as stream:
        source = _parquet_file(stream)
        footer, schema = source.metadata, source.schema_arrow
    if not footer.num_rows:
        raise NoRows(file.url)
    fields = [field for field in schema if only is None or field.name.lower() in only]
    columns, totals = (
        TypedColumns(file.url, fields, schema.pandas_metadata, footer.num_rows),
        _footer_totals(footer),
    )
    # Parquet's own schema cannot mark a numeric column as categorical. Arrow records that in a copy of its
    # schema, which it saves in the file's metadata.
    if written := (footer.metadata or {}).get(b"ARROW:schema"):
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
        columns.categorical |= {field.name for field in schema if pa.types.is_dictionary(field.type)}
    profiles = [
        _profile(path, kind, totals, footer.num_rows, columns.categorical)
        if isinstance(path, tuple)
        else Profile({kind})
        for path, kind in zip(columns.sources, columns.types, strict=True)
    ]
    return ParquetTable(file, columns, footer), profiles


def _footer_totals(footer: Any) -> dict[str, Counter[str]]:
    """Sums the footer's statistics over all row groups, for each of Parquet's leaf columns.

    The counts are "values" (all values), "nulls", "unknown" (values in row groups without a null count) and
    "long" (row groups with an integer whose magnitude is too large for float64 to hold exactly).
    """
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            total, statistics = totals[chunk.path_in_schema], chunk.statistics
            total["values"] += chunk.num_values
            if statistics is not None and statistics.has_null_count:
                total["nulls"] += statistics.null_count
                ends = (statistics.min_raw, statistics.max_raw) if chunk.physical_type == "INT64" else ()
                total["long"] += any(abs(end or 0) >= EXACT_INTEGERS for end in ends)
            else:
                total["unknown"] += chunk.num_values
    return totals


def _profile(
    path: Path, kind: pa.DataType, totals: dict[str, Counter[str]], rows: int, categorical: set[str]
) -> Profile:
    """The profile of one column, from its Arrow type `kind` and the footer's statistics `totals`."""
    name = ".".join(path) + ".values" * is_spark_vector(kind)
    total = totals.get(name) or next(
        (totals[key] for key in totals if key.startswith(f"{name}.")), Counter(unknown=1)
    )
    if (own := value_type(kind)) is None or total["nulls"] == total["values"] > 0 and not is_list(kind):
        return Profile(categorical=name in categorical, has_nulls=True)
    has_nulls, entries = bool(total["nulls"] or total["unknown"]), total["values"] - total["nulls"]
    long = bool(total["long"]) and pa.types.is_integer(own)
    return Profile(
        {own}, categorical=name in categorical, has_nulls=has_nulls, entries=entries, rows=rows, long=long
    )


class ParquetTable:
    """One Parquet file, which is divided into slices at the boundaries of its row groups."""

    def __init__(self, file: File, columns: TypedColumns, footer: Any) -> None:
        self.header, self._file, self._columns = columns.header(), file, columns
        self._footer = footer if footer.serialized_size <= SMALL_FOOTER else None
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
        self._row_bytes = sum(group.total_byte_size for group in groups) / footer.num_rows

    def slices(self, width: int) -> list[Slice]:
        """Divides the file into runs of row groups. Consecutive small groups are combined up to about `PART_BYTES`."""
        step = max(int(PART_BYTES / max(self._row_bytes, 8 * width, 1)), 1)
        starts, slices, first = self._starts, [], 0
        for end in range(1, len(starts)):
            rows = starts[end] - starts[first]
            if end + 1 == len(starts) or rows and starts[end + 1] - starts[first] > step:
                nbytes = (self._file.size or 0) * rows // starts[-1]
                slices.append(Slice(partial(self._parts, range(first, end), step), rows, nbytes))
                first = end
        return slices

    def _parts(self, groups: range, step: int, numbers: list[int], texts: list[int]) -> Parts:
        names, start = self._columns.fields(numbers + texts), self._starts[groups.start]
        if self._starts[groups.stop] - start <= WHOLE_GROUP_PARTS * step:
            yield partial(self._whole, groups, names, numbers, texts)
            return
        with self._opened(buffer_size=1 << 20, pre_buffer=False) as source:
            for batch in source.iter_batches(step, list(groups), names):
                yield partial(self._columns.cells, batch, start, numbers, texts)
                start += batch.num_rows

    def _whole(self, groups: range, names: list[str], numbers: list[int], texts: list[int]) -> Cells:
        with self._opened(pre_buffer="://" in self._file.url) as source:
            rows = source.read_row_groups(list(groups), names, use_threads=False)
        return self._columns.cells(rows, self._starts[groups.start], numbers, texts)

    @contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        with opened(self._file.url, self._file.size, seeks=True) as stream:
            yield _parquet_file(stream, metadata=self._footer or _large_footer(self), **options)


@lru_cache(maxsize=2)
def _large_footer(table: ParquetTable) -> Any:
    """Reads a footer that was too large to keep in the table object. The last two are cached in each process."""
    with opened(table._file.url, table._file.size, seeks=True) as stream:
        return pyarrow.parquet.read_metadata(stream)
