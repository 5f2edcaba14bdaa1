"""Arrays of a zarr group as their writer reads them back.

xarray follows the CF conventions, which pack numbers and mark gaps and times in an array's attributes. AnnData
keeps sparse matrices, categories and columns with gaps as groups of arrays.
"""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import zarr

from dpoly.errors import DpolyError
from dpoly.sources.arrays import Array, InMemory, Mapped
from dpoly.sources.rows import labels
from dpoly.store.zarr_arrays import InZarr, SparseInZarr

_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


def _decoded(parts: Sequence[InZarr], decode: Callable[..., Any]) -> Mapped:
    """The rows that `decode` makes of the same rows of each of `parts`."""
    return Mapped(
        parts,
        partial(_from_any_row, decode),
        dtype=decode(*(np.zeros(0, part.dtype) for part in parts)).dtype,
    )


def _from_any_row(decode: Callable[..., Any], start: int, *parts: Any) -> Any:
    return decode(*parts)


@dataclass(frozen=True)
class Packing:
    """The CF attributes of an array. Times have a `unit` and an `origin`, and durations only the former."""

    gaps: tuple[Any, ...] = ()
    scale: float | None = None
    offset: float | None = None
    true_type: str | None = None
    unit: str | None = None
    origin: Any = None

    @classmethod
    def of(cls, array: Any) -> "Packing":
        attrs, kind = array.attrs, array.dtype.kind
        if kind not in "iuf":
            return cls()
        # In format 2, xarray keeps its marker as zarr's fill value. In format 3, that of floats is in base64.
        fill = array.fill_value if "_ARRAY_DIMENSIONS" in attrs else attrs.get("_FillValue")
        fill = np.frombuffer(base64.b64decode(fill), "<f8")[0] if isinstance(fill, str) else fill
        markers = np.array([*np.ravel(attrs.get("missing_value", [])), fill], object)
        gaps = tuple(array.dtype.type(each) for each in markers[pd.notna(markers)])
        sign = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower()) if kind != "f" else None
        true_type = "bool" if attrs.get("dtype") == "bool" else sign and f"{sign}{array.dtype.itemsize}"
        scale, offset = (np.ravel(attrs.get(name))[0] for name in ("scale_factor", "add_offset"))
        return cls(gaps, scale, offset, true_type, *(_time_scale(attrs) if dimensions(array) else ()))

    def __call__(self, stored: Any) -> Any:
        values = stored.astype(self.true_type or stored.dtype, copy=False)
        missing = np.isin(stored, self.gaps) if self.gaps else None
        if self.unit:
            return self._as_times(values, missing)
        if self.scale is not None or self.offset is not None:
            values = values.astype(np.float64) * (self.scale or 1) + (self.offset or 0)
        return values if missing is None else np.where(missing, np.nan, values)

    def _as_times(self, values: Any, missing: Any) -> Any:
        missing = (values == np.iinfo(np.int64).min) | (False if missing is None else missing)
        elapsed = pd.to_timedelta(np.where(missing, 0, values).ravel(), unit=self.unit).to_numpy()
        times = (
            elapsed.astype("m8[us]") if self.origin is None else (self.origin + elapsed).astype("M8[us]")
        ).reshape(values.shape)
        times[missing] = "NaT"
        return times


def _time_scale(attrs: Any) -> tuple[Any, ...]:
    """The unit and the origin, or nothing for units such as "months since diagnosis", which are plain numbers."""
    unit, since, origin = str(attrs.get("units")).partition(" since ")
    is_time = (
        attrs.get("calendar", "standard") in _CALENDARS if since else "timedelta" in str(attrs.get("dtype"))
    )
    try:
        pd.to_timedelta(0, unit=unit)
        return (unit, pd.Timestamp(origin).to_datetime64() if since else None) if is_time else ()
    except ValueError:
        return ()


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
        array, packing = InZarr(node, where, complete=False, transposed=transposed), Packing.of(node)
        return array if packing == Packing() else _decoded([array], packing)
    if not is_values(node):
        raise DpolyError(f"{node.path} in {where} is a group, and must be an array.")
    kind = node.attrs.get("encoding-type", "csr")
    if kind.startswith("csr"):
        return SparseInZarr(node, where, complete=False)
    if kind.startswith("csc"):  # Every row is spread over all chunks, so the matrix is read once, and whole.
        parts = tuple(node[name][...] for name in ("data", "indices", "indptr"))
        return InMemory(scipy.sparse.csc_array(parts, tuple(node.attrs["shape"])))
    if is_categorical(node):
        categories = whole(node["categories"])
        return _decoded([InZarr(node["codes"], where, complete=False)], partial(_categories_of, categories))
    return _decoded([InZarr(node[name], where, complete=False) for name in ("values", "mask")], _masked)


def whole(node: Any) -> Any:
    """All values of a short array, such as the labels of columns."""
    return labels(Packing.of(node)(node[...]) if isinstance(node, zarr.Array) else node["values"][...])


def _categories_of(categories: Any, codes: Any) -> Any:
    return _masked(categories[codes], codes < 0)


def _masked(values: Any, missing: Any) -> Any:
    if values.dtype.kind not in "biuf":
        return np.where(missing, None, values.astype(object))
    return np.where(missing, np.nan, values) if missing.any() else values


def in_memory(array: Any) -> Array:
    return InMemory(Packing.of(array)(array[...]))
