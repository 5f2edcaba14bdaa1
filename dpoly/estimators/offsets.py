"""Adds an offset that the user passes separately to X as one more column, which is how a model takes it.

An offset is a known part of each row's raw prediction, such as the logarithm of an exposure.
"""

import itertools
from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse

from dpoly.columns.offset import Offset
from dpoly.columns.text import match_names
from dpoly.errors import DpolyError
from dpoly.estimators.arrays import empty_like, is_from
from dpoly.estimators.containers import Labelled, paired, plain_features
from dpoly.models.schema import Schema
from dpoly.readers.frames import column_names, is_frame
from dpoly.store.given import refuse_lost_chunks


def for_fit(X: Any, offset: Any, row_axis: Any = None) -> tuple[Any, str | int]:
    """Return X with the offset as one of its columns, and that column's name or position.

    An offset that is given as values is named "offset", even if it is a series with a name. For example,
    `np.log(frame["years"])` is named "years", and if that name were kept, the "years" column of a later frame
    would be mistaken for its logarithm.
    """
    if isinstance(offset, str):
        return X, offset
    # An integer is refused because it could mean either a column's position or a constant offset.
    if isinstance(offset, int | np.integer):
        raise DpolyError(
            f"The offset of a fit is a value for each row, or the name of a column, not {offset!r}."
        )
    X, name = _table(X, row_axis), Offset.kind
    while match_names([name], _names(X) or ())[0] is not None:
        name += "_"
    return _with_column(X, offset, name, _width(X))


def for_model(schema: Schema, X: Any, offset: Any, keyword: str = "offset") -> Any:
    """Return X with `offset` inserted as the offset column that the model's `schema` expects.

    If `offset` is None and the model has an offset, X must already have that column. `keyword` is the name of
    the argument that error messages mention.
    """
    if (place := schema.offset_place) is None:
        if offset is not None:
            raise DpolyError("The model was fitted without an offset. Leave it out, or fit with one.")
        return X
    X, name = _table(X, schema.reading.get("row_axis")), schema.all_columns[place].name
    names = _names(X)
    if offset is None:
        if not schema.is_named or match_names([name], names or ())[0] is None:
            raise DpolyError(
                f"The model has an offset. Give {keyword}=, which may be 0"
                + (f", or a column named {name!r}." if schema.is_named else ".")
            )
        return X
    if isinstance(offset, str):
        if names is None or (found := match_names([offset], names)[0]) is None:
            raise DpolyError(f"The offset {offset!r} is not among the columns of X.")
        offset = X.array[:, [found]] if isinstance(X, Labelled) else X[names[found]]
        if is_frame(X) and match_names([names[found]], [c.name for c in schema.all_columns])[0] is None:
            # The column is dropped, because a warm start would otherwise treat it as a new feature.
            X = X.drop(columns=names[found])
        offset = offset.toarray() if scipy.sparse.issparse(offset) else offset
    count = len(schema.all_columns) - 1
    if not (names and schema.is_named) and _width(X) not in (count, schema.width - 1):
        raise DpolyError(f"The model takes {count} columns beside its offset, and the data has {_width(X)}.")
    return _with_column(X, offset, name, _width(X) - (count - place))[0]


def _table(X: Any, row_axis: Any) -> Any:
    """Convert X to a frame, a `Labelled` or a two-dimensional array, and refuse any other shape."""
    X = plain_features(X, row_axis)
    X = pd.DataFrame(X) if isinstance(X, list | tuple) else X
    X = X if isinstance(X, Labelled) or is_frame(X) or hasattr(X, "shape") else np.asarray(X)
    if not (isinstance(X, Labelled) or is_frame(X) or len(X.shape) == 2):
        raise DpolyError(f"X must be a matrix of rows x features, and has the shape {X.shape}.")
    return X


def _names(X: Any) -> list[str] | None:
    """Return the names of X's columns, or None unless all its labels are strings."""
    if isinstance(X, Labelled):
        return X.labels if all(isinstance(label, str) for label in X.labels) else None
    return column_names(X) if is_frame(X) else None


def _width(X: Any) -> int:
    return len(X.labels) if isinstance(X, Labelled) else len(X.columns) if is_frame(X) else X.shape[1]


def _with_column(X: Any, offset: Any, name: str, at: int) -> tuple[Any, str | int]:
    """Return X with the offset as one more column, and that column's name or position.

    If X's columns have names, the new column is called `name`, and replaces any column of that name.
    Otherwise it is inserted at position `at`, and its label is an integer that no other column has.
    """
    refuse_lost_chunks(offset)
    if not (isinstance(X, Labelled) or is_frame(X)):
        return _array_with_column(X, offset, at), at
    labels, is_named = list(X.labels if isinstance(X, Labelled) else X.columns), bool(_names(X))
    label = name if is_named else next(i for i in itertools.count(len(labels)) if i not in labels)
    kept, key = [j for j, each in enumerate(labels) if each != label], name if is_named else at
    labels = [labels[j] for j in kept]
    at = len(labels) if is_named else at
    labels.insert(at, label)
    if isinstance(X, Labelled):
        array = X.array if len(kept) == len(X.labels) else X.array[:, kept]
        return Labelled(_array_with_column(array, offset, at), labels), key
    if isinstance(X, pd.DataFrame):
        values = _numbers(offset, len(X))
    else:
        X, values = _along_partitions(X, offset)
    if is_named:
        return X.assign(**{name: values}), key
    X = _relabelled(X, list(map(str, kept))).assign(**{name: values})
    return _relabelled(X.iloc[:, [*kept[:at], len(kept), *kept[at:]]], labels), key


def _relabelled(frame: Any, labels: list[Any]) -> Any:
    frame = frame.copy(deep=False)
    frame.columns = pd.Index(labels, tupleize_cols=False)
    return frame


def _along_partitions(X: Any, offset: Any) -> tuple[Any, Any]:
    """Return the dask frame X, and the offset as a number or a dask series that can be assigned to X as a column."""
    from dask.dataframe import from_dask_array

    if hasattr(offset, "divisions"):
        return X, offset if offset.ndim == 1 else offset[offset.columns[0]]
    if np.isscalar(offset):
        return X, _numbers(offset, None)
    X, offset = paired(X, offset)
    lengths = tuple(X.map_partitions(len).compute())
    return X, from_dask_array(_lazy_numbers(offset, sum(lengths)).rechunk((lengths,)), index=X.index)


def _array_with_column(X: Any, offset: Any, at: int) -> Any:
    """Insert the offset as column `at` of a dense, sparse, dask or zarr matrix."""
    if dask.is_dask_collection(X) or is_from("zarr", X):
        import dask.array as da

        X, offset = (X, offset) if np.isscalar(offset) else paired(X, offset)
        X = da.asarray(X)
        X = (X.persist().compute_chunk_sizes() if np.isnan(X.shape).any() else X).rechunk({1: -1})
        column = _lazy_numbers(offset, X.shape[0])[:, None].rechunk((X.chunks[0], 1))
        meta = _array_with_column(empty_like(X), 0.0, 0)[:0, :0]
        chunks = X.chunks[0], (X.shape[1] + 1,)
        return da.map_blocks(_array_with_column, X, column, at, chunks=chunks, meta=meta)
    column = np.broadcast_to(_numbers(offset, X.shape[0]), X.shape[:1])[:, None]
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_array(X)
        return scipy.sparse.hstack([X[:, :at], scipy.sparse.csr_array(column), X[:, at:]], "csr")
    column = column.astype(object if X.dtype.kind in "OU" else float)
    return np.hstack([np.asarray(X[:, :at]), column, np.asarray(X[:, at:])])


def _lazy_numbers(offset: Any, rows: int) -> Any:
    """Convert the offset to a float64 dask array of shape (rows,)."""
    import dask.array as da

    if not (dask.is_dask_collection(offset) or is_from("zarr", offset)):
        return da.broadcast_to(da.asarray(_numbers(offset, rows)), (rows,))
    values = offset.to_dask_array(lengths=True) if hasattr(offset, "divisions") else da.asarray(offset)
    values = values.compute_chunk_sizes() if np.isnan(values.shape).any() else values
    return _one_a_row(values, rows).astype(np.float64)


def _numbers(offset: Any, rows: int | None) -> Any:
    """Convert an offset in memory to a float64 array of shape (rows,), or to a float if it is a single number."""
    try:
        values = np.asarray(offset, np.float64)
    except (TypeError, ValueError) as error:
        raise DpolyError(f"The offset must hold numbers ({error}).") from error
    return _one_a_row(values, rows) if values.ndim else float(values)


def _one_a_row(values: Any, rows: int | None) -> Any:
    """Flatten `values` to the shape (rows,), and refuse them unless there is exactly one for each row."""
    if values.shape not in ((rows,), (rows, 1)):
        raise DpolyError(
            f"The offset must have one number for each of {rows} rows, and has the shape {values.shape}."
        )
    return values.reshape(-1)
