"""Preserves the Arrow type of a row-id column from the input file, through the store, to the predictions.

A store holds numeric ids as numbers and other ids as text, and its schema records the original type.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.text import as_text, decoded, is_text
from dpoly.errors import DpolyError


def id_reading(types: Collection[pa.DataType]) -> dict[str, str]:
    """Return the entry for `Schema.reading` that records the id column's type, or {} if ids are kept as text.

    `types` are the column's types in the input files. The recorded type is one that can hold them all, as a
    serialised Arrow schema in hexadecimal.
    """
    try:
        schema = pa.unify_schemas([pa.schema({"id": kind}) for kind in types], promote_options="permissive")
    # `types` is empty, or no single type can hold them all, so the ids are kept as text.
    except (pa.ArrowException, ValueError):
        return {}
    if pa.types.is_nested(schema.types[0]):
        raise DpolyError(
            f"The id has the type {schema.types[0]}, and must be one value a row. Choose another."
        )
    return {} if is_text(schema.types[0]) else {"id_type": schema.serialize().to_pybytes().hex()}


def id_type(reading: Mapping[str, Any]) -> pa.DataType | None:
    """Return the Arrow type that `id_reading` recorded for the id column, or None if the ids are text."""
    if "id_type" not in reading:
        return None
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(reading["id_type"]))).types[0]


def stored_ids(array: pa.Array, kind: pa.DataType | None, has_nulls: bool) -> Any:
    """Convert ids of the Arrow type `kind` to the NumPy array that a store holds.

    `has_nulls` says whether any input file may have a null id. Integer ids are then stored as text, because
    only floats and text can represent a null.
    """
    array = decoded(array)
    if kind is not None:
        array = array.cast(kind)
        if pa.types.is_floating(kind) or pa.types.is_integer(kind) and not has_nulls:
            return array.to_numpy(zero_copy_only=False)
        if _is_binary(kind):
            return np.array([(value or b"").hex() for value in array.to_pylist()], object)
    return as_text(array).fill_null("").to_numpy(zero_copy_only=False)


def restored_ids(values: Any, kind: pa.DataType) -> pa.Array:
    """Convert ids from a store back to an Arrow array of the type `kind`. This reverses `stored_ids`."""
    if values.dtype.kind not in "UO":
        return pa.array(values, from_pandas=True).cast(kind)
    if _is_binary(storage := getattr(kind, "storage_type", kind)):
        return pa.array([bytes.fromhex(text.replace("-", "")) or None for text in values], storage).cast(kind)
    texts = pa.array(values.tolist(), pa.string())
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    if pa.types.is_time(kind):
        return pc.binary_join_element_wise("1970-01-01", texts, " ").cast(pa.timestamp("ns")).cast(kind)
    return (texts.cast(pa.int64()) if pa.types.is_duration(kind) else texts.cast(storage)).cast(kind)


def _is_binary(kind: pa.DataType) -> bool:
    tests = (
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_fixed_size_binary,
        pa.types.is_binary_view,
    )
    return any(test(kind) for test in tests)
