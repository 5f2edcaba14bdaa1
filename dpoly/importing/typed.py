"""The columns of a typed file. The fields of a struct are columns of their own, named `struct.field`."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from dpoly.encoding.vectors import is_list, is_spark_vector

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
    array = array.storage if _is_period(array.type) else array
    return pc.struct_field(array, list(path[1:])) if path[1:] else array


def telling_type(kind: pa.DataType) -> pa.DataType | None:
    """The type of the values, or None if a writer gives this type to a column that holds nothing."""
    kind = kind.storage_type if _is_period(kind) else kind
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return None if pa.types.is_null(kind.value_type if is_list(kind) else kind) else kind


def _is_period(kind: pa.DataType) -> bool:
    """pandas's periods are stored as their numbers, and are read as those."""
    return getattr(kind, "extension_name", None) == "pandas.period"
