"""Decodes zarr arrays that xarray or AnnData wrote, so that they have the values that those libraries would read.

xarray follows the CF (Climate and Forecast) conventions, in which an array's attributes describe scaled
numbers, markers of missing values, and times. AnnData stores categorical columns, nullable columns and CSC
matrices as groups of arrays. Each library does its own decoding here. Plain zarr arrays need neither library.
"""

import base64
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import zarr

from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError, StorageError, require
from dpoly.sources.arrays import InMemory, Mapped
from dpoly.sources.rows import labels
from dpoly.store.zarr_arrays import InZarr, SparseInZarr

_PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_ANNDATA_ARRAYS = ("codes", "categories", "values", "mask", "data", "indices", "indptr")


def dimensions(node: Any) -> tuple[str, ...]:
    """Return the names that xarray gave to an array's axes, or an empty tuple if they have no names."""
    return tuple(node.attrs.get("_ARRAY_DIMENSIONS") or getattr(node.metadata, "dimension_names", None) or ())


def is_values(node: Any) -> bool:
    """Return whether a zarr node is one logical array: a plain array, or a group that encodes one."""
    kind = node.attrs.get("encoding-type", node.attrs.get("encoding", ""))
    return isinstance(node, zarr.Array) or kind.startswith(("csr", "csc", "categorical", "nullable"))


def is_categorical(node: Any) -> bool:
    return node.attrs.get("encoding-type") == "categorical"


def as_written(node: Any, where: Any, transposed: bool = False) -> Any:
    """Return a decoded `Array` for a node of a store that dpoly did not write.

    `where` locates the store. With `transposed`, the data's rows lie along the node's second axis.
    """
    if isinstance(node, zarr.Array):
        array = InZarr(node, where, complete=False, transposed=transposed)
        if not (attrs := _cf_attributes(node)):
            return array
        decode = partial(_decode_with_xarray, attrs)
        return Mapped([array], decode, dtype=decode(0, np.ones(1, node.dtype)).dtype)
    if not is_values(node):
        name = f"{node.path} in {where}" if node.path else where
        raise DpolyError(f"{name} is a group, and must be an array.")
    # A group without an encoding type is taken to be CSR, which is how dpoly itself stores sparse rows.
    if node.attrs.get("encoding-type", "csr").startswith("csr"):
        return SparseInZarr(node, where, complete=False)
    for name in filter(node.__contains__, _ANNDATA_ARRAYS):
        if isinstance(node[name], zarr.Array):
            # `prepare` is called only for its check for absent chunks.
            InZarr(node[name], where, complete=False).prepare(LocalBackend())
    return InMemory(_read_with_anndata(node))


def whole(node: Any) -> Any:
    """Read and decode all values of a short array, such as column labels, into a one-dimensional NumPy array."""
    return labels(in_memory(node).array if isinstance(node, zarr.Array) else _read_with_anndata(node))


def in_memory(array: Any) -> InMemory:
    return InMemory(
        _decode_with_xarray(attrs, 0, array[...]) if (attrs := _cf_attributes(array)) else array[...]
    )


def _cf_attributes(array: Any) -> dict[str, Any]:
    """Return the CF-convention attributes that xarray needs to decode the array, or {} if it needs no decoding."""
    if (kind := array.dtype.kind) not in "iuf":
        return {}
    attrs = dict(array.attrs)
    # In zarr format 2, xarray stores its missing-value marker as the array's fill value. In format 3 the
    # marker is an attribute, which is base64-encoded for floats.
    if "_ARRAY_DIMENSIONS" in attrs and array.fill_value is not None:
        attrs["_FillValue"] = array.fill_value
    elif isinstance(fill := attrs.get("_FillValue"), str):
        attrs["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")[0] if "=" in fill else float(fill)
    found = {name: attrs[name] for name in _PACKING if np.any(pd.notna(attrs.get(name)))}
    found |= {"dtype": "bool"} if attrs.get("dtype") == "bool" else {}
    for name in found.keys() & {"_FillValue", "missing_value"} if kind == "f" else ():
        # JSON holds the marker as a float64, so it is cast to the array's dtype in order to equal the stored
        # values.
        found[name] = np.array(found[name], array.dtype)[()]
    if dimensions(array) and (" since " in str(attrs.get("units")) or "timedelta" in str(attrs.get("dtype"))):
        times = found | {name: attrs[name] for name in ("units", "calendar", "dtype") if name in attrs}
        # If xarray cannot decode the units as times, as with "months since diagnosis", the values stay
        # numbers.
        with suppress(StorageError):
            _decode_with_xarray(times, 0, np.arange(2, dtype=array.dtype))
            return times
    return found


def _decode_with_xarray(attrs: dict[str, Any], start: int, stored: Any) -> Any:
    """Decode the `stored` values with xarray, according to the CF attributes `attrs`.

    `start` is unused, and is there because `Mapped` passes the first row's number.
    """
    xarray, _ = require("xarray", "xarray"), "calendar" in attrs and require("cftime", "xarray")

    def decoded(cells: Any, times: Any) -> Any:
        packed = xarray.Dataset({"values": ("cell", cells, attrs)})
        return xarray.decode_cf(packed, decode_times=times)["values"].to_numpy()

    numbers = decoded(stored.ravel(), False).reshape(stored.shape)
    if "units" not in attrs:
        return numbers
    times = np.full(stored.shape, "NaT", "M8[us]" if " since " in attrs["units"] else "m8[us]")
    try:
        # Only the present values are decoded, since xarray rejects missing values in a non-standard calendar.
        if (known := ~np.isnan(numbers)).any():
            found = decoded(stored[known], xarray.coders.CFDatetimeCoder(time_unit="us"))
            times[known] = list(map(_to_gregorian, found)) if found.dtype.kind == "O" else found
    except (ValueError, OverflowError) as error:
        raise StorageError(
            f"Some of the values in {attrs['units']!r} are no times. If they mark gaps, give the array a _FillValue."
        ) from error
    return times


def _to_gregorian(time: Any) -> np.datetime64:
    """Convert a time in a non-standard calendar to the Gregorian time with the same date and clock time.

    A day that the Gregorian month lacks, such as 30 February, becomes the last day of that month.
    """
    month = np.datetime64(12 * (time.year - 1970) + time.month - 1, "M")
    day = min(month.astype("M8[D]") + time.day - 1, (month + 1).astype("M8[D]") - 1)
    return day + np.timedelta64(3600 * time.hour + 60 * time.minute + time.second, "s")


def _read_with_anndata(node: Any) -> Any:
    """Read a node with AnnData, as a sparse matrix or a column.

    A column's missing values become NaN if it holds numbers, and None if it holds text.
    """
    read = require("anndata.io", "anndata").read_elem
    try:
        values = read(node)
    except Exception as error:  # Filesystems and codecs each raise their own exception types.
        raise StorageError(f"AnnData cannot read {node.path} in {node.store} ({error}).") from error
    if values.ndim > 1:
        return values
    present = np.asarray(values[~(gaps := pd.isna(values))])
    if present.dtype.kind in "biuf":
        return values.astype(float) if gaps.any() else present
    return np.where(gaps, None, values.astype(object))
