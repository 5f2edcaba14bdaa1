"""The many containers that users hold, as the few that dpoly computes with: arrays, and frames of pandas or dask."""

from dataclasses import dataclass
from typing import Any

import dask
import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from dpoly.data.containers import is_from
from dpoly.data.shuffles import in_one_order
from dpoly.errors import DpolyError


@dataclass(frozen=True)
class Labelled:
    """A sparse or lazy matrix, whose container had a label for each column."""

    array: Any
    labels: list[Any]


def plain_features(X: Any, row_axis: Any = None) -> Any:
    """An array, a frame or a `Labelled`. `row_axis` names an xarray's axis of rows, if that is known."""
    if is_from("xarray", X):
        return _from_xarray(X, row_axis)
    if is_from("anndata", X):
        return _labelled(X.X.to_memory() if hasattr(X.X, "to_memory") else X.X, X.var_names)
    if is_from("sparse", X):
        return X.asformat("coo").tocsr()
    if isinstance(X, np.ndarray) and X.dtype.names:
        return pd.DataFrame({name: list(X[name]) if X[name].ndim > 1 else X[name] for name in X.dtype.names})
    if np.ma.isMaskedArray(X) and np.ma.is_masked(X):
        return np.ma.filled(X.astype(float), np.nan)
    if isinstance(X, pd.Series) and len(X) and np.ndim(X.iloc[0]) == 1:  # This is one column of vectors.
        return X.to_frame()
    return _as_pandas(X)


def plain_values(values: Any) -> Any:
    """Targets, weights or groups as an array, a series or a frame."""
    if is_from("xarray", values) and not hasattr(values, "data_vars"):
        return values.data
    return _as_pandas(values)


def _as_pandas(X: Any) -> Any:
    """The frame of any library that narwhals knows, or any Arrow stream of records. Anything else stays as it is."""
    if isinstance(X, pd.DataFrame | pd.Series | np.ndarray) or dask.is_dask_collection(X):
        return X
    if isinstance(X, pyarrow.dataset.Dataset):
        X = X.to_table()
    elif isinstance(X, pa.RecordBatch | pa.RecordBatchReader):
        X = pa.table(X)
    if not isinstance(X, pa.Table):
        if not isinstance(frame := nw.from_native(X, pass_through=True), nw.DataFrame | nw.LazyFrame):
            return X
        too_wide = [name for name, kind in frame.collect_schema().items() if kind in (nw.Int128, nw.UInt128)]
        frame = frame.with_columns(nw.col(too_wide).cast(nw.Float64)) if too_wide else frame
        X = (frame.collect() if isinstance(frame, nw.LazyFrame) else frame).to_arrow()
    return X.to_pandas(types_mapper=lambda kind: None if pa.types.is_floating(kind) else pd.ArrowDtype(kind))


def _from_xarray(X: Any, row_axis: Any) -> Any:
    if hasattr(X, "data_vars"):
        if len({variable.dims for variable in X.data_vars.values()}) > 1 or len(X.sizes) > 1:
            raise DpolyError(
                "The variables of an xarray Dataset must all lie along one axis. Pass one DataArray."
            )
        return (X.to_dask_dataframe() if X.chunks else X.to_dataframe())[list(X.data_vars)]
    X = X.transpose(row_axis, ...) if row_axis in X.dims else X
    return _labelled(X.data, X.indexes[X.dims[1]]) if X.ndim == 2 and X.dims[1] in X.indexes else X.data


def _labelled(array: Any, labels: pd.Index) -> Any:
    if list(map(str, labels)) == list(map(str, range(len(labels)))):  # AnnData numbers its columns with text.
        labels = pd.RangeIndex(len(labels))
    if isinstance(array, np.ndarray):
        return pd.DataFrame(array, columns=labels, copy=False)
    return Labelled(plain_features(array), list(labels))


def paired(X: Any, *values: Any) -> list[Any]:
    """The features and what goes with their rows, as plain containers whose rows stay in one order."""
    axes = (each.dims[0] for each in values if is_from("xarray", each) and getattr(each, "ndim", 0) == 1)
    found = [plain_features(X, next(axes, None)), *map(plain_values, values)]
    return in_one_order(found)
