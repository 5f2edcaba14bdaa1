"""Converts the containers of many libraries to the few that dpoly computes with: arrays, and pandas or dask frames."""

from dataclasses import dataclass
from typing import Any

import dask
import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import scipy.sparse

from dpoly.errors import DpolyError
from dpoly.estimators.arrays import empty_like, is_from
from dpoly.readers.frames import column_names
from dpoly.readers.typed import leaf, leaves
from dpoly.sources.matching import are_default_labels
from dpoly.sources.shuffles import in_one_order
from dpoly.store.given import refuse_lost_chunks


@dataclass(frozen=True)
class Labelled:
    """A sparse or lazy matrix together with its column labels, taken from a container such as AnnData or xarray."""

    array: Any
    labels: list[Any]


def plain_features(X: Any, row_axis: Any = None) -> Any:
    """Convert features in any supported container to an array, a pandas or dask frame, or a `Labelled` matrix.

    `row_axis` is the name of the dimension that holds the rows of an xarray, if that is known.
    """
    refuse_lost_chunks(X)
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
    if is_from("sparse", empty_like(X)):
        return X.map_blocks(plain_features, meta=scipy.sparse.csr_matrix((0, 0), dtype=X.dtype))
    if _is_series_of_vectors(X):
        return X.to_frame()
    return _as_pandas(X)


def _is_series_of_vectors(X: Any) -> bool:
    """Whether X is a series that holds a vector in each row. For a dask series, only the dtype is looked at."""
    if isinstance(empty_like(X), pd.Series):
        return X.dtype.kind == "O"
    return isinstance(X, pd.Series) and len(X) > 0 and np.ndim(X.iloc[0]) == 1


def plain_values(values: Any) -> Any:
    """Convert targets, weights or groups in any supported container to an array, a series or a frame."""
    refuse_lost_chunks(values)
    if is_from("xarray", values) and not hasattr(values, "data_vars"):
        return values.data
    if not dask.is_dask_collection(values) and isinstance(
        nw.from_native(values, pass_through=True), nw.LazyFrame
    ):
        raise DpolyError(
            "The targets, weights or groups are a lazy query, whose rows need not come in the order of X. Collect the "
            "query once, and take them all from its result."
        )
    return table.to_pandas() if (table := _as_arrow(values)) is not None else values


def targets_in_order(y: Any, targets: tuple[str, ...] | None) -> Any:
    """Reorder the columns of the frame y to match the model's `targets`, if y has exactly those columns."""
    y = plain_values(y)
    return (
        y[list(targets)]
        if targets and targets[1:] and sorted(column_names(y) or ()) == sorted(targets)
        else y
    )


def _as_pandas(X: Any) -> Any:
    """Convert another library's frame to pandas, and return any other value unchanged.

    Each field of a struct column becomes a column of its own, as it does when a file is imported.
    """
    if (table := _as_arrow(X)) is None:
        return X
    if len(paths := [path for path, _ in leaves(table.schema)]) != table.num_columns or any(
        path[1:] for path in paths
    ):
        table = pa.table({".".join(path): leaf(table, path) for path in paths})
    return table.to_pandas(
        types_mapper=lambda kind: None if pa.types.is_floating(kind) else pd.ArrowDtype(kind)
    )


def _as_arrow(X: Any) -> pa.Table | None:
    """Convert an Arrow dataset or stream, or a frame that narwhals knows, to an Arrow table.

    The result is None for pandas, NumPy and dask values, and for anything that is not a table.
    """
    if isinstance(X, pd.DataFrame | pd.Series | np.ndarray) or dask.is_dask_collection(X):
        return None
    if isinstance(X, pyarrow.dataset.Dataset):
        X = X.to_table()
    elif isinstance(X, pa.RecordBatch | pa.RecordBatchReader):
        X = pa.table(X)
    if not isinstance(X, pa.Table):
        if not isinstance(frame := nw.from_native(X, pass_through=True), nw.DataFrame | nw.LazyFrame):
            return None
        # Arrow has no 128-bit integers, so such columns are passed on as text.
        too_wide = [name for name, kind in frame.collect_schema().items() if kind in (nw.Int128, nw.UInt128)]
        frame = frame.with_columns(nw.col(too_wide).cast(nw.String)) if too_wide else frame
        X = (frame.collect() if isinstance(frame, nw.LazyFrame) else frame).to_arrow()
    return X


def _from_xarray(X: Any, row_axis: Any) -> Any:
    """Convert an xarray Dataset to a frame, or a DataArray to a matrix that keeps any column labels."""
    if hasattr(X, "data_vars"):
        if len({variable.dims for variable in X.data_vars.values()}) > 1 or len(X.sizes) > 1:
            raise DpolyError(
                "The variables of an xarray Dataset must all lie along one axis. Pass one DataArray."
            )
        return (X.to_dask_dataframe() if X.chunks else X.to_dataframe())[list(X.data_vars)]
    X = X.transpose(row_axis, ...) if row_axis in X.dims else X
    return _labelled(X.data, X.indexes[X.dims[1]]) if X.ndim == 2 and X.dims[1] in X.indexes else X.data


def _labelled(array: Any, labels: pd.Index) -> Any:
    """Attach column labels to a matrix, as a pandas frame or a `Labelled`. Labels with duplicates are dropped."""
    if not labels.is_unique:
        return plain_features(array)
    # AnnData's default labels are the strings "0", "1", ..., which are treated as positions.
    if are_default_labels(list(map(str, labels))):
        labels = pd.RangeIndex(len(labels))
    if isinstance(array, np.ndarray):
        return pd.DataFrame(array, columns=labels, copy=False)
    return Labelled(plain_features(array), list(labels))


def row_axis_of(X: Any, *values: Any) -> Any:
    """Return the name of the xarray dimension that holds the rows, or None if no argument is a DataArray.

    It is the first dimension of the first DataArray among `values` (targets, weights, groups), or else that
    of X.
    """
    axes = (each.dims[0] for each in (*values, X) if is_from("xarray", each) and hasattr(each, "ndim"))
    return next(axes, None)


def paired(X: Any, *values: Any, row_axis: Any = None) -> list[Any]:
    """Convert X and its targets, weights or groups to plain containers whose rows are in the same order."""
    X, *others = in_one_order([plain_features(X, row_axis), *map(plain_values, values)])
    if not hasattr(X, "divisions") or not any(isinstance(each, pd.Series | pd.DataFrame) for each in others):
        return [X, *others]
    index = X.index.compute()
    return [
        X,
        *(_by_index(each, index) if isinstance(each, pd.Series | pd.DataFrame) else each for each in others),
    ]


def _by_index(values: Any, index: pd.Index) -> Any:
    """Reorder the rows of a pandas series or frame to match `index`, which is the index of a dask frame.

    This is needed because dask sorts a pandas frame by its index when it makes a dask frame of it.
    """
    if values.index.equals(index) or len(values) != len(index):
        return values
    if index.is_unique and values.index.is_unique and index.isin(values.index).all():
        return values.loc[index]
    # A default index 0, 1, 2, ... carries no information, so these rows are paired by position.
    if values.index.equals(pd.RangeIndex(len(values))):
        return values
    raise DpolyError(
        "X is a dask frame, and the pandas rows beside it have another index or another order, so they cannot be "
        "paired. Take them all from one dask frame."
    )
