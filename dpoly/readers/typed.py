"""Maps the fields of a typed file (Parquet, Feather, ORC or Delta) to the columns of a table.

Structs are flattened: each field of a struct becomes a column named `struct.field`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.lists import is_spark_vector
from dpoly.readers.roles import Header
from dpoly.readers.table import Cells, where_row

# The location of a column in nested structs: the name of the top-level field, then those of the inner fields.
Path = tuple[str, ...]
# pandas and dask save an unnamed index in a column whose name begins with one of these prefixes.
_ROW_NUMBERS = ("__index_level_", "__null_dask_index")


class TypedColumns:
    """The flattened columns of a file with the Arrow `fields`, and their extraction from batches of rows.

    `noted` is the file's pandas metadata, if it has any, and `rows` is its number of rows, if known. For
    column i, `types[i]` is its Arrow type, and `sources[i]` is its path of field names, or a `range` for a
    pandas RangeIndex.
    """

    def __init__(self, file: str, fields: Iterable[pa.Field], noted: Any, rows: int | None) -> None:
        found, index = list(leaves(fields)), (noted or {}).get("index_columns", [])
        described = {(each["field_name"],): each for each in (noted or {}).get("columns", [])}
        kinds = {path: each["numpy_type"] for path, each in described.items()}
        self._periods = {path: kind[7:-1] for path, kind in kinds.items() if kind.startswith("period[")}
        self.sources: list[Path | range] = [path for path, _ in found]
        self.types = [pa.timestamp("us") if path in self._periods else kind for path, kind in found]
        names = [".".join(path) for path, _ in found]
        # pandas saves a RangeIndex only in its metadata. A named one becomes a column if its length matches
        # the file's.
        for each in (each for each in index if isinstance(each, dict) and each["name"] not in (None, *names)):
            if len(numbers := range(each["start"], each["stop"], each["step"])) == rows:
                self.sources, self.types = [*self.sources, numbers], [*self.types, pa.int64()]
                names, index = [*names, str(each["name"])], [*index, str(each["name"])]
        self._file, self._names = file, names
        self._aside = [i for i, name in enumerate(names) if name in index or name.startswith(_ROW_NUMBERS)]
        self.categorical = {str(c["name"]) for c in described.values() if c["pandas_type"] == "categorical"}
        self.categorical |= {".".join(path) for path, kind in found if pa.types.is_dictionary(kind)}

    def header(self) -> Header:
        return Header(self._file, len(self._names), self._names, (), self._aside, self.categorical)

    def fields(self, wanted: Iterable[int]) -> list[str]:
        """The names of the file's top-level fields that must be read to get the columns at the positions `wanted`."""
        return sorted({path[0] for i in wanted if isinstance(path := self.sources[i], tuple)})

    def cells(self, rows: Any, start: int, numbers: list[int], texts: list[int]) -> Cells:
        """Extracts the columns at the positions `numbers` and `texts` from the Arrow table or batch `rows`.

        `start` is the number of the batch's first row in the file. A column of pandas periods is returned as
        integer ordinals if it is in `numbers`, and otherwise as the periods' start times.
        """
        columns, ordinal = {}, set(numbers)
        for i in numbers + texts:
            if isinstance(source := self.sources[i], range):
                columns[i] = pa.array(source[start : start + rows.num_rows])
            elif source in self._periods:
                ordinals = getattr(array := leaf(rows, source), "storage", array)
                columns[i] = ordinals if i in ordinal else _period_starts(ordinals, self._periods[source])
            else:
                columns[i] = leaf(rows, source)
        return Cells(columns, rows.num_rows, lambda row: where_row(self._file, start, row))


def leaves(fields: Iterable[pa.Field], parent: Path = ()) -> Iterator[tuple[Path, pa.DataType]]:
    """Yields the path and type of each field, expanding structs recursively. A Spark vector is not expanded."""
    for field in fields:
        if pa.types.is_struct(field.type) and not is_spark_vector(field.type):
            yield from leaves(field.type, (*parent, field.name))
        else:
            yield (*parent, field.name), field.type


def leaf(rows: pa.Table | pa.RecordBatch, path: Path) -> pa.Array:
    """The column at `path`, which leads through nested structs, as one contiguous Arrow array."""
    array = rows.column(path[0])
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return pc.struct_field(array, list(path[1:])) if path[1:] else array


def _period_starts(ordinals: pa.Array, frequency: str) -> pa.Array:
    """Converts pandas periods, which a file stores as integer ordinals, to the timestamps at which they start."""
    periods = pd.PeriodIndex.from_ordinals(ordinals.fill_null(pd.NaT.value).to_numpy(), freq=frequency)
    return pa.array(periods.to_timestamp(), from_pandas=True)
