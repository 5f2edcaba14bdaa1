"""Helpers for Arrow's nested types: lists of any depth, tensors, and Spark's dense and sparse vectors."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.text import decoded, is_list

SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
SPARK_FIELDS = {field.name for field in SPARK_VECTOR}


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {field.name for field in kind} == SPARK_FIELDS


def entry_type(kind: pa.DataType) -> pa.DataType | None:
    """The numeric type of the entries if `kind` is a vector type (lists, a tensor or a Spark vector), else None."""
    kind = getattr(kind, "storage_type", kind)
    if is_spark_vector(kind):
        return kind["values"].type.value_type
    if not is_list(kind):
        return None
    while is_list(kind):
        kind = kind.value_type
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return kind if any(test(kind) for test in tests) else None


def vector_sizes(array: pa.Array) -> Any:
    """The length of each row's vector. It is 0 for a null or an empty list, both of which count as missing."""
    if not is_spark_vector(array.type):
        return flattened(array)[1]
    sizes = pc.coalesce(
        pc.struct_field(array, "size").cast(pa.int64()),
        pc.list_value_length(pc.struct_field(array, "values")).cast(pa.int64()),
    )
    return sizes.fill_null(0).to_numpy()


def stored_entries(array: pa.Array) -> int:
    return len(flattened(pc.struct_field(array, "values") if is_spark_vector(array.type) else array)[0])


def flattened(array: pa.Array) -> tuple[pa.Array, Any]:
    """Flattens lists of any depth. Returns all their entries in one array, and the number of entries in each row."""
    array = getattr(array, "storage", array)
    ends = np.arange(len(array) + 1)
    while is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        ends, array = np.append(0, np.cumsum(lengths))[ends], pc.list_flatten(array)
    return array, np.diff(ends)


def as_lists(values: Any) -> pa.Array:
    """Converts a matrix to an Arrow column: fixed-size lists if it is dense, and Spark vectors if it is CSR."""
    rows, width = values.shape
    if not hasattr(values, "indptr"):
        return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), width)
    lists = (pa.ListArray.from_arrays(values.indptr, each) for each in (values.indices, values.data))
    fields = [np.zeros(rows, np.int8), np.full(rows, width), *lists]
    return pa.StructArray.from_arrays(fields, [field.name for field in SPARK_VECTOR]).cast(SPARK_VECTOR)


def split_tags(cells: pa.Array, separator: str) -> tuple[pa.Array, Any]:
    """Splits cells, which are lists or texts with a `separator`, into tags. Returns all tags, and each tag's row."""
    if not is_list(cells.type):
        cells = pc.split_pattern(decoded(cells).cast(pa.large_string()), separator)
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    return pc.list_flatten(cells), np.repeat(np.arange(len(cells)), lengths)
