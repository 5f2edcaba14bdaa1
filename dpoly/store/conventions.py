"""Arrays of a zarr group as their writer reads them back.

xarray decodes the CF conventions, which pack numbers and mark gaps and times in an array's attributes. AnnData decodes
its categories, its columns with gaps and its CSC matrices, which are groups of arrays. Plain arrays need neither.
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
    """The names that xarray gave to an array's axes, or none."""
    return tuple(node.attrs.get("_ARRAY_DIMENSIONS") or getattr(node.metadata, "dimension_names", None) or ())


def is_values(node: Any) -> bool:
    """Whether a node is one array to its writer, and no container of arrays."""
    kind = node.attrs.get("encoding-type", node.attrs.get("encoding", ""))
    return isinstance(node, zarr.Array) or kind.startswith(("csr", "csc", "categorical", "nullable"))


def is_categorical(node: Any) -> bool:
    return node.attrs.get("encoding-type") == "categorical"


def as_written(node: Any, where: Any, transposed: bool = False) -> Any:
    """The `Array` of a node in a store that dpoly did not write. With `transposed`, its rows are its second axis."""
    if isinstance(node, zarr.Array):
        array = InZarr(node, where, complete=False, transposed=transposed)
        if not (attrs := _cf_attributes(node)):
            return array
        decode = partial(_by_xarray, attrs)
        return Mapped([array], decode, dtype=decode(0, np.ones(1, node.dtype)).dtype)
    if not is_values(node):
        raise DpolyError(f"{node.path} in {where} is a group, and must be an array.")
    if node.attrs.get("encoding-type", "csr").startswith("csr"):  # This is also how dpoly keeps sparse rows.
        return SparseInZarr(node, where, complete=False)
    for name in filter(node.__contains__, _ANNDATA_ARRAYS):
        if isinstance(node[name], zarr.Array):
            InZarr(node[name], where, complete=False).prepare(LocalBackend())  # This finds absent chunks.
    return InMemory(_by_anndata(node))


def whole(node: Any) -> Any:
    """All values of a short array, such as the labels of columns."""
    return labels(in_memory(node).array if isinstance(node, zarr.Array) else _by_anndata(node))


def in_memory(array: Any) -> InMemory:
    return InMemory(_by_xarray(attrs, 0, array[...]) if (attrs := _cf_attributes(array)) else array[...])


def _cf_attributes(array: Any) -> dict[str, Any]:
    """The attributes that change the array's values."""
    if (kind := array.dtype.kind) not in "iuf":
        return {}
    attrs = dict(array.attrs)
    # In format 2, xarray keeps its marker as zarr's fill value. In format 3, that of floats is in base64.
    if "_ARRAY_DIMENSIONS" in attrs and array.fill_value is not None:
        attrs["_FillValue"] = array.fill_value
    elif isinstance(fill := attrs.get("_FillValue"), str):
        attrs["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")[0] if "=" in fill else float(fill)
    found = {name: attrs[name] for name in _PACKING if np.any(pd.notna(attrs.get(name)))}
    found |= {"dtype": "bool"} if attrs.get("dtype") == "bool" else {}
    for name in found.keys() & {"_FillValue", "missing_value"} if kind == "f" else ():
        found[name] = np.array(found[name], array.dtype)[()]  # JSON has widened a marker of float32.
    if dimensions(array) and (" since " in str(attrs.get("units")) or "timedelta" in str(attrs.get("dtype"))):
        times = found | {name: attrs[name] for name in ("units", "calendar", "dtype") if name in attrs}
        with suppress(StorageError):  # Units such as "months since diagnosis" are plain numbers.
            _by_xarray(times, 0, np.arange(2, dtype=array.dtype))
            return times
    return found


def _by_xarray(attrs: dict[str, Any], start: int, stored: Any) -> Any:
    xarray, _ = require("xarray", "xarray"), "calendar" in attrs and require("cftime", "xarray")

    def decoded(cells: Any, times: Any) -> Any:
        packed = xarray.Dataset({"values": ("cell", cells, attrs)})
        return xarray.decode_cf(packed, decode_times=times)["values"].to_numpy()

    numbers = decoded(stored.ravel(), False).reshape(stored.shape)
    if "units" not in attrs:
        return numbers
    times = np.full(stored.shape, "NaT", "M8[us]" if " since " in attrs["units"] else "m8[us]")
    try:
        if (known := ~np.isnan(numbers)).any():  # xarray takes no gaps in another calendar.
            found = decoded(stored[known], xarray.coders.CFDatetimeCoder(time_unit="us"))
            times[known] = list(map(_same_date, found)) if found.dtype.kind == "O" else found
    except (ValueError, OverflowError) as error:
        raise StorageError(
            f"Some of the values in {attrs['units']!r} are no times. If they mark gaps, give the array a _FillValue."
        ) from error
    return times


def _same_date(time: Any) -> np.datetime64:
    """A time of another calendar as ours. A day that the month lacks, such as 30 February, counts as its last."""
    month = np.datetime64(12 * (time.year - 1970) + time.month - 1, "M")
    day = min(month.astype("M8[D]") + time.day - 1, (month + 1).astype("M8[D]") - 1)
    return day + np.timedelta64(3600 * time.hour + 60 * time.minute + time.second, "s")


def _by_anndata(node: Any) -> Any:
    """A sparse matrix, or a column whose gaps are NaN among numbers and None among texts."""
    read = require("anndata.io", "anndata").read_elem
    try:
        values = read(node)
    except Exception as error:  # Each filesystem and each codec has its own errors.
        raise StorageError(f"AnnData cannot read {node.path} in {node.store} ({error}).") from error
    if values.ndim > 1:
        return values
    present = np.asarray(values[~(gaps := pd.isna(values))])
    if present.dtype.kind in "biuf":
        return values.astype(float) if gaps.any() else present
    return np.where(gaps, None, values.astype(object))
