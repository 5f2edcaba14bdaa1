"""Reads pandas and dask DataFrames. Columns are converted to Arrow arrays, and then parsed like those of a file."""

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

# Arrow can convert an object column directly if pandas's `infer_dtype` returns one of these. Other object
# columns are converted to lists if their cells are nested, and otherwise to text.
_OF_ONE_ARROW_TYPE = ("string", "floating", "boolean", "empty", "datetime", "time", "timedelta", "bytes")
_NESTED = (dict, list, tuple, set, np.ndarray)


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def column_names(frame: Any) -> list[str] | None:
    """The frame's column names as strings. Returns None if no name is a string, or if `frame` is not a frame."""
    names = list(frame.columns) if is_frame(frame) else []
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else None


def is_all_numbers(frame: Any) -> bool:
    """Whether all columns are numeric, so that the frame can be converted directly to a NumPy array.

    It is false for a pandas frame with an integer of magnitude 2^53 or more, which float64 would round. The values of a
    dask frame are not checked.
    """
    if not all(isinstance(kind, np.dtype | pd.SparseDtype) and kind.kind in "biufc" for kind in frame.dtypes):
        return False
    if dask.is_dask_collection(frame):
        return True
    integers = frame.select_dtypes("integer")
    return not ((integers.max() >= EXACT_INTEGERS) | (integers.min() <= -EXACT_INTEGERS)).any()


def frame_schema(
    frame: Any,
    targets: tuple[str, ...] | None,
    hints: dict[str, Hints],
    usual: Hints,
    like: Sequence[Column | None] = (),
) -> Schema:
    """Infers the kind of each column of a frame, and returns the schema. A dask frame is computed once for this.

    `hints` maps column names to their own parsing options, and `usual` applies to all other columns. `like`
    may give an earlier column for each position, whose kind is then kept.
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
    """Converts a frame, which must have exactly the schema's columns, to a matrix (rows, schema.width).

    For a dask frame, the result is a lazy dask array.
    """
    if not dask.is_dask_collection(frame):
        return _values(frame, schema, "")
    import dask.array as da

    shared, read = dask.delayed(schema, traverse=False), dask.delayed(_values)
    meta = scipy.sparse.csr_array((0, schema.width)) if schema.is_sparse else np.empty((0, schema.width))
    parts = (read(part, shared, f" of partition {i}") for i, part in enumerate(frame.to_delayed()))
    return da.concatenate([da.from_delayed(part, (np.nan, schema.width), meta=meta) for part in parts])


def _values(frame: pd.DataFrame, schema: Schema, part: str) -> Any:
    """Converts one pandas frame to a matrix of values. `part` names the dask partition in error messages.

    The decimal mark and date order of text columns are inferred again, because they may differ from those of
    the training data.
    """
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
    """Converts a pandas column to an Arrow array or chunked array. Objects of mixed types become text."""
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
    """Converts a column of lists, tuples, sets, arrays or Spark vectors to Arrow. `first` is a sample cell.

    A Spark vector is a dict if pandas read it from Parquet, and an object with `toArray` if it came from
    PySpark.
    """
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
