"""The columns of a typed file. The fields of a struct are columns of their own, named `struct.field`."""

from collections.abc import Iterable, Iterator

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.lists import is_spark_vector

Path = tuple[str, ...]


def leaves(fields: Iterable[pa.Field], parent: Path = ()) -> Iterator[tuple[Path, pa.Field]]:
    for field in fields:
        if pa.types.is_struct(field.type) and not is_spark_vector(field.type):
            yield from leaves(field.type, (*parent, field.name))
        else:
            yield (*parent, field.name), field


def leaf(rows: pa.Table | pa.RecordBatch, path: Path) -> pa.Array:
    array = rows.column(path[0])
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return pc.struct_field(array, list(path[1:])) if path[1:] else array


def period_starts(array: pa.Array, frequency: str) -> pa.Array:
    """The first moment of each of pandas's periods, which a file holds as their numbers."""
    ordinals = getattr(array, "storage", array).fill_null(pd.NaT.value).to_numpy()
    return pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp(), from_pandas=True)
