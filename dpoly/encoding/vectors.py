"""Columns whose cells are vectors: lists of numbers, tensors of one shape, and Spark's dense and sparse vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from dpoly.errors import DpolyError
from dpoly.models.schema import Column

SPARSE_SHARE = 0.25  # Spark's vectors stay sparse if they store less than this share of their entries.
SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
SPARK_FIELDS = {field.name for field in SPARK_VECTOR}


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {field.name for field in kind} == SPARK_FIELDS


def entry_type(kind: pa.DataType) -> pa.DataType | None:
    """The type of a vector's entries, or None if this is no type of vectors."""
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
    """The number of entries of each vector. It is 0 for a null or an empty list, which are gaps."""
    if not is_spark_vector(array.type):
        return _flattened(array)[1]
    sizes = pc.coalesce(
        pc.struct_field(array, "size").cast(pa.int64()),
        pc.list_value_length(pc.struct_field(array, "values")).cast(pa.int64()),
    )
    return sizes.fill_null(0).to_numpy()


def stored_entries(array: pa.Array) -> int:
    return len(_flattened(pc.struct_field(array, "values") if is_spark_vector(array.type) else array)[0])


def vector_column(name: str, size: int, stored_per_row: float | None) -> Column:
    """`stored_per_row` is given for Spark's vectors, which may be sparse."""
    return Column(name, size=size, sparse=stored_per_row is not None and stored_per_row < SPARSE_SHARE * size)


def vector_rows(array: pa.Array, column: Column, where: Callable[[int], str]) -> Any:
    """(rows, size): a CSR matrix for Spark's vectors, and otherwise dense. A missing vector is a row of NaN.

    Entries of float32 or float16 come as float32, and any others as float64.
    """
    if array.null_count == len(array) or is_list(array.type) and pa.types.is_null(array.type.value_type):
        return np.full((len(array), column.width), np.nan, np.float32)
    if entry_type(array.type) is None:
        raise DpolyError(
            f"{where(0)}, column {column.name!r}: the model takes vectors of {column.size} numbers, and this column "
            f"has the type {array.type}. Save it as a list column, in Parquet."
        )
    spark = is_spark_vector(array.type)
    entries, counts = _flattened(pc.struct_field(array, "values") if spark else array)
    sizes = vector_sizes(array) if spark else counts
    for row in np.flatnonzero((sizes != column.size) & (sizes > 0))[:1].tolist():
        raise DpolyError(
            f"{where(row)}, column {column.name!r}: this vector has {sizes[row]} entries, and others have "
            f"{column.size}. dpoly does not read ragged vectors. Pad or pool them to one length, or drop the column. "
            "If its entries are ids, read it as tags (--tags, or lists of str in a frame)."
        )
    values = entries.cast(pa.float32() if is_narrow(entries.type) else pa.float64(), safe=False)
    values = values.to_numpy(zero_copy_only=False)
    if spark:
        return _spark_rows(array, values, counts, sizes == 0, column, where)
    if sizes.all():
        return values.reshape(len(array), column.width)
    rows = np.full((len(array), column.width), np.nan, values.dtype)
    rows[sizes > 0] = values.reshape(-1, column.width)
    return rows


def spark_vectors(matrix: Any) -> pa.Array:
    """The rows of a CSR matrix, in Spark's form."""
    rows, width = matrix.shape
    lists = (pa.ListArray.from_arrays(matrix.indptr, each) for each in (matrix.indices, matrix.data))
    fields = [np.zeros(rows, np.int8), np.full(rows, width), *lists]
    return pa.StructArray.from_arrays(fields, [field.name for field in SPARK_VECTOR]).cast(SPARK_VECTOR)


def is_narrow(entry: pa.DataType | None) -> bool:
    return entry in (pa.float32(), pa.float16())


def _flattened(array: pa.Array) -> tuple[pa.Array, Any]:
    """All entries of lists of any depth, and how many of them each row has."""
    array = getattr(array, "storage", array)
    ends = np.arange(len(array) + 1)
    while is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        ends, array = np.append(0, np.cumsum(lengths))[ends], pc.list_flatten(array)
    return array, np.diff(ends)


def _spark_rows(
    array: pa.Array, values: Any, counts: Any, gaps: Any, column: Column, where: Callable[[int], str]
) -> Any:
    """A dense vector has only values. A sparse one, of type 0, also has their indices."""
    given, given_counts = _flattened(pc.struct_field(array, "indices"))
    sparse = pc.equal(pc.struct_field(array, "type"), 0).fill_null(False).to_numpy(zero_copy_only=False)
    rows = np.repeat(np.arange(len(array)), counts)
    indices = np.arange(len(values)) - (np.cumsum(counts) - counts)[rows]
    if not (wrong := np.flatnonzero(given_counts != counts * sparse)).size:
        indices[sparse[rows]] = given.fill_null(-1).to_numpy() if len(given) else []
        wrong = rows[(indices < 0) | (indices >= column.width)]
    for row in wrong[:1].tolist():
        raise DpolyError(
            f"{where(row)}, column {column.name!r}: the vector's indices do not fit its values or its size. Correct it."
        )
    rows = np.append(rows, np.repeat(np.flatnonzero(gaps), column.width))
    indices = np.append(indices, np.tile(np.arange(column.width), gaps.sum()))
    values = np.append(values, np.full(len(rows) - len(values), np.nan))
    return scipy.sparse.csr_array(
        (values, (rows.astype(np.int32), indices.astype(np.int32))), (len(array), column.width)
    )
