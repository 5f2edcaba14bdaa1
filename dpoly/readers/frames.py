"""Frames of pandas and dask. Their columns become Arrow arrays, and then take the same way as those of a file."""

from collections.abc import Sequence
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from dpoly.columns.base import Column, Hints
from dpoly.columns.categorical import Categorical
from dpoly.columns.infer import infer
from dpoly.columns.lists import SPARK_FIELDS, SPARK_VECTOR
from dpoly.columns.profile import Profile, added, value_type
from dpoly.columns.text import EXACT_INTEGERS, is_text
from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.sources.matching import labelled_schema, places_of

# Arrow takes columns of these objects as they are. Any others are read from their text.
_OF_ONE_ARROW_TYPE = ("string", "floating", "boolean", "empty", "datetime", "time", "timedelta", "bytes")
_NESTED = (dict, list, tuple, set, np.ndarray)


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def column_names(frame: Any) -> list[str] | None:
    """None where none of them is text, and for anything but a frame."""
    names = list(frame.columns) if is_frame(frame) else []
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else None


def is_all_numbers(frame: Any) -> bool:
    """Whether NumPy can take the frame as it is, and lose no digit."""
    if not all(isinstance(kind, np.dtype | pd.SparseDtype) and kind.kind in "biufc" for kind in frame.dtypes):
        return False
    return (
        dask.is_dask_collection(frame) or not (frame.select_dtypes("integer").max() >= EXACT_INTEGERS).any()
    )


def frame_schema(
    frame: Any,
    targets: tuple[str, ...] | None,
    hints: dict[str, Hints],
    usual: Hints,
    like: Sequence[Column | None] = (),
) -> Schema:
    """`hints` has those of the columns that have their own. For a dask frame, this takes a pass over its partitions.

    A column that is `like` an earlier one keeps its kind.
    """
    names = column_names(frame) or [f"x{i}" for i in range(len(frame.columns))]
    for name in hints.keys() - names:
        raise DpolyError(f"The frame lacks the column {name!r}, which `hashed` names.")
    counted = [False if name in hints else None for name in names]
    counted = [
        isinstance(own, Categorical) or each for each, own in zip(counted, like or counted, strict=True)
    ]
    if dask.is_dask_collection(frame):
        parts = [dask.delayed(_profiles)(part, names, counted) for part in frame.to_delayed()]
        while len(parts) > 1:
            parts = [dask.delayed(added)(*parts[i : i + 8]) for i in range(0, len(parts), 8)]
    profiles = parts[0].compute() if dask.is_dask_collection(frame) else _profiles(frame, names, counted)
    reading = {"header": False, **labelled_schema(0, list(frame.columns), None, {}).reading}
    columns = infer(names, profiles, [hints.get(name, usual) for name in names], like)
    places_of(
        schema := Schema.of(columns, targets, {} if column_names(frame) else reading),
        column_names(frame),
        True,
    )
    return schema


def _profiles(frame: pd.DataFrame, names: list[str], counted: list[bool | None]) -> list[Profile]:
    return list(map(Profile.of, _arrow_columns(frame), names, counted))


def frame_values(frame: Any, schema: Schema) -> Any:
    """The values of a frame that has just the schema's columns. They are lazy for a dask frame."""
    if not dask.is_dask_collection(frame):
        return _values(frame, schema, "")
    import dask.array as da

    shared, read = dask.delayed(schema, traverse=False), dask.delayed(_values)
    meta = scipy.sparse.csr_array((0, schema.width)) if schema.is_sparse else np.empty((0, schema.width))
    parts = (read(part, shared, f" of partition {i}") for i, part in enumerate(frame.to_delayed()))
    return da.concatenate([da.from_delayed(part, (np.nan, schema.width), meta=meta) for part in parts])


def _values(frame: pd.DataFrame, schema: Schema, part: str) -> Any:
    """Numbers and dates that come as text may be written in another way than they were in training."""
    arrays, columns = _arrow_columns(frame), list(schema.all_columns)
    written = [
        j
        for j, array in enumerate(arrays)
        if not columns[j].is_coded and is_text(value_type(array.type) or pa.null())
    ]
    like, profiles = [columns[j] for j in written], [Profile.of(arrays[j], columns[j].name) for j in written]
    for j, column in zip(
        written, infer([""] * len(like), profiles, [Hints()] * len(like), like), strict=True
    ):
        columns[j] = column
    return Schema.of(columns, None, {}).read(arrays, lambda row: f"Row {row}{part} (counted from 0)")


def _arrow_columns(frame: pd.DataFrame) -> list[pa.Array]:
    columns = (_from_pandas(series) for _, series in frame.items())
    return [each.combine_chunks() if isinstance(each, pa.ChunkedArray) else each for each in columns]


def _from_pandas(series: pd.Series) -> Any:
    series = series.dt.to_timestamp() if isinstance(series.dtype, pd.PeriodDtype) else series
    series = series.sparse.to_dense() if isinstance(series.dtype, pd.SparseDtype) else series
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.dtype.kind == "O":
        codes, names = series.cat.codes.to_numpy(), pa.array(map(str, series.cat.categories), pa.string())
        return pa.DictionaryArray.from_arrays(codes, names, mask=codes < 0)
    if series.dtype == object and pd.api.types.infer_dtype(series) not in _OF_ONE_ARROW_TYPE:
        cells = [value for value in series if isinstance(value, _NESTED) or hasattr(value, "toArray")]
        if cells and len(cells) < series.notna().sum():
            raise DpolyError(f"The column {series.name!r} mixes lists with other cells. Convert or drop it.")
        return (
            _nested(series, cells[0])
            if cells
            else pa.array(series.map(str, "ignore"), pa.string(), from_pandas=True)
        )
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise DpolyError(
            f"The column {series.name!r} cannot be read ({error}). Convert or drop it."
        ) from error


def _nested(series: pd.Series, first: Any) -> pa.Array:
    """Lists of any kind, and Spark's vectors as pandas reads them from Parquet or gets them from PySpark."""
    if isinstance(first, dict) and first.keys() != SPARK_FIELDS:
        raise DpolyError(
            f"The column {series.name!r} holds records. Give each field a column, as json_normalize does."
        )
    try:
        if isinstance(first, dict):
            return pa.array(series, SPARK_VECTOR, from_pandas=True)
        return pa.array(series.map(_as_list, na_action="ignore"), from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise DpolyError(
            f"The lists of column {series.name!r} must hold text alone, or numbers ({error})."
        ) from error


def _as_list(cell: Any) -> Any:
    cell = cell.toArray() if hasattr(cell, "toArray") else cell
    return cell.ravel() if isinstance(cell, np.ndarray) else list(cell)
