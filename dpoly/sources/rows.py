"""Helpers for rows in memory: reading them from handles, converting them, and finding their ranges and sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from dpoly.blocks.block import Array
from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Schema

# A column loses precision in float32, unless it is centred, if its largest magnitude exceeds this many times
# its range.
MAX_MAGNITUDE_OVER_RANGE = 32


def fetch(handle: Any) -> Any:
    """Return the rows behind a handle, which is a function that reads them, the rows themselves, or None."""
    return handle() if callable(handle) else handle


def numeric(X: Any) -> Array:
    """Features as a NumPy array of numbers, or as a CSR matrix."""
    if scipy.sparse.issparse(X):
        return scipy.sparse.csr_array(X)
    X = np.asarray(X)
    if X.dtype.kind in "biuf":
        return X.astype(np.float32) if X.dtype == np.float16 else X
    try:
        return X.astype(np.float64, casting="unsafe" if X.dtype.kind == "O" else "safe")
    except (TypeError, ValueError) as error:
        raise DpolyError(
            f"X must hold real numbers ({error}). Give text as a frame, or import its file."
        ) from error


def labels(values: Any) -> NDArray[Any]:
    """Return class or group labels as a one-dimensional NumPy array, with any kind of text as `str`."""
    array = np.asarray(values).ravel()
    return (
        np.array(array.tolist())
        if array.dtype.kind in "OT"
        else array.astype(str)
        if array.dtype.kind == "S"
        else array
    )


def stacked(parts: Sequence[Array]) -> Array:
    """Concatenate the parts' rows. The result is a CSR matrix if any part is sparse."""
    if any(map(scipy.sparse.issparse, parts)):
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, parts)), format="csr")
    return np.concatenate(parts)


def present_sums(X: Array, weight: Floats) -> Floats:
    """Return statistics of each column that ignore missing values, as an array of shape (3, columns).

    The three rows are the weighted sum of the present values, the total weight of the rows that have a value,
    and the number of missing values.
    """
    X = X.astype(np.float64)
    if not np.isnan(sums := weight @ X).any():
        return np.array([sums, np.full(len(sums), weight.sum()), np.zeros(len(sums))])
    gaps = X.copy()
    values, marks = (X.data, gaps.data) if scipy.sparse.issparse(X) else (X, gaps)
    marks[...] = np.isnan(values)
    values[marks > 0] = 0
    return np.array([weight @ X, weight.sum() - weight @ gaps, gaps.sum(axis=0)])


def _dense_range(X: Array, extremes: tuple[Any, Any]) -> tuple[Floats, Floats]:
    """Return each column's minimum and maximum, using the two ufuncs in `extremes`.

    NumPy is slow at reducing down the columns of a narrow matrix, so the matrix is first reshaped to put
    several rows side by side.
    """
    side = max(1024 // X.shape[1], 1)
    whole = len(X) - len(X) % side if X.flags.c_contiguous else 0
    found = []
    for extreme in extremes:
        wide = [extreme.reduce(X[:whole].reshape(-1, side * X.shape[1])).reshape(side, -1)] if whole else []
        found.append(extreme.reduce(np.concatenate([*wide, X[whole:]]) if whole else X).astype(np.float64))
    return found[0], found[1]


def _sparse_range(X: Array, extremes: tuple[Any, Any]) -> tuple[Floats, Floats]:
    X.sum_duplicates()
    full = (stored := np.bincount(X.indices, minlength=X.shape[1])) == X.shape[0]
    if (X.data == 1).all():
        return full.astype(np.float64), (stored > 0).astype(np.float64)
    low, high, values = np.where(full, np.inf, 0.0), np.where(full, -np.inf, 0.0), X.data.astype(np.float64)
    with np.errstate(invalid="ignore"):
        extremes[0].at(low, X.indices, values)
        extremes[1].at(high, X.indices, values)
    return low, high


def loses_digits(low: Array, high: Array) -> Array:
    """Return a mask of the columns that would lose precision or overflow in float32, given their ranges."""
    size = np.maximum(-low, high)
    return (size > MAX_MAGNITUDE_OVER_RANGE * (high - low)) | (size > 1e12) | (size < 1e-12) & (size > 0)


def column_range(X: Array, gaps: bool = False) -> tuple[Any, Any]:
    """Return each column's minimum and maximum.

    With `gaps`, NaNs are ignored. Otherwise a column that has a NaN gets NaN for both.
    """
    if not X.shape[0] or not X.shape[1]:
        return np.full(X.shape[1], np.inf), np.full(X.shape[1], -np.inf)
    extremes = (np.fmin, np.fmax) if gaps else (np.minimum, np.maximum)
    return _sparse_range(X, extremes) if scipy.sparse.issparse(X) else _dense_range(X, extremes)


def refuse_infinity(X: Array, start: int, schema: Schema) -> None:
    """Raise an error that names the row and column of the first infinite value, if X has one.

    `start` is the number of X's first row in the whole data set.
    """
    if X.dtype.kind == "f" and np.isinf(X.data if scipy.sparse.issparse(X) else X).any():
        cells = scipy.sparse.coo_array(X)
        row, place = (int(each[np.isinf(cells.data).argmax()]) for each in cells.coords)
        name = schema.column_at(place).name
        column = (
            f"{[c.name for c in schema.all_columns].index(name)} ({name!r})" if schema.is_named else place
        )
        raise DpolyError(
            f"X has infinity at row {start + row}, column {column}, counted from 0. Remove that row, or "
            "correct the value."
        )
