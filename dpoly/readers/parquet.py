"""Parquet files, a few row groups at a time, with each column in its own type."""

import base64
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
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
from dpoly.readers.roles import Header
from dpoly.readers.stream import PART_BYTES, Request
from dpoly.readers.table import Cells, NoRows, Opened, Parts, Slice, Tables
from dpoly.readers.typed import Path, leaf, leaves, period_starts

SMALL_FOOTER = 1 << 14  # A footer up to this size is kept, which spares a request whenever the file is read.
WHOLE_GROUP_PARTS = 8  # A row group of up to this many parts' size is read in one piece, on any thread.
_ROW_NUMBERS = ("__index_level_", "__null_dask_index")
# Spark writes its times in 12 bytes, and their years may lie beyond the range of nanoseconds.
_parquet_file = partial(pyarrow.parquet.ParquetFile, coerce_int96_timestamp_unit="us")


def read(request: Request) -> Tables:
    return Tables(request.files, open_parquet)


def open_parquet(file: File, names: Mapping[Path, str] | None = None, kept: Any = None) -> Opened:
    """`names` has the columns to read, by their paths. `kept` is a mask of the rows that are not deleted."""
    with opened(file.url, file.size) as stream:
        source = _parquet_file(stream)
        footer, schema = source.metadata, source.schema_arrow
    if not footer.num_rows:
        raise NoRows(file.url)
    fields = [(path, field) for path, field in leaves(schema) if names is None or path in names]
    titles = [".".join(path) if names is None else names[path] for path, _ in fields]
    categorical, totals = _categorical(footer, schema), _totals(footer)
    described = (schema.pandas_metadata or {}).get("columns", [])
    periods = {
        (c["field_name"],): c["numpy_type"][7:-1] for c in described if c["numpy_type"].startswith("period[")
    }
    profiles = [
        _profile(
            path, pa.timestamp("us") if path in periods else field.type, totals, footer.num_rows, categorical
        )
        for path, field in fields
    ]
    columns: list[Path | range] = [path for path, _ in fields]
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    # pandas saves an index of evenly spaced numbers as metadata alone.
    for each in (each for each in index if isinstance(each, dict) and each["name"] not in (None, *titles)):
        if len(numbers := range(each["start"], each["stop"], each["step"])) == footer.num_rows:
            columns, titles, index = (
                [*columns, numbers],
                [*titles, str(each["name"])],
                [*index, str(each["name"])],
            )
            profiles.append(Profile({pa.int64()}))
    aside = [i for i, title in enumerate(titles) if title in index or title.startswith(_ROW_NUMBERS)]
    header = Header(file.url, len(titles), titles, aside=aside, categorical=categorical)
    return ParquetTable(file, header, columns, footer, kept, periods), profiles


def _categorical(footer: Any, schema: pa.Schema) -> set[str]:
    """Parquet itself has no categories of numbers. Its writers note them in their own metadata."""
    described = (schema.pandas_metadata or {}).get("columns", [])
    names = {str(column["name"]) for column in described if column["pandas_type"] == "categorical"}
    if written := (footer.metadata or {}).get(b"ARROW:schema"):
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
    return names | {field.name for field in schema if pa.types.is_dictionary(field.type)}


def _totals(footer: Any) -> dict[str, Counter[str]]:
    """For each of Parquet's own columns, the number of values, of nulls, of values without statistics, and of
    row groups with an integer that float64 would round."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            total, statistics = totals[chunk.path_in_schema], chunk.statistics
            total["values"] += chunk.num_values
            if statistics is not None and statistics.has_null_count:
                total["nulls"] += statistics.null_count
                total["long"] += (
                    chunk.physical_type == "INT64" and abs(statistics.max_raw or 0) >= EXACT_INTEGERS
                )
            else:
                total["unknown"] += chunk.num_values
    return totals


def _profile(
    path: Path, kind: pa.DataType, totals: dict[str, Counter[str]], rows: int, categorical: set[str]
) -> Profile:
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
    def __init__(
        self,
        file: File,
        header: Header,
        columns: list[Path | range],
        footer: Any,
        kept: Any,
        periods: dict[Any, str],
    ) -> None:
        self._periods = periods
        self.header, self._file, self._columns, self._kept = header, file, columns, kept
        self._footer = footer if footer.serialized_size <= SMALL_FOOTER else None
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
        self._row_bytes = sum(group.total_byte_size for group in groups) / footer.num_rows

    def slices(self, width: int) -> list[Slice]:
        """Small row groups go together, until they fill a part."""
        step = max(int(PART_BYTES / max(self._row_bytes, 8 * width, 1)), 1)
        starts, slices, first = self._starts, [], 0
        for end in range(1, len(starts)):
            rows = starts[end] - starts[first]
            if end + 1 == len(starts) or rows and starts[end + 1] - starts[first] > step:
                left = rows if self._kept is None else int(self._kept[starts[first] : starts[end]].sum())
                nbytes = (self._file.size or 0) * rows // starts[-1]
                slices.append(Slice(partial(self._parts, range(first, end), step), left, nbytes))
                first = end
        return slices

    def _parts(self, groups: range, step: int, numbers: list[int], texts: list[int]) -> Parts:
        wanted, start = dict.fromkeys(numbers, True) | dict.fromkeys(texts, False), self._starts[groups.start]
        names = sorted({path[0] for i in wanted if isinstance(path := self._columns[i], tuple)})
        if self._starts[groups.stop] - start <= WHOLE_GROUP_PARTS * step:
            yield partial(self._whole, groups, names, wanted)
            return
        with self._opened(buffer_size=1 << 20, pre_buffer=False) as source:
            for batch in source.iter_batches(step, list(groups), names):
                yield partial(self._cells, batch, start, wanted)
                start += batch.num_rows

    def _whole(self, groups: range, names: list[str], wanted: dict[int, bool]) -> Cells:
        with self._opened(pre_buffer="://" in self._file.url) as source:
            rows = source.read_row_groups(list(groups), names, use_threads=False)
        return self._cells(rows, self._starts[groups.start], wanted)

    @contextmanager
    def _opened(self, **options: Any) -> Iterator[Any]:
        with opened(self._file.url, self._file.size) as stream:
            yield _parquet_file(stream, metadata=self._footer or _large_footer(self), **options)

    def _cells(self, rows: Any, start: int, wanted: dict[int, bool]) -> Cells:
        """`wanted` tells for each column whether it is asked for as numbers, which for periods are their ordinals."""
        places = np.arange(start, start + rows.num_rows)
        if self._kept is not None:
            rows, places = rows.filter(self._kept[places]), places[self._kept[places]]
        columns = {
            i: pa.array(each.start + each.step * places)
            if isinstance(each := self._columns[i], range)
            else leaf(rows, each)
            for i in wanted
        }
        for i in (i for i in wanted if self._columns[i] in self._periods):
            frequency = self._periods[self._columns[i]]
            columns[i] = (
                getattr(columns[i], "storage", columns[i])
                if wanted[i]
                else period_starts(columns[i], frequency)
            )
        return Cells(
            columns, len(places), lambda row: f"{self._file.url}, row {places[row]} (counted from 0)"
        )


@lru_cache(maxsize=2)
def _large_footer(table: ParquetTable) -> Any:
    with opened(table._file.url, table._file.size) as stream:
        return pyarrow.parquet.read_metadata(stream)
