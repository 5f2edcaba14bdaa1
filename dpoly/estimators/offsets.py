"""An offset that is given beside the features, as one more of their columns."""

from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse

from dpoly.errors import DpolyError
from dpoly.estimators.arrays import is_from
from dpoly.estimators.containers import Labelled, paired
from dpoly.models.schema import Schema
from dpoly.readers.frames import column_names, is_frame

NAME = "offset"


def for_model(schema: Schema, X: Any, offset: Any) -> Any:
    """X with the offset in the place of the schema's. A frame may have that column itself."""
    if (place := schema.offset_place) is None:
        if offset is not None:
            raise DpolyError("The model was fitted without an offset. Leave it out, or fit with one.")
        return X
    name = schema.all_columns[place].name
    if offset is None:
        shape, names = tuple(getattr(X, "shape", ())), list(map(str, getattr(X, "columns", ())))
        if name not in names and (schema.is_named or shape[1:] != (schema.width,)):
            raise DpolyError(
                f"The model was fitted with an offset. Give offset=, which may be 0, or a column named {name!r}."
            )
        return X
    return beside(X, offset, name, place - len(schema.all_columns))[0]


def beside(X: Any, offset: Any, name: str | None = None, place: int = -1) -> tuple[Any, str | int]:
    """X with the offset as its column at `place`, counted from the end, and that column's name or position.

    Unless a `name` is given, a series keeps its own.
    """
    X, offset = paired(X, offset)
    X = X.array if isinstance(X, Labelled) else pd.DataFrame(X) if isinstance(X, list | tuple) else X
    is_lazy = dask.is_dask_collection(offset)
    values = offset if is_lazy else _numbers(offset, None if dask.is_dask_collection(X) else X.shape[0])
    if is_frame(X) and column_names(X):
        if name is None:
            name = (
                own
                if isinstance(own := getattr(offset, "name", None), str) and own not in X.columns
                else NAME
            )
            while name in X.columns:
                name += "_"
        if dask.is_dask_collection(X) and np.ndim(values) and not is_lazy:
            raise DpolyError(
                "X is a dask frame, so the offset must be a column of that frame, or one number."
            )
        return X.assign(
            **{name: values.compute().to_numpy() if is_lazy and isinstance(X, pd.DataFrame) else values}
        ), name
    at = X.shape[1] + 1 + place
    if isinstance(X, pd.DataFrame):
        parts = X.iloc[:, :at], pd.Series(values, X.index), X.iloc[:, at:]
        return pd.concat(parts, axis=1, ignore_index=True), at
    if dask.is_dask_collection(X) or is_from("zarr", X):
        import dask.array as da

        X = X.to_dask_array(lengths=True) if is_frame(X) else da.asarray(X)
        values = values.to_dask_array(lengths=True) if hasattr(values, "divisions") else da.asarray(values)
        column = da.broadcast_to(values, X.shape[:1])[:, None].rechunk((X.chunks[0], 1))
        return da.concatenate([X[:, :at], column, X[:, at:]], axis=1).rechunk({1: -1}), at
    column = np.broadcast_to(np.asarray(values), X.shape[:1])[:, None]
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X)
        return scipy.sparse.hstack([X[:, :at], scipy.sparse.csr_array(column), X[:, at:]], "csr"), at
    return np.hstack([X[:, :at], column.astype(object if X.dtype.kind in "OU" else float), X[:, at:]]), at


def _numbers(offset: Any, rows: int | None) -> Any:
    try:
        values = np.asarray(offset, np.float64)
    except (TypeError, ValueError) as error:
        raise DpolyError(f"The offset must hold numbers ({error}).") from error
    values = values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values
    if values.ndim > 1 or values.ndim and rows not in (None, len(values)):
        raise DpolyError(f"The offset must have one number a row, and has the shape {values.shape}.")
    return values if values.ndim else float(values)
